"""The pool under NumPy: when it serves, and when its memory goes back."""

import os
import sys
import threading
import weakref
from contextvars import ContextVar

from snugfit.pool.arrays.budget import ArrayPool
from snugfit.pool.arrays.handler import Handler
from snugfit.pool.arrays.numpy_api import handler_setter
from snugfit.pool.cuda import PinnedMemory
from snugfit.pool.dump import Slot
from snugfit.pool.host import HostMemory
from snugfit.records.heap import GRANULARITY

# NumPy keeps its handler in a context variable, so the open blocks are kept in one too. Each is
# a pool and the capsule that it displaced, outermost first.
_blocks: ContextVar[tuple[tuple["NumpyPool", object], ...]] = ContextVar("blocks", default=())
_pools: "weakref.WeakSet[NumpyPool]" = weakref.WeakSet()
_regions_lock = threading.RLock()  # One for all these pools, so that a fork can hold it.


class NumpyPool(ArrayPool, Handler):
    """It may be entered again, and by several threads at once, which then share its budget."""

    def __init__(self, limit: int | str, growth: bool, pinned: bool, record: bool) -> None:
        self._set_handler = handler_setter()
        huge_pages = os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"
        source = PinnedMemory() if pinned else HostMemory(huge_pages)
        super().__init__(limit, growth, source, "numpy_pinned" if pinned else "numpy_bfc", record)
        self._regions_lock = _regions_lock
        self._open_blocks = 0
        _pools.add(self)

    def release_free_regions(self) -> int:
        """Returns each wholly free region, and gives their total size.

        The free pages of the other regions go back too, unless they are pinned.
        """
        with self._regions_lock:
            self._free_tiny()
            released = super().release_free_regions()
            self._discard_holes()
        return released

    # The tiny blocks that are kept for reuse are freed before anything looks at the heap.

    def _counters(self, clear: bool = False) -> tuple[int, ...]:
        self._free_tiny()
        return super()._counters(clear)

    def _slots(self) -> list[Slot]:
        self._free_tiny()
        return super()._slots()

    def _attempt(self, size: int) -> int:
        self._free_tiny()
        return super()._attempt(size)

    def _install(self) -> None:
        with self._regions_lock:
            if not self._regions:
                self._grow(GRANULARITY)  # Now, so that not even the first array runs Python.
            self._count_blocks(+1)
        _blocks.set((*_blocks.get(), (self, self._set_handler(self._new_capsule()))))

    def _uninstall(self) -> None:
        blocks = list(_blocks.get())
        if places := [place for place, (pool, _) in enumerate(blocks) if pool is self]:
            place = places[-1]
            _, displaced = blocks.pop(place)
            if place == len(blocks):
                self._set_handler(displaced)
            else:  # Generators can leave their blocks out of order.
                blocks[place] = blocks[place][0], displaced
            _blocks.set(tuple(blocks))
        with self._regions_lock:
            self._count_blocks(-1)
            self._release_if_closed()

    def _count_blocks(self, change: int) -> None:
        self._open_blocks += change
        # A child's pinned pages may be its parent's very pages, or not be there at all.
        inherited = isinstance(self.source, PinnedMemory) and self.source.inherited
        self._configure(
            self._open_blocks > 0 and not inherited, isinstance(self.source, HostMemory)
        )

    def _release_if_closed(self) -> None:
        with self._regions_lock:
            if not self._open_blocks:
                self.release_free_regions()

    def _on_miss(self, size: int) -> int:
        address = self._try_everything(size)
        if not address:
            self._keep_refusal(size, sys._getframe().f_back)
        return address


def _after_fork_in_child() -> None:
    _regions_lock.release()
    for pool in _pools:
        pool._count_blocks(0)


os.register_at_fork(
    before=_regions_lock.acquire,
    after_in_parent=_regions_lock.release,
    after_in_child=_after_fork_in_child,
)

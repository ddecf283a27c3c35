"""What the pools under NumPy and CuPy share: the last resorts, and the refusal."""

import gc
import math
import re
import threading
from types import CodeType, FrameType, TracebackType
from typing import Self

from snugfit.pool.bfc import OutOfMemory, Pool
from snugfit.pool.sources import MemorySource
from snugfit.records.diagnosis import Diagnosis

_TOTALS = re.compile(r"^(?:Sum Total .*|Total bytes in pool.* bytes: \d+)", re.M)


class _LatestRefusal(threading.local):
    error: OutOfMemory | None = None
    size = 0
    instruction: tuple[CodeType, int] | None = None  # The one that asked.


_latest = _LatestRefusal()


class ArrayPool(Pool):
    """A pool that serves an array library inside a `with` block.

    refusal: the latest request that it refused.
    """

    def __init__(
        self, limit: int | str, growth: bool, source: MemorySource, name: str, record: bool
    ) -> None:
        super().__init__(
            limit, growth, source=source, name=name, collect_garbage=True, record=record
        )
        self.refusal: OutOfMemory | None = None

    @property
    def diagnosis(self) -> Diagnosis | None:
        """Why the latest refused request failed."""
        return self.refusal.diagnosis if self.refusal else None

    def __enter__(self) -> Self:
        self._install()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._uninstall()
        if error is not None:
            annotate(error)

    def _install(self) -> None:
        raise NotImplementedError

    def _uninstall(self) -> None:
        raise NotImplementedError

    def _reclaim(self) -> None:
        """TensorFlow pads a chunk by up to its own size, which a tight budget can't spare."""
        with self._regions_lock:
            self._trim_padding()

    def _try_everything(self, size: int) -> int:
        """An address for a request that found no hole, or 0."""
        if size > self.limit:
            return 0
        if address := self._attempt(size):
            return address
        self._reclaim()
        if address := self._attempt(size):
            return address
        gc.collect()  # Arrays in reference cycles count until they are collected.
        self._reclaim()
        return self._attempt(size)

    def _keep_refusal(self, size: int, caller: FrameType | None) -> OutOfMemory:
        """It is never raised, since its traceback would keep the caller's arrays alive."""
        self.refusal = _latest.error = self._refuse(size)
        _latest.size = size
        _latest.instruction = (caller.f_code, caller.f_lasti) if caller else None
        return self.refusal


def annotate(error: BaseException) -> None:
    """Puts the dump and the diagnosis on a MemoryError that this thread's latest refusal caused.

    NumPy makes the error itself, so the two are matched by their size and their instruction.
    """
    refusal, step = _latest.error, error.__traceback__
    if not refusal or not isinstance(error, MemoryError) or hasattr(error, "dump"):
        return
    shape, dtype = getattr(error, "shape", ()), getattr(error, "dtype", None)
    if dtype is not None and max(1, math.prod(shape) * dtype.itemsize) != _latest.size:
        return
    while step and (step.tb_frame.f_code, step.tb_lasti) != _latest.instruction:
        step = step.tb_next
    if step:
        attach(refusal, error)


def attach(refusal: OutOfMemory, error: MemoryError) -> None:
    """Makes a library's own error as telling as the pool's."""
    diagnosis = refusal.diagnosis
    vars(error).update(dump=refusal.dump, diagnosis=diagnosis)
    lines = [
        f"[snugfit] {diagnosis.summary}",
        *(f"  {number}. {fix.action}" for number, fix in enumerate(diagnosis.fixes, 1)),
        # From these, `snugfit explain` reaches the same verdict on a log with the traceback.
        f"  BFCAllocator dump for {diagnosis.pool.name}",
        f"  Ran out of memory trying to allocate {diagnosis.request.bytes}B.",
        *(f"  {line}" for line in _TOTALS.findall(refusal.dump)),
    ]
    error.add_note("\n".join(lines))

"""Memory that is in use where we can't see: by other libraries' kernels, and by collectives.

Such a buffer is brought to the device and exposed: it stays there, counts as written, and is no
source for a recomputation, until the use is over.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.buffers import Buffer
from snugfit.frameworks.torch.fitting.executor import Executor


class Use:
    def __init__(self, launcher: FrameType | None = None) -> None:
        self.launcher = launcher  # If given, the use lasts until that call returns.
        self.buffers: dict[Buffer, bool] = {}  # Whether each may be written.


class HiddenUses:
    def __init__(self, executor: Executor, lock: Any) -> None:
        self.executor, self.memory, self.lock = executor, executor.memory, lock
        self.by_thread: dict[int, Use] = {}
        self.collectives: deque[tuple[Any, Use]] = deque()
        executor.on_demand.wait_for_collectives = self._wait_for_collectives

    def add(self, use: Use, buffer: Buffer, is_written: bool = True) -> None:
        if buffer not in use.buffers:
            self.executor.bring(buffer, is_written)
            self.hold(use, [buffer], is_written)

    def hold(self, use: Use, buffers: Iterable[Buffer], is_written: bool) -> None:
        """For those that are on the device and ready."""
        for buffer in buffers:
            if buffer not in use.buffers:
                use.buffers[buffer] = is_written
                buffer.exposed += 1

    def end(self, use: Use) -> None:
        for buffer, is_written in use.buffers.items():
            buffer.exposed -= 1
            if is_written:
                buffer.version += 1
                buffer.recipe = ()
                self.memory.note_size(buffer)

    @contextmanager
    def during(self, use: Use) -> Iterator[None]:
        """Whatever this thread's operations touch or make meanwhile joins the use."""
        thread = threading.get_ident()
        with self.lock:
            outer = self.enclosing()
        self.by_thread[thread] = use
        try:
            yield
        finally:
            with self.lock:
                if outer:  # Its kernels may go on to use what the inner one made.
                    self.by_thread[thread] = outer
                    for buffer, is_written in use.buffers.items():
                        self.hold(outer, [buffer] if is_written else [], is_written)
                else:
                    del self.by_thread[thread]
                self.end(use)

    def enclosing(self) -> Use | None:
        """This thread's use, if it is still going on."""
        thread = threading.get_ident()
        use = self.by_thread.get(thread)
        if use and use.launcher and use.launcher not in _frames():
            self.end(self.by_thread.pop(thread))
            return None
        return use

    def launch(self) -> Use:
        """The use by the kernel that this thread is launching, or by a call that encloses it."""
        if use := self.enclosing():
            return use
        *_, outermost = (
            one for one in _frames() if module_of(one).startswith(private.LAUNCHES_KERNELS)
        )
        return self.by_thread.setdefault(threading.get_ident(), Use(outermost))

    def start_collective(self, use: Use, result: Any) -> None:
        """One that returns no work is queued on the current stream, like any kernel."""
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else private.unbox_work(boxed)
        if work is None:
            self.end(use)
        else:
            self.collectives.append((work, use))

    def reap_collectives(self) -> None:
        while self.collectives and self.collectives[0][0].is_completed():
            with self.executor.at_home():
                self._finish_collective()

    def _wait_for_collectives(self) -> bool:
        had_any = bool(self.collectives)
        while self.collectives:
            self._finish_collective()
        return had_any

    def _finish_collective(self) -> None:
        work, use = self.collectives.popleft()
        with _released(self.lock):  # A communication hook may run operations in another thread.
            work.wait()
        self.end(use)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back


@contextmanager
def _released(lock: Any) -> Iterator[None]:
    depth = 0
    with suppress(RuntimeError):
        while True:
            lock.release()
            depth += 1
    try:
        yield
    finally:
        for _ in range(depth):
            lock.acquire()

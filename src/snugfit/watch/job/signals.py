"""Gets each signal to the job exactly once.

The job shares our process group, which keeps the keyboard, Ctrl-Z and `fg` working. So Ctrl-C, or
a scheduler that signals every process, reaches it with no help, and a second copy would cut its
checkpoint short. A signal to us alone must be passed on. An idle witness in the same group tells
the two apart: it dies of the first kind only.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
FORWARDED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_WITNESS_SECONDS = 0.2


class Forwarder:
    def __init__(self) -> None:
        self.received: list[int] = []  # The latest few.
        self._queue: SimpleQueue[int | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._witness = _start_witness()
        self._handlers = {
            number: signal.signal(number, lambda number, _: self._receive(number))
            for number in filter(None, [*FORWARDED, getattr(signal, "SIGWINCH", None)])
            if signal.getsignal(number) != signal.SIG_IGN  # As under nohup: the job inherits it.
        }

    def is_witness(self, pid: int) -> bool:
        return self._witness is not None and self._witness.pid == pid

    def start(self, job: subprocess.Popen[bytes], resize: Callable[[], None]) -> None:
        thread = Thread(target=self._forward, args=(job, resize), daemon=True)
        thread.start()
        self._thread = thread

    def close(self) -> None:
        self._queue.put(None)
        if self._thread:
            self._thread.join()
        if self._witness:
            self._witness.kill()
            self._witness.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _receive(self, number: int) -> None:
        if number in FORWARDED:
            self.received = [*self.received[-8:], number]
        self._queue.put(number)

    def _forward(self, job: subprocess.Popen[bytes], resize: Callable[[], None]) -> None:
        if sys.platform == "win32":  # A console sends its events to every process on it.
            return
        for number in iter(self._queue.get, None):
            with suppress(OSError):
                if number == signal.SIGWINCH:
                    resize()  # The job may have asked its size too soon, so it is told again.
                elif self._reached_witness(number) and os.getpgid(job.pid) == os.getpgrp():
                    continue
                job.send_signal(number)

    def _reached_witness(self, number: int) -> bool:
        if self._witness is None:
            return False
        try:
            status = self._witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self._witness.communicate()
        self._witness = _start_witness()
        return status == -number


def die_of(name: str) -> None:
    """Ends this process as the job ended. A shell's loop stops for Ctrl-C only then."""
    if sys.platform != "win32" and (number := signal.Signals.__members__.get(name)):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the job's core file.
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _start_witness() -> subprocess.Popen[bytes] | None:
    command = ["/bin/sh", "-c", "ulimit -c 0; exec cat"]
    with suppress(OSError):
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
        )
    return None

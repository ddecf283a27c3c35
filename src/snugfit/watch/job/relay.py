"""Passes a job's output on, byte for byte, and lets a listener see it."""

import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

from snugfit.records.sizes import KIB, MIB

if sys.platform != "win32":
    import fcntl
    import termios

STDOUT, STDERR = 1, 2
_CHUNK = 256 * KIB
_QUIET_SECONDS = 0.5


class Relay:
    """A terminal stands in for a terminal, so that progress bars stay live; otherwise a pipe."""

    def __init__(self, target: int, listen: Callable[[bytes], None]) -> None:
        self._target = target
        self._listen = listen
        self._is_terminal = os.isatty(target) and sys.platform != "win32"
        self._source, self.inlet = _terminal_like(target) if self._is_terminal else _pipe()
        self._chunks = 0
        self._is_writing = False
        self._is_mid_line = False
        self.lost: OSError | None = None  # Why some output could not be written.
        self.resize()
        self._thread = Thread(target=self._pass_on, daemon=True)
        self._thread.start()

    def resize(self) -> None:
        if sys.platform != "win32" and self._is_terminal:
            with suppress(OSError, termios.error):
                termios.tcsetwinsize(self._source, termios.tcgetwinsize(self._target))

    def end_line(self) -> None:
        """So that our own words do not run on from a progress bar."""
        if self._is_mid_line:
            self._is_mid_line = False
            with suppress(OSError):
                os.write(self._target, b"\n")

    def drain(self) -> None:
        """Waits for a slow reader, but not for a stranger who keeps the inlet open."""
        seen = None
        while self._thread.is_alive() and (self._is_writing or seen != self._chunks):
            seen = self._chunks
            self._thread.join(_QUIET_SECONDS)

    def _pass_on(self) -> None:
        # A terminal ends with an error. When our reader leaves, closing tells the job so.
        with suppress(OSError):
            while chunk := os.read(self._source, _CHUNK):
                self._is_writing = True
                self._chunks += 1
                self._is_mid_line = not chunk.endswith(b"\n")
                with suppress(Exception):  # The output matters more than our record of it.
                    self._listen(chunk)
                self._write(memoryview(chunk))
                self._is_writing = False
        self._is_terminal = False
        os.close(self._source)

    def _write(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[os.write(self._target, rest) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except BrokenPipeError:
                raise
            except OSError as error:  # A full disk, or a terminal that hung up.
                self.lost = error
                return


def open_relays(listen: Callable[[bytes], None]) -> dict[int, Relay]:
    """Streams that lead to one place share a relay, which keeps their order."""
    errors = Relay(STDERR, listen)
    if sys.platform != "win32" and os.path.sameopenfile(STDOUT, STDERR):
        return {STDOUT: errors, STDERR: errors}
    return {STDOUT: Relay(STDOUT, listen), STDERR: errors}


def _pipe() -> tuple[int, int]:
    source, inlet = os.pipe()
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, MIB)
    return source, inlet


def _terminal_like(target: int) -> tuple[int, int]:
    assert sys.platform != "win32"
    source, inlet = os.openpty()
    modes = termios.tcgetattr(target)
    modes[1] &= ~termios.OPOST  # The real terminal turns \n into \r\n, and once is enough.
    termios.tcsetattr(inlet, termios.TCSANOW, modes)
    return source, inlet

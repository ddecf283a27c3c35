"""What is kept of a job's output: its start, its first trouble and its end."""

from collections import deque
from collections.abc import Iterator
from threading import Lock

from stringzilla import contains, count

from snugfit.logs.read import read_stream
from snugfit.records.errors import InputError
from snugfit.records.incident import Incident
from snugfit.records.sizes import KIB, MIB

_PAGE = 128 * KIB
_HEAD, _TROUBLE, _TAIL = MIB // 2, 12 * MIB, 8 * MIB  # In all, under the longest line that is read.
_ALARMS = (b"ut of memory", b"OOM when")
# A job may write binary data, for which the readers would refuse the text around it.
_NOT_TEXT = bytes([*range(8), *range(14, 27), *range(28, 32)])


class Transcript:
    """Both streams, in the order of arrival. Lines that are dropped still count."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._page = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_bytes = 0
        self._kept: list[bytes | int] = []  # A number stands for that many dropped lines.
        self._room = _HEAD
        self._alarmed = False

    def add(self, chunk: bytes) -> None:
        with self._lock:
            if self._page or len(chunk) < _PAGE // 2:
                self._page += chunk
                if len(self._page) < _PAGE:
                    return
                chunk, self._page = bytes(self._page), bytearray()
            self._tail.append(chunk)
            self._tail_bytes += len(chunk)
            while self._tail_bytes > _TAIL:
                self._retire(self._tail.popleft())

    def incidents(self) -> list[Incident]:
        try:
            return read_stream(self.blocks())
        except InputError:  # It printed nothing, or nothing like a log.
            return [Incident()]

    def blocks(self) -> Iterator[bytes]:
        with self._lock:
            parts = [*self._kept, *self._tail, bytes(self._page)]
        block = b""
        for part in parts:
            for piece in _blank(part) if isinstance(part, int) else [part]:
                block += piece.translate(None, _NOT_TEXT)
                if len(block) >= MIB // 2:
                    yield block
                    block = b""
        yield block

    def _retire(self, page: bytes) -> None:
        self._tail_bytes -= len(page)
        if not self._alarmed and any(contains(page, alarm) for alarm in _ALARMS):
            self._alarmed, self._room = True, _TROUBLE
        if self._room > 0:
            self._kept.append(page)
            self._room -= len(page)
        elif isinstance(dropped := self._kept[-1], int):
            self._kept[-1] = dropped + count(page, b"\n")
        else:
            self._kept.append(count(page, b"\n"))


def _blank(lines: int) -> Iterator[bytes]:
    return (b"\n" * min(MIB, lines - done) for done in range(0, lines, MIB))

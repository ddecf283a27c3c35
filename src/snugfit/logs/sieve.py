"""The parts of a long log that are worth reading: its two ends, and what surrounds a telltale."""

from collections.abc import Iterator
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick

from snugfit.records.sizes import KIB

_CONTEXT = 16 * KIB
_MOST_NOTICES = 100  # Warnings may come at every step, and the first few say it all.

_FAILURES = (
    *("ut of memory", "OOM when", "OOM ev", "oom-kill", "oom_kill", "OOMKill", "OUT_OF_MEM"),
    *("OutOfMem", "MemoryError", "EXHAUSTED", "xhausted", "bfc_allocator", " of size ", "Limit: "),
    *("ad alloc", "bad_alloc", "t allocate", "ailed to alloc", "Dst tensor", "_STATUS_", "Killed"),
    *("SIGKILL", "Traceback", "BufferAssign", "Peak buffers", "requested bytes", "CANCELLED"),
    *("convolution algorithm", "gpu_device", "cuInit", "memory limit"),
)
_NOTICES = ("not a failure", "exceeds 10%", "large alloc", "rematerialization")
_TELLTALES = BytesAhoCorasick([word.encode() for word in (*_NOTICES, *_FAILURES)])


class Excerpt(NamedTuple):
    first_line: int
    text: str


def excerpts(pieces: Iterator[bytes]) -> Iterator[Excerpt]:
    """The first and last pieces whole, so a log of up to 1 MiB loses nothing."""
    line, notices = 1, 0
    piece, start_matters = next(pieces, None), True
    is_first = True
    hits = _TELLTALES.find_matches_as_indexes(piece or b"")
    while piece is not None:
        following = next(pieces, None)
        next_hits = _TELLTALES.find_matches_as_indexes(following or b"")
        places = [0] if start_matters else []
        for telltale, place, _ in hits:
            notices += telltale < len(_NOTICES)
            if telltale >= len(_NOTICES) or notices <= _MOST_NOTICES:
                places.append(place)
        start_matters = bool(hits) and places[-1:] > [len(piece) - _CONTEXT]
        if next_hits and next_hits[0][1] < _CONTEXT and notices <= _MOST_NOTICES:
            places.append(len(piece))

        spans = [(0, len(piece))] if is_first or following is None else _spans(piece, places)
        counted = 0
        for start, stop in spans:
            line += piece.count(b"\n", counted, start)
            counted = start
            yield Excerpt(line, piece[start:stop].decode("utf-8-sig", "replace"))
        line += piece.count(b"\n", counted)
        piece, hits, is_first = following, next_hits, False


def _spans(piece: bytes, places: list[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for place in places:
        if spans and place + _CONTEXT // 2 <= spans[-1][1]:
            continue
        start = piece.rfind(b"\n", 0, max(0, place - _CONTEXT)) + 1
        stop = piece.find(b"\n", place + _CONTEXT) + 1 or len(piece)
        if spans and start <= spans[-1][1]:
            start = spans.pop()[0]
        spans.append((start, stop))
    return spans

"""The parts of a long log that are worth reading: its two ends, and what surrounds a telltale."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, MatchKind
from stringzilla import count

from snugfit.records.sizes import KIB

_CONTEXT = 16 * KIB
_END = 64 * KIB
_MANY_CHUNKS = 1000  # A piece with so many is taken whole, with no search.
_MOST_REPEATS = 50  # A warning or a caught error may come at every step. The first say it all.
_MOST_WORDINGS = 10_000

_DIGITS = b"0123456789abcdef"
# A dump's lines repeat, and all count. A chunk's has several of these, in case a wrap cuts one.
_IN_DUMP = re.compile(rb"Chunk|InUse|Free +at|Limit:|00 (?:of|next)|\d (?:next|by op) ")
_LINE_END = re.compile(rb"\r\n?|\n")
_FAILURES = (
    *("ut of memory", "OOM when", "OOM ev", "oom-kill", "oom_kill", "OOMKill", "OUT_OF_MEM"),
    *("OutOfMem", "MemoryError", "EXHAUSTED", "xhausted", "bfc_allocator", " of size ", "Limit: "),
    *("ad alloc", "bad_alloc", "t allocate", "ailed to alloc", "Dst tensor", "_STATUS_", "Killed"),
    *("SIGKILL", "Traceback", "BufferAssign", "Peak buffers", "requested bytes", "CANCELLED"),
    *("convolution algorithm", "gpu_device", "cuInit", "memory limit"),
)
_NOTICES = ("not a failure", "exceeds 10%", "large alloc", "rematerialization")
# Only this kind of matching uses the library's vector instructions, which are ten times faster.
_TELLTALES = BytesAhoCorasick(
    [word.encode() for word in (*_NOTICES, *_FAILURES)], matchkind=MatchKind.LeftmostFirst
)


class Excerpt(NamedTuple):
    first_line: int
    text: str


class _Piece(NamedTuple):
    content: bytes
    telltales: list[int]  # Their places.


def excerpts(pieces: Iterator[bytes]) -> Iterator[Excerpt]:
    """A log of one or two pieces comes whole."""
    marked = _mark(pieces)
    line = 1
    previous, piece, following = None, next(marked, None), next(marked, None)
    is_short = False
    while piece is not None:
        after = next(marked, None)
        content, places = piece
        is_short |= previous is None and after is None
        if previous is None or previous.telltales[-1:] > [len(previous.content) - _CONTEXT]:
            places = sorted([*places, *range(0, _CONTEXT if previous else _END, _CONTEXT)])
        if following is None or after is None:
            tail = _END - (len(following.content) if following else 0)
            places = sorted([*places, *range(len(content), len(content) - tail, -_CONTEXT)])
        if following and following.telltales and following.telltales[0] < _CONTEXT:
            places = [*places, len(content)]

        counted = 0
        for start, stop in [(0, len(content))] if is_short else _spans(content, places):
            line += content.count(b"\n", counted, start)
            counted = start
            yield Excerpt(line, content[start:stop].decode("utf-8-sig", "replace"))
        line += count(content, b"\n", counted)
        previous, piece, following = piece, following, after


def _mark(pieces: Iterator[bytes]) -> Iterator[_Piece]:
    seen: Counter[bytes] = Counter()
    for content in pieces:
        if count(content, b"InUse at ") > _MANY_CHUNKS:
            yield _Piece(content, [*range(0, len(content), _CONTEXT), len(content)])
            continue
        places = []
        for _, place, _ in _TELLTALES.find_matches_as_indexes(content):
            wording = content[place : place + 160].partition(b"\n")[0].translate(None, _DIGITS)[:80]
            seen[wording] += 1
            is_news = seen[wording] <= _MOST_REPEATS
            if is_news or _IN_DUMP.search(content, max(0, place - 40), place + 80):
                places.append(place)
        if len(seen) > _MOST_WORDINGS:
            seen.clear()
        yield _Piece(content, places)


def _spans(content: bytes, places: list[int]) -> list[tuple[int, int]]:
    """Whole lines around each place. A progress bar's redrawing counts as a line."""
    spans: list[tuple[int, int]] = []
    reach = -_CONTEXT
    for place in places:
        if place + _CONTEXT // 2 > reach:
            before, beyond = max(0, place - _CONTEXT), max(0, place + _CONTEXT)
            start = max(content.rfind(end, 0, before) for end in (b"\n", b"\r")) + 1
            found = _LINE_END.search(content, beyond)
            reach = found.end() if found else len(content)
            spans.append((spans.pop()[0] if spans and start <= spans[-1][1] else start, reach))
    return spans

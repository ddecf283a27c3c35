"""Carries a loop's growth on through the iterations that are skipped.

Memory grows in two ways. Tensors pile up, as when losses are summed with their graphs. Or each
iteration replaces a tensor by a larger one, as a KV cache does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from snugfit.frameworks.allocations import Allocations
from snugfit.records.sizes import round_up

_REGULAR, IRREGULAR = 3, 12  # The iterations that it takes to be sure.
_GRANULARITY = 512  # Each of many small tensors takes at least a chunk.


class Mark(NamedTuple):
    """The moment between two iterations."""

    iteration: int  # The next one's number.
    blocks: int
    live_bytes: int
    live_blocks: int
    cost: int


def rises(marks: Sequence[Mark]) -> list[int]:
    return [after.live_bytes - before.live_bytes for before, after in zip(marks, marks[1:])]


def bytes_per_iteration(marks: Sequence[Mark]) -> float | None:
    """How fast the loop grows, or None where it is too early to tell."""
    levels = [mark.live_bytes for mark in marks]
    if levels[-1] in levels[:-1]:
        return 0.0
    steps = rises(marks)
    is_rising = len(steps) >= _REGULAR and 0 < steps[-2] <= steps[-1]
    if is_rising and steps[-1] in _continuations(*steps[-3:-1]):
        return steps[-1] / (marks[-1].iteration - marks[-2].iteration)
    if len(steps) < IRREGULAR:
        return None
    half = len(levels) // 2
    if marks[-1].live_blocks <= marks[half].live_blocks and min(steps) < 0:
        return 0.0  # Nothing piles up, and the batches only differ in size.
    kept = min(levels[-half:]) - min(levels[:half]), max(levels[-half:]) - max(levels[:half])
    return max(0, min(kept)) / (marks[-half].iteration - marks[0].iteration)


def _continuations(earlier: int, later: int) -> tuple[int, int]:
    """The next rise, where memory grows in a line, or in a parabola as attention does."""
    return later, 2 * later - earlier


def growing_line(log: Allocations, marks: Sequence[Mark]) -> str | None:
    """The line whose tensors have grown the most."""
    by_line: Counter[str | None] = Counter()
    last, before = (range(marks[n - 1].blocks, marks[n].blocks) for n in (-1, -2))
    for block in filter(log.live.__contains__, before):
        by_line[log.lines[block]] += log.sizes[block]
    for old, new in zip(before, last) if len(before) == len(last) else ():
        by_line[log.lines[new]] += (log.sizes[new] - log.sizes[old]) * (new in log.live)
    return max(by_line, key=by_line.__getitem__, default=None)


def pile_up(log: Allocations, marks: Sequence[Mark], skipped: int) -> set[int]:
    """Adds what the skipped iterations would have kept. Returns the sizes of those tensors."""
    # The first iteration may have made what lasts, and the latest what the next one frees.
    start, stop = marks[1], marks[-2 if len(marks) > IRREGULAR else max(2, len(marks) // 2)]
    kept = [block for block in range(start.blocks, stop.blocks) if block in log.live]
    copies = skipped / (stop.iteration - start.iteration)
    for block in kept:
        log.add_like(block, int(round_up(log.sizes[block], _GRANULARITY) * copies))
    return {log.sizes[block] for block in kept}


def enlarge(
    log: Allocations, before: Sequence[Mark], after: Sequence[Mark], run: int, skipped: int
) -> dict[int, int]:
    """Gives the tensors of the iterations after a skip the sizes that they would have had.

    `run` counts the iterations that were run from the end of `before` to the start of `after`.
    Returns the extra bytes for a later tensor that has the size of one that was enlarged.
    """
    oldest, older, old = (log.sizes[a.blocks : b.blocks] for a, b in zip(before[-4:], before[-3:]))
    if len(older) != len(old):
        return {}
    extras = {}
    for place, size in enumerate(old):
        if (slope := size - older[place]) <= 0:
            continue
        bend = max(0, slope - (older[place] - oldest[place])) if len(oldest) == len(old) else 0
        for steps, (start, stop) in enumerate(zip(after, after[1:]), run + 1):
            block, far = start.blocks + place, steps + skipped
            # Its size may follow the loop's variable, and then it is right already.
            if block < stop.blocks and log.sizes[block] == _ahead(size, slope, bend, steps):
                extra = extras[log.sizes[block]] = _ahead(size, slope, bend, far) - log.sizes[block]
                log.enlarge(block, extra)
    return extras


def gathered(log: Allocations, marks: Sequence[Mark]) -> list[int]:
    """The blocks that a loop has kept, or that have outgrown those of its first iteration."""
    first = set(log.sizes[marks[0].blocks : marks[1].blocks])
    since = range(marks[0].blocks, len(log.sizes))
    return [block for block in since if block in log.live or log.sizes[block] not in first]


def _ahead(size: int, slope: int, bend: int, steps: int) -> int:
    return size + slope * steps + bend * steps * (steps + 1) // 2

"""What the peak is made of, and how it comes about."""

import re
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from snugfit.records.heap import STATE, Kind, Owner
from snugfit.records.plan import Call
from snugfit.records.timeline import Timeline, peak_positions
from snugfit.sizing.requirement import Requirement

_MOST_NAMED = 20
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+\b")
_UNKNOWN = Owner(Kind.OTHER, "")


class Breakdown(NamedTuple):
    by_kind: dict[Kind, int]
    by_layer: dict[str, int]
    by_line: dict[str, int]


def calls(requirement: Requirement) -> list[Call]:
    """The worst first. What is made before a call counts toward it."""
    found, start = [], 0
    for call, stop in requirement.job.calls:
        found.append(replace(call, peak_bytes=max(requirement.levels[start:stop], default=0)))
        start = stop
    return sorted(found, key=lambda call: -call.peak_bytes)


def at_peak(requirement: Requirement, counted_peak: int) -> Breakdown:
    """What the framework counts beyond the bytes asked for is padding, and goes under "other"."""
    trace, lines = requirement.job.orders[0], requirement.job.lines
    events = trace.events[
        : requirement.levels.index(requirement.peak) + 1 if requirement.levels else 0
    ]
    by_kind: Counter[Kind] = Counter({Kind.OTHER: counted_peak - requirement.peak})
    by_layer: Counter[str] = Counter()
    by_line: Counter[str] = Counter()
    for block in {event for event in events if event >= 0} - {~e for e in events if e < 0}:
        size, owner = trace.sizes[block], trace.owners[block] or _UNKNOWN
        by_kind[owner.kind] += size
        by_layer[owner.name or "other"] += size
        if lines and (line := lines[block]):
            by_line[line] += size
    largest = (dict(counts.most_common(_MOST_NAMED)) for counts in (_merged(by_layer), by_line))
    return Breakdown(dict((+by_kind).most_common()), *largest)


def _merged(by_layer: Counter[str]) -> Counter[str]:
    """A layer of repeated blocks is summed, as `layers.*.mlp`, unless one holds most of it."""
    patterns = {name: _BLOCK_NUMBER.sub("*", name) for name in by_layer}
    totals: Counter[str] = Counter()
    for name, size in by_layer.items():
        totals[patterns[name]] += size
    uneven = {patterns[n] for n, size in by_layer.items() if 2 * size > totals[patterns[n]]}
    merged = Counter({pattern: n for pattern, n in totals.items() if pattern not in uneven})
    return merged + Counter({name: n for name, n in by_layer.items() if patterns[name] in uneven})


def model_state(requirement: Requirement) -> Counter[str]:
    """The weights, gradients and optimizer state by layer, at the moment when they take most."""
    trace = requirement.job.orders[0]
    changes = [
        (owner.name, trace.sizes[event] if event >= 0 else -trace.sizes[~event])
        for event in trace.events
        if (owner := trace.owners[max(event, ~event)]) and owner.kind in STATE
    ]
    levels = list(accumulate((size for _, size in changes), initial=0))
    by_layer: Counter[str] = Counter()
    for layer, size in changes[: levels.index(max(levels))]:
        by_layer[layer] += size
    return by_layer


def timeline(requirement: Requirement, limit: int | None) -> Timeline:
    trace, positions = requirement.job.orders[0], peak_positions(requirement.levels)
    held = dict.fromkeys(Kind, 0)
    rows, start = [], 0
    for position in positions:
        for event in trace.events[start : position + 1]:
            block = max(event, ~event)
            size = trace.sizes[block]
            held[(trace.owners[block] or _UNKNOWN).kind] += size if event >= 0 else -size
        rows.append(tuple(held.values()))
        start = position + 1
    series = zip(Kind, zip(*rows, strict=True), strict=False)
    return Timeline(
        tuple(positions), {k: v for k, v in series if any(v)}, stacked=True, limit=limit
    )

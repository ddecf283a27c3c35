"""Chunks grouped by the size of the tensor in them.

A chunk that was handed over unsplit is up to twice its tensor, which hides that it is one more
copy. The bins say how many bytes were really asked for, and so how much padding to look for.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from snugfit.records.heap import BIN_COUNT, GRANULARITY, Bin, Heap, SizeGroup
from snugfit.records.sizes import MIB, round_up

_LAST_BIN = GRANULARITY << (BIN_COUNT - 1)
_MOST_GROUPS = 400  # The smaller ones hold next to nothing.


@dataclass(frozen=True)
class Family:
    size: int  # Of one tensor, rounded up to 256.
    copies: int
    held: int  # With padding.
    line: int | None
    chunk_sizes: tuple[int, ...]
    exact: bool = True  # False where `size` is only known to within the bins' rounding.


def families(heap: Heap, request: int | None) -> list[Family]:
    """Largest holding first."""
    rounded = round_up(request or 0, GRANULARITY)
    groups = sorted(heap.groups, key=lambda group: -group.size * group.copies)[:_MOST_GROUPS]
    by_bin: defaultdict[int, list[SizeGroup]] = defaultdict(list)
    for group in groups:
        by_bin[min(_LAST_BIN, 1 << max(0, group.size.bit_length() - 1))].append(group)
    bins = {one.floor: one for one in heap.bins}
    listed = sum(group.size * group.copies for group in groups)
    if 2 * listed <= sum(one.in_use_bytes for one in heap.bins):
        return _from_bins(heap.bins, rounded)

    popularity = Counter({group.size: group.copies for group in groups})
    popularity[rounded] += 1 << 30
    found = [
        family
        for floor, members in by_bin.items()
        for family in _without_padding(members, bins.get(floor), popularity, rounded)
    ]
    merged: list[Family] = []
    for family in sorted(found, key=lambda one: (not one.exact, -one.copies)):
        tolerance = 0 if family.exact else 0.008
        for place, known in enumerate(merged):
            if math.isclose(known.size, family.size, rel_tol=tolerance):
                merged[place] = replace(
                    known,
                    copies=known.copies + family.copies,
                    held=known.held + family.held,
                    chunk_sizes=known.chunk_sizes + family.chunk_sizes,
                )
                break
        else:
            merged.append(family)
    return sorted(merged, key=lambda family: -family.held)


def _without_padding(
    groups: list[SizeGroup], totals: Bin | None, popularity: Counter[int], request: int
) -> list[Family]:
    found = [Family(g.size, g.copies, g.size * g.copies, g.line, (g.size,)) for g in groups]
    if totals is None or totals.floor < MIB // 8:  # There, rounding alone looks like padding.
        return found
    slack = totals.in_use_bytes * 0.006
    padding = totals.in_use_bytes - totals.requested_bytes
    common = [size for size, _ in popularity.most_common(12)]
    doubtful = []
    for place, family in sorted(enumerate(found), key=lambda item: (item[1].copies, -item[1].size)):
        bases = (
            base
            for base in common
            if base < family.size < 2 * base
            and popularity[base] > popularity[family.size]
            and (family.size - base) * family.copies <= padding + slack
        )
        if padding > slack and (base := next(bases, None)):
            padding -= (family.size - base) * family.copies
            found[place] = replace(family, size=base)
        elif family.copies == 1 or family.size.bit_count() == 1:  # As a whole region would be.
            doubtful.append(place)
    mean = totals.requested_bytes // max(1, totals.chunks_in_use)
    sizes = [group.size for group in groups]
    if padding > 2 * slack and mean <= min(sizes) * 1.006 and max(sizes) < 2 * mean:
        known = [n for n in (request, *popularity) if math.isclose(n, mean, rel_tol=0.006)]
        return [replace(one, size=(*known, mean)[0], exact=bool(known)) for one in found]

    if padding > 4 * slack and doubtful:
        held = sum(found[place].held for place in doubtful)
        for place in doubtful:
            size = int(found[place].size * max(0.5, 1 - padding / held))
            found[place] = replace(found[place], size=size, exact=False)
    return found


def _from_bins(bins: tuple[Bin, ...], request: int) -> list[Family]:
    """With no sizes listed, each bin stands for chunks of its mean size."""
    found = []
    for one in bins:
        if one.chunks_in_use and one.requested_bytes:
            mean = max(1, one.requested_bytes // one.chunks_in_use)
            same = math.isclose(mean, request, rel_tol=0.006)
            size = request if same else mean
            found.append(Family(size, one.chunks_in_use, one.in_use_bytes, one.line, (), same))
    return sorted(found, key=lambda family: -family.held)

"""A pool written out in the words of TensorFlow 2.15."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from snugfit.pool.core import END_OF_REGION
from snugfit.pool.regions import Stats
from snugfit.records.heap import BIN_COUNT, GRANULARITY
from snugfit.records.sizes import round_up

_CELLS = 100

Slot = tuple[int, int, bool, int, int]  # Address, size, in use, requested, the next one's handle.


@dataclass(frozen=True)
class Dump:
    name: str
    slots: list[Slot]
    regions: dict[int, int]
    stats: Stats
    growth_target: int

    def text(self, request: int | None) -> str:
        return "".join(f"{line}\n" for line in self._lines(request))

    def _lines(self, request: int | None) -> Iterator[str]:
        rounded = round_up(request or 0, GRANULARITY)
        if request:
            yield (
                f"Allocator ({self.name}) ran out of memory trying to allocate "
                f"{readable(request)} (rounded to {rounded})requested by op "
            )
            yield "Current allocation summary follows."
        yield f"BFCAllocator dump for {self.name}"
        yield from self._bins()
        if request:
            yield from self._holes_in_bin(rounded)
        yield from self._chunks()
        yield from self._totals()
        yield self._occupancy()

    def _bins(self) -> Iterator[str]:
        bins: list[list[Slot]] = [[] for _ in range(BIN_COUNT)]
        for slot in self.slots:
            bins[_bin_of(slot[1])].append(slot)
        for number, slots in enumerate(bins):
            used = [slot for slot in slots if slot[2]]
            yield (
                f"Bin ({256 << number}): \tTotal Chunks: {len(slots)}, Chunks in use: {len(used)}. "
                f"{readable(sum(slot[1] for slot in slots))} allocated for chunks. "
                f"{readable(sum(slot[1] for slot in used))} in use in bin. "
                f"{readable(sum(slot[3] for slot in used))} client-requested in use in bin."
            )

    def _holes_in_bin(self, rounded: int) -> Iterator[str]:
        number = _bin_of(rounded)
        yield f"Bin for {readable(rounded)} was {readable(256 << number)}, Chunk State: "
        holes = [
            (size, place)
            for place, (_, size, in_use, _, _) in enumerate(self.slots)
            if not in_use and _bin_of(size) == number
        ]
        for _, place in sorted(holes):
            line = _describe(self.slots[place])
            if self.slots[place][0] not in self.regions:
                line += f", prev: {_describe(self.slots[place - 1])}"
            if self.slots[place][4] != END_OF_REGION:
                line += f", next: {_describe(self.slots[place + 1])}"
            yield line

    def _chunks(self) -> Iterator[str]:
        for address, size, in_use, _, following in self.slots:
            if address in self.regions:
                yield f"Next region of size {self.regions[address]}"
            yield f"{'InUse' if in_use else 'Free '} at {address:x} of size {size} next {following}"

    def _totals(self) -> Iterator[str]:
        stats = self.stats
        sizes = Counter(size for _, size, in_use, _, _ in self.slots if in_use)
        in_use = sum(size * copies for size, copies in sizes.items())
        yield "     Summary of in-use Chunks by size: "
        for size, copies in sorted(sizes.items()):
            yield f"{copies} Chunks of size {size} totalling {readable(size * copies)}"
        yield f"Sum Total of in-use chunks: {readable(in_use)}"
        yield (
            f"Total bytes in pool: {stats.pool_bytes} memory_limit_: {stats.limit_bytes} "
            f"available bytes: {stats.limit_bytes - stats.pool_bytes} "
            f"curr_region_allocation_bytes_: {self.growth_target}"
        )
        yield "Stats: "
        for label, value in {
            "Limit:": stats.limit_bytes,
            "InUse:": in_use,
            "MaxInUse:": stats.peak_bytes,
            "NumAllocs:": stats.allocations,
            "MaxAllocSize:": stats.largest_allocation_bytes,
            "Reserved:": 0,
            "PeakReserved:": 0,
            "LargestFreeBlock:": 0,  # 2.15 never fills these three in.
        }.items():
            yield f"{label:<18}{value:>20}"
        yield ""

    def _occupancy(self) -> str:
        total = self.stats.pool_bytes
        if not total:
            return "<allocator contains no memory>"
        cells = ["_"] * _CELLS

        def paint(start: int, end: int, mark: str) -> None:
            first, last = start * _CELLS // total, (end - 1) * _CELLS // total
            cells[first : last + 1] = mark * (last + 1 - first)

        offset = 0
        for _, size, in_use, requested, _ in self.slots:
            if in_use:
                if size > requested:
                    paint(offset + requested, offset + size, "x")
                paint(offset, offset + requested, "*")
            offset += size
        return "".join(cells)


def readable(size: int) -> str:
    """TensorFlow's HumanReadableNumBytes, which drops remainders on the way up."""
    if size < 1024:
        return f"{size}B"
    unit = 0
    while size >= 1024 * 1024 and unit < 5:
        size //= 1024
        unit += 1
    return f"{size / 1024:.{2 if unit else 1}f}{'KMGTPE'[unit]}iB"


def _bin_of(size: int) -> int:
    return min(BIN_COUNT - 1, (size // 256).bit_length() - 1)


def _describe(slot: Slot) -> str:
    _, size, in_use, requested, _ = slot
    return (
        f"  Size: {readable(size)} | Requested Size: {readable(requested)} "
        f"| in_use: {int(in_use)} | bin_num: {-1 if in_use else _bin_of(size)}"
    )

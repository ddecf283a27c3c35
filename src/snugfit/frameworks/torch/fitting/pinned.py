"""Page-locked host memory, cut from a few slabs.

PyTorch's own allocator rounds each request up to a power of two, which can double the RAM needed.
"""

from __future__ import annotations

import mmap
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit.records.sizes import GIB, MIB, round_up

_ALIGNMENT = 512
_RAM_SHARE = 0.9  # The rest is for data loaders and the like.
_PAGE_COUNTS = Path("/proc/self/statm")
_SMALLEST_SLAB, _USUAL_SLAB = 16 * MIB, 2 * GIB


class Block(NamedTuple):
    slab: int
    start: int
    size: int
    bytes: Any  # A tensor.
    address: int  # Where a kernel finds it, or 0 if it can't.


class PinnedMemory:
    def __init__(self, ram: float) -> None:
        """`ram` is for the whole process."""
        self._ram = self.capacity = ram
        self.reserved = self.used = self.peak = 0
        self._slabs: list[tuple[Any, int]] = []  # Each with its address, as a block has.
        self._holes: list[tuple[int, int, int]] = []  # A slab, a start and an end.
        self._freed: dict[int, list[Block]] = defaultdict(list)  # Steps repeat their sizes.

    def allocate(self, size: int) -> Block | None:
        freed = self._freed.get(size)
        block = freed.pop() if freed else self._cut(size)
        if block is None:
            self._merge_freed()
            block = self._cut(size) or (self._cut(size) if self._grow(size) else None)
        if block:
            self.used += size
            self.peak = max(self.peak, self.used)
        return block

    def free(self, block: Block) -> None:
        self.used -= block.size
        self._freed[block.size].append(block)

    def _cut(self, size: int) -> Block | None:
        fitting = [hole for hole in self._holes if hole[2] - hole[1] >= size]
        if not fitting:
            return None
        hole = slab, start, end = min(fitting, key=lambda hole: hole[2] - hole[1])
        self._holes.remove(hole)
        if (rest := start + round_up(size, _ALIGNMENT)) < end:
            self._holes.append((slab, rest, end))
        memory, address = self._slabs[slab]
        return Block(slab, start, size, memory[start : start + size], address and address + start)

    def _merge_freed(self) -> None:
        holes = self._holes + [
            (block.slab, block.start, block.start + round_up(block.size, _ALIGNMENT))
            for blocks in self._freed.values()
            for block in blocks
        ]
        self._freed.clear()
        self._holes = []
        for slab, start, end in sorted(holes):
            if self._holes and self._holes[-1][::2] == (slab, start):
                start = self._holes.pop()[1]
            self._holes.append((slab, start, end))

    def review_capacity(self) -> None:
        """The job's own use changes, as when it moves a model off the host."""
        with suppress(OSError):
            resident, shared = map(int, _PAGE_COUNTS.read_text().split()[1:3])
            own = (resident - shared) * mmap.PAGESIZE  # Pinned pages count as shared.
            self.capacity = max(self.reserved, _RAM_SHARE * self._ram - own)

    def _grow(self, size: int) -> bool:
        self.review_capacity()
        wanted = max(size, _SMALLEST_SLAB, min(self.reserved // 4, _USUAL_SLAB))
        slab = 1 << (wanted - 1).bit_length()
        while slab >= size and self.reserved + slab > self.capacity:
            slab //= 2
        if slab < max(size, _ALIGNMENT):
            return False
        try:
            memory = torch.empty(slab, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._slabs.append((memory, memory.data_ptr()))
        except RuntimeError:  # The system pins no more. Copies then block, but are still right.
            self._slabs.append((torch.empty(slab, dtype=torch.uint8, device="cpu"), 0))
        self._holes.append((len(self._slabs) - 1, 0, slab))
        self.reserved += slab
        return True

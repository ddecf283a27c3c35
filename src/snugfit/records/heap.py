"""What a pool held at one moment."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.records.text_enum import TextEnum

GRANULARITY = 256  # Of the BFC allocator's chunks, and the floor of its first bin.
BIN_COUNT = 21


class Kind(TextEnum):
    """What a tensor is for."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"  # Of weights. Those of activations count as activations.
    OPTIMIZER = "optimizer"  # Slots, and the weight-sized temporaries of an update.
    ACTIVATIONS = "activations"
    DATA = "data"  # A whole data set. One batch of inputs counts as activations.
    WORKSPACE = "workspace"
    OTHER = "other"


STATE = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER)  # The model's, whatever the batch.


class Owner(NamedTuple):
    """The tensor in a chunk, where the source knows it."""

    kind: Kind
    name: str  # A layer, an operation or a source line.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


class Chunk(NamedTuple):
    """The bytes [address, address + size), in use or free."""

    address: int
    size: int
    in_use: bool
    requested: int | None = None
    owner: Owner | None = None


class Region(NamedTuple):
    """One piece of memory that the pool took from the system. Chunks never span two."""

    address: int
    size: int


class SizeGroup(NamedTuple):
    """All chunks in use that have one size."""

    size: int
    copies: int
    line: int | None = None
    owner: Owner | None = None


class Bin(NamedTuple):
    """Totals for the chunks from `floor` bytes up to twice that; the last bin has no ceiling."""

    floor: int
    chunks: int
    chunks_in_use: int
    total_bytes: int
    in_use_bytes: int
    requested_bytes: int
    line: int | None = None


@dataclass(frozen=True)
class Heap:
    """Three views of a pool, from fine to coarse. A paste may hold any of them."""

    chunks: tuple[Chunk, ...] = ()  # In address order.
    regions: tuple[Region, ...] = ()
    groups: tuple[SizeGroup, ...] = ()
    bins: tuple[Bin, ...] = ()
    complete: bool = True  # False where `chunks` leaves some out.


def regions_of(chunks: Iterable[Chunk]) -> tuple[Region, ...]:
    """The unbroken runs of chunks, for a source that names no regions."""
    runs: list[list[int]] = []
    for chunk in chunks:
        if not runs or runs[-1][1] != chunk.address:
            runs.append([chunk.address, chunk.address])
        runs[-1][1] += chunk.size
    return tuple(Region(start, end - start) for start, end in runs)

"""A job's allocations and frees, in order."""

from collections.abc import Sequence
from dataclasses import dataclass

from snugfit.records.heap import Owner


@dataclass(frozen=True)
class Trace:
    """Blocks are numbered from 0 in the order that they are allocated."""

    sizes: Sequence[int]  # The bytes asked for, by block.
    events: Sequence[int]  # `block` allocates it, and `~block` frees it.
    owners: Sequence[Owner | None] = ()  # By block, or empty where none is known.

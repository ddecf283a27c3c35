"""What the scheduler is given, and what it answers. Tensors and operations are list indices."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Operation(NamedTuple):
    reads: tuple[int, ...]
    makes: tuple[int, ...]  # New memory only. A view is the tensor that it looks into.
    seconds: float
    can_replay: bool = True  # Whether a second run gives the same bits and has no other effect.
    writes: tuple[int, ...] = ()  # Changed in place. These are among `reads` too.
    workspace: int = 0


@dataclass(frozen=True)
class Step:
    """A tensor that no operation makes, such as a weight, is there before the step and after it.

    Any other is freed after its last use. `held_until` overrides both: it gives the last operation
    that a tensor lives through, or `len(operations)` for one that outlives the step.
    """

    sizes: Sequence[int]  # A tensor of size 0 is taken to be always at hand.
    operations: Sequence[Operation]  # In the order in which they run.
    held_until: Mapping[int, int] = field(default_factory=dict)
    fixed: Collection[int] = frozenset()  # These stay on the device.
    # Whether a tensor that outlives the step may be left for a later one to recompute.
    may_end_dropped: bool = False


class Host(NamedTuple):
    """Memory to offload to, over a link that copies both ways at once while the device works."""

    bytes_per_second: float
    capacity: float = float("inf")


class Kind(Enum):
    OFFLOAD = "start copying the tensor to the host"
    RELEASE = "wait for that copy, if there is one, and free the tensor on the device"
    FETCH = "allocate the tensor and start copying it back; its next user waits for that"
    DROP = "free the tensor, and keep `sources` alive until it is recomputed or dies"
    RECOMPUTE = "run `operations` again, keeping only the tensor; `sources` are on the device"


class Action(NamedTuple):
    kind: Kind
    tensor: int
    operations: tuple[int, ...] = ()
    sources: tuple[int, ...] = ()  # What `operations` read and don't make themselves.


@dataclass(frozen=True)
class Schedule:
    """The step ends with the same tensors on the host as it began with, so it can repeat."""

    before: Mapping[int, Sequence[Action]]  # By operation; `len(operations)` is the step's end.
    starts_on_host: frozenset[int]
    peak_bytes: int
    stock_peak_bytes: int
    seconds: float  # Modelled, with the waits for copies.
    stock_seconds: float
    recomputed_seconds: float = 0.0
    offloaded_bytes: int = 0
    fetched_bytes: int = 0
    host_bytes: int = 0

    @property
    def slowdown(self) -> float:
        return self.seconds / self.stock_seconds if self.stock_seconds else 1.0

"""The two interfaces that serve both verbs: `plan` prices remedies, and `fit` applies them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from snugfit.records.diagnosis import Cause
from snugfit.records.plan import Call
from snugfit.records.trace import Allocator, Trace


@dataclass(frozen=True)
class Remedy:
    """A change that may lower a job's memory."""

    name: str  # In the field's words, such as "activation checkpointing".
    code: str  # The line or flag that a user would write for it.
    changes_results: bool
    # The remedy is on within the context that this gives. What it takes is up to the framework.
    # It goes between processes, so it is a module's function, or a `partial` of one.
    turn_on: Callable[..., AbstractContextManager[Any]] = field(compare=False, repr=False)
    slowdown: float = 0.0  # Roughly, as a share of a step's time. It only ranks remedies.
    setting: str = ""  # Two remedies that change the same setting don't combine.
    # For gradient accumulation. A job offers one for each size, and the planner picks among them.
    micro_batch: int | None = None
    is_automatic: bool = False  # Whether it is what `snugfit fit` would do, with no edit.
    frees_models: bool = False  # Whether it only lets go of earlier models.


class Place(NamedTuple):
    """Which of a job's ranks and cards a trace is of."""

    rank: int = 0
    ranks: int = 1
    card: int = 0
    peaks: Mapping[int, int] = {}  # Of this process, by card.
    sends: bool = False  # Whether it has messages for single ranks, as a pipeline's stage has.


class Fitted(NamedTuple):
    """What `snugfit fit` would cost."""

    slowdown: float  # A step's modelled time, over what it takes on a card that is large enough.
    host_bytes: int
    changes_results: bool  # Whether an operation has to run by rows, and may round otherwise.


@dataclass(frozen=True)
class JobTrace:
    """All that a job allocates on its fullest card, from its start to its end."""

    # In each order of operations that was tried, a typical one first. Only TensorFlow's varies.
    orders: Sequence[Trace] = field(repr=False)
    calls: Sequence[tuple[Call, int]]  # In order, each with the event at which it has ended.
    framework: str  # Whose rule gives the pool's limit: "pytorch", "tensorflow" or "jax".
    method: str  # How it was followed, as a line for the user.
    allocator: Allocator
    dialect: str | None = None  # As in an `Incident`, so that fixes are in the job's own terms.
    simulated: bool = False
    install_hint: str | None = None  # Where a CPU-only build stood in for CUDA: how to get CUDA's.
    margin_bytes: int = 0  # The safety margin, for memory that the trace does not show.
    outside_bytes: int = 0  # What the card loses to NCCL and to other ranks, outside the pool.
    place: Place = Place()
    error: float = 0.0  # How far off it may be either way, as a share.
    modelled_bytes: int = 0  # How far off the model of cuDNN's workspaces may be, either way.
    uncounted_bytes: int = 0  # The most that tensors whose sizes depend on data would add.
    memory_fraction: float | None = None  # Of the card, where the job caps its own pool.
    memory_limit: int | None = None  # Likewise, in bytes.
    # By block of the first order: the line of the user's code that asked for it, where known.
    lines: Sequence[str | None] = field(default=(), repr=False)
    growing: str | None = None  # What grows as the job goes on, as a sentence.
    growth_cause: Cause = Cause.LEAK
    stopped: str | None = None  # Why the job was not followed to its end.
    unfaithful: str | None = None  # Why the trace can't stand for the card, so there is no verdict.
    caveats: tuple[str, ...] = ()
    fitted: Fitted | None = None


class Job(Protocol):
    def batch_size(self) -> int | None:
        """On each card, in the call that needs the most."""

    def remedies(self) -> Sequence[Remedy]:
        """Those that are worth trying on this job."""

    def with_batch(self, size: int) -> Remedy:
        """The remedy that puts `size` in place of that batch size."""

    def trace(self, remedies: Sequence[Remedy] = ()) -> JobTrace | None:
        """The whole job with these on, or None where it does not allow them."""

"""The remedies that rewrite a traced graph. Each stands for one of the rewrite's options."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from snugfit.records.job import Remedy

_MICRO_BATCH_SLOWDOWN = 0.035  # For each. Smaller kernels make less use of a card.


@dataclass(frozen=True)
class Options:
    is_ordered: bool = False  # Every other rewrite fixes the order too.
    offloads_idle: bool = False
    state_on_host: float = 0.0  # The share of the optimizer's state.
    blocked_from: int | None = None  # The bytes of the smallest weight to update in blocks.
    temporaries: int | None = None  # The budget for them.
    micro_batches: int = 0  # How many.
    without_xla: bool = False

    @property
    def rewrites(self) -> bool:
        return replace(self, offloads_idle=False) != Options()


def _setting(_subject: Any = None, **_changes: Any) -> AbstractContextManager[None]:
    return nullcontext()


def _remedy(name: str, slowdown: float = 0.0, **changes: Any) -> Remedy:
    return Remedy(
        name, "snugfit fit", False, partial(_setting, **changes), slowdown, is_automatic=True
    )


def rewrites_graph(remedy: Remedy) -> bool:
    return getattr(remedy.turn_on, "func", None) is _setting


def options_of(chosen: Sequence[Remedy]) -> Options:
    changes = (getattr(remedy.turn_on, "keywords", {}) for remedy in chosen)
    return Options(**{name: value for one in changes for name, value in one.items()})


FIXED_ORDER = _remedy("operations run in an order that frees memory early", is_ordered=True)
OFFLOAD_IDLE = _remedy(
    "variables that the step does not use are offloaded to host memory", offloads_idle=True
)


def blocked_updates(smallest: int) -> Remedy:
    return _remedy(
        "the largest weights are updated a block of rows at a time", blocked_from=smallest
    )


def checkpointing(temporaries: int, slowdown: float = 0.0, offloads: bool = False) -> Remedy:
    how = (
        "recomputed or offloaded to host memory" if offloads else "recomputed in the backward pass"
    )
    return _remedy(
        f"activation checkpointing: activations are {how}", slowdown, temporaries=temporaries
    )


def micro_batches(count: int, rows: int, trains: bool) -> Remedy:
    size = -(-rows // count)
    name = (
        "gradient accumulation: " * trains + f"the step's operations run on micro-batches of {size}"
    )
    return _remedy(name, _MICRO_BATCH_SLOWDOWN * count, micro_batches=count)


def state_on_host(share: float) -> Remedy:
    """Its slowdown only ranks it. The step works out what the copies cost."""
    name = "optimizer state is offloaded to host memory, and passes through the card in blocks"
    return replace(_remedy(name, share, state_on_host=share), setting="optimizer")


def without_xla(draws: bool) -> Remedy:
    effect = ", so dropout draws other masks from the same distribution" if draws else ""
    remedy = _remedy(f"the step runs as a graph, without XLA{effect}", 0.5, without_xla=True)
    return replace(remedy, changes_results=draws)

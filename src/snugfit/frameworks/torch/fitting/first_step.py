"""Refuses a job after its first backward pass, if its steps can't fit once the optimizer starts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import messages
from snugfit.frameworks.torch.fitting.plans import Recording
from snugfit.frameworks.torch.fitting.steps import Steps
from snugfit.sizing.schedule import Operation, Step, schedule, smallest_budget

_TWO_SLOTS = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Rprop")
_ONE_SLOT = ("Adagrad", "ASGD", "RMSprop")
_OPTIONAL_SLOTS = ("momentum", "amsgrad", "centered")
_TRIFLE = 0.02  # Of the card and the host together.
_TEMPORARIES = 2  # Of a weight's size, in its update.


def check_first_step(steps: Steps, optimizers: Iterable[Any]) -> None:
    memory, budget, host = steps.memory, steps.budget, steps.host()
    state = [size for optimizer in optimizers for size in _state_to_come(optimizer, memory.device)]
    space = budget.pool + (host.capacity if host else 0)
    if not steps.trace or steps.has_gaps or steps.alive_peak + sum(state) <= 0.8 * space:
        return
    if host and sum(state) <= max(memory.host.capacity - memory.host.peak, _TRIFLE * space):
        return  # The card has just held the step, which the scheduler may be too cautious to do.
    memory.bury()
    limit = int(min(budget.limit, budget.pool))
    step = _with_state(Recording(steps.trace, memory, budget, limit).step, state, host is None)
    if schedule(step, budget.pool, steps.host(share=1)) is None:
        smallest = smallest_budget(step, host)
        if smallest > budget.pool:
            raise messages.too_large(smallest / budget.share, steps)


def _state_to_come(optimizer: Any, device: Any) -> list[int]:
    """Other libraries' optimizers count as having none, so that no job is refused on a guess."""
    name = type(optimizer).__name__
    if getattr(torch.optim, name, None) is not type(optimizer):
        return []
    sizes = []
    for group in optimizer.param_groups:
        slots = 2 * (name in _TWO_SLOTS) + (name in _ONE_SLOT)
        slots += sum(bool(group.get(option)) for option in _OPTIONAL_SLOTS)
        for weight in group["params"]:
            if (
                weight.grad is not None
                and weight.device == device
                and not optimizer.state.get(weight)
            ):
                local = weight.to_local() if hasattr(weight, "to_local") else weight
                sizes += [local.numel() * local.element_size()] * slots
    return sizes


def _with_state(step: Step, state: list[int], counts_temporaries: bool) -> Step:
    count = len(step.operations)
    workspace = _TEMPORARIES * max(state, default=0) * counts_temporaries
    return replace(
        step,
        sizes=[*step.sizes, *state],
        operations=[*step.operations, Operation((), (), 0.0, False, (), workspace)],
        held_until={one: end + (end == count) for one, end in step.held_until.items()},
    )

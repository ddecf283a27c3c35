"""What the fitter tells the user."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from snugfit.records.errors import DoesNotFit
from snugfit.records.sizes import MIB, format_size
from snugfit.sizing.schedule import Schedule

if TYPE_CHECKING:
    from snugfit.frameworks.torch.fitting.steps import Steps

_TO_SPARE = _NOTICEABLE = 1.05
COMPILE = "torch.compile is off under `fit`. The job runs eagerly, and has eager mode's results."
NO_GPU = "PyTorch sees no GPU here. Give --device cpu to keep its tensors in RAM within a budget."
NOT_MAIN_THREAD = "PyTorch runs unchanged, since a thread other than the main one imported it."
NEVER_ON_CARD = (
    "The job ran unchanged: it never used the GPU. Give --device cpu to fit its tensors in RAM."
)
OTHER_ALGORITHM = (
    "cuDNN's usual workspace for a convolution is too large for the card. It takes another "
    "algorithm, so the result may differ by rounding."
)
GRAPH = (
    "A CUDA graph needs its tensors at fixed addresses, and the job's tensors don't all fit on the "
    "card. Turn CUDA graphs off."
)


class OutOfRoom(DoesNotFit, torch.OutOfMemoryError):  # type: ignore[misc]
    """A job that catches PyTorch's error, to try a smaller batch, catches this too."""


@dataclass
class Outcome:
    """What has been done so far. Times are modelled from the card's rates."""

    schedule: Schedule | None = None  # Of the latest training step, or else of the latest step.
    is_training: bool = False
    by_rows: list[str] = field(default_factory=list)  # The names of operators.
    changes_results: bool = False
    peak_bytes: int = 0  # Of the tensors on the device.
    host_bytes: int = 0  # The most RAM that offloaded tensors have taken.


class Reporter:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.outcome = Outcome()
        self.steps: Steps | None = None
        self._say = say
        self._said: set[object] = set()
        self._slowdowns: dict[bool, float] = {}  # The last that was given, for training or not.

    def say(self, message: str, topic: object = None, any_rank: bool = False) -> None:
        """Once for each topic. Of a machine's ranks, which do much the same, the first speaks."""
        may_speak = any_rank or os.environ.get("LOCAL_RANK", "0") in ("0", "-1")
        if may_speak and (topic or message) not in self._said:
            self._said.add(topic or message)
            self._say(message)

    def scheduled(self, schedule: Schedule, is_training: bool) -> None:
        assert self.steps
        outcome = self.outcome
        if is_training or not outcome.is_training:
            outcome.schedule, outcome.is_training = schedule, is_training
        # The first training step also makes the optimizer's state, so it is not typical.
        if schedule.before and (not is_training or self.steps.backward_passes > 1):
            self._describe(schedule, is_training)

    def _describe(self, schedule: Schedule, is_training: bool) -> None:
        assert self.steps
        budget, memory = self.steps.budget, self.steps.memory
        lines = [
            f"A {'training step' if is_training else 'step'} would hold "
            f"{format_size(schedule.stock_peak_bytes)} of tensors. It now holds "
            f"{format_size(schedule.peak_bytes)}, of the {format_size(budget.pool)} there is:"
        ]
        if schedule.recomputed_seconds:
            share = schedule.recomputed_seconds / schedule.stock_seconds
            added = f"{share:.0%}" if share >= 0.01 else "under 1%"
            lines.append(f"  - activations are recomputed, which adds {added} to its work")
        if schedule.fetched_bytes:
            host_bytes = max(memory.host.peak, min(schedule.host_bytes, memory.host.capacity))
            lines.append(
                f"  - tensors are offloaded to {format_size(host_bytes)} of host RAM, and each "
                f"step fetches {format_size(schedule.fetched_bytes)}"
            )
        exactness = (
            "" if self.outcome.changes_results else " The results are the same, bit for bit."
        )
        lines.append(f"Expect it to take {schedule.slowdown:.2f}x as long (modelled).{exactness}")
        told = self._slowdowns.setdefault(is_training, schedule.slowdown)
        self.say("\n".join(lines), ("step", is_training))
        if schedule.slowdown > _NOTICEABLE * told:
            self._slowdowns[is_training] = schedule.slowdown
            self.say(f"The schedule has changed. Now expect {schedule.slowdown:.2f}x (modelled).")

    def ran_by_rows(self, name: str, is_exact: bool) -> None:
        self.outcome.by_rows += [name] * (name not in self.outcome.by_rows)
        effect = "to the same bits" if is_exact else "so its result may differ by rounding"
        tell = self.say if is_exact else self.may_round
        tell(f"One call of {name} is too large for the card. It runs by rows, {effect}.")

    def left_on_host(self, name: str, size: int) -> None:
        message = (
            f"One call of {name} is too large for the card, so a tensor of {format_size(size)} "
            "stays in host RAM. Kernels reach it slowly, which no time given here includes."
        )
        self.say(message, "on host")

    def may_round(self, why: str) -> None:
        self.outcome.changes_results = True
        self.say(why, any_rank=True)

    def has_another_formula(self, what: str) -> None:
        self.may_round(f"Under `fit`, PyTorch finds {what} in a way that may differ by rounding.")

    def saw_another_card(self, own: Any) -> None:
        self.say(f"This process uses several cards, and only its tensors on {own} are fitted.")

    def finish(self) -> None:
        if not self.steps:
            return
        budget, memory = self.steps.budget, self.steps.memory
        totals, schedule = memory.totals, self.outcome.schedule
        self.outcome.peak_bytes, self.outcome.host_bytes = budget.peak, memory.host.peak
        peak, pool = format_size(budget.peak), format_size(budget.pool)
        if schedule and schedule.before:
            self._describe(schedule, self.outcome.is_training)
        elif totals.offloaded or totals.dropped:
            self.say(
                f"To keep within {pool}, {format_size(totals.offloaded)} was offloaded to host RAM "
                f"and {format_size(totals.recomputed)} was recomputed, in all."
            )
        elif 0 < budget.peak <= budget.pool and not (self._said or hasattr(sys, "last_value")):
            self.say(f"The job ran unchanged: its tensors peaked at {peak}, of {pool}.")
        if budget.peak > budget.pool and not memory.transfers:
            self.say(f"The job's tensors went over the budget of {pool}, to {peak}.")


def budget_option(size: float) -> str:
    return f"--memory {int(size * _TO_SPARE) // MIB + 1}MiB"


def too_large(smallest: float, steps: Steps) -> OutOfRoom:
    pool, steps.is_refused = format_size(steps.budget.pool), True
    if steps.memory.transfers:
        host = format_size(steps.memory.host.capacity)
        where = f"{pool} on the card and the {host} of host RAM that is free"
        other = "more RAM"
    else:
        where, other = f"{pool}, even with its activations recomputed", "a smaller batch or model"
    return OutOfRoom(
        f"A training step does not fit in {where}. No weight has been changed.\n"
        f"The smallest budget that would do is about {format_size(smallest)} "
        f"({budget_option(smallest)}). Otherwise it needs {other}."
    )


def no_room(name: str | None, refusal: str, steps: Steps) -> OutOfRoom:
    """Its first words are those by which libraries know that memory ran out."""
    memory, budget = steps.memory, steps.budget
    steps.is_refused = True
    asked = re.search(r"Tried to allocate ([\d.]+ \w+)", refusal)
    operation = "A tensor in use" if name in (None, "record_stream") else f"One call of {name}"
    lines = [
        f"CUDA out of memory. {operation} does not fit in {format_size(budget.pool)}"
        + (f": it was refused {asked[1]}" if asked else "")
        + ", and nothing more can leave the card."
    ]
    kept: Counter[str] = Counter()
    for buffer in memory.present:
        if buffer.kept_by:
            kept[buffer.kept_by] += buffer.size
    lines += [
        f"  - {format_size(size)} must stay there, for {reason}"
        for reason, size in kept.most_common(3)
        if size > budget.pool / 100
    ]
    if memory.host.used + budget.largest > 0.8 * memory.host.capacity:
        lines.append(
            f"Host RAM is full too, with {format_size(memory.host.used)} offloaded. The job needs "
            "more RAM or a larger budget, and `snugfit plan` shows how much."
        )
    else:
        lines.append("It needs a larger budget, or a smaller batch.")
    return OutOfRoom("\n".join(lines))

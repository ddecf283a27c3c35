"""Choosing the cheapest remedies that bring a step under the budget, by planning each."""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from snugfit.fit import room
from snugfit.fit.blocks import BlockedKernel, blockable_layers
from snugfit.fit.remedies import Remedies
from snugfit.fit.safety import Safety, Splitting, examine
from snugfit.plan.keras_jobs import live, private, steps
from snugfit.plan.keras_jobs.steps import Verb
from snugfit.plan.ledger import Calling, Hold, Stage, play
from snugfit.plan.planner import Capture
from snugfit.plan.sizing import Sizing
from snugfit.plan.target import Target
from snugfit.plan.xla import CompiledStep
from snugfit.records.plan import Call

_KERNEL_SHARE = 0.04  # Of the budget. A smaller kernel's temporaries are not worth a loop.
_FIRST_PARTS, _MOST_PARTS = 8, 512
_WORTHWHILE = 0.95  # Of the peak before the parts were halved.


def gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


class Choice(NamedTuple):
    remedies: Remedies
    sizing: Sizing
    fits: bool


@dataclass
class Chooser:
    model: Any
    verb: Verb
    batch: Any  # A real one, of one replica.
    target: Target
    allowed: Collection[str] = ()
    may_leave_room: bool = False  # Only before the optimizer's slots are made.
    hindrances: list[str] = field(default_factory=list)  # Why a remedy could not be used.
    _captures: dict[Remedies, Capture | None] = field(default_factory=dict)

    @cached_property
    def stock(self) -> Sizing:
        # Pricing an option copies the chooser, and the copy shares these traces.
        capture = self._captures.get(Remedies()) or self._capture(Remedies(), any_batch=True)
        self._captures[Remedies()] = capture
        return self._size(capture)

    def choose(self, budget: int) -> Choice:
        """The first that fits. Where none does, the smallest."""
        tried = [Choice(Remedies(), self.stock, self.stock.fits(budget))]
        if tried[0].fits:
            return tried[0]
        for remedies in self._candidates(budget):
            for choice in self._layouts(remedies, budget):
                if choice.fits:
                    return choice
                tried.append(choice)
        least = min(choice.sizing.peak for choice in tried)
        close = [choice for choice in tried if choice.sizing.peak <= 1.02 * least]
        return min(close, key=lambda choice: choice.sizing.required())

    def _layouts(self, remedies: Remedies, budget: int) -> Iterator[Choice]:
        if not (capture := self._try(remedies)):
            return
        sizing = self._size(capture)
        yield Choice(remedies, sizing, sizing.fits(budget))
        if self.may_leave_room and sizing.allocator.policy == "bfc" and sizing.peak < budget:
            batch_bytes = sum(spec.size for spec in steps.specs(self._specs))
            for hole in room.sizes_to_try(self._holds, sizing.peak, batch_bytes):
                roomy = self._size(capture, hole)
                yield Choice(replace(remedies, room=hole), roomy, roomy.fits(budget))

    def _candidates(self, budget: int) -> Iterator[Remedies]:
        """Blocks cost no time, summed parts little, and a second forward pass about a third."""
        safety, kernels = self._safety(budget), self._kernels(budget)
        if kernels and self._try(Remedies(kernels=kernels)) is None:
            kernels = ()
        for is_mixed in (False, True) if "mixed-precision" in self.allowed else (False,):
            base = Remedies(splitting=safety.splitting, kernels=kernels, is_mixed=is_mixed)
            yield from [base] if kernels or is_mixed else []
            is_summed = safety.splitting is Splitting.SUMMED
            smallest = None
            if is_summed:
                for base_in_parts in self._splits(base, budget):
                    yield base_in_parts
                    smallest = base_in_parts.part_size
            if self.verb == "train" and safety.may_recompute:
                yield from (replace(base, pieces=pieces) for pieces in self._pieces)
            if safety.splitting is Splitting.FORWARD:
                yield from self._splits(replace(base, kernels=()), budget)
            if smallest and safety.may_recompute and self.verb == "train":
                yield replace(base, part_size=smallest, pieces=self._pieces[0])
            if (
                safety.splitting is Splitting.UNSAFE
                and "batch-statistics" in self.allowed
                and private.has_stock_step(self.model)
            ):
                yield from self._splits(replace(base, splitting=Splitting.SUMMED), budget)

    def _splits(self, base: Remedies, budget: int) -> Iterator[Remedies]:
        """From the size that the stock step's plan suggests, and smaller while that helps."""
        rows = steps.batch_size(self._specs)
        # The stock step's plan has the temporaries that blocks do away with.
        relief = 2 * sum(4 * math.prod(kernel.weight.shape) for kernel in base.kernels)
        suggested = self.stock.largest_batch(rows, budget + relief)
        # Each part is planned, so very many are tried only once fewer have helped.
        most, before = min(rows // 2, max(suggested, -(-rows // _FIRST_PARTS))), math.inf
        while most * _MOST_PARTS >= rows:
            size = next((n for n in range(most, most * 2 // 3, -1) if rows % n == 0), most)
            yield (split := replace(base, part_size=size))
            if not (capture := self._try(split)):
                return
            peak = max(play([*self._holds, capture.calling]).trace().levels())
            if peak > _WORTHWHILE * before:
                return
            most, before = size // 2, peak

    @cached_property
    def _holds(self) -> list[Hold]:
        return live.held_variables(self.model, copies=1)

    @cached_property
    def _pieces(self) -> list[int]:
        layers = len(steps.layers_of(self.model))
        root = max(2, round(layers**0.5))
        return list(
            dict.fromkeys(min(max(2, n), layers) for n in (root, 2 * root, root // 2, layers))
        )

    @cached_property
    def _specs(self) -> Any:
        return steps.describe(self.batch)

    def _safety(self, budget: int) -> Safety:
        rows = steps.batch_size(self._specs)
        if rows < 2:
            return Safety(Splitting.UNSAFE)
        most_rows = 2 * self.stock.largest_batch(rows, budget)
        safety = examine(self.model, self.batch, self.verb == "train", most_rows or 4)
        if safety.why_not:
            self.hindrances.append(f"The batch can't be split: {safety.why_not}.")
        return safety

    def _kernels(self, budget: int) -> tuple[BlockedKernel, ...]:
        if self.verb != "train" or not private.has_stock_step(self.model):
            return ()
        layers = blockable_layers(self.model, int(_KERNEL_SHARE * min(budget, self.stock.peak)))
        return tuple(
            BlockedKernel(layer, private.updating_optimizer(self.model)) for layer in layers
        )

    def _try(self, remedies: Remedies) -> Capture | None:
        key = remedies if remedies.part_size else replace(remedies, splitting=Splitting.SUMMED)
        if key not in self._captures:
            try:
                self._captures[key] = self._capture(remedies, any_batch=False)
            except Exception as error:  # Whatever the model does that this remedy can't follow.
                if os.environ.get("SNUGFIT_DEBUG"):
                    raise
                self._captures[key] = None
                why = gist(error)
                self.hindrances.append(f"Tried in vain: {'; '.join(remedies.describe())} ({why})")
        return self._captures[key]

    def _capture(self, remedies: Remedies, any_batch: bool) -> Capture:
        tracer = steps.tracer()
        with remedies.on(self.model, self.verb == "train"):
            traced = tracer.trace(self.model, self.verb, self._specs, self.target, any_batch)
        if isinstance(traced.stage, CompiledStep):
            traced.stage.let_go()
        call = Calling(Call(self.verb, None, steps.batch_size(self._specs)), (traced.stage,))
        return Capture(call, tracer.FRAMEWORK, "", traced.doubts, traced.is_rough, traced.unseen)

    def _size(self, capture: Capture, hole: int | None = None) -> Sizing:
        holds = self._holds
        stages: list[Stage] = [*(room.planned(holds, hole) if hole else holds), capture.calling]
        target = replace(self.target, in_one_piece=True)
        return capture.size(stages, target)

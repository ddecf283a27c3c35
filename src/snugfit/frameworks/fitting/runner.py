"""Plans a step, runs it under its remedies, and repeats it if memory runs out all the same."""

from __future__ import annotations

import gc
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from snugfit.frameworks.fitting import messages, what_if
from snugfit.frameworks.fitting.budget import Budget
from snugfit.frameworks.fitting.choose import Choice, Fitted, Remedies, Step, choose, least
from snugfit.frameworks.fitting.requirement import Requirement
from snugfit.records.errors import DoesNotFit, InputError, SnugfitError
from snugfit.records.garbage import collecting_later
from snugfit.records.sizes import format_size as size

Shapes = Sequence[Sequence[int]]
_TIGHTENING = 0.75  # Of the temporaries, each time that memory runs out in spite of the plan.
_MOST_RETRIES = 4
_TRIAL_SHARE = 0.95  # Of the limit.
_HEADROOM = 0.6  # Of the space for temporaries, once batches have been seen to keep growing.
_PLANS_BEFORE_HEADROOM = 2
_OUT_OF_MEMORY = re.compile(
    "OOM when allocating|[Oo]ut of memory|Failed to allocate|failed to allocate memory"
    "|Dst tensor is not initialized"  # A copy to the card found no space.
    "|Failed to call (Then|Do)Rnn(Forward|Backward)"  # cuDNN got no space for its reserve.
    "|(?s:(Autotuning failed|determine best cudnn|No algorithm worked).*RESOURCE_EXHAUSTED)"
)


def is_out_of_memory(error: Exception) -> bool:
    """By its text, since these come as errors of several types."""
    is_frameworks = type(error).__module__.startswith(("tensorflow", "jax"))
    return is_frameworks and bool(_OUT_OF_MEMORY.search(str(error)))


@dataclass
class Plan:
    shapes: Shapes
    remedies: Remedies
    run: Fitted
    lasting: int  # What the pool holds between steps.
    needed: int
    refusal: str | None = None  # For one that is tried though it may not fit.

    def covers(self, shapes: Shapes, limit: int) -> bool:
        """Temporaries are taken to grow with the square of the inputs, as attention's do."""
        if [len(shape) for shape in shapes] != [len(shape) for shape in self.shapes]:
            return False
        growths = (
            math.prod(max(1.0, after / max(before, 1)) for after, before in zip(new, old))
            for new, old in zip(shapes, self.shapes)
        )
        growth = max(growths, default=1.0)
        return growth == 1 or self.lasting + (self.needed - self.lasting) * growth**2 <= limit


class Runner:
    def __init__(
        self,
        budget: Budget,
        name: str,
        planning: Callable[..., AbstractContextManager[Step]],
        unchanged: Callable[..., Any],
    ) -> None:
        """Both functions take a step's arguments."""
        self.budget, self.name = budget, name
        self._planning, self._unchanged = planning, unchanged
        self._plans: list[Plan] = []
        self._ceiling: int | None = None
        self._can_plan = True

    def __call__(self, shapes: Shapes, *arguments: Any) -> Any:
        for _ in range(_MOST_RETRIES):
            if (plan := self._plan_for(shapes, arguments)) is None:
                return self._unchanged(*arguments)
            undo = plan.run.snapshot(*arguments)
            try:
                return plan.run(*arguments)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # The failed step's tensors go with its traceback.
            is_undone, self.budget.has_run_out = undo(), True
            if plan.refusal:
                raise DoesNotFit(plan.refusal)
            if not is_undone:
                raise SnugfitError(messages.PART_APPLIED)
            self.budget.say(
                "Memory ran out. That step is undone, to repeat it under a tighter plan."
            )
            self._ceiling = plan.lasting + int(_TIGHTENING * (plan.needed - plan.lasting))
            self._plans = [self._plan(shapes, arguments, failed=plan)]
        raise DoesNotFit(f"Memory ran out {_MOST_RETRIES} times, under ever tighter plans.")

    def _plan_for(self, shapes: Shapes, arguments: Sequence[Any]) -> Plan | None:
        """A step that can't be followed may fit all the same, or fail with its own error."""
        if not self._can_plan:
            return None
        for plan in self._plans:
            if plan.covers(shapes, self._ceiling or self.budget.limit):
                return plan
        try:
            self._plans.append(self._plan(shapes, arguments))
        except Exception as error:
            if isinstance(error, (DoesNotFit, InputError)) or os.environ.get("SNUGFIT_DEBUG"):
                raise
            self._can_plan = False
            self.budget.say(
                f"{self.name} can't be planned, so it runs unchanged: {messages.gist(error)}"
            )
            return None
        return self._plans[-1]

    def _plan(self, shapes: Shapes, arguments: Sequence[Any], failed: Plan | None = None) -> Plan:
        with collecting_later(), self._planning(*arguments) as step:
            limit = self._ceiling or self.budget.limit
            choice = choose(step, limit)
            lasting = choice.requirement.levels[-1]
            if choice.fits and choice.remedies and len(self._plans) >= _PLANS_BEFORE_HEADROOM:
                roomier = choose(step, lasting + int(_HEADROOM * (limit - lasting)))
                choice = roomier if roomier.fits else choice
            needed = choice.requirement.required(limit)
            refusal = None
            if failed and not choice.fits and needed >= failed.needed:
                contents = messages.contents(choice.requirement)
                raise DoesNotFit(f"Memory ran out, and there is no remedy left to try. {contents}")
            if not choice.fits and needed > self.budget.limit:
                refusal = messages.refusal(step, choice, self.budget.limit)
                if failed or not self._is_worth_trying(step, choice):
                    raise DoesNotFit(refusal)
            self._announce(step, choice, needed)
            what_if.note_cost(choice.remedies)
            run = step.build(choice.remedies, needed)
        return Plan(shapes, choice.remedies, run, lasting, needed, refusal)

    def _is_worth_trying(self, step: Step, choice: Choice) -> bool:
        """The real pool is the better judge of fragmentation, and an evaluation risks nothing."""
        is_close = least(choice.requirement) < _TRIAL_SHARE * self.budget.limit
        return self.budget.is_the_whole_pool and (is_close or not step.trains)

    def _announce(self, step: Step, choice: Choice, needed: int) -> None:
        budget, lines = self.budget, [remedy.name for remedy in choice.remedies]
        lines += [note for saved, note in budget.notes if lines or needed + saved > budget.limit]
        budget.notes.clear()
        fits = f"{step.name} needs about {size(needed)} of the {size(budget.limit)} that it may use"
        if needed > budget.limit:
            lines.append(
                f"that is over {size(budget.limit)} by an estimate that may be high, so it is tried"
            )
        if choice.remedies and (stock := step.trace()):
            before = size(Requirement(stock).required())
            heading = f"{step.name} would need about {before}. It now needs {size(needed)}:"
        elif lines:
            heading = f"{fits}:"
        else:
            if step.trains and not self._plans:
                budget.say(f"{fits}, so it runs unchanged.")
            return
        if all(plan.remedies != choice.remedies for plan in self._plans):
            budget.say("\n".join([heading, *(f"  - {line}" for line in dict.fromkeys(lines))]))

"""Cuts the job's operations into steps, and schedules each kind of step from its last run.

A step starts at the first use of a weight after a backward pass, or, with no gradients, when a
weight comes round again. Its kind is its sequence of operators, whatever the shapes.

Once the plans have settled, the calls that they don't replay are run with no record of their
operands. Such a step has gaps, and can't be scheduled from.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.on_demand import OnDemand
from snugfit.frameworks.torch.fitting.operators import Operator
from snugfit.frameworks.torch.fitting.plans import Follower, Plan, Recording, Trace
from snugfit.sizing.schedule import Host, Schedule, schedule, smallest_budget

LONGEST_STEP = 200_000  # In operations. A job that shows no steps is cut here.
_MOST_PLANS = 12
_EAGER_PLANS = 4  # After these, a kind of step must come twice to be scheduled.
_GROWTH = 1.02  # A step that overflows its schedule is scheduled again if it has grown by this.
_MORE_PATIENT = 16  # After a step with gaps was needed, settling takes this many times as long.
_HOST_SHARE = 0.85  # The rest is lost between the pinned blocks.
_FIRST_USES = frozenset(("t", "embedding", "convolution", "_to_copy", "mm", "addmm"))


class Steps:
    def __init__(self, on_demand: OnDemand, scheduled: Callable[[Schedule, bool], None]) -> None:
        self.on_demand, self.memory, self.budget = on_demand, on_demand.memory, on_demand.budget
        self.trace: Trace = []
        self.follower = Follower(self.memory, self.budget, self.trace)
        self.plan: Plan | None = None
        self.alive_peak = 0  # What the step would hold if nothing had left the device.
        self.brief: dict[int, Operator] = {}  # The calls that need no record, by position.
        self.is_starting = self.has_gaps = self._is_settled = False
        self._acted = -1  # The last position whose actions have been carried out.
        self._calm_steps, self._steps_to_settle = 0, 1
        self.is_refused = False  # Whether this step has ended in an error of ours.
        self.backward_passes = self._rounds = 0
        self._has_slept = False  # Whether the record lacks the start of this step.
        self._scheduled = scheduled
        self.on_end: Callable[[Steps], None] | None = None
        self._plans: dict[tuple[Operator, ...], Plan] = {}
        self._last: Plan | None = None
        self._seen: set[int] = set()
        self._weights: set[tuple[int, Operator]] = set()
        self._awaits_forward, self._is_training = True, False

    def starts_step(self, weight: Any, operator: Operator) -> bool:
        if private.graph_task() != -1 or operator.name == "detach":
            return False
        if torch.is_grad_enabled():
            if self._awaits_forward:
                self._awaits_forward = False
                self._weights.clear()
                self._rounds = 0
                return True
            if weight.requires_grad or self.backward_passes:
                return False
        if operator.name not in _FIRST_USES:
            return False
        use = id(weight), operator
        has_come_round = use in self._weights
        if has_come_round:
            self._weights.clear()
            self._rounds += 1
        self._weights.add(use)
        return has_come_round

    def stop(self) -> None:
        """Nothing leaves the device from now on."""
        self._plans.clear()
        self.is_starting, self.budget.limit = False, float("inf")
        self._follow(None)

    def after_backward(self) -> None:
        self.backward_passes += 1
        self._awaits_forward = True
        self._is_training = not self._has_slept

    def end_step(self, is_last: bool = False) -> None:
        memory, on_demand, plan = self.memory, self.on_demand, self.plan
        if plan and not is_last and len(plan.operators) == len(self.trace):
            self.follower.act(plan, plan.before.get(len(self.trace), ()))
        memory.settle_all()
        memory.bury()
        if self.on_end:
            self.on_end(self)
        # The first round without gradients includes whatever led up to it.
        is_whole = self._is_training or (self._rounds > 1 and not (self._has_slept or is_last))
        self.is_refused = False
        self.budget.review(on_demand.refusals > 0, plan.schedule.seconds if plan else 0)
        is_over = self.alive_peak > self.budget.limit or memory.absent
        if is_whole and is_over and self.trace and self.budget.limit < float("inf"):
            self._learn()
        for position, (_, makes) in enumerate(self.trace):
            for index, buffer in enumerate(makes):
                if buffer.died is None:  # Its recipe would keep every earlier step's calls alive.
                    buffer.recipe, buffer.origin = (), (position, index)
                    self.follower.carried[buffer.origin] = buffer
        is_roomy = self.budget.limit == float("inf") and not (memory.absent or memory.host.used)
        self._has_slept = self.budget.is_idle = is_whole and is_roomy and self.budget.can_idle
        self.trace.clear()
        on_demand.evictions = on_demand.refusals = self.alive_peak = 0
        self._is_training, self.is_starting = False, bool(self._plans)
        # Eviction on demand needs the records, unless it can offload.
        can_offload = memory.host.peak < memory.host.capacity / 2
        self._is_settled = can_offload and self._calm_steps >= self._steps_to_settle
        self.has_gaps, self._acted = False, -1
        self._follow(None)

    def follow_plan(self, operator: Operator) -> None:
        """Before each call."""
        plan, position = self.plan, len(self.trace)
        if not plan or position >= len(plan.operators) or plan.operators[position] is not operator:
            plan = self._choose_plan(operator)
        if plan and position != self._acted and (actions := plan.before.get(position)):
            self._acted = position
            self.follower.act(plan, actions)

    def _choose_plan(self, operator: Operator) -> Plan | None:
        """At a step's start, or where it departs from its plan: one that agrees with it so far."""
        operators = (*(call.operator for call, _ in self.trace), operator)
        expected = [self._last.next] if self._last and self._last.next else []
        candidates = (*expected, *reversed(self._plans.values()))
        self._follow(
            next((p for p in candidates if p.operators[: len(operators)] == operators), None)
        )
        if self.plan and self.is_starting:
            self.follower.begin(self.plan)
        self.is_starting = False
        return self.plan

    def _follow(self, plan: Plan | None) -> None:
        self.plan, self.budget.is_scheduled = plan, plan is not None
        self.budget.reset_ceiling()
        is_first_to_train = not self.backward_passes and torch.is_grad_enabled()
        self.brief = plan.brief if plan and self._is_settled and not is_first_to_train else {}

    def _learn(self) -> None:
        operators = tuple([call.operator for call, _ in self.trace])
        plan = self._plans.pop(operators, None)
        if plan is None:
            is_due = len(self._seen) < _EAGER_PLANS or hash(operators) in self._seen
            self._seen.add(hash(operators))
        else:
            has_grown = self.on_demand.evictions and self.alive_peak > plan.alive_peak * _GROWTH
            is_due = bool(has_grown) or plan.limit != self.budget.limit
        self._calm_steps = 0 if is_due else self._calm_steps + 1
        if is_due and self.has_gaps:
            self._steps_to_settle *= _MORE_PATIENT
        elif is_due:
            plan = self._schedule(operators)
        if plan:
            self._plans[operators] = plan
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        if self._last:
            self._last.next = plan
        self._last = plan

    def host(self, share: float = _HOST_SHARE) -> Host | None:
        capacity = self.memory.host.capacity * share
        return Host(self.budget.rates.link_bytes, capacity) if self.memory.transfers else None

    def _schedule(self, operators: tuple[Operator, ...]) -> Plan:
        limit, host = int(self.budget.limit), self.host()
        recording = Recording(self.trace, self.memory, self.budget, limit)
        step = recording.step
        found = schedule(step, limit, host)
        if host and not found:  # The step has run. What the host can't take is evicted on demand.
            found = schedule(step, limit, host := self.host(share=1)) or schedule(
                step, limit, host := self.host(share=2)
            )
        found = found or schedule(step, smallest_budget(step, host), host)
        assert found
        plan = Plan(recording, found, operators)
        plan.limit, plan.alive_peak = self.budget.limit, self.alive_peak
        self._scheduled(found, self._is_training)
        return plan

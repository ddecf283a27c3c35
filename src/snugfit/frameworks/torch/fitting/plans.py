"""Turns a recorded step into the scheduler's terms, and carries its answer out on later steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import costs
from snugfit.frameworks.torch.fitting.budget import Budget
from snugfit.frameworks.torch.fitting.buffers import DROPPED, OFFLOADED, Buffer, Call
from snugfit.frameworks.torch.fitting.memory import Memory
from snugfit.frameworks.torch.fitting.replay import program_for
from snugfit.sizing.schedule import Action, Kind, Operation, Schedule, Step

Trace = list[tuple[Call, Sequence[Buffer]]]  # Each call, with the buffers that it made.


class Recording:
    """A finished step. Its tensors are numbered as `buffers` lists them."""

    def __init__(self, trace: Trace, memory: Memory, budget: Budget, limit: float) -> None:
        start = trace[0][0].tick
        older = [one for one in (*memory.present, *memory.absent) if one.born < start]
        older.sort(key=lambda buffer: (buffer.born, buffer.size))
        self._numbers = {buffer: number for number, buffer in enumerate(older)}
        operations = [self._operation(call, makes, budget) for call, makes in trace]
        self.buffers = list(self._numbers)
        self.made_at = {
            number: (position, index)
            for position, operation in enumerate(operations)
            for index, number in enumerate(operation.makes)
        }
        sizes = [0 if buffer.stays_on_host else buffer.size for buffer in self.buffers]
        ends = {
            number: len(trace)
            if one.died is None
            else min(max(one.died - start - 1, 0), len(trace))
            for one, number in self._numbers.items()
        }
        fixed = {
            number
            for one, number in self._numbers.items()
            if one.kept_by or one.size < budget.smallest
        }
        has_host = budget.rates.link_bytes > 0
        if has_host:
            space = limit - sum(sizes[one] for one in fixed if ends[one] - self._birth(one) > 1)
            operations = [_within(one, sizes, int(max(space, limit / 2))) for one in operations]
        self.step = Step(sizes, operations, ends, fixed, may_end_dropped=not has_host)

    def _birth(self, number: int) -> int:
        return self.made_at.get(number, (-2, 0))[0]

    def _operation(self, call: Call, makes: Sequence[Buffer], budget: Budget) -> Operation:
        def numbered(buffers: Iterable[Buffer]) -> tuple[int, ...]:
            return tuple([self._numbers.setdefault(one, len(self._numbers)) for one in buffers])

        reads = [operand[1] for operand in call.inputs()]
        is_blank = call.operator.name == "empty_like" and not all(one.version for one in makes)
        is_steady = not any(one.streams or (one.kept_by and not one.is_weight) for one in reads)
        return Operation(
            numbered(reads),
            numbered(makes),
            costs.call_seconds(call, budget.rates),
            call.args is not None and is_steady and not is_blank,
            numbered(one for one in call.writes if one in reads) if call.writes else (),
        )


def _within(operation: Operation, sizes: list[int], space: int) -> Operation:
    """One that needs more than the limit gets all of it, and then the margin or a run by rows."""
    needed = sum(sizes[one] for one in {*operation.reads, *operation.makes})
    return operation if needed <= space else operation._replace(workspace=space - needed)


class Plan:
    """A schedule is only advice: each action checks that it is safe, or is passed over."""

    def __init__(
        self, recording: Recording, schedule: Schedule, operators: tuple[Any, ...]
    ) -> None:
        self.operators, self.schedule, self.before = operators, schedule, schedule.before
        self.made_at = recording.made_at
        self.older = {
            number: buffer
            for number, buffer in enumerate(recording.buffers)
            if number not in self.made_at
        }
        first_uses = dict.fromkeys(one for call in recording.step.operations for one in call.reads)
        self.starts_present = [
            one for one in first_uses if one in self.older and one not in schedule.starts_on_host
        ]
        actions = [action for some in self.before.values() for action in some]
        replayed = {position for action in actions for position in action.operations}
        self.brief = {
            position: operator
            for position, operator in enumerate(operators)
            if operator.is_plain and position not in replayed
        }
        self.limit = 0.0  # The limit, and the bytes alive at the peak, when it was made.
        self.alive_peak = 0
        self.next: Plan | None = None  # The one that followed it last time.


class Follower:
    """Carries out plans, finding this step's buffer for each tensor of the recorded one."""

    def __init__(self, memory: Memory, budget: Budget, trace: Trace) -> None:
        self.memory, self.budget, self.trace = memory, budget, trace
        # The latest buffer to outlive its step, such as a gradient, by where it was made.
        self.carried: dict[tuple[int, int] | None, Buffer] = {}
        self._methods: dict[Kind, Callable[[Plan, Action, Buffer], Any]] = {
            Kind.OFFLOAD: self._offload,
            Kind.RELEASE: self._release,
            Kind.FETCH: self._fetch,
            Kind.DROP: self._drop,
            Kind.RECOMPUTE: self._recompute,
        }

    def begin(self, plan: Plan) -> None:
        """The last step may have been of another kind, and have left other tensors on the card."""
        self.act(plan, [Action(Kind.OFFLOAD, one) for one in plan.schedule.starts_on_host])
        self.act(plan, [Action(Kind.RELEASE, one) for one in plan.schedule.starts_on_host])
        self.act(plan, [Action(Kind.FETCH, one) for one in plan.starts_present])

    def act(self, plan: Plan, actions: Iterable[Action]) -> None:
        for action in actions:
            buffer = self._find(plan, action[1])
            if buffer is not None and buffer() is not None:
                self._methods[action[0]](plan, action, buffer)

    def _find(self, plan: Plan, number: int) -> Buffer | None:
        if place := plan.made_at.get(number):
            makes = self.trace[place[0]][1] if place[0] < len(self.trace) else ()
            return makes[place[1]] if place[1] < len(makes) else None
        buffer = plan.older[number]
        return buffer if buffer.died is None else self.carried.get(buffer.origin)

    def _can_leave(self, buffer: Buffer) -> bool:
        return buffer.away < OFFLOADED and not (
            buffer.exposed or buffer.kept_by or not buffer.size or buffer in self.memory.locked
        )

    def _offload(self, plan: Plan, action: Action, buffer: Buffer) -> None:
        if self._can_leave(buffer):
            self.memory.start_offload(buffer)

    def _release(self, plan: Plan, action: Action, buffer: Buffer) -> None:
        if self._can_leave(buffer):
            self.memory.offload(buffer)

    def _fetch(self, plan: Plan, action: Action, buffer: Buffer) -> None:
        fits = self.memory.used + buffer.size <= self.budget.ceiling
        if fits and buffer.away == OFFLOADED and not buffer.stays_on_host:
            try:  # noqa: SIM105  `suppress` costs as much as starting the copy.
                self.memory.start_fetch(buffer)
            except torch.OutOfMemoryError:
                pass

    def _drop(self, plan: Plan, action: Action, buffer: Buffer) -> None:
        if self._can_leave(buffer):
            sources = {self._find(plan, one) for one in action.sources}
            program = program_for(buffer, sources.__contains__) or program_for(buffer, bool)
            if program:
                self.memory.drop(buffer, program)
            else:
                self.memory.offload(buffer)

    def _recompute(self, plan: Plan, action: Action, buffer: Buffer) -> None:
        if buffer.away == DROPPED:
            depth = len(self.memory.locked)
            self.memory.bring([buffer])
            del self.memory.locked[depth:]
            self.memory.bury()

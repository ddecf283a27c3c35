"""A job's allocations on the simulated GPU, from the framework's profiler, with its steps."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from snugfit.frameworks.allocations import Allocations
from snugfit.frameworks.loops.cutting import Cutter
from snugfit.frameworks.loops.rewrite import route_through
from snugfit.frameworks.script import users_line
from snugfit.frameworks.session import Session
from snugfit.frameworks.xla.garbage import LateCollector
from snugfit.records.heap import Kind, Owner
from snugfit.records.job import Remedy
from snugfit.records.plan import Call
from snugfit.records.trace import Allocator

ALLOCATION, DEALLOCATION, MARK = "MemoryAllocation", "MemoryDeallocation", "snugfit mark"
FIRST_CARD = "GPU_0_bfc"
COPY_TO_THE_CARD = "_EagerConst"  # TensorFlow's operation.
_A_CARDS_POOL = re.compile(r"GPU_\d+_bfc")
_MOST_COST = 3_000_000  # In the units by which loops are cut: about one allocation each.
_COST_OF_A_STEP, _COST_OF_READING = 100, 400  # The profiler is started again each time.
_COST_OF_COMPILING = 10_000  # Of a step, for inputs of a new size.
_STEPS_OFF_THE_CARD = 2


class Event(NamedTuple):
    """Of the profiler: an allocation, a free or one of our marks."""

    time: float
    name: str
    details: dict[str, Any]


class Profiler(Protocol):
    def mark(self, number: int) -> None:
        """Adds an event named MARK, with that `number`."""

    def take_events(self) -> Iterable[Event]:
        """Those since it was last asked."""


@dataclass
class Step:
    """Its allocations are the first card's events from `start` up to `end`."""

    call: Call
    input_sizes: frozenset[int] = frozenset()
    start: int = 0
    end: int = 0


@dataclass
class Variable:
    owner: Owner  # Under the variable's whole path.
    size: int
    made: int = 0  # The event by which it had its memory.
    last_step: int | None = None  # The last that is known to use it.


@dataclass
class Pool:
    """How the job set its allocator up. It runs under other settings, and is replayed in these."""

    allocator: Allocator
    fraction: float | None = None
    limit: int | None = None
    caveats: dict[str, None] = field(default_factory=dict)


class Recording:
    """It is the `Meter` by which the job's loops are cut."""

    awaits_step = False

    def __init__(self, session: Session, pool: Pool) -> None:
        self.session, self.pool = session, pool
        self.profiler: Profiler | None = None  # Once the framework has opened the card.
        self.cutter = Cutter(self, session.in_full)
        self.steps: list[Step] = []
        self.variables: list[Variable] = []
        self.layer_names: set[str] = set()
        self.keras_remedies: dict[Remedy, None] = {}  # Those that its Keras models allow.
        self.dialect: str | None = None
        self.last_model = self.extra_cost = 0
        self._logs: dict[str, Allocations] = defaultdict(Allocations)
        self._marks: dict[int, tuple[Any, str]] = {}  # Where to note the position of each.
        self._marks_made = self._depth = 0
        self._line: str | None = None
        self._scope = ""
        self._by_identity: dict[int, Variable] = {}
        self._input_sizes: dict[tuple[str, str | None], set[int]] = defaultdict(set)
        self._garbage = LateCollector()

    @property
    def work(self) -> int:
        return len(self.steps)

    @property
    def news(self) -> int:
        return len(self.variables)

    @property
    def cost(self) -> int:
        return len(self._logs[FIRST_CARD].events) + _COST_OF_A_STEP * self.work + self.extra_cost

    @property
    def is_busy(self) -> bool:
        return self._depth > 0

    @property
    def log(self) -> Allocations:
        if self._marks:
            self._catch_up()
        return self._logs[FIRST_CARD]

    def cards(self) -> list[Allocations]:
        self._catch_up()
        return [self._logs[name] for name in sorted({FIRST_CARD, *self._logs})]

    def take_over(self) -> None:
        self.session.take_over()
        route_through(self.cutter)

    @contextmanager
    def step(
        self, name: str, inputs: Iterable[Any] = (), place: str | None = None
    ) -> Iterator[None]:
        """One within another only tells it of its inputs."""
        self.begin_step(name, place)
        self.note_inputs(inputs)
        try:
            yield
        finally:
            self.end_step()

    def begin_step(self, name: str, place: str | None = None) -> None:
        self._depth += 1
        if self._depth == 1:
            self.take_over()
            if self.cost > _MOST_COST:
                self.session.stop(f"it had taken {self.work:,} steps in loops that can't be cut")
            self.steps.append(Step(Call(name, place or users_line(), None)))
            self._mark(self.steps[-1], "start")

    def end_step(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._mark(self.steps[-1], "end")
            if self.work == _STEPS_OFF_THE_CARD:
                self.check_that_it_uses_the_card()

    def check_that_it_uses_the_card(self) -> None:
        """A job that has hidden it would really train. Its steps are traced instead."""
        if not self.log.sizes:
            self.session.restart(simulated=False)

    def note_inputs(self, arrays: Iterable[Any], batch_size: int | None = None) -> None:
        """The first that a step is told of give its batch size: the largest one's rows."""
        step = self.steps[-1]
        if step.call.batch_size is None:
            sized = sorted((_bytes_of(a), int(a.shape[0])) for a in arrays if _has_rows(a))
            step.input_sizes = frozenset(size for size, _ in sized)
            batch_size = batch_size or (sized[-1][1] if sized else None)
            step.call = replace(step.call, batch_size=batch_size)
            if size := sum(size for size, _ in sized):
                seen = self._input_sizes[call := (step.call.name, step.call.place)]
                self.extra_cost += _COST_OF_COMPILING * bool(seen and size not in seen)
                seen.add(size)
                self.cutter.note_input(call, size)

    def note_variable(self, holder: Any, owner: Owner, size: int) -> None:
        """Just after it has got its memory. `holder` is the framework's object for it, if any."""
        self._garbage.collect_if_overdue()
        self.variables.append(variable := Variable(owner, size))
        self._mark(variable, "made")
        if holder is not None:
            self._by_identity[id(holder)] = variable
            weakref.finalize(holder, self._by_identity.pop, id(holder), None).atexit = False

    def note_layer(self, name: str) -> None:
        """Eager operations have no scope, so they take that of the layer that is running."""
        self._mark(name, "layer")

    def note_use(self, holders: Iterable[Any]) -> None:
        """The latest step used these variables."""
        for holder in holders:
            if variable := self._by_identity.get(id(holder)):
                variable.last_step = len(self.steps) - 1

    def _mark(self, record: Any, attribute: str) -> None:
        if self.profiler:
            self._marks_made += 1
            self._marks[self._marks_made] = record, attribute
            self.profiler.mark(self._marks_made)

    def _catch_up(self) -> None:
        first = self._logs[FIRST_CARD]
        self.extra_cost += _COST_OF_READING
        events = self.profiler.take_events() if self.profiler else ()
        for _, name, details in sorted(events, key=lambda event: event.time):
            if name == MARK:
                record, attribute = self._marks.pop(int(details["number"]))
                if attribute == "layer":
                    self._scope = record and f"{record}/"
                    continue
                setattr(record, attribute, len(first.events))
                if isinstance(record, Step):
                    self._line = record.call.place if attribute == "start" else None
            elif _A_CARDS_POOL.fullmatch(pool := details["allocator_name"]):
                self._apply(self._logs[pool], name, details)
        self._marks.clear()

    def _apply(self, log: Allocations, name: str, details: dict[str, Any]) -> None:
        address = int(details["addr"])
        # A free is missed if it comes while the profiler is being read.
        if (block := log.at.pop(address, None)) is not None:
            log.free(block)
        if name == ALLOCATION:
            size = int(details["requested_bytes"])
            operation = details.get("tf_op") or ""
            operation = operation if operation == COPY_TO_THE_CARD else self._scope + operation
            owner = _as_profiled(operation, details.get("shape"), details.get("dtype"))
            log.at[address] = log.allocate(size, owner, self._line)


def _as_profiled(operation: str, shape: str | None, dtype: str | None) -> Owner:
    """A shape of [0] stands for one that the kernel did not tell."""
    sides = tuple(map(int, re.findall(r"\d+", shape))) if shape and shape != "[0]" else None
    return Owner(Kind.OTHER, operation, sides, dtype if sides else None)


def _has_rows(array: Any) -> bool:
    shape = getattr(array, "shape", None)
    return hasattr(array, "dtype") and bool(shape) and None not in tuple(shape or ())


def _bytes_of(array: Any) -> int:
    """On the card, where a float64 array has usually been narrowed."""
    size = min(4, int(getattr(array.dtype, "itemsize", 0) or getattr(array.dtype, "size", 4)))
    for side in array.shape:
        size *= int(side)
    return size

"""The hooks that cut the user's loops short, for any framework that gives a `Meter`."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

from snugfit.frameworks.allocations import Allocations
from snugfit.frameworks.loops.conditions import Condition, Sighting
from snugfit.frameworks.loops.items import Items
from snugfit.frameworks.loops.lists import MOST_ADDED, Lists
from snugfit.frameworks.loops.pace import Pace
from snugfit.frameworks.loops.periodic import Occasions
from snugfit.frameworks.loops.rewrite import COMPARISONS, Hooks
from snugfit.frameworks.loops.variety import Sampling
from snugfit.records.sizes import format_size

_TO_RUN_GROWTH = 100_000  # Growth is run rather than extrapolated while the cost stays under this.
_TO_RUN_IN_FULL = 600_000
_NOTABLE_GROWTH = 0.1  # Of the peak.
_ERROR_OF_UNEVEN_GROWTH = 0.5  # It is the mean of a dozen iterations.
_ENDLESS = (itertools.count, itertools.cycle, itertools.repeat)


class Meter(Protocol):
    """What a framework tells of the job as it runs."""

    @property
    def work(self) -> int:
        """How many times a model has been run. A loop that runs none is left alone."""

    @property
    def cost(self) -> int:
        """The effort so far, in about one unit for each allocation or free."""

    @property
    def news(self) -> int:
        """How many new things have been seen, such as an optimizer or unfrozen weights."""

    @property
    def last_model(self) -> int:
        """A number for the model that ran last. A loop over layers or models does not repeat."""

    @property
    def is_busy(self) -> bool:
        """Whether this is inside a model or a data set, whose loops are part of one step."""

    @property
    def awaits_step(self) -> bool:
        """Whether gradients are accumulating for an optimizer that has yet to take a step."""

    @property
    def log(self) -> Allocations:
        """Up to date. Where it stays empty, no loop is seen to grow."""


class Growth(NamedTuple):
    size: int
    place: str  # The loop's.
    line: str | None = None  # That which makes the tensors.
    error: int = 0  # In bytes, either way.

    @property
    def sentence(self) -> str:
        is_apart = self.line not in (None, self.place)
        what = f"The tensors made at {self.line} grow" if is_apart else "Memory grows"
        total = format_size(self.size)
        return f"{what} with each iteration of the loop at {self.place}, by {total} in all."


class Cutter(Hooks):
    def __init__(self, meter: Meter, in_full: bool = False) -> None:
        """With `in_full`, loops are cut only once the job has cost a great deal."""
        self.meter, self._in_full = meter, in_full
        self.paces: list[Pace] = []  # Outermost first.
        self.owed: Counter[str] = Counter()  # What skipped iterations would have added to counters.
        self.cut_loops: dict[str, None] = {}
        self.steady_loops: set[str] = set()
        self.occasions = Occasions()
        self.sampling = Sampling()
        self.stopped: str | None = None
        self._conditions: dict[str, Condition] = {}
        self._growth = Growth(0, "")
        self._to_spend = _TO_RUN_GROWTH
        self._later: list[tuple[int, dict[int, tuple[int, bool]]]] = []
        self._endless: set[str] = set()
        self._even_lists: dict[str, dict[int, bool]] = {}
        self._skipped_at: dict[str, int] = {}  # In the latest run of each loop.

    # The hooks.

    def for_loop(
        self, items: Iterable[Any], place: str, indexes: bool, *lists: Callable[[], Any]
    ) -> Iterable[Any]:
        self._skipped_at.pop(place, None)
        if self._is_aside or not (source := Items(items, indexes)).may_be_cut:
            return items
        if isinstance(items, _ENDLESS):
            self._endless.add(place)
        return self._iterate(source, place, lists)

    def while_loop(self, place: str, *lists: Callable[[], Any]) -> Iterable[Any]:
        return self.for_loop(itertools.repeat(None), place, False, *lists)

    def comprehension(self, made: list[Any], place: str) -> list[Any]:
        if (skipped := self._skipped_at.pop(place, 0)) <= MOST_ADDED:
            made[1:1] = made[:1] * skipped
        return made

    def compare(self, site: str, how: str, left: Any, modulus: Any, right: Any) -> Any:
        outcome = COMPARISONS[how](left if modulus is None else left % modulus, right)
        if not (self.paces and self.meter.work and _is_count(left, right)) or self._is_aside:
            return outcome
        condition = self._conditions.get(site) or self._conditions.setdefault(site, Condition(how))
        known = len(condition.outcomes)
        if condition.see(left, modulus, right, bool(outcome)) != bool(outcome):
            outcome = not outcome
        if condition.is_occasion(bool(outcome)):
            self.paces[-1].held.append(condition)
        has_turned = known < len(condition.outcomes) == 2
        for pace in self.paces:
            sightings = pace.sightings.setdefault(condition, [])
            if not sightings or sightings[-1].iteration < pace.iteration:
                sightings[:] = [*sightings[-3:], Sighting(pace.iteration, condition.value)]
            pace.turned += [condition] * has_turned
        if has_turned and modulus is None:  # What comes now and then may differ from here on.
            self.forget_outcomes()
        return outcome

    def count(self, site: str, amount: Any) -> Any:
        if type(amount) is not int or not self.paces or self._is_aside:
            return amount
        for pace in self.paces:
            pace.counted[site] += amount
        return amount + self.owed.pop(site, 0)

    def lose_patience(self, amount: Any) -> Any:
        return 0 if type(amount) is int and self.meter.work and not self._is_aside else amount

    # For the framework.

    def note_input(self, call: Hashable, size: int) -> None:
        """A model is given an input of this size. `call` tells one place that does from another."""
        for pace in self.paces:
            pace.variety.note(call, pace.iteration, size)

    # For the paces.

    @property
    def cuts_nothing(self) -> bool:
        return self._in_full and self.meter.cost < _TO_RUN_IN_FULL

    def can_afford(self, cost: int) -> bool:
        self._to_spend -= cost * (affords := cost <= self._to_spend)
        return affords

    def forget_outcomes(self) -> None:
        for condition in self._conditions.values():
            if condition.modulus:
                condition.outcomes = set()

    def note_growth(self, pace: Pace, size: float, line: str | None) -> None:
        if size > self._growth.size:
            error = _ERROR_OF_UNEVEN_GROWTH * size * pace.is_uneven
            self._growth = Growth(int(size), pace.place, line, int(error))

    def note_unfinished(self, pace: Pace, grows: bool) -> None:
        self.cut_loops[pace.place] = None
        if grows or pace.place in self._endless:
            why = "memory grows in it, and its length" if grows else "its end"
            self.stopped = self.stopped or (
                f"after {pace.iteration} iterations of the loop at {pace.place}, "
                f"since {why} can't be foreseen"
            )

    def enlarge_later(self, extras: dict[int, int], is_over_data: bool) -> None:
        """A later tensor of one of these sizes, if none had it before, comes of the growth."""
        log = self.meter.log
        usual = set(log.sizes)
        new = {size: (extra, is_over_data) for size, extra in extras.items() if size not in usual}
        self._later.append((len(log.sizes), new))

    # For the end.

    def finish(self) -> Growth | None:
        """Completes the log. Gives the largest growth, where that matters to the peak."""
        for pace in self.paces[::-1]:
            pace.close()
        log, extras = self.meter.log, {}
        for (start, more), (stop, _) in zip(self._later, [*self._later[1:], (len(log.sizes), {})]):
            extras.update(more)
            for block in range(start, stop) if extras else ():
                extra, is_over_data = extras.get(log.sizes[block], (0, False))
                if extra:
                    log.enlarge(block, extra)
                if is_over_data:
                    log.shapes[block] = None
        is_notable = self._growth.size > _NOTABLE_GROWTH * max(log.trace().levels(), default=0)
        return self._growth if is_notable else None

    @property
    def _is_aside(self) -> bool:
        return self.meter.is_busy or threading.current_thread() is not threading.main_thread()

    def _iterate(
        self, items: Items, place: str, getters: Sequence[Callable[[], Any]]
    ) -> Iterator[Any]:
        # The last batch is often smaller, which matters once, and wherever results are gathered.
        runs_last = items.is_sequence or bool(getters) or place not in self.steady_loops
        pace = Pace(self, place, items.length, runs_last)
        lists = Lists(getters, self._even_lists.setdefault(place, {}))
        pace.is_users = True
        try:
            number: int | None = 0
            while number is not None:
                pace.is_fetching = True
                taken = items.take(number)
                pace.is_fetching = False
                if not taken:
                    return
                yield taken.pop()  # Holding the item here would keep its memory alive.
                lists.note()
                if lists.need_another_iteration:
                    pace.required.add(1)
                following, number = number + 1, pace.advance()
                if skipped := pace.iteration - following:
                    lists.pad(skipped)
                    self._skipped_at[place] = self._skipped_at.get(place, 0) + skipped
        finally:
            pace.close()


def _is_count(left: Any, right: Any) -> bool:
    """Trainers count epochs in floats. A loss is rarely whole, and then it is constant."""
    if isinstance(left, bool) or not (
        isinstance(left, Integral) or (isinstance(left, float) and left.is_integer())
    ):
        return False
    return isinstance(right, (Real, list, tuple, set, frozenset, dict, range))

"""Chooses which iterations of one loop to run.

All limits are in a meter's units of cost, about one allocation each, and never in seconds. So a
busy machine gives the same answer.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from snugfit.frameworks.loops import growth
from snugfit.frameworks.loops.conditions import Condition, Sighting, is_undecided
from snugfit.frameworks.loops.growth import Mark
from snugfit.frameworks.loops.variety import Variety

if TYPE_CHECKING:
    from snugfit.frameworks.loops.cutting import Cutter

_TOO_CHEAP_TO_CUT = 2_000
_WAIT_FOR_AN_END = 40_000  # For a loop of unknown length.
_MOST_ACCUMULATED = 256  # Micro-batches before an optimizer's first step.
_NOTABLE_GROWTH = 0.02  # Of the peak so far.
_SLIGHT_GROWTH = 0.001
_AFTER_GROWTH = 3  # Iterations run at the end, so that two in a row have their full sizes.


class Pace:
    def __init__(
        self, cutter: Cutter, place: str, length: int | None, runs_last: bool = True
    ) -> None:
        self.cutter, self.place, self.length = cutter, place, length
        self.iteration = 0
        self.is_fetching = False  # Whether a DataLoader that starts now is this loop's own.
        self.is_users = False  # Whether it is in the user's code, and so ends when its items do.
        self.is_over_data = False  # Whether it makes one pass over a data set.
        self.trains = False  # Whether that pass trains, so that little can rest on its length.
        self.required: set[int] = set()  # Iterations that a trainer knows to differ.
        self.sightings: dict[Condition, list[Sighting]] = {}
        self.turned: list[Condition] = []  # In this iteration.
        self.held: list[Condition] = []  # Likewise: the periodic ones whose turn it was.
        self.counted: Counter[str] = Counter()  # What the loop has added to each counter.
        self.variety = Variety(cutter.sampling, place, length)
        self.has_inner_loop = False  # One that runs a model.
        self._runs_last = runs_last
        self._due: dict[Condition, tuple[int, bool]] = {}  # When each turns, and to what.
        meter = cutter.meter
        self._work, self._news, self._first_cost = meter.work, meter.news, meter.cost
        self._model = meter.last_model
        # Since the last skip or news. A first iteration may free as much as it leaks.
        self._marks = [self._mark()] if place in cutter.steady_loops else []
        self._rate: float | None = None
        self._runs_in_full = self.is_uneven = False
        self._skipped = 0
        self._growing: list[Mark] = []  # The marks in which growth was first seen.
        # The marks before the first skip of a growing loop, and how many were skipped until then.
        self._grown: tuple[list[Mark], int] | None = None
        self._piled: set[int] = set()
        self._last_marks: list[Mark] = []
        self._previous = self._mark() if meter.work else Mark(0, 0, 0, 0, 0)
        cutter.paces.append(self)

    @property
    def is_at_its_true_end(self) -> bool:
        """Whether the iteration to come stands for the last, after a skip.

        Not where tensors get larger, since `growth` knows them by their regular sizes.
        """
        is_last = bool(self._skipped) and self.iteration + 1 == self.length
        return is_last and (bool(self._piled) or not self._grown)

    @property
    def was_steady(self) -> bool:
        """Whether iterations were skipped, and memory did not grow."""
        return bool(self._skipped) and self._rate == 0

    def advance(self, skips_the_rest: bool = False) -> int | None:
        """Ends an iteration. Gives the number of the next to run, or None to leave the loop."""
        self.iteration += 1
        meter = self.cutter.meter
        if skips_the_rest and self.length is not None:
            self._skip(self.length - self.iteration)
            return None
        if self._skipped and self.iteration == self.length:
            return None
        if meter.work == self._work:
            return self.iteration
        self._work, mark = meter.work, self._mark()
        self._last_marks.append(mark)
        for outer in self.cutter.paces[: self.cutter.paces.index(self)]:
            outer.has_inner_loop = True
        if meter.news != self._news:
            self.cutter.forget_outcomes()
        if (meter.news, meter.last_model) != (self._news, self._model):
            self._news, self._model = meter.news, meter.last_model
            self._marks, self._rate = [], None
        self._marks.append(mark)
        stops = self._stops()
        if self._note_occasions(mark):
            stops.append(self.iteration)
        if self._must_go_on(stops):
            return self.iteration
        if not self._rate:
            cost = max(1, mark.cost - self._marks[-2].cost)
            looks = int(self.is_users and not (self.is_over_data or self.has_inner_loop))
            sample = self.variety.next_to_run(self.iteration, cost, meter.news, looks)
            stops += [] if sample is None else [sample]
        if self.length is None and not stops:
            self.cutter.note_unfinished(self, grows=bool(self._rate))
            return None
        if self.length is not None:
            ending = int(self._runs_last or bool(self.counted))
            ending = _AFTER_GROWTH if self._rate and not self._is_slight(self._rate) else ending
            stops.append(self.length - ending)
        self._skip(min(stops) - self.iteration)
        return None if self.iteration == self.length else self.iteration

    def close(self) -> None:
        if self in self.cutter.paces:
            self.cutter.paces.remove(self)
            if not self.cutter.paces:
                self.cutter.note_growth(
                    self, *self.cutter.occasions.add_missed(self.cutter.meter.log)
                )
        if self._grown:
            (before, skipped_before), self._grown = self._grown, None
            skipped, after = self._skipped - skipped_before, [*self._last_marks, self._mark()]
            run = after[0].iteration - before[-1].iteration - skipped
            extras = growth.enlarge(self.cutter.meter.log, before, after, run, skipped)
            # What has piled up is often joined into one tensor afterwards.
            taken = self.iteration - self._skipped
            extras.update(
                {size * n: size * self._skipped for size in self._piled for n in (taken, taken + 1)}
            )
            self.cutter.enlarge_later(extras, self.is_over_data)
        if self.is_over_data and self._growing:
            # A smaller batch would gather as much, in more iterations.
            log, marks, self._growing = self.cutter.meter.log, self._growing, []
            log.shapes.update(dict.fromkeys(growth.gathered(log, marks)))

    def _mark(self) -> Mark:
        meter = self.cutter.meter
        log = meter.log
        return Mark(self.iteration, len(log.sizes), log.live_bytes, len(log.live), meter.cost)

    def _note_occasions(self, mark: Mark) -> bool:
        """Whether the next iteration must be run."""
        held, before, self.held, self._previous = self.held, self._previous, [], mark
        blocks, rise = range(before.blocks, mark.blocks), mark.live_bytes - before.live_bytes
        # The first iteration makes what lasts, and steady growth is carried on as such.
        if self.iteration == 1 or self._rate:
            return False
        repeats = [self.cutter.occasions.note(one, blocks, rise) for one in held]
        return any(repeats)

    def _stops(self) -> list[int]:
        """The iterations to come that must be run."""
        now, turned, self.turned = self.iteration, self.turned, []
        stops = [number for number in self.required if number >= now]
        for condition, sightings in self.sightings.items():
            # One that has just turned may have had its outcomes forgotten since.
            if len(condition.outcomes) > 1 or condition in turned:
                self._due.pop(condition, None)
            is_new = is_undecided(sightings) and sightings[-1].iteration == now - 1
            if is_new and len(condition.outcomes) <= 1:
                stops.append(now)
                for periodic in self.held:  # It may be reached only within that one's branch.
                    if len(sightings) < len(self.sightings[periodic]):
                        periodic.outcomes.discard(periodic.outcome)
                        self._due.pop(periodic, None)
            if condition not in self._due and (due := condition.turning_iteration(sightings)):
                self._due[condition] = max(due, now), True not in condition.outcomes
        for condition, (due, outcome) in list(self._due.items()):
            if now == due + 1:
                condition.forced = outcome
            if condition.forced is not None and now <= (
                again := self._next_sighting(condition, due)
            ):
                stops.append(max(now, again - 1))
                continue
            if now > due + 1:  # The loop does not come this way any more.
                condition.forced, condition.outcomes = None, {True, False}
                continue
            if self.length is None or due < self.length:
                # An iteration early, since a counter catches up only when it is next added to.
                stops.append(max(now, due - 1))
        return stops

    def _next_sighting(self, condition: Condition, after: int) -> int:
        """It may be reached only now and then, as in `step % 4 == 0 and len(buffer) > 1000`."""
        first, second, *_, last = (one.iteration for one in self.sightings[condition])
        period = min(second - first, last - second)
        return last if last > after else after + period - (after - last) % period

    def _must_go_on(self, stops: list[int]) -> bool:
        cutter, marks = self.cutter, self._marks
        if self._runs_in_full or len(marks) < 2 or (cutter.cuts_nothing and not self.trains):
            return True
        # After a skip the rate is known, unless the job has done something new.
        if self._rate is None and (rate := self._measured_rate()) is not None:
            self._rate, self.is_uneven = rate, len(marks) > growth.IRREGULAR
            (cutter.steady_loops.discard if rate else cutter.steady_loops.add)(self.place)
        is_accumulating = cutter.meter.awaits_step and self.iteration < _MOST_ACCUMULATED
        if self._rate is None or (is_accumulating and not stops):
            return True
        if self._rate and len(marks) < self._marks_to_extrapolate(self._rate):
            return True
        if self.length is None:
            # An episode mostly ends long before a stop, which is then the outer loop's to reach.
            may_end = not stops or cutter.paces[0] is not self
            return may_end and marks[-1].cost - self._first_cost < _WAIT_FOR_AN_END
        left = self.length - self.iteration
        cost = (
            left * (marks[-1].cost - marks[-2].cost) // (marks[-1].iteration - marks[-2].iteration)
        )
        is_notable = self._rate * left > _NOTABLE_GROWTH * cutter.meter.log.peak_bytes
        if is_notable and not self._grown:
            self._growing = self._growing or marks[:2]
            cutter.note_growth(
                self, self._rate * self.length, growth.growing_line(cutter.meter.log, marks)
            )
        self._runs_in_full = is_notable and not self._skipped and cutter.can_afford(cost)
        return self._runs_in_full or cost <= _TOO_CHEAP_TO_CUT

    def _measured_rate(self) -> float | None:
        rises = growth.rises(self._marks)
        if len(rises) == 2 and rises[0] == rises[1] > 0 and self._is_slight(rises[1]):
            return rises[1]
        return growth.bytes_per_iteration(self._marks)

    def _marks_to_extrapolate(self, rate: float) -> int:
        return 3 if self._is_slight(rate) else growth.IRREGULAR + 1 if self.is_uneven else 4

    def _is_slight(self, rate: float) -> bool:
        """Then it is not worth the iterations that would show which tensors get larger."""
        most = _SLIGHT_GROWTH * self.cutter.meter.log.peak_bytes
        return self.length is not None and rate * self.length < most

    def _skip(self, count: int) -> None:
        if count <= 0:
            return
        cutter = self.cutter
        if self._rate:
            self._piled |= growth.pile_up(cutter.meter.log, self._marks, count)
            if not self._is_slight(self._rate):
                self._grown = self._grown or (self._marks, self._skipped)
            if self.length is None:
                cutter.note_growth(
                    self,
                    self._rate * (self.iteration + count),
                    growth.growing_line(cutter.meter.log, self._marks),
                )
        missed = {site: round(n / self.iteration * count) for site, n in self.counted.items()}
        cutter.owed.update(missed)
        for pace in cutter.paces[: cutter.paces.index(self) + 1]:
            pace.counted.update(missed)
        cutter.cut_loops[self.place] = None
        self.iteration += count
        self._skipped += count
        self._marks, self._last_marks = [self._mark()], [self._mark()]

"""Places the copies so that they overlap the device's work, and models the step's time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from heapq import heappop, heappush
from itertools import accumulate

from snugfit.sizing.schedule.evictions import Absence, Evictions
from snugfit.sizing.schedule.step import Action, Kind, Schedule

_CAUTION = 1.25  # Copies are given this many times their modelled time, where there is room.


class Timeline:
    def __init__(self, played: Evictions) -> None:
        self.played, self.sizes = played, played.sizes
        self.rate = played.host.bytes_per_second if played.host else 1.0
        self.free = [played.budget - level for level in played.levels()]
        self.starts = [0.0, *accumulate(task.seconds for task in played.tasks)]
        self.actions: dict[int, list[Action]] = defaultdict(list)  # By the task that they precede.
        self.awaited: dict[int, list[int]] = defaultdict(list)
        moved = [absence for absence in played.absences if not absence.recipe]
        for absence in played.absences:
            if recipe := absence.recipe:
                drop = Action(Kind.DROP, absence.tensor, recipe.operations, recipe.sources)
                self.actions[absence.start].append(drop)
        self._place_fetches(moved, self._place_releases(moved))

    def _place_offloads(self, copied: list[Absence]) -> dict[int, float]:
        """An idle link takes the most urgent tensor that is ready, even one that is still in use.

        Returns when each copy should be over.
        """
        host = self.played.host
        total = self.played.host_peak + sum(self.sizes[one.tensor] for one in copied)
        is_early = host is not None and total <= host.capacity
        ready = defaultdict(list)
        for order, absence in enumerate(copied):
            ready[absence.ready if is_early else absence.start].append((absence.start, order))
        waiting: list[tuple[int, int]] = []
        ends, link = {}, 0.0
        for task in range(len(self.free)):
            for one in ready.get(task, ()):
                heappush(waiting, one)
            while waiting and (waiting[0][0] <= task or link <= self.starts[task + 1]):
                absence = copied[heappop(waiting)[1]]
                self.actions[task].append(Action(Kind.OFFLOAD, absence.tensor))
                link = max(link, self.starts[task]) + self.sizes[absence.tensor] / self.rate
                ends[id(absence)] = link
        return ends

    def _place_releases(self, moved: list[Absence]) -> dict[int, int]:
        """Each waits until its copy should be over, or until its memory is wanted."""
        released, ends = {}, self._place_offloads([one for one in moved if one.is_copied])
        for_fetches = self.played.reserve // 2
        for absence in sorted(moved, key=lambda absence: absence.start):
            task, size = absence.start, self.sizes[absence.tensor]
            if absence.is_copied:
                last = min(bisect_left(self.starts, ends[id(absence)]), self._last_task(absence))
                while task < last and self.free[task] >= size + for_fetches:
                    self.free[task] -= size
                    task += 1
            if absence.start or absence.is_copied:
                self.actions[task].append(Action(Kind.RELEASE, absence.tensor))
            released[id(absence)] = task
        return released

    def _last_task(self, absence: Absence) -> int:
        if absence.stop is not None:
            return (absence.start + absence.stop) // 2  # The rest of the time is for coming back.
        end = self.played.lives.end[absence.tensor]
        return max(absence.start, min(end, len(self.free) - 1))  # No task precedes its position.

    def _place_fetches(self, moved: list[Absence], released: dict[int, int]) -> None:
        """Each starts in time for its use and for the fetches behind it, if there is room."""
        wanted = [(absence.stop, absence) for absence in moved if absence.stop is not None]
        wanted.sort(key=lambda pair: pair[0])
        firsts, link = [], float("inf")
        for stop, absence in reversed(wanted):
            link = min(link, self.starts[stop]) - _CAUTION * self.sizes[absence.tensor] / self.rate
            firsts.append(bisect_right(self.starts, link) - 1)
        previous = 0
        for stop, absence in wanted:
            task, size = stop, self.sizes[absence.tensor]
            first = max(firsts.pop(), released[id(absence)], previous)
            while task > first and self.free[task - 1] >= size:
                task -= 1
                self.free[task] -= size
            previous = task
            self.actions[task].append(Action(Kind.FETCH, absence.tensor))
            self.awaited[stop].append(absence.tensor)

    def schedule(self) -> Schedule:
        played = self.played
        before: dict[int, list[Action]] = defaultdict(list)
        for index, task in enumerate(played.tasks):
            if index in self.actions:
                before[task.position] += self.actions[index]
            if task.recompute:
                before[task.position].append(task.recompute)
        moved = dict.fromkeys(Kind, 0)
        for actions in before.values():
            for action in actions:
                moved[action.kind] += self.sizes[action.tensor]
        postponed = sum(
            one.recipe.seconds
            for one in played.absences
            if one.recipe
            and one.stop is None
            and played.lives.end[one.tensor] == played.lives.count
        )
        recomputed = sum(task.seconds for task in played.tasks if task.recompute)
        return Schedule(
            dict(before),
            frozenset(played.starts_on_host),
            peak_bytes=played.budget - min(self.free),
            stock_peak_bytes=played.lives.stock_peak,
            seconds=self._seconds() + postponed,
            stock_seconds=played.lives.stock_seconds,
            recomputed_seconds=recomputed + postponed,
            offloaded_bytes=moved[Kind.OFFLOAD],
            fetched_bytes=moved[Kind.FETCH],
            host_bytes=played.host_peak,
        )

    def _seconds(self) -> float:
        """Three queues, each in order: the device's work, copies out, and copies back."""
        clock = outward = inward = 0.0
        done: dict[int, float] = {}
        for index, task in enumerate(self.played.tasks):
            for kind, tensor, _, _ in self.actions.get(index, ()):
                if kind is Kind.OFFLOAD:
                    done[tensor] = outward = max(outward, clock) + self.sizes[tensor] / self.rate
                elif kind is Kind.FETCH:
                    done[tensor] = inward = max(inward, clock) + self.sizes[tensor] / self.rate
                elif kind is Kind.RELEASE:
                    clock = max(clock, done.get(tensor, 0.0))
            for tensor in self.awaited.get(index, ()):
                clock = max(clock, done[tensor])
            clock += task.seconds
        return clock

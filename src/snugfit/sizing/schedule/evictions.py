"""Plays a step under a budget, and chooses what leaves the device whenever it is full.

The choice is the tensor that costs least to get back, for its size and for how late it is needed.
As in Dynamic Tensor Rematerialization (Kirisame and others, 2021), a tensor costs more to recompute
where its neighbours are dropped already, which leaves checkpoints at even distances.
"""

from __future__ import annotations

from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

from snugfit.sizing.schedule.lifetimes import Lifetimes, Recipe
from snugfit.sizing.schedule.step import Action, Host, Kind

_ACTION_SECONDS = 1e-5  # Starting a copy or a kernel. It keeps tiny tensors from being chosen.
_MOST_REPLAYS = 8  # For each of the step's operations. Past that, a budget counts as too small.
_STALE = 1.05  # A score may have risen by this much and still be taken as the lowest.
_NEGLIGIBLE = 16  # A source this many times smaller than the tensor is worth keeping for it.
_NEVER = float("inf")


class Policy(NamedTuple):
    neighbour_weight: float  # How much of its dropped neighbours' cost a tensor bears.
    link_price: float = 0.0  # What a second of copying costs while the link has time to spare.
    reserve: float = (
        0.0  # The share of the budget left free, where it can be, for copies under way.
    )
    patience: float = 0.5  # The power of the time until a tensor is needed, in its score.
    # Whether what the step updates is on the device between steps. Its copy to the host then
    # overlaps the next step's work, but all of it must fit there at once.
    gathers: bool = False


class Task(NamedTuple):
    """An operation of the step, or a recomputation before it."""

    position: int
    seconds: float
    recompute: Action | None


@dataclass
class Absence:
    """A tensor is off the device from task `start` up to task `stop`, which needs it."""

    tensor: int
    start: int
    recipe: Recipe | None
    ready: int  # The first task at which it has the value that it leaves with.
    is_copied: bool = False  # Otherwise the host has its value already.
    stop: int | None = None


class OverBudget(Exception):
    pass


class Evictions:
    def __init__(self, lives: Lifetimes, budget: int, host: Host | None, policy: Policy) -> None:
        self.lives, self.budget, self.host, self.policy = lives, budget, host, policy
        self.sizes, self.reserve = lives.step.sizes, int(policy.reserve * budget)
        self.tasks: list[Task] = []
        self.absences: list[Absence] = []
        self.starts_on_host: set[int] = set()
        self.host_peak = 0
        self._now = self._used = self._host_used = self._replays = 0
        self._clock = self._link_seconds = 0.0
        self._levels: list[int] = []
        self._corrections = [0]  # To the levels, as differences: a tensor leaves at its last use.
        self._resident: dict[int, int] = {}  # Each one's last task.
        self._ready: dict[int, int] = {}  # The task after the one that last made or changed each.
        self._absent: dict[int, Absence] = {}
        self._on_host: set[int] = set()
        self._dependents: dict[int, dict[int, int]] = {}  # Dropped tensors, and when each is due.
        self._groups: dict[int, _Group] = {}
        self._locked: list[int] = []
        self._heap: list[tuple[float, int, int]] = []
        self._unscored: set[int] = set()
        self._play()

    def levels(self) -> list[int]:
        """The bytes in use during each task, if every copy took no time."""
        corrections = list(accumulate(self._corrections))
        return [level + corrections[task] for task, level in enumerate(self._levels)]

    def _play(self) -> None:
        lives = self.lives
        lasting = [one for one, maker in enumerate(lives.maker) if maker < 0 and self.sizes[one]]
        for tensor in lasting:
            self._admit(tensor, -1)
        for self._now, operation in enumerate(lives.step.operations):
            made = sum(self.sizes[tensor] for tensor in operation.makes)
            task = Task(self._now, operation.seconds, None)
            self._run(task, lives.reads[task.position], made + operation.workspace, operation.makes)
            for tensor in operation.writes:
                self._forget_copy(tensor)
                self._ready[tensor] = len(self.tasks)
            self._now += 1
            for tensor in lives.dying[task.position]:
                self._bury(tensor)
            for tensor in lives.reads[task.position]:
                self._leave_as_found(tensor)
        self._now = lives.count
        kept = [one for one in lasting if lives.end[one] == lives.count]
        wanted = tuple(one for one in kept if one not in self.starts_on_host)
        self._run(Task(lives.count, 0.0, None), wanted, 0, ())

    def _run(self, task: Task, reads: tuple[int, ...], extra: int, makes: tuple[int, ...]) -> None:
        depth = len(self._locked)
        if self._absent:
            for tensor in reads:
                if tensor in self._absent and (recipe := self._absent[tensor].recipe):
                    self._recompute(tensor, recipe)
                self._locked.append(tensor)
        else:
            self._locked.extend(reads)
        fetched = [tensor for tensor in reads if tensor in self._absent]
        self._free_up(extra + sum(self.sizes[tensor] for tensor in fetched))
        del self._locked[depth:]
        index = len(self.tasks)
        for tensor in fetched:
            self._admit(tensor, index)
        self._levels.append(self._used + extra)
        self._corrections.append(0)
        self.tasks.append(task)
        self._clock += task.seconds
        for tensor in reads:
            self._resident[tensor] = index
        self._unscored.update(reads)
        for tensor in makes:
            if self.sizes[tensor]:
                self._admit(tensor, index)
                self._ready[tensor] = index + 1

    def _recompute(self, tensor: int, recipe: Recipe) -> None:
        self._replays += len(recipe.operations)
        if self._replays > _MOST_REPLAYS * self.lives.count:
            raise OverBudget
        action = Action(Kind.RECOMPUTE, tensor, recipe.operations, recipe.sources)
        task = Task(self._now, recipe.seconds, action)
        self._run(task, recipe.sources, self.lives.peak_of(recipe, tensor), (tensor,))
        self._release_sources(tensor, recipe)

    def _admit(self, tensor: int, task: int) -> None:
        if absence := self._absent.pop(tensor, None):
            absence.stop = task
        self._resident[tensor] = task
        self._used += self.sizes[tensor]
        self._unscored.add(tensor)

    def _bury(self, tensor: int) -> None:
        if self._dependents.get(tensor) or self.lives.end[tensor] >= self._now:
            return
        self._forget_copy(tensor)
        if self._resident.pop(tensor, None) is not None:
            self._used -= self.sizes[tensor]
        elif (absence := self._absent.pop(tensor, None)) and absence.recipe:
            self._release_sources(tensor, absence.recipe)

    def _release_sources(self, tensor: int, recipe: Recipe) -> None:
        self._groups.pop(tensor).root().seconds -= recipe.seconds
        for source in recipe.sources:
            del self._dependents[source][tensor]
            self._bury(source)
            self._leave_as_found(source)

    def _forget_copy(self, tensor: int) -> None:
        if tensor in self._on_host:
            self._on_host.remove(tensor)
            self._host_used -= self._host_bytes(tensor)

    def _host_bytes(self, tensor: int) -> int:
        """One that starts on the host ends there, so it keeps its place throughout."""
        return 0 if tensor in self.starts_on_host else self.sizes[tensor]

    def _leave_as_found(self, tensor: int) -> None:
        lives = self.lives
        if tensor not in self.starts_on_host or self._dependents.get(tensor):
            return
        is_done = lives.uses[tensor][-1] < self._now
        if is_done and lives.end[tensor] == lives.count and tensor in self._resident:
            self._evict(tensor, None)

    def _free_up(self, size: int) -> None:
        limit = self.budget - self.reserve - size
        if self._used <= limit:
            return
        locked = set(self._locked)
        for tensor in self._unscored - locked:
            if tensor in self._resident and tensor not in self.lives.step.fixed:
                self._queue(tensor, self._choice(tensor)[0])
        self._unscored &= locked
        while self._used > limit and self._heap:
            score, tensor, last_task = heappop(self._heap)
            if tensor in locked:
                self._unscored.add(tensor)
            elif self._resident.get(tensor) == last_task:
                current, recipe = self._choice(tensor)
                if current <= score * _STALE:
                    self._evict(tensor, recipe)
                else:
                    self._queue(tensor, current)
        if self._used + size > self.budget:
            raise OverBudget

    def _queue(self, tensor: int, score: float) -> None:
        if score < _NEVER:
            heappush(self._heap, (score, tensor, self._resident[tensor]))

    def _due(self, tensor: int) -> int:
        """When it is next needed, or else when it is gone."""
        use, end = self.lives.next_use(tensor, self._now), self.lives.end[tensor]
        dues = self._dependents.get(tensor)
        if dues:
            return min(dues.values()) if use is None else min(use, *dues.values())
        return end + 1 if use is None else use

    def _choice(self, tensor: int) -> tuple[float, Recipe | None]:
        """The score of the cheaper way to evict it, and its recipe if that is to drop it."""
        size, due = self.sizes[tensor], self._due(tensor)
        best, choice = self._offload_seconds(tensor, due) / size, None
        if recipe := self._recipe(tensor, due):
            saved = size - sum(self.sizes[one] for one in recipe.sources if self._dies(one, due))
            nearby = sum(group.seconds for group in self._neighbours(tensor, recipe))
            seconds = _ACTION_SECONDS + recipe.seconds + self.policy.neighbour_weight * nearby
            if saved > 0 and seconds / saved < best:
                best, choice = seconds / saved, recipe
        absence = max(min(due, self.lives.count) - self._now, 0)
        return best / (absence + 0.01) ** self.policy.patience, choice

    def _offload_seconds(self, tensor: int, due: int) -> float:
        size, is_copied = self.sizes[tensor], tensor in self._on_host
        needed = 0 if is_copied else self._host_bytes(tensor)
        if not self.host or self._host_used + needed > self.host.capacity:
            return _NEVER
        seconds = size / self.host.bytes_per_second
        price = self.policy.link_price
        is_spent = self.lives.end[tensor] < min(due, self.lives.count)  # It never comes back.
        back = _ACTION_SECONDS + (0.0 if is_spent else price * seconds)
        if is_copied or self._is_constant(tensor):
            return back
        is_busy = self._link_seconds + seconds > self._clock
        return back + _ACTION_SECONDS + (1.0 if is_busy else price) * seconds

    def _is_constant(self, tensor: int) -> bool:
        lives = self.lives
        is_lasting = lives.maker[tensor] < 0 and lives.end[tensor] == lives.count
        return is_lasting and tensor not in lives.writers

    def _dies(self, tensor: int, due: int) -> bool:
        return self.lives.end[tensor] < due - 1 and not self._dependents.get(tensor)

    def _recipe(self, tensor: int, due: int) -> Recipe | None:
        lives, small = self.lives, self.sizes[tensor] // _NEGLIGIBLE
        if lives.maker[tensor] < 0 or (due > lives.count and not lives.step.may_end_dropped):
            return None

        def is_alive(one: int) -> bool:
            return one in self._resident or one in self._absent

        def stays(one: int) -> bool:
            return is_alive(one) and (self.sizes[one] <= small or not self._dies(one, due))

        return lives.recipe(tensor, self._now, due, stays) or lives.recipe(
            tensor, self._now, due, is_alive
        )

    def _neighbours(self, tensor: int, recipe: Recipe) -> set[_Group]:
        near = (*recipe.sources, *self._dependents.get(tensor, ()))
        return {self._groups[one].root() for one in near if one in self._groups}

    def _evict(self, tensor: int, recipe: Recipe | None) -> None:
        size, due = self.sizes[tensor], self._due(tensor)
        absence = Absence(
            tensor, self._resident.pop(tensor) + 1, recipe, self._ready.get(tensor, 0)
        )
        self._absent[tensor] = absence
        self.absences.append(absence)
        self._used -= size
        self._corrections[absence.start] -= size
        self._corrections[-1] += size
        if recipe:
            self._forget_copy(tensor)
            self._groups[tensor] = _Group(recipe.seconds, self._neighbours(tensor, recipe))
            for source in recipe.sources:
                self._dependents.setdefault(source, {})[tensor] = due
        elif self.host and tensor not in self._on_host:
            is_used = absence.start > 0 or self.policy.gathers
            absence.is_copied = is_used and not self._is_constant(tensor)
            self._link_seconds += size / self.host.bytes_per_second * absence.is_copied
            self._on_host.add(tensor)
            self._host_used += self._host_bytes(tensor)
            self.host_peak = max(self.host_peak, self._host_used)
            if absence.start == 0 and not absence.is_copied:
                self.starts_on_host.add(tensor)


class _Group:
    """Dropped tensors that are made from one another, as a union-find set."""

    def __init__(self, seconds: float, joined: set[_Group]) -> None:
        self.parent: _Group | None = None
        self.seconds: float = seconds + sum(group.seconds for group in joined)
        for group in joined:
            group.parent = self

    def root(self) -> _Group:
        root = self
        while root.parent:
            root = root.parent
        if root is not self:
            self.parent = root
        return root

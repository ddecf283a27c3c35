"""Predicts when a comparison on a counter, such as `step % 500 == 0`, comes out the other way."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

from snugfit.frameworks.loops.rewrite import COMPARISONS

_SIGHTINGS = 3  # Two values of anything lie on a line.
_SURELY_A_COUNTER = 16  # Rises in a row.
_LONGEST_PERIOD = 10**7


class Sighting(NamedTuple):
    iteration: int
    value: float


class Condition:
    """One comparison in the code. Its value is the side that counts, less the other side."""

    def __init__(self, how: str) -> None:
        self._compare = COMPARISONS[how]
        self.outcomes: set[bool] = set()  # Since the job last did anything new.
        self.forced: bool | None = None  # The next outcome, where its counter can't be moved on.
        self.modulus: float | None = None
        self.value = self._stride = 0.0
        self.travelled = 0.0  # How far its value has risen in all.
        self._rare_outcome = {"Eq": True, "NotEq": False}.get(how)
        self._right: Any = 0
        self._was_seen = False
        self._is_a_bound = how in ("Lt", "LtE", "Gt", "GtE")
        self._passed: bool | None = None  # A bound's forced outcome stays while its count rises.
        self._rises = 0.0  # How often, if it has never fallen.

    def see(self, left: float, modulus: float | None, right: Any, outcome: bool) -> bool:
        """Gives the outcome that the script is to have."""
        if modulus is None and not isinstance(right, Collection):
            left, right = left - right, 0
        if self._was_seen and (change := left - self.value):
            self.travelled += max(0, change)
            self._rises = self._rises + 1 if change > 0 else -math.inf
            if change < 0:
                self._passed = None
            self._stride = min(change, self._stride or change, key=abs)
        self.value, self.modulus, self._right, self._was_seen = left, modulus, right, True
        if self.forced is not None:
            outcome, self.forced = self.forced, None
            if modulus is None and self._is_a_bound and self._rises > 0:
                self._passed = outcome
        outcome = outcome if self._passed is None else self._passed
        # Scripts often exempt step 0, and have no optimizer state then.
        if modulus is None or left:
            self.outcomes.add(outcome)
        return outcome

    @property
    def outcome(self) -> bool:
        return self._outcome(self.value)

    def is_occasion(self, outcome: bool) -> bool:
        return bool(self.modulus) and outcome is self._rare_outcome

    def turning_iteration(self, sightings: list[Sighting]) -> int | None:
        """From its first value in each of the latest iterations that reached it."""
        if len(self.outcomes) > 1 or len(sightings) < _SIGHTINGS or not self._stride:
            return None
        first, second, last = sightings[-_SIGHTINGS:]
        rate, earlier = _rate(second, last), _rate(first, second)
        if not math.isclose(rate, earlier, rel_tol=0.25):
            # Episodes add unevenly to a count of their steps. To reach it too soon is the safer.
            rate = 2 * self.travelled / last.iteration * (self._rises >= _SURELY_A_COUNTER)
        if not rate:
            return None
        stride = math.copysign(min(abs(self._stride), abs(last.value - second.value) or 1), rate)
        for strides in self._candidates(stride):
            value = self.value + strides * stride
            if strides > 0 and self._outcome(value) not in self.outcomes:
                return last.iteration + math.floor((value - last.value) / rate + 1e-9)
        return None

    def _candidates(self, stride: float) -> Collection[int]:
        """The numbers of strides after which it may turn, fewest first."""
        if self.modulus:
            return range(1, int(min(abs(self.modulus) / min(abs(stride), 1), _LONGEST_PERIOD)) + 1)
        bounds = self._right if isinstance(self._right, Collection) else [self._right]
        reaches = [
            (float(bound) - self.value) / stride for bound in bounds if isinstance(bound, Real)
        ]
        return sorted(
            {math.floor(n) + past for n in reaches if math.isfinite(n) for past in (0, 1)}
        )

    def _outcome(self, value: float) -> bool:
        return bool(self._compare(value % self.modulus if self.modulus else value, self._right))


def is_undecided(sightings: list[Sighting]) -> bool:
    """Whether another sighting is needed to tell a counter from a constant."""
    return len(sightings) == 1 or (
        len(sightings) < _SIGHTINGS and sightings[0].value != sightings[1].value
    )


def _rate(earlier: Sighting, later: Sighting) -> float:
    return (later.value - earlier.value) / (later.iteration - earlier.iteration)

"""Choosing the cheapest remedies that bring a step under a limit, by asking for its traces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

from snugfit.frameworks.fitting.requirement import Requirement
from snugfit.records.job import JobTrace, Remedy

Remedies = tuple[Remedy, ...]
_COMFORTABLE = 0.9  # Of the limit. A remedy that keeps a step under this is not needless.
_MOST_SIZED = 4  # Finding the pool that a trace needs takes many replays.


class Offer(NamedTuple):
    """A remedy that changes results, and so needs the user's consent."""

    option: str  # For `--allow`.
    effect: str
    remedies: Iterable[Remedies] = ()  # The sets to price it by, if it is quick to trace them.
    saves: int | None = None  # Or else its saving, if that is known.


class Step(Protocol):
    """A `Job` of one step at one set of shapes, which can also be run."""

    name: str  # Such as "A training step of resnet".
    trains: bool
    obstacles: list[str]  # Why a remedy could not be used, as sentences.

    def trace(self, remedies: Sequence[Remedy] = ()) -> JobTrace | None:
        """With all else that the pool holds. None where the step does not allow these."""

    def candidates(self, limit: int) -> Iterable[Remedies]:
        """The sets of remedies that are worth trying, cheapest first."""

    def offers(self, leanest: Remedies, limit: int) -> Iterable[Offer]: ...

    def build(self, remedies: Remedies, needed: int) -> Fitted: ...


class Fitted(Protocol):
    def __call__(self, *arguments: Any) -> Any: ...

    def snapshot(self, *arguments: Any) -> Callable[[], bool]:
        """Taken before a step. Calling it undoes the step, or says that it can't."""


class Choice(NamedTuple):
    remedies: Remedies
    requirement: Requirement
    fits: bool


def choose(step: Step, limit: int) -> Choice:
    """Where nothing fits, the remedies that come closest."""
    stock = step.trace()
    assert stock
    if Requirement(stock).fits(limit):
        return Choice((), Requirement(stock), True)
    choice = first_to_fit(step, step.candidates(limit), limit)
    if choice is None or not (choice.fits or least(choice.requirement) < least(Requirement(stock))):
        return Choice((), Requirement(stock), False)
    return _without_needless(step, choice, limit) if choice.fits else choice


def first_to_fit(step: Step, candidates: Iterable[Remedies], limit: int) -> Choice | None:
    tried = []
    for remedies in candidates:
        if trace := step.trace(remedies):
            if (requirement := Requirement(trace)).fits(limit):
                return Choice(remedies, requirement, True)
            tried.append(Choice(remedies, requirement, False))
    leanest = sorted(tried, key=lambda choice: least(choice.requirement))[:_MOST_SIZED]
    return min(leanest, key=lambda choice: choice.requirement.required(limit), default=None)


def least(requirement: Requirement) -> int:
    """What it would need with no fragmentation."""
    return requirement.peak + requirement.job.margin_bytes


def _without_needless(step: Step, choice: Choice, limit: int) -> Choice:
    """The last remedy is what made it fit. Each of the others has to earn its place."""
    for remedy in choice.remedies[:-1]:
        fewer = tuple(one for one in choice.remedies if one is not remedy)
        found = first_to_fit(step, [fewer], limit)
        most = max(least(choice.requirement), _COMFORTABLE * limit)
        if found and found.fits and least(found.requirement) <= most:
            choice = found
    return choice


@contextmanager
def turned_on(remedies: Sequence[Remedy], subject: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for remedy in remedies:
            stack.enter_context(remedy.turn_on(subject))
        yield

"""Plays a step under a few policies, and takes the fastest that keeps within the budget."""

from __future__ import annotations

from typing import Any

from snugfit.sizing.schedule.evictions import Evictions, OverBudget, Policy
from snugfit.sizing.schedule.lifetimes import Lifetimes
from snugfit.sizing.schedule.step import Host, Schedule, Step
from snugfit.sizing.schedule.timeline import Timeline

_FRUGAL = Policy(neighbour_weight=1.0)  # The one that reaches the smallest budgets.
_Changes = tuple[dict[str, Any], ...]  # Each is tried on the best policy so far.
_FOR_RECOMPUTING: _Changes = (
    {"neighbour_weight": 0.02},
    {"neighbour_weight": 0.2},
    {"patience": 0.2},
)
_FIRST_WITH_A_HOST = Policy(neighbour_weight=0.02, link_price=0.15, reserve=0.1, gathers=True)
_FOR_OFFLOADING: _Changes = (
    {"gathers": False},
    *({"link_price": price} for price in (0.3, 0.07, 0.6)),
    *({"reserve": share} for share in (0.02, 0.2)),
    {"patience": 1.0},
    {"patience": 4.0},  # Nearly "evict what is needed latest", for a step that waits on copies.
    *_FOR_RECOMPUTING[1:],
    {"link_price": 0.03},
)
_SHORT_STEP = 2000  # In operations. For one of these there is time to try each change twice.
_GOOD_ENOUGH = 1.01
_PRECISION = 1.02


def schedule(step: Step, budget: int, host: Host | None = None) -> Schedule | None:
    """None if the step can't keep within the budget. With no `host`, it only recomputes."""
    lives = Lifetimes(step)
    if lives.stock_peak <= budget:
        peak, seconds = lives.stock_peak, lives.stock_seconds
        return Schedule({}, frozenset(), peak, peak, seconds, seconds)
    if budget < _floor(lives, host):
        return None
    best: Schedule | None = None
    policy = _FIRST_WITH_A_HOST if host else _FRUGAL
    changes = _FOR_OFFLOADING * (1 + (lives.count < _SHORT_STEP)) if host else _FOR_RECOMPUTING
    tried = set()
    for change in ({}, *changes):
        trial = policy._replace(**change)
        found = None if trial in tried else _timed(lives, budget, host, trial)
        tried.add(trial)
        if found and (best is None or found.seconds < best.seconds):
            best, policy = found, trial
        if best and best.slowdown < _GOOD_ENOUGH:
            break
    # A greedy choice can fail under one budget and succeed under a smaller one.
    for share in (1.0, 0.97, 0.94, 0.9):
        best = best or _timed(lives, int(share * budget), host, _FRUGAL)
    return best


def smallest_budget(step: Step, host: Host | None = None) -> int:
    """A budget that `schedule` meets, within 2% of one that it does not."""
    lives = Lifetimes(step)
    low, high = max(_floor(lives, host), 1), lives.stock_peak
    if _play(lives, low, host, _FRUGAL):
        return min(low, high)
    while high > low * _PRECISION + 1:
        middle = max(int((low * high) ** 0.5), low + 1)
        if _play(lives, middle, host, _FRUGAL):
            high = middle
        else:
            low = middle
    return high


def _floor(lives: Lifetimes, host: Host | None) -> int:
    """What the largest operation needs, beside the lasting tensors that can't leave."""
    step = lives.step
    staying = {
        tensor
        for tensor in lives.dying[lives.count]
        if lives.maker[tensor] < 0 and (host is None or tensor in step.fixed)
    }
    needs = (
        sum(step.sizes[one] for one in {*operation.reads, *operation.makes} if one not in staying)
        + operation.workspace
        for operation in step.operations
    )
    return sum(step.sizes[tensor] for tensor in staying) + max(needs, default=0)


def _play(lives: Lifetimes, budget: int, host: Host | None, policy: Policy) -> Evictions | None:
    try:
        return Evictions(lives, budget, host, policy)
    except (OverBudget, RecursionError):  # Hundreds of dropped tensors in a row are no schedule.
        return None


def _timed(lives: Lifetimes, budget: int, host: Host | None, policy: Policy) -> Schedule | None:
    played = _play(lives, budget, host, policy)
    return Timeline(played).schedule() if played else None

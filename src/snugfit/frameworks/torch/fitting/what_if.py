"""What `fit` would do for a planned job: its steps are recorded, and the largest is scheduled.

Nothing is moved, so this costs one more run of the job and one schedule.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

from snugfit.frameworks.torch.fitting import budget, costs, rows
from snugfit.frameworks.torch.fitting.install import Installation
from snugfit.frameworks.torch.fitting.plans import Recording
from snugfit.frameworks.torch.fitting.steps import Steps
from snugfit.records.fit_request import Request
from snugfit.records.job import Fitted, JobTrace
from snugfit.records.trace import Trace
from snugfit.sizing.schedule import Host, Step, schedule, smallest_budget
from snugfit.sizing.target import Target

if TYPE_CHECKING:
    from snugfit.frameworks.torch.follower import Follower

_OPERATION_SHARE = 0.95  # Of the pool: what one operation can have, once all else has left.
_USUAL_CARD = "A100 80GB", 8.0  # As the simulator's, where only a size is given.
_ALIKE = 0.98  # A later step of nearly the same size is more typical.


class Forecast:
    def __init__(self, pool: int, target: Target, is_simulated: bool) -> None:
        self._target, self._is_simulated, self._largest = target, is_simulated, 0
        self._step: Step | None = None
        self._unsplit_bytes = 0  # The most that an operation needs which can't run by rows.
        self._rounds = False
        self._budget = budget.Budget(pool)
        request = Request(pool, "gpu" if is_simulated else "cpu", say=lambda _: None)
        self._installation = Installation(request, self._unbounded, self._note_step)
        if self._installation.fitter:
            self._installation.fitter.memory.has_stand_ins = True

    def _unbounded(self, device: Any) -> budget.Budget:
        """The job goes on past its pool, and each step is recorded."""
        made, card = self._budget, self._target.card
        made.limit, made.ceiling, made.can_idle = inf, inf, False
        if self._target.device == "gpu":
            made.share = budget.CARD_SHARE
            like = (card.name, card.capability) if card else _USUAL_CARD
            made.rates = costs.rates_of(device) if self._is_simulated else costs.rates_like(*like)
        return made

    def _note_step(self, steps: Steps) -> None:
        if not steps.trace or steps.alive_peak < _ALIKE * self._largest:
            return
        self._largest, pool = max(self._largest, steps.alive_peak), self._budget.pool
        recording = Recording(steps.trace, steps.memory, self._budget, self._budget.share * pool)
        self._step = recording.step
        for call, makes in steps.trace:
            needed = sum(one.size for one in {*makes, *(operand[1] for operand in call.operands)})
            if needed > _OPERATION_SHARE * pool:
                is_exact = rows.is_exact(call.operator)
                self._rounds |= is_exact is False
                if is_exact is None:
                    self._unsplit_bytes = max(self._unsplit_bytes, needed)

    def trace(self, stock: JobTrace) -> JobTrace | None:
        """One block stands for its tensors. None if no step ran, or one ran on several cards."""
        self._installation.finish()
        if self._step is None or (stock.place.ranks == 1 and len(stock.place.peaks) > 1):
            return None
        link_rate, share = self._budget.rates.link_bytes, self._budget.share
        host = Host(link_rate) if link_rate else None
        found = schedule(self._step, int(share * self._budget.pool), host)
        tensors = found.peak_bytes if found else smallest_budget(self._step, host)
        size = max(
            tensors if found else tensors / share,
            self._unsplit_bytes / _OPERATION_SHARE,
        )
        return replace(
            stock,
            orders=[Trace(array("q", [int(size)]), array("q", [0]))],
            calls=[(stock.calls[0][0], 1)],
            lines=(),
            margin_bytes=stock.margin_bytes * self._is_simulated,
            fitted=Fitted(found.slowdown, found.host_bytes, self._rounds) if found else None,
        )


@contextmanager
def forecast(follower: Follower, pool: int) -> Iterator[None]:
    follower.revise = Forecast(pool, follower.session.target, follower.is_simulated).trace
    yield

"""Notices when a training loop has nothing new to show, and moves the script on."""

import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from snugfit.plan.session import MOST_SECONDS, Session
from snugfit.plan.torch_ops.recorder import Recorder

_QUIET_STEPS = 12
_MOST_QUIET_STEPS, _MOST_QUIET_CALLS, _MOST_STEPS = 40, 200, 200
_FEW_CHOICES = 10  # So short a list holds settings to go through, rather than batches.


class Progress:
    """News is a new optimizer, weights unfrozen, or a larger input than any before."""

    def __init__(self, session: Session, recorder: Recorder) -> None:
        self.session, self.recorder = session, recorder
        self._phases: set[Hashable] = set()
        self._largest_input = 0
        self._news = (0, 0)  # The steps and the calls that there had been at the last.
        self._deadline = float("inf")

    def note_call(self, elements: int) -> None:
        recorder = self.recorder
        self._deadline = min(self._deadline, time.monotonic() + MOST_SECONDS)
        if elements > self._largest_input:
            self._largest_input, self._news = elements, (recorder.steps, recorder.module_calls)
        if recorder.module_calls - self._news[1] > _MOST_QUIET_CALLS:
            self.session.stop(f"the model had run {recorder.module_calls - 1} times")

    def note_step(self, optimizer: Any) -> None:
        recorder = self.recorder
        if (phase := (id(optimizer), len(optimizer.state))) not in self._phases:
            self._phases.add(phase)
            self._news = recorder.steps, recorder.module_calls
        is_endless = self._quiet_steps >= _MOST_QUIET_STEPS or recorder.steps >= _MOST_STEPS
        if is_endless or time.monotonic() > self._deadline:
            self.session.stop(
                f"it had taken {recorder.steps} steps, so what follows that loop is not counted"
            )

    def follow(self, items: Iterable[Any]) -> Iterable[Any]:
        is_few = isinstance(items, list | tuple) and len(items) <= _FEW_CHOICES
        return items if is_few or self.recorder.layers else self._cut_short(items)

    def _cut_short(self, items: Iterable[Any]) -> Iterator[Any]:
        """A range ends on its last turn, in which scripts tend to validate."""
        for item in items:
            steps, news = self.recorder.steps, self._news
            yield item
            is_repeat = self.recorder.steps > steps and self._news == news
            if is_repeat and self._quiet_steps >= _QUIET_STEPS:
                numbers = getattr(items, "iterable", items)  # As inside a progress bar.
                if isinstance(numbers, range) and item != numbers[-1]:
                    yield numbers[-1]
                return

    @property
    def _quiet_steps(self) -> int:
        return self.recorder.steps - self._news[0]

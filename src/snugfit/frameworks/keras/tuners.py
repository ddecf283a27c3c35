"""KerasTuner's searches, whose trials depend on chance and on losses that a plan does not have.

So a search is planned from the two ends of its space. A short, seeded random search is run as it
is. The private name `_retrieve` is tested with 1.4.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from snugfit.frameworks.script import users_line
from snugfit.frameworks.wrapping import wrap
from snugfit.frameworks.xla.recording import Recording

_ENDS = max, min  # For the first trials. A smaller stride or pool takes more memory.
_TRIALS, _MOST_SEEDED_TRIALS = 3, 8
_CAVEAT = (
    "The search at {} was planned with each whole-number hyperparameter at its largest, and at its "
    "smallest. Of choices that are not numbers, only a few were tried."
)


@cache
def install(recording: Recording) -> None:
    tuner, searches = sys.modules["keras_tuner"], _Searches(recording)
    wrap(tuner.Oracle, "__init__", searches.make_oracle)
    wrap(tuner.Oracle, "create_trial", searches.create_trial)
    wrap(tuner.HyperParameters, "_retrieve", searches.retrieve)


class _Searches:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._foreseeable: weakref.WeakSet[Any] = weakref.WeakSet()
        self._end: Callable[..., Any] | None = None  # That the running trial takes.
        self._trial: Any = None

    def make_oracle(
        self, make: Callable[..., None], oracle: Any, *args: Any, **options: Any
    ) -> None:
        make(oracle, *args, **options)
        is_short = 0 < (oracle.max_trials or 0) <= _MOST_SEEDED_TRIALS
        if is_short and options.get("seed") and type(oracle).__name__ == "RandomSearchOracle":
            self._foreseeable.add(oracle)

    def create_trial(self, create: Callable[..., Any], oracle: Any, tuner_id: str) -> Any:
        if oracle in self._foreseeable:
            return create(oracle, tuner_id)
        cutter, place = self._recording.cutter, users_line() or "search"
        self._recording.pool.caveats[_CAVEAT.format(place)] = None
        completed = sum(trial.status == "COMPLETED" for trial in oracle.trials.values())
        if completed >= _TRIALS and not cutter.cuts_nothing:
            cutter.cut_loops[place], oracle.max_trials = None, len(oracle.trials)
        self._end = dict(enumerate(_ENDS)).get(len(oracle.trials))
        self._trial = create(oracle, tuner_id)
        return self._trial

    def retrieve(self, retrieve: Callable[..., Any], chosen: Any, parameter: Any) -> Any:
        value = retrieve(chosen, parameter)
        is_running = self._trial is not None and self._trial.status == "RUNNING"
        if self._end and is_running and isinstance(value, int):
            is_unstepped = getattr(parameter, "step", 1) is None  # Then `values` is a sample.
            values = (
                (parameter.min_value, parameter.max_value) if is_unstepped else parameter.values
            )
            value = chosen.values[parameter.name] = self._end(values)
        return value

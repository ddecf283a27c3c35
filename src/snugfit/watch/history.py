"""A job's samples, in bounded memory however long it runs."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from snugfit.records.run import Sample

MOST_SAMPLES = 1024
_RECENT = 120


class History:
    def __init__(self) -> None:
        self.recent: deque[Sample] = deque(maxlen=_RECENT)  # As they were taken.
        self._whole: list[Sample] = []
        self._stride = 1  # How many samples each of those stands for.
        self._in_last = 1

    def add(self, sample: Sample) -> None:
        self.recent.append(sample)
        if self._in_last < self._stride:
            self._whole[-1] = merge([self._whole[-1], sample])
            self._in_last += 1
            return
        if len(self._whole) == MOST_SAMPLES:
            self._whole = [merge(self._whole[at : at + 2]) for at in range(0, MOST_SAMPLES, 2)]
            self._stride *= 2
        self._whole.append(sample)
        self._in_last = 1

    def samples(self) -> tuple[Sample, ...]:
        return tuple(self._whole)


def merge(samples: Sequence[Sample]) -> Sample:
    """One sample for them all: sizes keep their peaks, and rates their means."""
    figures: dict[str, Any] = {}
    for place, name in enumerate(Sample._fields):
        known = [(value, one.seconds) for one in samples if (value := one[place]) is not None]
        if known:
            values, weights = zip(*known, strict=True)
            is_peak = name == "at" or name.endswith("_bytes")
            figures[name] = max(values) if is_peak else fmean(values, weights)
    figures["seconds"] = sum(one.seconds for one in samples)
    return Sample(**figures)

"""Loops whose steps differ in size, as with random crops, graphs or a schedule of lengths."""

from __future__ import annotations

from collections.abc import Hashable

_TO_LOOK = 6_000  # The cost to spend on looking for variety, in a loop that has shown none.
_MOST_LOOKS, _LOOKS_AT_A_TREND = 3, 7
_TO_SAMPLE = 100_000  # For all of a job's loops whose sizes go up and down.
_TIMES_AT_A_CAP = 3  # A largest size that comes up so often is taken for a limit.
_BEYOND_A_SAMPLE = 0.25
_UNSURE = (
    "Steps differ in size in the loop at {}, and only some were run. "
    "The range allows {:.0%} for a larger one."
)


class Sampling:
    """What a job's loops share."""

    def __init__(self) -> None:
        self.to_spend = _TO_SAMPLE
        self.begun: set[Hashable] = set()  # Each loop is sampled once in each phase of the job.
        self.unsure: dict[str, None] = {}  # The loops that may have a larger step than was seen.

    @property
    def caveats(self) -> list[str]:
        return [_UNSURE.format(", ".join(self.unsure), _BEYOND_A_SAMPLE)] * bool(self.unsure)

    def uncounted_bytes(self, peak: int) -> int:
        return int(_BEYOND_A_SAMPLE * peak) * bool(self.unsure)


class Variety:
    """The sizes of the inputs that one loop gives to its models."""

    def __init__(self, sampling: Sampling, place: str, length: int | None) -> None:
        self._sampling, self._place, self._length = sampling, place, length
        self._sizes: dict[Hashable, dict[int, int]] = {}  # By call, and then by iteration.
        self._phase: Hashable = None  # In which this run of the loop is the one to be sampled.

    def note(self, call: Hashable, iteration: int, size: int) -> None:
        if iteration + 1 != self._length:  # A last batch is often smaller.
            sizes = self._sizes.setdefault(call, {})
            sizes[iteration] = max(size, sizes.get(iteration, 0))

    def next_to_run(self, now: int, cost: int, phase: Hashable, least_looks: int) -> int | None:
        """Where the loop would otherwise skip to its end. `cost` is that of one iteration."""
        sampling = self._sampling
        if (self._place, phase) not in sampling.begun:
            sampling.begun.add((self._place, phase))
            self._phase = phase
        if self._phase != phase:
            return None
        series = [list(sizes.values()) for sizes in self._sizes.values()]
        varied = [sizes for sizes in series if len(set(sizes)) > 1]
        left, affordable = max(0, (self._length or 0) - now), sampling.to_spend // cost
        uneven = list(filter(_goes_up_and_down, varied))
        if uneven or (varied and 0 < left <= affordable):
            sample = now + max(0, left - 1) // affordable if affordable else None
            sampling.to_spend -= cost * bool(affordable)
        else:
            looks = max(least_looks, min(_MOST_LOOKS, _TO_LOOK // cost))
            looks = min(_LOOKS_AT_A_TREND, affordable) if varied else looks
            spread = ((self._length or 0) * n // (looks + 1) for n in range(1, looks + 1))
            sample = next((number for number in spread if number >= now), None)
        runs_all = sample == now == max(map(len, series), default=0)
        if runs_all or all(sizes.count(max(sizes)) >= _TIMES_AT_A_CAP for sizes in uneven):
            sampling.unsure.pop(self._place, None)
        else:
            sampling.unsure[self._place] = None
        return sample


def _goes_up_and_down(sizes: list[int]) -> bool:
    return sorted(sizes) not in (sizes, sizes[::-1])

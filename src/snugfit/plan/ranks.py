"""A job of several ranks, as one `Job` that answers for the fullest of them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from snugfit.devices.limits import context_bytes
from snugfit.plan.command_job import CommandJob
from snugfit.records.errors import SnugfitError
from snugfit.records.job import JobTrace, Place, Remedy
from snugfit.records.sizes import format_size
from snugfit.sizing.target import Target

_ALIKE = 0.01  # Ranks whose peaks are closer than this share are taken to be the same.
_MOST_FOLLOWED = 8


class Ranks(ExitStack):
    """It follows the first rank and the last, and where those differ, some between them."""

    def __init__(self, first: CommandJob, target: Target, say: Callable[[str], None]) -> None:
        super().__init__()
        self._first, self._target, self._say = first, target, say
        self._stock = {first: _stock(first)}
        self._failure: str | None = None
        place = self._stock[first].place
        last = place.ranks - 1
        if last and not place.rank and not self._stock[first].unfaithful:
            self._follow(last)
            if len(self._one_of_each_kind()) > 1 or place.sends:
                between = _MOST_FOLLOWED - 2
                for rank in sorted(
                    {1 + (last - 1) * n // between for n in range(between)} - {last}
                ):
                    most = max(map(_need, self._stock.values()))
                    self._follow(rank)
                    needs = map(_need, self._stock.values())
                    if not place.sends and (1 - _ALIKE) * max(needs) <= most:
                        break
        self._jobs = self._one_of_each_kind()
        for job in self._stock.keys() - {first, *self._jobs}:
            job.close()

    def batch_size(self) -> int | None:
        return self._jobs[0].batch_size()

    def remedies(self) -> Sequence[Remedy]:
        return self._jobs[0].remedies()

    def with_batch(self, size: int) -> Remedy:
        fullest, *_ = [job.with_batch(size) for job in self._jobs]
        return fullest

    def trace(self, remedies: Sequence[Remedy] = ()) -> JobTrace | None:
        found = [job.trace(remedies) if remedies else self._stock[job] for job in self._jobs]
        traces = [self._with_strays(trace) for trace in found if trace]
        if len(traces) < len(found):
            return None
        fullest = max(traces, key=_need) if traces[1:] else traces[0]
        stops = (
            one.stopped for job, one in zip(self._jobs, traces, strict=True) if self._counts(job)
        )
        stopped = next(filter(None, stops), None)
        if fullest.place.sends and self._failure:  # Each stage of a pipeline has its own need.
            stopped = stopped or f"short of {self._failure}"
        return replace(
            fullest, stopped=stopped, caveats=(*self._remarks(fullest), *fullest.caveats)
        )

    def _follow(self, rank: int) -> None:
        self._say(f"Running rank {rank}")
        try:
            job = self.enter_context(self._first.of_rank(rank))
            trace = _stock(job)
        except SnugfitError as error:
            self._failure = (
                f"rank {rank}, which could not run alone ({str(error).splitlines()[-1]})"
            )
            return
        self._stock[job] = trace
        if trace.stopped and not self._stock[self._first].stopped:
            # Mostly for want of a checkpoint, which rank 0's run saved in a view of its own.
            self._failure = f"the rest of rank {rank}'s run, which stopped {trace.stopped}"

    def _counts(self, job: CommandJob) -> bool:
        """Whether its stop is the whole job's, and not only for running alone."""
        return bool(self._stock[self._first].stopped or not self._stock[job].stopped)

    def _one_of_each_kind(self) -> list[CommandJob]:
        """The fullest first."""
        if len(self._stock) == 1:
            return [self._first]
        needs = {job: _need(self._with_strays(trace)) for job, trace in self._stock.items()}
        kept: list[CommandJob] = []
        for job in sorted(needs, key=lambda job: -needs[job]):
            if not kept or needs[job] < (1 - _ALIKE) * needs[kept[-1]]:
                kept.append(job)
        return kept

    @property
    def _followed(self) -> list[Place]:
        return [trace.place for trace in self._stock.values()]

    @property
    def _strays(self) -> tuple[int, int]:
        """How many other ranks of a machine use rank 0's card as well, and the bytes of each."""
        home = self._followed[0].card
        visitors = [place for place in self._followed if place.card != home and home in place.peaks]
        return max(((abs(one.card - home), one.peaks[home]) for one in visitors), default=(0, 0))

    def _with_strays(self, trace: JobTrace) -> JobTrace:
        count, size = self._strays
        if not count or trace.place.card != self._followed[0].card:
            return trace
        remark = (
            f"Each other rank also puts {format_size(size)} on card {trace.place.card}, which is "
            "in the safety margin. Call torch.cuda.set_device first, and give torch.load a "
            "map_location."
        )
        return replace(
            trace,
            margin_bytes=trace.margin_bytes + count * size,
            outside_bytes=trace.outside_bytes + count * context_bytes(self._target.card),
            caveats=(remark, *trace.caveats),
        )

    def _remarks(self, trace: JobTrace) -> list[str]:
        place, remarks = trace.place, []
        if place.ranks > 1:
            ranks = ", ".join(map(str, sorted(one.rank for one in self._followed)))
            others = f", the fullest of those that were run ({ranks})" * (len(self._followed) > 1)
            remarks.append(f"This is for each card: rank {place.rank} of {place.ranks}{others}.")
        elif len(place.peaks) > 1:
            peaks = ", ".join(map(format_size, place.peaks.values()))
            remarks.append(f"This is for card {place.card}, the fullest. The cards hold {peaks}.")
        return remarks + [f"It leaves out {self._failure}."] * bool(self._failure)


def _stock(job: CommandJob) -> JobTrace:
    if not (trace := job.trace()):
        raise SnugfitError("The job could not be traced.")
    return trace


def _need(trace: JobTrace) -> int:
    return max(trace.orders[0].levels(), default=0) + trace.margin_bytes

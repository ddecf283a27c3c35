"""From a job's trace to the pool that it needs."""

from array import array
from dataclasses import dataclass, replace
from functools import cached_property

from snugfit.pool.caching import CachingPool
from snugfit.pool.core import LARGEST_SIZE
from snugfit.pool.replay import Player, smallest_size, survives
from snugfit.records.heap import Kind, Owner
from snugfit.records.incident import Incident
from snugfit.records.job import JobTrace
from snugfit.records.sizes import MIB
from snugfit.records.trace import Trace

# Real addresses, small tensors and thread timing differ from the replay's, so a pool counts as
# enough only if slightly smaller ones are too.
_SHRINKS = {"bfc": (0.97, 0.985, 1.0), "pytorch": (0.985, 1.0)}
_SEARCH_STEP = 0.005
_UNLIMITED = LARGEST_SIZE - 1


@dataclass(frozen=True)
class Requirement:
    job: JobTrace
    is_tight: bool = False  # Whether the pool is too small for cuDNN's fastest convolutions.

    @cached_property
    def levels(self) -> list[int]:
        trace = self.job.orders[0]
        levels = trace.levels()
        for at, event in enumerate(trace.events) if self.is_tight else ():
            if event in trace.optional:
                levels[at] -= trace.sizes[event]
        return levels

    @cached_property
    def peak(self) -> int:
        """The most bytes that are asked for and not yet freed."""
        return max(self.levels, default=0)

    def counted_peak(self, pool: int) -> int:
        """As the framework would report it from a pool of this size: in whole chunks."""
        player = Player(self.job.orders[0], min(pool, _UNLIMITED), self.job.allocator)
        return (
            max(self.peak, player.pool.stats.peak_bytes)
            if player.advance() and self.job.simulated
            else self.peak
        )

    def reserved(self, limit: int | None) -> int | None:
        """As `torch.cuda.max_memory_reserved` would report it, where the job gets to its end."""
        if not (self.job.simulated and self.job.allocator.policy == "pytorch"):
            return None
        player = Player(
            self.job.orders[0], min(limit or _UNLIMITED, _UNLIMITED), self.job.allocator
        )
        assert isinstance(player.pool, CachingPool)
        return int(player.pool.peak_pool_bytes) if player.advance() else None

    def fits(self, limit: int) -> bool:
        usable = min(limit, _UNLIMITED) - self.job.margin_bytes
        return usable >= max(self.peak, 1) and all(
            survives(trace, int(usable * shrink), self.job.allocator)
            for shrink in _SHRINKS[self.job.allocator.policy]
            for trace in self.job.orders
        )

    def required(self, limit: int | None = None) -> int:
        """The least pool that fits. It agrees with `fits` on which side of `limit` it lies."""
        is_enough = limit is not None and self.fits(limit)
        # A growing pool's last region is cut to its limit, so some smaller limit may just work.
        peak = self.counted_peak(limit) if limit and self.job.allocator.growth else self.peak
        least = max(peak + self.job.margin_bytes, 0 if is_enough or limit is None else limit + 1)
        size = smallest_size(self.fits, least, MIB, _SEARCH_STEP)
        return min(size, limit) if limit and is_enough else size

    def range(self, required: int) -> tuple[int, int]:
        """Where the real requirement should lie."""
        job = self.job
        spared = self.peak - replace(self, is_tight=True).peak if job.orders[0].optional else 0
        low = ((self.peak + required) / 2 - spared) * (1 - job.error) - job.modelled_bytes
        high = required * (1 + job.error) + job.modelled_bytes + job.uncounted_bytes
        return max(0, int(low)), int(high)

    def refusal(self, limit: int) -> Incident:
        """The first refusal under a limit that does not fit, or else under a smaller one."""
        # The margin is shown as taken, or it would pass for fragmentation.
        margin = min(self.job.margin_bytes, limit // 4)
        traces = [_after_margin(trace, margin) if margin else trace for trace in self.job.orders]
        while True:
            for trace in traces:
                player = Player(trace, limit, self.job.allocator)
                if not player.advance():
                    return player.incident()
            limit = int(limit * _SHRINKS["pytorch"][0])


def _after_margin(trace: Trace, size: int) -> Trace:
    """Blocks are numbered in the order of their allocation, so each moves up by one."""
    return replace(
        trace,
        sizes=array("q", [size, *trace.sizes]),
        events=array("q", [0, *(event + 1 if event >= 0 else event - 1 for event in trace.events)]),
        owners=[Owner(Kind.WORKSPACE, "the safety margin"), *trace.owners],
        streams=[*trace.streams[:1], *trace.streams],
        cache_emptied=[event + 1 for event in trace.cache_emptied],
        optional=frozenset(block + 1 for block in trace.optional),
    )

"""From a job's stages to the pool that it needs."""

import os
from array import array
from collections.abc import Sequence
from functools import cached_property

from snugfit.plan.ledger import Ledger, Stage, Threads, play
from snugfit.plan.target import Target
from snugfit.pool.core import LARGEST_SIZE
from snugfit.pool.replay import Allocator, Player, survives
from snugfit.records.heap import Kind, Owner
from snugfit.records.incident import Incident
from snugfit.records.sizes import GIB, MIB
from snugfit.records.trace import Trace

MOST_BATCH = 1 << 20
_MOST_ORDERS = 7
_STEP = 1.005
# Real addresses, small tensors and thread timing differ from the replay's, so a pool counts as
# enough only if slightly smaller ones are too.
_SHRINKS = (1.0, 0.985, 0.97)
_BLAS_WORKSPACE = 32 * MIB
_LARGEST_CONVOLUTION_WORKSPACE = GIB


class Sizing:
    def __init__(
        self,
        ledgers: Sequence[Ledger],
        target: Target,
        allocator: Allocator,
        doubt: float = 0.0,
        rebatch: dict[int, int] | None = None,
    ) -> None:
        """`doubt` is a share of the peak to set aside for what could not be followed."""
        self.ledgers, self.target, self.allocator, self.doubt = ledgers, target, allocator, doubt
        self.traces = [ledger.trace(rebatch) for ledger in ledgers]

    @classmethod
    def of(
        cls,
        stages: Sequence[Stage],
        target: Target,
        framework: str,
        growth: bool = False,
        doubt: float = 0.0,
    ) -> "Sizing":
        ledgers = _in_likely_orders(stages, target) if framework == "tensorflow" else [play(stages)]
        return cls(ledgers, target, target.allocator(framework, growth), doubt)

    def with_batch(self, before: int, after: int) -> "Sizing":
        return Sizing(self.ledgers, self.target, self.allocator, self.doubt, {before: after})

    @cached_property
    def levels(self) -> list[int]:
        return self.traces[0].levels()

    @cached_property
    def peak(self) -> int:
        return max(self.levels, default=0)

    @cached_property
    def workspace(self) -> int:
        """What cuDNN and cuBLAS take from the pool, and the allowance for doubt."""
        allowance = int(self.doubt * self.peak) if self.doubt else 0
        if self.target.device == "cpu":
            return allowance
        return allowance + _BLAS_WORKSPACE + _convolution_workspace(self.traces[0])

    def fits(self, limit: int) -> bool:
        room = min(limit, LARGEST_SIZE - 1) - self.workspace
        shrinks = _SHRINKS if self.allocator.policy == "bfc" else _SHRINKS[-1:]
        return room > 0 and all(
            survives(trace, int(room * shrink), self.allocator)
            for shrink in reversed(shrinks)
            for trace in self.traces
        )

    def required(self, limit: int | None = None) -> int:
        """The least pool that fits, and above `limit` if that does not.

        Which limits survive is not monotonic, so this climbs rather than bisects.
        """
        is_enough = limit is not None and self.fits(limit)
        size = max(self.peak + self.workspace, 0 if is_enough or limit is None else limit + 1)
        step = _STEP if self.allocator.policy == "bfc" else _STEP**2
        while not self.fits(size := -(-size // MIB) * MIB) and size < LARGEST_SIZE:
            size = int(size * step) + 1
        return min(size, limit) if limit and is_enough else size

    def largest_batch(self, batch: int, limit: int) -> int:
        """0 where none fits."""
        fitting, failing = (batch, MOST_BATCH + 1) if self.fits(limit) else (0, batch)
        while failing - fitting > 1:
            trial = (
                min(4 * max(fitting, 1), (fitting + failing) // 2)
                if fitting
                else max(1, failing // 4)
            )
            if self.with_batch(batch, trial).fits(limit):
                fitting = trial
            else:
                failing = trial
        return fitting

    def refusal(self, limit: int) -> Incident:
        """The first refusal under a limit that does not fit, or else under a smaller one."""
        # The allowance is shown as taken, or it would pass for fragmentation.
        shown = min(self.workspace, limit // 4)
        traces = [_after_allowance(trace, shown) for trace in self.traces] if shown else self.traces
        room = limit
        while True:
            for trace in traces:
                player = Player(trace, room, self.allocator)
                if not player.advance():
                    return player.incident()
            room = int(room * _SHRINKS[1])


def _after_allowance(trace: Trace, size: int) -> Trace:
    """Blocks are numbered in the order of their allocation, so each moves up by one."""
    events = array("q", [0, *(event + 1 if event >= 0 else event - 1 for event in trace.events)])
    owners = [Owner(Kind.WORKSPACE, "the allowance"), *trace.owners]
    return Trace(array("q", [size, *trace.sizes]), events, owners)


def _in_likely_orders(stages: Sequence[Stage], target: Target) -> list[Ledger]:
    """TensorFlow's order of operations varies. The first is a typical one with a single thread."""
    peaks: list[tuple[int, Ledger]] = []
    for seed in range(_MOST_ORDERS):
        ledger = play(stages, Threads(1, seed))
        peaks.append((max(ledger.trace().levels(), default=0), ledger))
        peaks.sort(key=lambda pair: pair[0])
        if seed >= 2 and peaks[-1][0] <= 1.02 * peaks[0][0]:
            break
    ledgers = [ledger for _, ledger in peaks]
    ledgers.insert(0, ledgers.pop(len(ledgers) // 2))
    if target.device == "cpu":
        workers = max(2, min(8, os.cpu_count() or 1))
        ledgers += [play(stages, Threads(workers, seed)) for seed in range(2)]
    return ledgers


def _convolution_workspace(trace: Trace) -> int:
    """cuDNN's usual algorithms want about as much as the largest feature map."""
    largest = {Kind.WEIGHTS: 0, Kind.ACTIVATIONS: 0}
    for size, owner in zip(trace.sizes, trace.owners, strict=True):
        if owner and owner.kind in largest and len(owner.shape or ()) >= 4:
            largest[owner.kind] = max(largest[owner.kind], size)
    if not largest[Kind.WEIGHTS]:
        return 0
    return min(_LARGEST_CONVOLUTION_WORKSPACE, largest[Kind.ACTIVATIONS] or sum(trace.sizes) // 20)

"""The `Job` that a finished run of a PyTorch script leaves."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from snugfit.frameworks.allocations import Allocations
from snugfit.frameworks.loops.cutting import Growth
from snugfit.frameworks.torch import advice, remedies
from snugfit.frameworks.torch.attribution import INPUT
from snugfit.frameworks.torch.card_recorder import CardRecorder
from snugfit.frameworks.torch.follower import EVALUATION, GENERATION, TRAINING, Follower, Seen
from snugfit.frameworks.torch.host_recorder import HostRecorder
from snugfit.frameworks.torch.ranks import cards
from snugfit.records.diagnosis import Cause
from snugfit.records.errors import NeedsNewRun
from snugfit.records.heap import Kind
from snugfit.records.job import JobTrace, Remedy
from snugfit.records.plan import Call
from snugfit.records.sizes import format_size
from snugfit.records.trace import Trace
from snugfit.sizing.target import Target

INSTALL_CUDA = "pip install --force-reinstall torch"
# How far off a trace may be, as a share. The simulator's is from the published jobs.
_ERROR = {"simulated": 0.01, "cpu": 0.03, "gpu": 0.15}
_ERROR_PER_GUESS, _MOST_GUESSES = 0.05, 4
_ERROR_OF_EXTRAPOLATION = 0.02
_ERROR_OF_SHUFFLING = 0.04  # Another order of padded batches fragments the pool otherwise.
_MARGIN_OF_AN_ESTIMATE = 0.04  # For cuDNN's and cuBLAS's workspaces, which the CPU does not take.
_UNCOUNTED = (
    "It selects from a large tensor by its values, which are not known. "
    "The range allows {} for selecting all of it."
)
_TEMPORARY = (Kind.ACTIVATIONS, Kind.WORKSPACE)


@dataclass
class TorchJob:
    own: JobTrace
    seen: Seen
    target: Target
    turned_on: Sequence[Remedy] = ()
    has_shapes: bool = False
    shapes: Mapping[int, tuple[int, ...] | None] = field(default_factory=dict)  # See `Allocations`.
    routed: Set[int] = frozenset()  # Blocks that hold some of the batch, as an expert's do.
    card_of_stream: Sequence[int] = (0,)
    revise: Callable[[JobTrace], JobTrace | None] | None = None

    def batch_size(self) -> int | None:
        return self._worst.batch_size

    def remedies(self) -> Sequence[Remedy]:
        return list(
            advice.worth_trying(self.seen, self.own, self._worst, self._at_peak, self.target)
        )

    def with_batch(self, size: int) -> Remedy:
        return advice.batch_of(self.seen, self.own, self._worst, size)

    def trace(self, wanted: Sequence[Remedy] = ()) -> JobTrace | None:
        if remedies.needing_a_run(wanted, self.has_shapes) != remedies.needing_a_run(
            self.turned_on, self.has_shapes
        ):
            raise NeedsNewRun
        trace = self.own
        if sizes := remedies.scaling(wanted):
            trace = self._scaled(*sizes, any(one.micro_batch for one in wanted))
        if remedies.EXPANDABLE in wanted:
            settings = ",".join(
                filter(None, [trace.allocator.settings, "expandable_segments:True"])
            )
            trace = replace(trace, allocator=replace(trace.allocator, settings=settings))
        trace = cards.on_one_card(trace, self.card_of_stream)
        return self.revise(trace) if self.revise else trace

    @cached_property
    def _live_at_peak(self) -> set[int]:
        trace = self.own.orders[0]
        levels = trace.levels()
        events = trace.events[: levels.index(max(levels)) + 1] if levels else ()
        return {event for event in events if event >= 0} - {~event for event in events if event < 0}

    @cached_property
    def _worst(self) -> Call:
        """The call that made most of the peak's temporaries, which may outlive it as a leak."""
        trace, start, made = self.own.orders[0], 0, []
        for call, stop in self.own.calls:
            blocks = self._live_at_peak.intersection(trace.events[start:stop])
            sizes = (trace.sizes[block] for block in blocks if _kind(trace, block) in _TEMPORARY)
            made.append((sum(sizes), call))
            start = stop
        return max(made, key=lambda one: one[0])[1]

    @cached_property
    def _at_peak(self) -> Counter[Kind]:
        trace, held = self.own.orders[0], Counter[Kind]()
        for block in self._live_at_peak:
            held[_kind(trace, block)] += trace.sizes[block]
        return held

    def _scaled(self, before: int, after: int, accumulates: bool) -> JobTrace:
        """The calls with that batch get the new one, and so does any whose batch is larger.

        Gradient accumulation changes only training.
        """
        trace, start = self.own.orders[0], 0
        sizes = array("q", trace.sizes)
        for call, stop in self.own.calls:
            batch = call.batch_size or 0
            on_each_card = -(-batch // self.seen.replicas)
            changes = (batch == before or batch > after) and (
                call.name == TRAINING or not accumulates
            )
            for block in trace.events[start:stop] if changes else ():
                owner = trace.owners[block] if block >= 0 else None
                shape = owner and owner.kind in _TEMPORARY and self.shapes.get(block, owner.shape)
                if shape and (block in self.routed or _holds_batch(shape, on_each_card)):
                    sizes[block] = -(-sizes[block] * after // batch)
            start = stop
        return replace(self.own, orders=[replace(trace, sizes=sizes)])


def finish(follower: Follower, stopped: str | None) -> TorchJob | None:
    session, recorder = follower.session, follower.recorder
    seen, cutter = follower.seen, follower.cutter
    if not follower.is_following:
        return None
    log = recorder.log
    if session.error and seen.needs_cuda:
        seen.unfaithful = "it makes a call that only CUDA has"
    elif not (follower.calls or follower.work):
        return None
    _restart_if_that_helps(follower)
    growth = cutter.finish()
    starts = follower.calls or [(Call(TRAINING, None, None), 0)]
    ends = [*(start for _, start in starts[1:]), len(log.events)]
    _label_data(log, starts[0][1])
    caveats = {**seen.caveats, **follower.loaders.caveats}
    if places := ", ".join(cutter.cut_loops):
        caveats[f"Iterations that repeat were skipped, in the loops at {places}."] = None
    caveats.update(dict.fromkeys(cutter.sampling.caveats))
    trace = JobTrace(
        orders=[log.trace()],
        calls=[(call, end) for (call, _), end in zip(starts, ends)],
        framework="pytorch",
        method=f"PyTorch {torch.__version__}",
        allocator=session.target.allocator("pytorch"),
        dialect="torch2",
        error=_ERROR_OF_EXTRAPOLATION * bool(growth)
        + _ERROR_OF_SHUFFLING * follower.loaders.lengths_vary,
        uncounted_bytes=cutter.sampling.uncounted_bytes(log.peak_bytes),
        margin_bytes=seen.margin_bytes,
        outside_bytes=cards.outside_bytes(session.target.card),
        place=cards.place(session),
        memory_fraction=seen.memory_fraction,
        lines=log.lines,
        stopped=stopped or cutter.stopped,
        unfaithful=seen.unfaithful,
        caveats=tuple(caveats),
    )
    if growth:
        trace = _with_growth(replace(trace, modelled_bytes=growth.error), growth, seen)
    for block, owner in enumerate(log.owners):
        if owner.name == INPUT and owner.shape and owner.shape[0] in follower.loaders.row_counts:
            log.shapes[block] = None  # It has a row for each sample, whatever the batch.
    job = TorchJob(trace, seen, session.target, session.remedies, True, log.shapes)
    job.revise = follower.revise
    if isinstance(recorder, HostRecorder):
        return replace(job, own=_estimated(trace, recorder))
    assert isinstance(recorder, CardRecorder)
    recorder.give_back_ram()
    # An operation's temporary that lasts, such as cuBLAS's workspace, holds no batch.
    log.shapes.update(dict.fromkeys(recorder.temporaries & log.live))
    weight_shapes = recorder.attribution.weight_shapes
    return replace(
        job,
        own=_simulated(trace, recorder),
        has_shapes=bool(remedies.scaling(session.remedies)),
        routed={n for n in recorder.computed if log.owners[n].shape not in weight_shapes},
        card_of_stream=[card for card, _ in recorder.streams],
    )


def _restart_if_that_helps(follower: Follower) -> None:
    session = follower.session
    if follower.is_simulated and not follower.log.sizes and not session.error:
        session.restart(simulated=False)  # The script never used the card.
    may_retry = not (
        session.in_full or session.is_another_rank or session.remedies or follower.seen.unfaithful
    )
    if session.error and follower.cutter.cut_loops and may_retry:
        session.restart(in_full=True)


def _with_growth(trace: JobTrace, growth: Growth, seen: Seen) -> JobTrace:
    phases = {call.name for call, _ in trace.calls if call.place == growth.place}
    size, place = format_size(growth.size), growth.place
    if GENERATION in phases:
        sentence = f"The KV cache grows with each token generated at {place}, by {size} in all."
        return replace(trace, growing=sentence, growth_cause=Cause.KV_CACHE)
    if EVALUATION in phases and seen.gathers_predictions:
        sentence = f"The Trainer at {place} gathers {size} of predictions on the card to evaluate."
        return replace(trace, growing=sentence)
    return replace(trace, growing=growth.sentence)


def _simulated(trace: JobTrace, recorder: CardRecorder) -> JobTrace:
    from snugfit.frameworks.torch.simulated.values import uncounted
    from snugfit.simulator import inside

    unfaithful, unsure = None, max(uncounted, default=0)
    caveats = (_UNCOUNTED.format(format_size(unsure)),) if unsure else ()
    if unknown := inside.unknown_calls():
        unfaithful = f"it calls {', '.join(unknown[:3])}, which the simulated GPU lacks"
    return replace(
        trace,
        method=f"{trace.method}, on a simulated GPU",
        allocator=replace(trace.allocator, settings=recorder.settings),
        simulated=True,
        error=trace.error + _ERROR["simulated"],
        modelled_bytes=trace.modelled_bytes + inside.workspace_error_bytes(),
        uncounted_bytes=trace.uncounted_bytes + unsure,
        caveats=(*caveats, *trace.caveats),
        orders=[replace(one, optional=inside.optional_blocks(one)) for one in trace.orders],
        unfaithful=trace.unfaithful or unfaithful,
    )


def _estimated(trace: JobTrace, recorder: HostRecorder) -> JobTrace:
    device, log = recorder.target.device, recorder.log
    guesses, caveats = list(recorder.unfollowed)[:_MOST_GUESSES], list(trace.caveats)
    if guesses:
        caveats.insert(0, f"The range is wider for {'; '.join(guesses)}.")
    if device == "gpu" and not recorder.uses_card:
        caveats.append(
            "The script never asks for a GPU. This is an estimate for all but its data on one."
        )
        for block in (block for block, owner in enumerate(log.owners) if owner.kind is Kind.DATA):
            log.sizes[block] = 0
    return replace(
        trace,
        method=f"{trace.method}, on the CPU",
        install_hint=INSTALL_CUDA if device == "gpu" and torch.version.cuda is None else None,
        error=trace.error + _ERROR[device] + _ERROR_PER_GUESS * len(guesses),
        margin_bytes=int(_MARGIN_OF_AN_ESTIMATE * max(log.trace().levels(), default=0))
        * (device == "gpu"),
        caveats=tuple(caveats),
    )


def _label_data(log: Allocations, first_call: int) -> None:
    """What was there before the model ran, is no weight and never goes, is the data set."""
    for block in log.events[:first_call]:
        if block in log.live and log.owners[block][:2] == (Kind.ACTIVATIONS, INPUT):
            log.owners[block] = log.owners[block]._replace(kind=Kind.DATA, name="the data")


def _kind(trace: Trace, block: int) -> Kind:
    return owner.kind if (owner := trace.owners[block]) else Kind.OTHER


def _holds_batch(shape: tuple[int, ...], batch: int) -> bool:
    """It leads, or follows the sequence. A leading 1 is broadcast over the batch."""
    if shape[0] == 1 and batch > 1:
        return len(shape) == 3 and shape[1] == batch
    return shape[0] % batch == 0 or (len(shape) > 2 and shape[1] == batch)

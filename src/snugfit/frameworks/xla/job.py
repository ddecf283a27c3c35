"""A TensorFlow or JAX job that has run on the simulated GPU."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from snugfit.devices.nccl import communicator_bytes
from snugfit.frameworks.fitting import what_if
from snugfit.frameworks.xla import buffers
from snugfit.frameworks.xla import remedies as catalogue
from snugfit.frameworks.xla.attribution import Attribution
from snugfit.frameworks.xla.recording import Recording
from snugfit.frameworks.xla.unlimited import refused_request
from snugfit.records.errors import NeedsNewRun
from snugfit.records.heap import Kind
from snugfit.records.job import JobTrace, Remedy
from snugfit.records.plan import Call
from snugfit.records.trace import Trace
from snugfit.simulator import inside

_ERROR = 0.03  # A share: the order of operations varies between runs.
_ERROR_OF_EXTRAPOLATION = 0.05  # To another batch size, or through skipped iterations.
_LEAST_COMPILED = 1 << 16  # Bytes. A smaller block's contents are not worth reading.
_MOST_FOR_ORDER = 0.25  # Of the peak. A larger tensor leaves little choice of order.
_MAY_NOT_FIT = 0.7  # The peak's share of the limit.
_SGD_IN_JAX = replace(catalogue.PLAIN_SGD, code="optimizer = optax.sgd(learning_rate)")
_RECORDINGS: list[Recording] = []


def offer(recording: Recording, framework: str, method: str) -> None:
    """A script may use both frameworks, as when tf.data feeds JAX. The larger user is the job."""
    _RECORDINGS.append(recording)
    session = recording.session

    def finish(stopped: str | None) -> RecordedJob | None:
        refused = refused_request(session.error)
        if refused and recording.profiler and not recording.steps:
            with recording.step("building the model"):
                pass
        stepping = [one for one in _RECORDINGS if one.steps]
        if recording is not max(stepping, key=lambda one: one.log.peak_bytes, default=None):
            return None
        may_be_for_the_cuts = session.error and recording.cutter.cut_loops and not refused
        if may_be_for_the_cuts and not (session.in_full or session.remedies):
            session.restart(in_full=True)
        if refused:
            recording.log.allocate(*refused)
            stopped = "where it outgrew the largest pool that this machine's RAM can simulate"
        recording.check_that_it_uses_the_card()
        return RecordedJob(recording, framework, method, stopped)

    session.offer(finish)


class RecordedJob:
    def __init__(
        self, recording: Recording, framework: str, method: str, stopped: str | None
    ) -> None:
        self._recording, self._framework = recording, framework
        cutter, pool = recording.cutter, recording.pool
        log, *others = recording.cards()
        growth = cutter.finish()
        self._blocks = Attribution(
            log,
            recording.steps,
            recording.variables,
            recording.layer_names,
            buffers.read_dumps(_LEAST_COMPILED),
            cards=1 + len(others),
        )
        self._others = [one.trace() for one in others if one.peak_bytes > log.peak_bytes]
        unknown = inside.unknown_calls()
        skipped = (
            f"Iterations that repeat were skipped, in the loops at {', '.join(cutter.cut_loops)}."
        )
        card, trace = (
            recording.session.target.card,
            Trace(log.sizes, log.events, self._blocks.owners),
        )
        self._stock = JobTrace(
            orders=[replace(trace, optional=inside.optional_blocks(trace))],
            calls=_spans(recording, len(log.events)),
            framework=framework,
            method=f"{method}, on a simulated GPU",
            allocator=pool.allocator,
            dialect=recording.dialect,
            simulated=True,
            error=_ERROR + _ERROR_OF_EXTRAPOLATION * bool(growth),
            margin_bytes=_largest_variable(recording)
            if framework == "jax"
            else _margin_for_order(self._blocks, trace),
            modelled_bytes=inside.workspace_error_bytes(),
            outside_bytes=communicator_bytes(card, self._blocks.cards) if card else 0,
            memory_fraction=pool.fraction,
            memory_limit=pool.limit,
            lines=log.lines,
            growing=growth.sentence if growth else None,
            stopped=stopped or cutter.stopped,
            unfaithful=f"it calls {', '.join(unknown[:3])}, which the simulated GPU lacks"
            if unknown
            else None,
            caveats=(*pool.caveats, *[skipped] * bool(cutter.cut_loops), *cutter.sampling.caveats),
            uncounted_bytes=cutter.sampling.uncounted_bytes(log.peak_bytes),
        )

    def batch_size(self) -> int | None:
        levels, start, worst = self._stock.orders[0].levels(), 0, (0, 0)
        for call, end in self._stock.calls:
            if call.batch_size:
                worst = max(worst, (max(levels[start:end], default=0), call.batch_size))
            start = end
        return worst[1] or None

    def remedies(self) -> Sequence[Remedy]:
        """Those that need the job to be run again are left out where it fits with ease."""
        recording, stock = self._recording, self._stock
        found = [catalogue.FREEING] * bool(self._earlier_models())
        if any(one.owner.kind is Kind.OPTIMIZER and one.owner.shape for one in recording.variables):
            found.append(
                catalogue.PLAIN_SGD
                if recording.keras_remedies or self._framework != "jax"
                else _SGD_IN_JAX
            )
        limit = recording.session.target.limit_of(stock)
        if limit and max(stock.orders[0].levels(), default=0) > _MAY_NOT_FIT * limit:
            found += recording.keras_remedies
            is_keras_on_jax = self._framework == "jax" and recording.layer_names
            if self._framework == "tensorflow" or is_keras_on_jax:
                found.append(what_if.under_fit(limit))
        return found

    def with_batch(self, size: int) -> Remedy:
        return catalogue.with_batch(size)

    def trace(self, remedies: Sequence[Remedy] = ()) -> JobTrace | None:
        if _needing_a_run(remedies) != _needing_a_run(self._recording.session.remedies):
            raise NeedsNewRun
        stock, blocks = self._stock, self._blocks
        if what_if.budget_in(remedies):  # It has its own margin, and takes its pool in one piece.
            whole = replace(stock.allocator, growth=False)
            stock = replace(stock, margin_bytes=0, allocator=whole, fitted=what_if.cost())
        [trace] = stock.orders
        size, batch = catalogue.batch_size_in(remedies), self.batch_size()
        is_resized = bool(size and batch and size != batch)
        sizes = array("q", blocks.resized(batch, size) if size and batch else trace.sizes)
        if any(one.setting == catalogue.PLAIN_SGD.setting for one in remedies):
            for block, owner in enumerate(blocks.owners):
                if owner.kind is Kind.OPTIMIZER:
                    sizes[block] = 1
        trace = replace(trace, sizes=sizes)
        if catalogue.FREEING in remedies:
            trace = replace(trace, events=_freed_early(trace.events, self._earlier_models()))
        if is_resized and stock.margin_bytes and self._framework != "jax":
            stock = replace(stock, margin_bytes=_margin_for_order(blocks, trace))
        if size and batch and size < batch:  # cuDNN's workspaces shrink too, and so their error.
            stock = replace(stock, modelled_bytes=stock.modelled_bytes * size // batch)
        error = stock.error + _ERROR_OF_EXTRAPOLATION * is_resized
        if self._others:  # Only the first card's blocks are told apart.
            fullest = max(self._others, key=lambda other: max(other.levels()))
            calls = [(stock.calls[-1][0], len(fullest.events))]
            return None if remedies else replace(stock, orders=[fullest], calls=calls, lines=())
        return replace(stock, orders=[trace], error=error)

    def _earlier_models(self) -> dict[int, int]:
        """For each of their blocks, the event after its last use, where a new model comes later."""
        steps, blocks = self._recording.steps, self._blocks
        used = [one for one in self._recording.variables if one.last_step is not None]
        latest = max((one.made for one in used if one.owner.kind is Kind.WEIGHTS), default=0)
        early = {}
        for block, variable in blocks.variable_in.items():
            if variable.last_step is not None:
                end = steps[variable.last_step].end
                if blocks.born[block] < end < min(latest, blocks.died[block]):
                    early[block] = end
        return early


def _needing_a_run(remedies: Sequence[Remedy]) -> set[Remedy]:
    return {
        one
        for one in catalogue.on_the_model(remedies)
        if one.setting != catalogue.PLAIN_SGD.setting
    }


def _largest_variable(recording: Recording) -> int:
    """JAX frees on another thread, so a variable's new block may land in another hole."""
    return max((one.size for one in recording.variables), default=0)


def _margin_for_order(blocks: Attribution, trace: Trace) -> int:
    """In another run TensorFlow may order a graph otherwise, and hold two more tensors at once."""
    most = int(_MOST_FOR_ORDER * max(trace.levels(), default=0))
    sizes = (
        size
        for size, recorded, owner in zip(trace.sizes, blocks.log.sizes, blocks.owners)
        if owner.kind is Kind.ACTIVATIONS and recorded not in blocks.compiled and size <= most
    )
    largest = max(sizes, default=0)
    return 2 * largest if 2 * largest <= most else largest


def _spans(recording: Recording, events: int) -> list[tuple[Call, int]]:
    spans = [
        (call, list(steps)[-1].end) for call, steps in groupby(recording.steps, lambda s: s.call)
    ]
    return [*spans[:-1], (spans[-1][0], events)]


def _freed_early(events: Sequence[int], early: dict[int, int]) -> array[int]:
    due = defaultdict(list)
    for block, position in early.items():
        due[position].append(~block)
    changed = array("q")
    for position, event in enumerate(events):
        changed.extend(due.get(position, ()))
        if ~event not in early:
            changed.append(event)
    return changed

"""A Keras job whose steps were traced, with no GPU and nothing allocated."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from snugfit.devices import estimates
from snugfit.frameworks.fitting import what_if
from snugfit.frameworks.keras import steps
from snugfit.frameworks.keras.calls import TracedCall
from snugfit.frameworks.keras.steps import Step
from snugfit.frameworks.xla import remedies as catalogue
from snugfit.records.heap import Kind
from snugfit.records.job import JobTrace, Remedy
from snugfit.records.trace import Trace
from snugfit.sizing.orders import in_likely_orders
from snugfit.sizing.stages import Hold, Playback, Release, Stage, play
from snugfit.sizing.target import Target

_ERROR = {"cpu": 0.03, "gpu": 0.08}  # Shares, from the benchmarks.
_ERROR_WHEN_ROUGH, _ERROR_PER_UNKNOWN, _MOST_UNKNOWNS = 0.25, 0.05, 4
_FEATURE_MAPS_IN_A_COMPILED_STEP = 10  # Roughly, where its one buffer hides their shapes.
_ROUGH = "XLA would compile this step for the GPU, which can move its memory by a quarter or more."


@dataclass
class TracedJob:
    target: Target
    stages: list[Stage | TracedCall] = field(default_factory=list)
    growth: bool = False  # Whether the script asked for a growing pool,
    memory_limit: int | None = None  # or capped it.
    install_hint: str | None = None
    stopped: str | None = None
    _orders: dict[Hashable, list[Playback]] = field(default_factory=dict)

    @property
    def calls(self) -> list[TracedCall]:
        return [stage for stage in self.stages if isinstance(stage, TracedCall)]

    def batch_size(self) -> int | None:
        return self._worst_call().call.batch_size

    def remedies(self) -> Sequence[Remedy]:
        found = [remedy for call in self.calls for remedy in call.remedies]
        has_earlier_models = self._with_models_freed() != self.stages
        framework = steps.tracer().FRAMEWORK
        limits = self.target.limit(framework), self.memory_limit
        if framework != "pytorch" and (limit := min(filter(None, limits), default=None)):
            found.append(what_if.under_fit(limit))
        return list(dict.fromkeys(found + [catalogue.FREEING] * has_earlier_models))

    def with_batch(self, size: int) -> Remedy:
        return catalogue.with_batch(size)

    def trace(self, remedies: Sequence[Remedy] = ()) -> JobTrace | None:
        changes, size = catalogue.on_the_model(remedies), catalogue.batch_size_in(remedies)
        key = changes, catalogue.FREEING in remedies
        traced = [step for call in self.calls if (step := call.try_step(changes))]
        if len(traced) < len(self.calls):
            return None
        if key not in self._orders:
            self._orders[key] = in_likely_orders(self._stages(remedies), self.target)
        rebatch = {}
        if size and (batch := self._worst_call().call.batch_size):
            rebatch = {batch: size}
            for call in self.calls:
                if call.call.batch_size == batch:
                    call.prepare_for_batch(size, changes)
        orders = [order.trace(rebatch) for order in self._orders[key]]
        trace = self._job_trace(orders, self._orders[key][0], traced)
        if what_if.budget_in(remedies):  # Its steps hold their margins, and its pool is whole.
            whole = replace(trace.allocator, growth=False)
            return replace(trace, margin_bytes=0, allocator=whole, fitted=what_if.cost())
        return trace

    def _job_trace(self, orders: list[Trace], first: Playback, traced: list[Step]) -> JobTrace:
        framework = steps.tracer().FRAMEWORK
        unknowns = list(dict.fromkeys(what for step in traced for what in step.unknowns))
        is_rough = any(step.is_rough for step in traced)
        error = _ERROR_WHEN_ROUGH * is_rough + _ERROR_PER_UNKNOWN * len(unknowns[:_MOST_UNKNOWNS])
        levels = orders[0].levels()
        peak, kept = max(levels, default=0), levels[first.spans[-1][1] - 1]
        margin = int(error / 2 * peak + max(step.hidden_share for step in traced) * (peak - kept))
        if self.target.device == "gpu":
            margin += estimates.BLAS_WORKSPACE + _convolution_workspace(orders[0])
        more = len(unknowns[_MOST_UNKNOWNS:])
        wider = f"The range is wider for {'; '.join(unknowns[:_MOST_UNKNOWNS])}"
        wider += f", and {more} more." if more else "."
        return JobTrace(
            orders,
            first.spans,
            framework,
            traced[0].method,
            self.target.allocator(framework, self.growth),
            dialect="keras3" if framework == "tensorflow" else None,
            install_hint=self.install_hint,
            margin_bytes=margin,
            error=_ERROR[self.target.device] + error,
            memory_limit=self.memory_limit,
            stopped=self.stopped,
            caveats=(_ROUGH,) * is_rough + (wider,) * bool(unknowns),
        )

    def _stages(self, remedies: Sequence[Remedy]) -> list[Stage]:
        changes = catalogue.on_the_model(remedies)
        is_plain = catalogue.PLAIN_SGD in remedies
        slots = {key for call in self.calls for key in call.slots if is_plain}
        stages: list[Stage] = []
        # On TensorFlow, `fit` offloads earlier models and makes a weight with no copies.
        is_lean = what_if.budget_in(remedies) and steps.tracer().FRAMEWORK == "tensorflow"
        is_freeing = is_lean or catalogue.FREEING in remedies
        for stage in self._with_models_freed() if is_freeing else self.stages:
            if isinstance(stage, TracedCall):
                stages += stage.stages(changes)
            elif is_lean and isinstance(stage, Hold):
                stages.append(replace(stage, copies=1))
            elif not (_is_a_slot(stage) and stage.key in slots):  # type: ignore[attr-defined]
                stages.append(stage)
        return stages

    def _with_models_freed(self) -> list[Stage | TracedCall]:
        """Each variable goes after the last call that uses it, where another model comes later."""
        backwards: list[Stage | TracedCall] = []
        used_later: set[Hashable] = set()
        freed_already: set[Hashable] = set()
        for stage in reversed(self.stages):
            if isinstance(stage, TracedCall):
                if used_later and not stage.variables & used_later:
                    backwards += map(Release, stage.variables - freed_already)
                used_later |= stage.variables
            elif isinstance(stage, Hold):
                used_later.discard(stage.key)  # An earlier variable may have had its identity.
                used_later.add(None)
                freed_already.clear()
            elif isinstance(stage, Release):
                freed_already.add(stage.key)
            backwards.append(stage)
        return backwards[::-1]

    def _worst_call(self) -> TracedCall:
        calls = self.calls
        if len({call.call.batch_size for call in calls}) == 1:
            return next((call for call in reversed(calls) if call.verb == "train"), calls[-1])
        made = next(iter(self._orders.values()), None) or [play(self._stages(()))]
        levels, ends = made[0].trace().levels(), [end for _, end in made[0].spans]
        peaks = [max(levels[a:b], default=0) for a, b in zip([0, *ends], ends, strict=False)]
        return calls[peaks.index(max(peaks))]


def _is_a_slot(stage: Stage) -> bool:
    return isinstance(stage, Hold) and stage.tensor.owner.kind is Kind.OPTIMIZER


def _convolution_workspace(trace: Trace) -> int:
    """cuDNN's usual algorithms want about as much as the largest feature map."""
    largest = {Kind.WEIGHTS: 0, Kind.ACTIVATIONS: 0}
    for size, owner in zip(trace.sizes, trace.owners, strict=True):
        if owner and owner.kind in largest and len(owner.shape or ()) >= 4:
            largest[owner.kind] = max(largest[owner.kind], size)
    if not largest[Kind.WEIGHTS]:
        return 0
    feature_map = largest[Kind.ACTIVATIONS] or max(trace.sizes) // _FEATURE_MAPS_IN_A_COMPILED_STEP
    return min(estimates.LARGEST_CONVOLUTION_WORKSPACE, feature_map)

"""One call on a model, from its data to its stages."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import keras

from snugfit.frameworks.fitting import what_if
from snugfit.frameworks.keras import private, remedies, steps
from snugfit.frameworks.keras.compiled import CompiledStep
from snugfit.frameworks.keras.steps import Spec, Step, Verb
from snugfit.frameworks.tensorflow.dataflow import Dataflow
from snugfit.records.errors import NeedsNewRun, SnugfitError
from snugfit.records.heap import Kind, Owner
from snugfit.records.job import Remedy
from snugfit.records.plan import Call
from snugfit.sizing.stages import EndOfCall, Hold, Release, Stage, Tensor, scaling
from snugfit.sizing.target import Target

_BATCHES_SAMPLED = 32
_BATCHES_PREFETCHED = 2
_EXCHANGE = "the buffers in which the cards exchange gradients"
_LENGTH = f"the length of the data, of which {_BATCHES_SAMPLED} batches were seen"


@dataclass
class Feed:
    """What a call's data looks like."""

    batch: Any  # A nest of Specs, each as large as any that was seen.
    batches: int | None = None
    varies: bool = False
    whole_arrays: tuple[Spec, ...] = ()
    rows: int | None = None
    outputs: Any = None  # Of one batch, where the call is `predict`.


def feed_of(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    most: int | None = _BATCHES_SAMPLED,
    **options: Any,
) -> Feed:
    """Takes up to `most` batches, so it uses up the start of a generator."""
    adapter = private.get_data_adapter(x, y, sample_weight, shuffle=False, **options)
    is_arrays = private.holds_arrays(adapter)
    seen = list(
        map(
            steps.describe,
            islice(adapter.get_numpy_iterator(), 1 if is_arrays else most),
        )
    )
    if not seen:
        raise SnugfitError("The script's data set gave no batches.")
    largest = keras.tree.map_structure(_largest, *seen)
    varies = len({tuple(spec.shape[1:] for spec in steps.specs(batch)) for batch in seen}) > 1
    rows = len(keras.tree.flatten(x)[0]) if is_arrays else 0
    whole = tuple(steps.specs(steps.resized(largest, rows))) if is_arrays else ()
    batches = adapter.num_batches or (None if len(seen) == most else len(seen))
    return Feed(largest, batches, varies, whole, rows or sum(map(steps.batch_size, seen)))


def as_fed(batch: Any) -> Any:
    """Keras narrows float64 to its own float type."""
    return steps.map_specs(_largest, batch)


def _largest(*specs: Spec | None) -> Spec | None:
    present = [spec for spec in specs if spec]
    if not present:
        return None
    dtype = keras.config.floatx() if present[0].dtype == "float64" else present[0].dtype
    return Spec(tuple(map(max, zip(*(spec.shape for spec in present), strict=True))), dtype)


class TracedCall:
    """Its step is traced under each set of remedies when that is first asked for."""

    def __init__(
        self,
        model: Any,
        verb: Verb,
        feed: Feed,
        call: Call,
        target: Target,
        held: tuple[Hold, ...] = (),
        setting: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """`held` stays on the device meanwhile. `setting(model)` is entered around each trace."""
        self.verb, self.call, self.replicas = verb, call, replicas_of(model)
        self.variables = frozenset(map(id, private.all_variables(model)))
        optimizer = getattr(model, "optimizer", None) if verb == "train" else None
        self.slots = frozenset(id(v) for v in getattr(optimizer, "variables", ()) if v.ndim)
        self.remedies = [remedies.in_mixed_precision(target)] * remedies.is_in_float32(model)
        self.remedies += [remedies.PLAIN_SGD] * bool(self.slots)
        self._model, self._signature = weakref.ref(model), signature(model)
        self._batch, self._target, self._setting = per_replica(model, feed.batch), target, setting
        self._held = [*held, *_waiting_batches(feed, target), *_predictions(feed)]
        self._steps: dict[tuple[Remedy, ...], Step] = {}
        self._failed: set[tuple[Remedy, ...]] = set()
        self._unknowns = [_EXCHANGE] * (self.replicas > 1 and verb == "train")
        self._unknowns += [_LENGTH] * feed.varies

    def step(self, changes: Sequence[Remedy] = ()) -> Step:
        key = tuple(
            one for one in changes if self.verb == "train" or not remedies.is_for_training(one)
        )
        if key not in self._steps:
            self._steps[key] = self._trace(key)
        return self._steps[key]

    def try_step(self, changes: Sequence[Remedy]) -> Step | None:
        """None where the model does something that these remedies can't follow."""
        if changes and tuple(changes) not in self._failed:
            try:
                return self.step(changes)
            except NeedsNewRun:
                raise
            except Exception:
                self._failed.add(tuple(changes))
        return None if changes else self.step()

    def stages(self, changes: Sequence[Remedy]) -> list[Stage]:
        held = [] if what_if.budget_in(changes) else self._held  # Fit's step counts its own data.
        released = (Release(hold.key) for hold in held)
        ending = EndOfCall(self.call, self.replicas)
        return [*held, self.step(changes).stage, *released, ending]

    def prepare_for_batch(self, size: int, changes: Sequence[Remedy] = ()) -> None:
        """A compiled step does not grow evenly, so it is compiled again where the model allows."""
        stage = self.step(changes).stage
        if isinstance(stage, CompiledStep) and (model := self._unchanged_model()) is not None:
            with self._under(model, changes):
                stage.learn(model, math.ceil(size / self.replicas))

    def _trace(self, changes: tuple[Remedy, ...]) -> Step:
        if remedies.PLAIN_SGD in changes:
            others = tuple(one for one in changes if one != remedies.PLAIN_SGD)
            if (known := self._steps.get(others)) and isinstance(known.stage, Dataflow):
                return replace(known, stage=known.stage.with_plain_updates())
        if (model := self._unchanged_model()) is None:
            raise NeedsNewRun
        if budget := what_if.budget_in(changes):
            with self._setting(model):
                fitted: Step = what_if.keras_step(
                    model, self.verb, self._batch, self._target, budget
                )
                return fitted
        with self._under(model, changes):
            step = steps.tracer().trace(model, self.verb, self._batch, self._target, True)
        return replace(step, unknowns=[*step.unknowns, *self._unknowns])

    def _unchanged_model(self) -> Any:
        model = self._model()
        if model is None:
            return None
        with self._setting(model):
            return model if signature(model) == self._signature else None

    @contextmanager
    def _under(self, model: Any, changes: Sequence[Remedy]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._setting(model))
            for remedy in changes:
                if self.verb == "train" or not remedies.is_for_training(remedy):
                    stack.enter_context(remedy.turn_on(model))
            yield


def signature(model: Any) -> Hashable:
    """It changes when the model is compiled again, or any of it is frozen."""
    weights = tuple((id(variable), variable.trainable) for variable in model.variables)
    return weights, id(getattr(model, "optimizer", None))


def per_replica(model: Any, batch: Any) -> Any:
    return steps.resized(batch, math.ceil(steps.batch_size(batch) / replicas_of(model)))


def replicas_of(model: Any) -> int:
    strategy = private.strategy_of(model)
    return int(getattr(strategy, "cards", strategy.num_replicas_in_sync)) if strategy else 1


def data_on_device(feed: Feed) -> tuple[Hold, ...]:
    """On TensorFlow, Keras makes each array one constant, which lies in the pool."""
    if keras.config.backend() != "tensorflow":
        return ()
    return tuple(
        Hold(
            object(),
            Tensor(
                spec.size, Owner(Kind.DATA, "the arrays given to Keras", spec.shape, spec.dtype)
            ),
        )
        for spec in feed.whole_arrays
    )


def _waiting_batches(feed: Feed, target: Target) -> Iterator[Hold]:
    """tf.data prepares batches ahead, and on the CPU they are in the same pool."""
    if target.device == "cpu" and keras.config.backend() == "tensorflow":
        following = feed.batches - 1 if feed.batches else _BATCHES_PREFETCHED
        for _ in range(min(_BATCHES_PREFETCHED, following)):
            for spec in steps.specs(feed.batch):
                owner = Owner(Kind.ACTIVATIONS, "input", spec.shape, spec.dtype)
                resize = scaling(spec.size, steps.batch_size(feed.batch), 1)
                yield Hold(object(), Tensor(spec.size, owner, resize))


def _predictions(feed: Feed) -> Iterator[Hold]:
    """TensorFlow keeps every batch's outputs on the device, and then joins them."""
    if keras.config.backend() == "tensorflow" and (feed.batches or 0) > 1:
        for spec in steps.specs(predictions(feed)):
            owner = Owner(Kind.DATA, "the predictions", spec.shape, spec.dtype)
            yield from (Hold(object(), Tensor(spec.size, owner)) for _ in range(2))


def predictions(feed: Feed) -> Any:
    """The Specs of what `predict` returns."""
    batch = steps.batch_size(feed.batch)

    def joined(output: Any) -> Spec:
        first, *rest = output.shape or (1,)
        rows = (first or batch) * (feed.rows or batch) // batch
        return Spec((rows, *(side or 1 for side in rest)), output.dtype)

    return steps.map_specs(joined, feed.outputs)

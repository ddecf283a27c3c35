"""Stands in for a Keras 3 model's calls where there is no simulated GPU, and traces their steps."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import keras
import numpy as np

from snugfit.frameworks.keras import calls, placeholders, private, steps
from snugfit.frameworks.keras.calls import Feed
from snugfit.frameworks.keras.job import TracedJob
from snugfit.frameworks.keras.methods import CALLS, Arguments, lengthen, replace_method
from snugfit.frameworks.keras.simulated import as_probabilities
from snugfit.frameworks.keras.steps import Spec, Verb
from snugfit.frameworks.keras.tracing import Tracing
from snugfit.frameworks.session import Session
from snugfit.frameworks.wrapping import wrap
from snugfit.frameworks.xla.own_loops import OWN_LOOP
from snugfit.records.heap import Kind, Owner
from snugfit.sizing.stages import Hold, Tensor

_EPOCHS_RUN = 2


def install(session: Session, install_hint: str | None) -> None:
    tracing = Tracing(session, install_hint)
    stand_ins = _StandIns(tracing)
    session.offer(stand_ins.finish)
    placeholders.install(stand_ins.note_variable, lambda: tracing.is_busy)
    keras.config.disable_traceback_filtering()  # It is slow, and the planner shortens them itself.
    for name in CALLS:
        replace_method(keras.Model, name, getattr(stand_ins, name))
    replace_method(keras.Model, "export", stand_ins.run_unwatched)
    wrap(keras.Model, "__call__", stand_ins.call)
    wrap(keras.optimizers.Optimizer, "apply", stand_ins.update)
    # On the class that defines it: Keras won't compile a loaded model that seems to override it.
    trainer = next(parent for parent in keras.Model.__mro__ if "compile" in vars(parent))
    replace_method(trainer, "compile", _compile)


def _compile(model: Any, given: Arguments, compile_: Callable[..., None]) -> None:
    compile_(model, **given)
    private.note_jit_compile(model, given["jit_compile"])


class _StandIns:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self._log_names: dict[Hashable, list[str]] = {}  # Of the steps that the user wrote.
        self._outputs: dict[Hashable, Any] = {}

    def finish(self, stopped: str | None) -> TracedJob | None:
        job = self.tracing.finish(stopped)
        if job and keras.config.backend() == "tensorflow":
            from snugfit.frameworks.tensorflow.pretend_gpu import SETTINGS

            job.growth, job.memory_limit = SETTINGS.growth, SETTINGS.limit
        return job

    def note_variable(self, variable: Any, hold: Hold) -> None:
        self.tracing.session.take_over()
        self.tracing.hold(variable, hold)

    def fit(self, model: Any, given: Arguments, _: Any) -> Any:
        data = given["x"], given["y"], given["sample_weight"]
        validation = given["validation_data"]
        if given["validation_split"] and validation is None:
            data, validation = private.train_validation_split(data, given["validation_split"])
        feed = calls.feed_of(
            *data, batch_size=given["batch_size"], class_weight=given["class_weight"]
        )
        first = len(self.tracing.job.stages)
        logs = self._plan(model, "train", "fit", feed, held := calls.data_on_device(feed))
        epochs = range(given["initial_epoch"], given["epochs"])
        if validation is not None:
            size = given["validation_batch_size"] or given["batch_size"]
            other = calls.feed_of(
                *keras.utils.unpack_x_y_sample_weight(validation), batch_size=size
            )
            results = self._plan(
                model, "test", "validation", other, held + calls.data_on_device(other)
            )
            logs |= {f"val_{name}": value for name, value in results.items()}
            if len(epochs) > 1:
                self.tracing.again(first)
        return _run_callbacks(model, given["callbacks"], epochs, feed.batches, logs)

    def evaluate(self, model: Any, given: Arguments, _: Any) -> Any:
        data = given["x"], given["y"], given["sample_weight"]
        feed = calls.feed_of(*data, batch_size=given["batch_size"])
        return _results(
            self._plan(model, "test", "evaluate", feed, calls.data_on_device(feed)), given
        )

    def predict(self, model: Any, given: Arguments, _: Any) -> Any:
        feed = calls.feed_of(given["x"], most=given["steps"], batch_size=given["batch_size"])
        return self._predict(model, "predict", feed)

    def train_on_batch(self, model: Any, given: Arguments, _: Any) -> Any:
        return _results(self._plan(model, "train", "train_on_batch", _one_batch(given)), given)

    def test_on_batch(self, model: Any, given: Arguments, _: Any) -> Any:
        return _results(self._plan(model, "test", "test_on_batch", _one_batch(given)), given)

    def predict_on_batch(self, model: Any, given: Arguments, _: Any) -> Any:
        return self._predict(model, "predict_on_batch", _one_batch(given))

    def run_unwatched(self, model: Any, given: Arguments, method: Callable[..., Any]) -> Any:
        with self.tracing.busy():
            return method(model, **given)

    def update(self, apply: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.tracing.is_busy:
            self.tracing.session.stop(OWN_LOOP)
        return apply(optimizer, *args, **kwargs)

    def call(self, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`model(x)` in the script's own code."""
        leaves = [] if self.tracing.is_busy else keras.tree.flatten((args, kwargs))
        arrays = [
            leaf for leaf in leaves if isinstance(leaf, np.ndarray) or keras.ops.is_tensor(leaf)
        ]
        if not arrays or private.is_symbolic():
            return method(model, *args, **kwargs)
        if steps.tracer().is_abstract(arrays[0]):
            self.tracing.session.stop(OWN_LOOP)
        places = [
            place for place, leaf in enumerate(leaves) if any(leaf is array for array in arrays)
        ]
        skeleton = keras.tree.map_structure(
            lambda x: None if any(x is a for a in arrays) else x, (args, kwargs)
        )
        call = functools.partial(_call_with, method, skeleton, places)
        feed = Feed(calls.as_fed(steps.describe([arrays])), 1)
        key = self.tracing.key(model, repr(skeleton), feed.batch)
        if key not in self._outputs:
            with self.tracing.busy():
                self._outputs[key] = private.output_specs(
                    model, functools.partial(call, model), feed.batch[0]
                )
        self.tracing.add(
            model, "predict", "model call", feed, (), functools.partial(_called_eagerly, call)
        )
        return steps.map_specs(self._output, self._outputs[key])

    def _output(self, symbolic: Any) -> Any:
        spec = Spec(tuple(side or 1 for side in symbolic.shape), symbolic.dtype)
        is_float = spec.dtype.startswith("float")
        tensor = (
            placeholders.placeholder(spec) if is_float else keras.ops.zeros(spec.shape, spec.dtype)
        )
        owner = Owner(Kind.ACTIVATIONS, "outputs that the script keeps", spec.shape, spec.dtype)
        self.tracing.hold(tensor, Hold(object(), Tensor(spec.size, owner)))
        return tensor

    def _predict(self, model: Any, name: str, feed: Feed) -> Any:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(feed.batch)
        if (key := self.tracing.key(model, "predict", x)) not in self._outputs:
            step = model if keras.config.backend() == "jax" else lambda x: model.predict_step((x,))
            with self.tracing.busy():
                self._outputs[key] = private.output_specs(model, step, x)
        feed = replace(feed, outputs=self._outputs[key])
        self.tracing.add(model, "predict", name, feed, calls.data_on_device(feed))
        specs = calls.predictions(feed)
        return as_probabilities(steps.map_specs(lambda s: np.zeros(s.shape, s.dtype), specs))

    def _plan(
        self, model: Any, verb: Verb, name: str, feed: Feed, held: tuple[Hold, ...] = ()
    ) -> dict[str, float]:
        """Returns the logs."""
        private.require_compiled(model, name)
        key = self.tracing.key(model, (verb, calls.signature(model)), None)
        with self.tracing.busy():
            if private.has_stock_step(model, verb) or keras.config.backend() != "tensorflow":
                private.build_for(model, feed.batch, verb)
            elif key not in self._log_names:
                from snugfit.frameworks.keras.on_tensorflow import build_by_tracing

                logs = build_by_tracing(model, verb, calls.per_replica(model, feed.batch))
                self._log_names[key] = list(logs) if isinstance(logs, dict) else []
        self.tracing.add(model, verb, name, feed, held)
        names = self._log_names.get(key) or private.metric_names(model)
        return dict.fromkeys(sorted(names, key=lambda name: name != "loss"), 0.0)


def _run_callbacks(
    model: Any, given: Any, epochs: range, batches: int | None, logs: dict[str, float]
) -> Any:
    """They save checkpoints that the script loads later, and may call models themselves."""
    callbacks = keras.callbacks.CallbackList(
        given, add_history=True, model=model, verbose=0, epochs=epochs.stop, steps=batches
    )
    model.stop_training = False
    callbacks.on_train_begin()
    for epoch in epochs[:_EPOCHS_RUN]:
        callbacks.on_epoch_begin(epoch)
        callbacks.on_epoch_end(epoch, dict(logs))
    callbacks.on_train_end(dict(logs))
    lengthen(model.history, epochs)
    return model.history


def _call_with(
    method: Callable[..., Any], skeleton: Any, places: list[int], model: Any, tensors: Any
) -> Any:
    leaves = keras.tree.flatten(skeleton)
    for place, tensor in zip(places, tensors, strict=True):
        leaves[place] = tensor
    args, kwargs = keras.tree.pack_sequence_as(skeleton, leaves)
    return method(model, *args, **kwargs)


@contextmanager
def _called_eagerly(call: Callable[[Any, Any], Any], model: Any) -> Iterator[None]:
    """Makes the model's prediction step a direct call, which keeps every layer's output."""

    def step(data: Any) -> Any:
        kept: list[Any] = []
        with private.keeping_layer_outputs(kept):
            outputs = call(model, data[0])
        tensors = list(filter(keras.ops.is_tensor, keras.tree.flatten([outputs, kept])))
        is_a_graph = keras.config.backend() == "tensorflow"  # Which would let each go at once.
        return sys.modules["tensorflow"].identity_n(tensors) if is_a_graph else tensors

    def stateless_step(state: Any, data: Any) -> Any:
        variables = [v for group in private.state_groups(model, "predict") for v in group]
        with keras.StatelessScope(zip(variables, keras.tree.flatten(state), strict=True)):
            return step(data), None

    chosen = stateless_step if keras.config.backend() == "jax" else step
    with patch.dict(vars(model), predict_step=chosen), private.without_xla(model):
        yield


def _results(logs: dict[str, float], given: Arguments) -> Any:
    return logs if given["return_dict"] else [0.0] * len(logs) if len(logs) > 1 else 0.0


def _one_batch(given: Arguments) -> Feed:
    data = given["x"], given.get("y"), given.get("sample_weight")
    rows = len(keras.tree.flatten(given["x"])[0])
    return Feed(
        calls.feed_of(*data, batch_size=rows, class_weight=given.get("class_weight")).batch, 1
    )

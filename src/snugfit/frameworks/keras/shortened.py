"""Lets Keras 2 or 3 really run on the simulated GPU, with its loops cut short."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from snugfit.frameworks.fitting.what_if import install_if_asked
from snugfit.frameworks.keras import remedies, small_updates, sources, tuners, versions
from snugfit.frameworks.keras.methods import CALLS, Arguments, lengthen, replace_method
from snugfit.frameworks.script import users_line
from snugfit.frameworks.session import Session
from snugfit.frameworks.wrapping import wrap
from snugfit.frameworks.xla.recording import Recording
from snugfit.records.heap import Kind, Owner
from snugfit.records.tensors import tensor_bytes
from snugfit.startup.imports import when_imported

_STEPS_IN_AN_EPOCH = 3  # A later step meets the holes and the moved variables of those before.
_COST_OF_AN_EPOCH = 2_000  # Its callbacks may save the model, so few are run that tell nothing.


@dataclass
class _Call:
    name: str
    place: str | None
    batch_size: int | None
    steps: int = _STEPS_IN_AN_EPOCH
    # A smaller last batch has TensorFlow trace the step again for any size, and that graph stays.
    retraces: bool = False


def install(session: Session, keras: ModuleType, recording: Recording) -> None:
    calls = _Calls(session, keras, recording)
    fitter = (
        "tensorflow.fitting.keras2" if keras.__name__ == "tf_keras" else "keras.fitting.install"
    )
    install_if_asked(session.remedies, fitter)  # First, so that its calls are followed as well.
    for name in CALLS:
        replace_method(keras.Model, name, partial(calls.run, name))
    versions.filter_steps(keras, calls.steps)
    versions.filter_epochs(keras, calls.epochs)
    when_imported("keras_tuner", partial(tuners.install, recording))
    if policy := remedies.policy_in(session.remedies):
        versions.set_global_policy(keras, policy)
    wrap(keras.Model, "__call__", calls.call_directly)
    if versions.is_keras_2(keras):
        versions.filter_graph_mode_batches(keras, calls.batches)
    else:
        wrap(keras.optimizers.Optimizer, "apply", small_updates.apply)
    if (backend := versions.backend_of(keras)) != "jax":  # Where it runs nothing eagerly.
        wrap(keras.layers.Layer, "__call__", calls.call_layer)
    if backend != "tensorflow":  # Whose own variables are followed.
        versions.after_each_variable(keras, partial(_note_variable, recording))
    elif not versions.is_keras_2(keras):
        versions.make_zeros_eagerly(keras)
        keras.config.disable_traceback_filtering()  # It slows tracing.


class _Calls:
    def __init__(self, session: Session, keras: ModuleType, recording: Recording) -> None:
        self.session, self.keras, self.recording = session, keras, recording
        self._running: list[_Call] = []  # A callback may call another model.
        self._layers = [""]  # Those that are running, outermost first.

    def run(self, name: str, model: Any, given: Arguments, method: Callable[..., Any]) -> Any:
        outer = self._running[-1] if self._running else None
        if outer and given.get("_use_cached_eval_dataset"):
            call = _Call(
                "validation", outer.place, sources.batch_size_of(given["x"], given["batch_size"])
            )
        else:
            given["x"], batch_size = sources.prepare(name, given["x"], given.get("batch_size"))
            call = _Call(name, users_line(), batch_size)
        call.retraces = self._runs_a_graph(model)
        epochs = _prepare_fit(call, model, given) if name == "fit" else None
        self._running.append(call)
        try:
            with ExitStack() as stack:
                if name.endswith("_on_batch"):
                    stack.enter_context(self._step(call))
                result = method(model, **given)
        finally:
            self._running.pop()
        if epochs:
            lengthen(result, *epochs)
        if name == "predict":  # The batches' outputs are joined after the last step.
            with self._step(_Call(name, call.place, call.batch_size)):
                pass
        self._note_model(model)
        return result

    def call_directly(
        self, call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        inputs = sources.concrete_arrays((args, kwargs))
        if not inputs:
            return call(model, *args, **kwargs)
        is_outermost = not self.recording.is_busy
        with self.recording.step("model call", inputs):
            outputs = call(model, *args, **kwargs)
        if is_outermost or not self.recording.keras_remedies:
            self._note_model(model)
        return outputs

    def call_layer(self, call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.recording.is_busy and sources.concrete_arrays(args)):
            return call(layer, *args, **kwargs)
        self._layers.append(layer.name)
        self.recording.note_layer(layer.name)
        try:
            return call(layer, *args, **kwargs)
        finally:
            self._layers.pop()
            self.recording.note_layer(self._layers[-1])

    def epochs(self, numbers: range) -> Any:
        if len(numbers) == 1:
            return numbers
        return self.recording.cutter.for_loop(numbers, users_line() or "fit", False)

    def batches(self, bounds: list[Any]) -> list[Any]:
        is_cut = len(bounds) > _STEPS_IN_AN_EPOCH and self._may_cut(users_line() or "fit")
        return bounds[:_STEPS_IN_AN_EPOCH] if is_cut else bounds

    def steps(self, steps: Iterator[Any], epoch: Any) -> Iterator[Any]:
        """Every prediction is made, since the script counts on their number."""
        if not self._running:
            yield from steps
            return
        call = self._running[-1]
        if call.name == "fit":
            self.recording.extra_cost += _COST_OF_AN_EPOCH
        for number, step in enumerate(steps):
            is_enough = number >= call.steps and call.name != "predict"
            if is_enough and self._may_cut(call.place or call.name):
                break
            with self._step(call):
                yield step
        else:
            return
        if call.retraces and (last := _last_batch(step[-1], epoch)) is not None:
            call.retraces = False
            with self._step(call):
                yield (*step[:-1], iter([last]))
        if epoch is not None:
            epoch.data_adapter.on_epoch_end()

    def _runs_a_graph(self, model: Any) -> bool:
        """Of Keras 3, one batch at a time. XLA compiles for each size, whatever the graph's."""
        if versions.is_keras_2(self.keras) or versions.backend_of(self.keras) != "tensorflow":
            return False
        is_single = model.steps_per_execution == model.distribute_strategy.num_replicas_in_sync == 1
        return is_single and not (model.jit_compile or model.run_eagerly)

    def _may_cut(self, place: str) -> bool:
        """Not in a second run, of a script that failed when its loops were cut."""
        self.recording.cutter.cut_loops[place] = None
        return not self.recording.cutter.cuts_nothing

    @contextmanager
    def _step(self, call: _Call) -> Iterator[None]:
        with self.recording.step(call.name, place=call.place):
            self.recording.note_inputs((), call.batch_size)
            yield

    def _note_model(self, model: Any) -> None:
        recording = self.recording
        is_keras_2 = versions.is_keras_2(self.keras)
        if versions.backend_of(self.keras) == "tensorflow":
            recording.dialect = "tf2" if is_keras_2 else "keras3"
        recording.layer_names.update(layer.name for layer in versions.layers_of(model)[1:])
        recording.note_use(versions.backend_variables(model))
        if remedies.is_in_float32(model):
            recording.keras_remedies[remedies.in_mixed_precision(self.session.target)] = None


def _prepare_fit(call: _Call, model: Any, given: Arguments) -> tuple[range, int]:
    """Gives its epochs, and how many of them validate. Any may be skipped, so now they all do."""
    optimizer = versions.updating_optimizer(model)
    call.steps += getattr(optimizer, "gradient_accumulation_steps", None) or 0
    if not isinstance(given["validation_data"], (tuple, list)):
        given["validation_data"], _ = sources.prepare("evaluate", given["validation_data"], None)
    epochs = range(given["initial_epoch"], given["epochs"])
    every, given["validation_freq"] = given["validation_freq"], 1
    if isinstance(every, int):
        return epochs, epochs.stop // every - epochs.start // every
    return epochs, sum(number - 1 in epochs for number in every)


def _last_batch(batches: Iterator[Any], epoch: Any) -> Any:
    from snugfit.frameworks.tensorflow.batches import last_of

    is_even = epoch.steps_per_epoch or epoch.data_adapter.has_partial_batch is False
    return None if is_even else last_of(batches, epoch.num_batches)


def _note_variable(recording: Recording, variable: Any, is_a_slot: bool) -> None:
    shape = tuple(variable.shape)
    owner = Owner(
        Kind.OPTIMIZER if is_a_slot else Kind.WEIGHTS, variable.path, shape, variable.dtype
    )
    recording.note_variable(
        variable, owner, tensor_bytes(shape, variable.dtype) or math.prod(shape)
    )

"""The private API that is used on Keras 2 as well as Keras 3.

Tested with Keras 2.10, 2.15, 3.8 and 3.16, and with tf_keras 2.22.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

from snugfit.frameworks.wrapping import wrap

Steps = Iterator[Any]
_KERAS_2_LOOPS = "engine.data_adapter", "engine.training_arrays_v1", "engine.training_generator_v1"
_LOOPING_OVER_EPOCHS = "fit", "enumerate_epochs", "model_iteration"


def is_keras_2(keras: ModuleType) -> bool:
    return not hasattr(keras, "ops")


def backend_of(keras: ModuleType) -> str:
    return "tensorflow" if is_keras_2(keras) else str(keras.config.backend())


def layers_of(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def updating_optimizer(model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def inner_module(keras: ModuleType, name: str) -> Any:
    """Keras moved its source under `src` in 2.13."""
    try:
        return import_module(f"{keras.__name__}.src.{name}")
    except ModuleNotFoundError:
        return import_module(f"{keras.__name__}.{name}")


def downloader(keras: ModuleType) -> Any:
    """The module whose `get_file` fetches pretrained weights."""
    return inner_module(keras, "utils.data_utils" if is_keras_2(keras) else "utils.file_utils")


def allow_unwritten_weights(keras: ModuleType) -> None:
    """Recent versions refuse a large array that takes no space in its file."""
    if not is_keras_2(keras):
        inner_module(keras, "saving.saving_lib")._H5_DATASET_BOMB_FLOOR_BYTES = float("inf")


def set_global_policy(keras: ModuleType, policy: str) -> None:
    name = "mixed_precision.policy" if is_keras_2(keras) else None
    (inner_module(keras, name) if name else keras.mixed_precision).set_global_policy(policy)


def filter_steps(keras: ModuleType, change: Callable[[Steps, Any], Steps]) -> None:
    """Each epoch goes through `change(steps, epoch)`. Only Keras 3 has an `EpochIterator`."""
    if is_keras_2(keras):
        handler = inner_module(keras, "engine.data_adapter").DataHandler
        steps = handler.steps
        handler.steps = lambda self: change(steps(self), None)
    else:
        iterator = inner_module(keras, "trainers.epoch_iterator").EpochIterator
        steps = iterator._enumerate_iterator
        iterator._enumerate_iterator = lambda self: change(steps(self), self)


def filter_epochs(keras: ModuleType, change: Callable[[range], Iterable[int]]) -> None:
    """The loop over epochs goes through `change(numbers)`. It has no hook, but calls `range`."""

    def range_(*bounds: int) -> Iterable[int]:
        is_of_epochs = sys._getframe(1).f_code.co_name in _LOOPING_OVER_EPOCHS
        return change(range(*bounds)) if is_of_epochs and len(bounds) == 2 else range(*bounds)

    for name in _KERAS_2_LOOPS if is_keras_2(keras) else [f"backend.{backend_of(keras)}.trainer"]:
        inner_module(keras, name).range = range_


def filter_graph_mode_batches(keras: ModuleType, change: Callable[[list[Any]], list[Any]]) -> None:
    """Of Keras 2 with eager execution off, where it trains or evaluates on arrays."""
    loops = inner_module(keras, "engine.training_arrays_v1")
    make = loops.make_batches

    def make_batches(*sizes: int) -> Any:
        is_predicting = sys._getframe(1).f_locals["mode"] == "predict"
        return make(*sizes) if is_predicting else change(make(*sizes))

    loops.make_batches = make_batches


def after_each_variable(keras: ModuleType, note: Callable[[Any, bool], None]) -> None:
    """Of Keras 3. `note` is also told whether it is an optimizer's."""

    def initialize(run: Callable[..., None], variable: Any, value: Any) -> None:
        run(variable, value)
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name not in ("add_variable", "add_weight"):
            frame = frame.f_back
        note(variable, bool(frame) and "optimizer" in frame.f_globals["__name__"])

    wrap(inner_module(keras, "backend").Variable, "_initialize", initialize)


def make_zeros_eagerly(keras: ModuleType) -> None:
    """Of Keras 3 on TensorFlow, which traces a step twice if slots or metrics are made in it."""

    def initialize(run: Callable[..., None], variable: Any, initializer: Any) -> None:
        is_zeros = isinstance(initializer, keras.initializers.Zeros)
        with sys.modules["tensorflow"].init_scope() if is_zeros else nullcontext():
            run(variable, initializer)

    wrap(inner_module(keras, "backend").Variable, "_initialize_with_initializer", initialize)


def backend_variables(model: Any) -> list[Any]:
    """Those of the model and its optimizer, and the objects inside each that hold the memory."""
    slots = getattr(getattr(model, "optimizer", None), "variables", ())
    found = [*model.variables, *(slots() if callable(slots) else slots)]
    for attribute in ("_value", "_variable", "_primary"):
        found += [getattr(one, attribute) for one in found if hasattr(one, attribute)]
    return found

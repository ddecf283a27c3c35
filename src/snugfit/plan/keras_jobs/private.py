"""Every use of Keras's private API in planning. Tested with 3.16."""

import copy
import math
import mmap
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
from keras.src import backend
from keras.src.backend.common import global_state, masking
from keras.src.backend.common.autocast_scope import AutocastScope

from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing
from keras.src.utils import file_utils

from snugfit.plan.hollow import untouched_memory

get_data_adapter = data_adapters.get_data_adapter
train_validation_split = array_slicing.train_validation_split
FILE_UTILS = file_utils
GRAPH_RUNNER = "_run_through_graph"
SAVERS = [(keras.saving, "save_model"), (keras.saving, "save_weights"), (keras.models, "save_model")]
get_keras_mask, set_keras_mask = masking.get_keras_mask, masking.set_keras_mask


def hollow_array(shape: tuple[int, ...], dtype: str) -> Any:
    """Zeros that take no memory until they are written."""
    count = math.prod(shape)
    memory: mmap.mmap = untouched_memory(count * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def initializing_with(choose: Callable[[Any, Any], Any]) -> Any:
    """A patch under which `choose(variable, initializer)` gives the initializer to use."""
    initialize = backend.Variable._initialize_with_initializer
    return patch.object(
        backend.Variable,
        "_initialize_with_initializer",
        lambda variable, initializer: initialize(variable, choose(variable, initializer)),
    )


def on_host() -> Any:
    return keras.device("cpu:0") if keras.config.backend() == "tensorflow" else nullcontext()


def holds_arrays(adapter: Any) -> bool:
    return isinstance(adapter, data_adapters.ArrayDataAdapter)


def require_compiled(model: Any, method: str) -> None:
    model._assert_compile_called(method)


def variable_scope(model: Any) -> Any:
    strategy = strategy_of(model)
    return strategy.scope() if strategy else nullcontext()


def build_for(model: Any, batch: Any, verb: str) -> None:
    """Makes the weights, metrics and slots that the first step would."""
    idle = {} if verb == "train" else {"optimizer": None}
    if verb == "predict":
        idle |= {"_compile_loss": None, "_compile_metrics": None}
    before = {name: vars(model).get(name) for name in idle}
    vars(model).update(idle)
    try:
        with variable_scope(model):
            model._symbolic_build(data_batch=batch)
    finally:
        vars(model).update(before)


def metric_names(model: Any) -> list[str]:
    groups = (getattr(metric, "metrics", [metric]) for metric in model.metrics)
    names = [metric.name for group in groups for metric in group]
    if compiled := getattr(model, "_compile_metrics", None):
        names = [name for name in names if name not in {m.name for m in compiled.metrics}]
        names += list(compiled.result())
    return names


def jit_compile_as_given(model: Any) -> Any:
    """`compile` resolves "auto" for this machine, so the planner notes what it was given."""
    return vars(model).get("_snugfit_jit_compile", "auto" if not model.jit_compile else True)


def note_jit_compile(model: Any, given: Any) -> None:
    vars(model)["_snugfit_jit_compile"] = given


def strategy_of(model: Any) -> Any:
    return getattr(model, "_distribute_strategy", None)


def updating_optimizer(model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def all_variables(model: Any) -> list[Any]:
    optimizer = getattr(model, "optimizer", None)
    return [*model.variables, *(optimizer.variables if optimizer else ())]


def variable_keys(model: Any) -> dict[int, Hashable]:
    """From the identity of each TensorFlow handle to the key under which its variable is held."""
    values = {id(v): getattr(v._value, "values", [v._value])[0] for v in all_variables(model)}
    return {id(value.handle): key for key, value in values.items()}


def graph_of(operation: Any) -> Any:
    """The Functional model that does this one's work, if any does."""
    graph = getattr(operation, "_functional", operation)
    return graph if isinstance(graph, keras.Model) and hasattr(graph, "_nodes_by_depth") else None


def nodes_in_order(graph: Any) -> list[Any]:
    by_depth = sorted(graph._nodes_by_depth.items(), key=lambda item: -item[0])
    return [node for _, nodes in by_depth for node in nodes if node.operation and not node.is_input]


def pack_outputs(graph: Any, tensors: list[Any]) -> Any:
    return keras.tree.pack_sequence_as(graph._outputs_struct, tensors)


def children_of(operation: Any) -> list[Any]:
    return list(getattr(operation, "_layers", ()))


def clear_losses(model: Any) -> None:
    model._clear_losses()


def raw_value(variable: Any) -> Any:
    """Its value now, in its own type whatever the layer computes in."""
    with AutocastScope(None):
        return keras.ops.convert_to_tensor(variable.value)


def shared_seed() -> list[Any]:
    """The state that unseeded draws use, if any have been made. JAX can't trace those at all."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return [generator.state] if generator and keras.config.backend() != "jax" else []


def surroundings() -> Callable[[], AbstractContextManager[None]]:
    """Puts back, later, what the layers being called now take from their callers."""
    names = ("current_call_ctx", "autocast_scope")
    now = {name: copy.copy(global_state.get_global_attribute(name)) for name in names}

    @contextmanager
    def restored() -> Iterator[None]:
        before = {name: global_state.get_global_attribute(name) for name in names}
        for name, value in now.items():
            global_state.set_global_attribute(name, copy.copy(value))
        try:
            yield
        finally:
            for name, value in before.items():
                global_state.set_global_attribute(name, value)

    return restored

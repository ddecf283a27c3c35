"""Gives real values to the tensors that steer a TensorFlow job on the simulated GPU.

A skipped kernel leaves zeros. That would end each `while_loop` at once, mask every time step, skip
each update under loss scaling and fail every assertion. So predicates, sizes, masks and counts are
computed a second time, on the CPU. The card's own operation still runs, for its allocations.

It uses private names of graphs, of tf.data and of eager execution. Tested with 2.10, 2.15 and 2.22.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from snugfit.frameworks.wrapping import wrap
from snugfit.frameworks.xla import simulated_nccl

_HOST = "/device:CPU:0"
_SMALL, _MOST_INTEGERS = 64, 1 << 16  # Elements.
_OPAQUE = (tf.resource, tf.variant, tf.string)
# The size of their output depends on the values of their input.
_COUNTING = ("Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition")
_INCREMENT = "AssignAddVariableOp"
_COMPILED_ON_FIRST_USE = "FloorMod"  # That takes a second, and Keras makes each seed with it.
_MAKING_MASKS = ("NotEqual", "Any")
_READING_NO_VALUES = ("Shape", "ShapeN", "Size", "Rank", "Const", "Placeholder")
_CONTROL_FLOW = ("Enter", "Exit", "Merge", "Switch", "NextIteration", "LoopCond")
# What is assumed of activations and gradients: that they are finite, in range and not padding.
_THRESHOLDS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_ASSUMED = {
    **dict.fromkeys(("IsFinite", "NotEqual", *_THRESHOLDS), True),
    **dict.fromkeys(("IsNan", "IsInf", "Equal"), False),
}


class _State(threading.local):
    is_off = False
    compared = -1  # The elements of the activations that were last compared with a threshold.


_STATE = _State()


def install() -> None:
    simulated_nccl.install()
    wrap(tf.Graph, "_create_op_internal", _create_operation)
    wrap(pywrap_tfe, "TFE_Py_FastPathExecute", _execute)
    wrap(pywrap_tfe, "TFE_Py_Execute", _execute_slowly)
    wrap(StructuredFunctionWrapper, "__init__", _trace_for_the_host)


@contextmanager
def _turned_off() -> Iterator[None]:
    was_off, _STATE.is_off = _STATE.is_off, True
    try:
        yield
    finally:
        _STATE.is_off = was_off


def _trace_for_the_host(trace: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """tf.data runs its functions on the CPU, where every value is real."""
    with _turned_off():
        trace(*args, **kwargs)


def _create_operation(
    create: Callable[..., Any], graph: Any, op_type: str, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if op_type == _INCREMENT and _is_a_count(inputs[1]) and not GraphOrParentsInXlaContext(graph):
        with graph.as_default():
            return _increment(*inputs)
    operation = create(graph, op_type, inputs, *args, **kwargs)
    if _STATE.is_off or not (operation.type == "Assert" or _steers(operation)):
        return operation
    if "CPU" in operation.device.upper() or GraphOrParentsInXlaContext(graph):
        return operation
    with _turned_off(), graph.as_default(), graph.colocate_with(None, True), graph.device(_HOST):
        if operation.type == "Assert":
            operation._update_input(0, tf.constant(True))
            return operation
        with graph.control_dependencies([operation]):
            return _on_the_host(operation, {})


def _is_a_count(amount: Any) -> bool:
    return bool(tf.is_tensor(amount) and amount.dtype == tf.int64 and amount.shape.rank == 0)


def _increment(handle: Any, amount: Any) -> Any:
    """A counter of steps decides when accumulated gradients are applied."""
    total = tf.raw_ops.ReadVariableOp(resource=handle, dtype=amount.dtype) + amount
    return tf.raw_ops.AssignVariableOp(resource=handle, value=total)


def _steers(operation: Any) -> bool:
    if operation.type in _COUNTING:
        return True
    if len(outputs := operation.outputs) != 1 or not _is_discrete(outputs[0].dtype):
        return False
    is_a_mask = operation.type in _MAKING_MASKS and outputs[0].shape.rank == 2
    return (is_a_mask or _has_at_most(outputs[0], _SMALL)) and _needs_a_kernel(operation)


def _needs_a_kernel(operation: Any) -> bool:
    kind, tensors = operation.type, [*operation.inputs, *operation.outputs]
    if kind in _READING_NO_VALUES or kind in _CONTROL_FLOW or not operation.inputs:
        return False
    if kind.endswith(("Call", "If", "While", "Case")) or operation._is_stateful:
        return False
    dtypes = {tensor.dtype for tensor in tensors}
    return dtypes.isdisjoint(_OPAQUE) and not (dtypes == {tf.int32} and _stays_on_the_host(kind))


@cache
def _stays_on_the_host(kind: str) -> bool:
    """TensorFlow itself does most int32 arithmetic there, though not products or gathers."""
    output = op_def_registry.get(kind).output_arg[0]
    return any(
        output.name in kernel.host_memory_arg
        for kernel in kernels.get_registered_kernels_for_op(kind).kernel
        if kernel.device_type in ("GPU", "DEFAULT")
    )


def _on_the_host(operation: Any, copies: dict[Any, Any]) -> Any:
    """A copy of the operation, and of those before it as far as their values can be known."""
    if operation in copies:
        return copies[operation]
    first = operation.inputs[0]
    is_reduced = operation.type in ("All", "Any") and operation.outputs[0].shape.rank == 0
    if _is_assumed(operation):
        copy = tf.fill(tf.shape(operation.outputs[0]), _ASSUMED[operation.type]).op
    elif is_reduced and _is_assumed(first.op):
        copy = tf.constant(_ASSUMED[first.op.type]).op
    else:
        inputs = [
            _on_the_host(one.op, copies).outputs[one.value_index] if _is_knowable(one.op) else one
            for one in operation.inputs
        ]
        attributes = {n: value for n, value in operation.node_def.attr.items() if n[0] != "_"}
        dtypes = [output.dtype for output in operation.outputs]
        copy = operation.graph._create_op_internal(operation.type, inputs, dtypes, attrs=attributes)
    for output, original in zip(copy.outputs, operation.outputs):
        output.set_shape(original.shape)
    copies[operation] = copy
    return copy


def _is_knowable(operation: Any) -> bool:
    if "CPU" in operation.device.upper() or not _needs_a_kernel(operation):
        return False
    if operation._control_flow_context is not operation.graph._get_control_flow_context():
        return False
    tensors = [*operation.inputs, *operation.outputs]
    return _is_assumed(operation) or not any(map(_is_an_activation, tensors))


def _is_assumed(operation: Any) -> bool:
    return operation.type in _ASSUMED and any(map(_is_an_activation, operation.inputs))


def _is_an_activation(tensor: Any) -> bool:
    """Keras casts token numbers to floats, which are still the data."""
    if _is_discrete(tensor.dtype) or _has_at_most(tensor, _SMALL):
        return False
    return not (tensor.op.type == "Cast" and tensor.op.inputs[0].dtype.is_integer)


def _execute(execute: Callable[..., Any], context: Any, kind: str, *arguments: Any) -> Any:
    if kind == _INCREMENT and _is_a_count(arguments[2]):
        return _increment(*arguments[1:3])
    run = partial(execute, context, kind, *arguments)
    if kind == _COMPILED_ON_FIRST_USE and all(
        _has_at_most(one, _SMALL) for one in arguments if tf.is_tensor(one)
    ):
        with tf.device(_HOST):
            return run()
    return _with_values(run(), kind, arguments, run)


def _execute_slowly(
    execute: Callable[..., Any], context: Any, device: str, kind: Any, inputs: Any, *more: Any
) -> Any:
    """The way of an operation that is given NumPy arrays, and of a whole function."""
    result = execute(context, device, kind, inputs, *more)
    if (name := os.fsdecode(kind)).startswith("_") or name.endswith("Call"):
        return result
    return _with_values(result, name, inputs, partial(execute, context, _HOST, kind, inputs, *more))


def _with_values(result: Any, kind: str, arguments: Any, run_again: Callable[[], Any]) -> Any:
    first = result[0] if isinstance(result, (list, tuple)) and result else result
    if _STATE.is_off or not isinstance(first, tf.Tensor) or first.dtype in _OPAQUE:
        return result
    if kind in _THRESHOLDS and any(map(_was_skipped, arguments)):
        _STATE.compared = first.shape.num_elements()
    elif kind == "Where" and _is_of_skipped_values(arguments[-1]):
        with _turned_off(), tf.device(_HOST):  # Any of the real values might have passed.
            everywhere = tf.where(tf.ones_like(arguments[-1]))
        return everywhere if result is first else [everywhere]
    is_sampled_from = kind == "Softmax" and first.shape[-1] == first.shape.num_elements()
    most = _MOST_INTEGERS if _is_discrete(first.dtype) or is_sampled_from else _SMALL
    if not (kind in _COUNTING or _has_at_most(first, most)) or "GPU" not in first.backing_device:
        return result
    inputs = [one for one in tf.nest.flatten(arguments) if tf.is_tensor(one)]
    is_known = all(_has_at_most(one, _MOST_INTEGERS) for one in inputs)
    if kind == "All" and not is_known:
        return tf.nest.map_structure(lambda one: tf.constant(True, shape=one.shape), result)
    if (is_known or kind in _COUNTING) and not any(one.dtype in _OPAQUE for one in inputs):
        with suppress(tf.errors.OpError), tf.device(_HOST):  # Zeros may be out of its domain.
            return run_again()
    return result


def _was_skipped(value: Any) -> bool:
    """Whether it is an activation, rather than data that was copied to the card."""
    if not (isinstance(value, tf.Tensor) and value.dtype.is_floating) or _has_at_most(
        value, _SMALL
    ):
        return False
    return not (_has_at_most(value, _MOST_INTEGERS) and value.numpy().any())


def _is_of_skipped_values(mask: Any) -> bool:
    return bool(tf.is_tensor(mask) and mask.shape.num_elements() == _STATE.compared)


def _is_discrete(dtype: Any) -> bool:
    return bool(dtype.is_bool or dtype.is_integer)


def _has_at_most(tensor: Any, elements: int) -> bool:
    count = tensor.shape.num_elements()
    return count is not None and bool(count <= elements)

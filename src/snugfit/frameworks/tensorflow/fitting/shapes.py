"""Works out each tensor's shape and each node's cost, for one set of argument shapes.

Where a shape depends on the data or on a loop it is a guess, which only guides the plan.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from snugfit.frameworks.tensorflow import kernels
from snugfit.frameworks.tensorflow.fitting.graph import BRANCHES, CALLS, LOOPS, Function, Node, Port
from snugfit.frameworks.tensorflow.values import Inference, Value, is_knowable
from snugfit.records.errors import SnugfitError

_PASSES_ON = kernels.VIEWS - {"Reshape", "Squeeze", "ExpandDims", "Bitcast"}
_STORES = ("TensorListSetItem", "TensorListPushBack")
_UNKNOWN = Value(0, (), tf.variant)
_inference = Inference()


class Rates(NamedTuple):
    """How fast the device is. These only rank what to recompute."""

    flops: float
    bytes_per_second: float
    link_bytes_per_second: float | None = None  # To the host, from a GPU.


CPU = Rates(6e10, 1e10)


class UnknownShapes(SnugfitError):
    pass


def infer(function: Function, rates: Rates, arguments: Sequence[Value] = ()) -> None:
    """With no `arguments`, the function's own are described already."""
    for port, value in zip(function.arguments, arguments):
        port.value = value
    with tf.device("CPU:0"):  # Small integers are really computed, and must not touch the card.
        for node in function.nodes:
            infer_node(node, rates)


def storage_of(port: Port) -> Port:
    """The tensor that owns its buffer."""
    while port.node and port.view_of is not None:
        port = port.node.inputs[port.view_of]
    return port


def infer_node(node: Node, rates: Rates) -> None:
    op, outputs, inputs = node.op, node.outputs, [port.value for port in node.inputs]
    is_certain = not node.bodies and all(port.is_certain for port in node.inputs)
    for port in outputs:
        port.is_certain = is_certain and port.dtype != tf.variant
    if op in _PASSES_ON or op in ("IdentityN", "GuaranteeConst"):
        for number, port in enumerate(outputs):
            port.value, port.view_of = inputs[number], number
    elif op == "Const":
        proto = node.attr["value"].tensor
        shape, dtype = tuple(side.size for side in proto.tensor_shape.dim), outputs[0].dtype
        known = tf.make_ndarray(proto) if is_knowable(shape, dtype) else None
        _allocate(outputs[0], Value(0, shape, dtype, known=known))
    elif op == "ReadVariableOp":
        outputs[0].value = Value(0, inputs[0].shape, outputs[0].dtype)
    elif op in LOOPS:
        _infer_loop(node, inputs, rates)
    elif op in (*CALLS, *BRANCHES):
        _infer_call(node, inputs[op in BRANCHES :], rates)
    elif op.startswith(("TensorList", "Optional")) or any(value.elements for value in inputs):
        _infer_container(node, inputs)
    elif outputs:
        _infer_kernel(node, inputs, rates)


def _allocate(port: Port, value: Value) -> None:
    port.value, port.size = value, value.size


def _infer_kernel(node: Node, inputs: list[Value], rates: Rates) -> None:
    largest = max(inputs, key=lambda value: math.prod(value.shape), default=_UNKNOWN)
    for port, (shape, _, known) in zip(node.outputs, _results(node, inputs)):
        if shape is None or None in shape:
            if node.op.startswith("IteratorGetNext"):
                raise UnknownShapes("It reads batches of unknown size inside a loop")
            is_reserve = node.op.startswith("FusedBatchNorm")
            port.is_certain &= is_reserve
            shape = () if is_reserve else _bound(shape, largest.shape)
        _allocate(port, Value(0, shape, port.dtype, known=known))
        alike = [
            number
            for number, value in enumerate(inputs)
            if value.dtype == port.dtype and math.prod(value.shape) == math.prod(shape)
        ]
        is_whole = node.op in kernels.VIEWS_WHEN_WHOLE and alike[:1] == [0]
        if node.op in kernels.VIEWS or is_whole:
            port.size, port.view_of = 0, 0
        elif node.op in kernels.IN_PLACE:
            port.reuses = tuple(alike)
    shape, on_gpu = node.outputs[0].value.shape, rates.link_bytes_per_second is not None
    scratch = kernels.scratch(node, inputs, shape, on_gpu)
    node.workspace = sum(math.prod(sides) * dtype.size for sides, dtype in scratch)
    if on_gpu and node.op.startswith(("Conv", "FusedBatchNorm")):  # cuDNN wants channels first.
        node.workspace = sum(port.value.size for port in (*node.inputs, *node.outputs))
    elif patches := not on_gpu and kernels.volume_patches(node, inputs, shape):
        node.workspace = patches(1)
    if node.outputs[0].view_of is None:
        node.seconds = _seconds(node, rates)


def _results(node: Node, inputs: list[Value]) -> list[Any]:
    public = sorted(name for name in node.attr if not name.startswith("_"))
    attributes = tuple(node.attr[name].SerializeToString() for name in public)
    is_opaque = any(port.dtype == tf.variant for port in node.inputs)
    try:
        if not is_opaque:
            return _inference.results(node, attributes, inputs)
    except (ValueError, TypeError, tf.errors.OpError):
        pass  # An earlier bound was not the real shape.
    return [(None, port.dtype, None) for port in node.outputs]


def _bound(shape: tuple[int | None, ...] | None, largest: tuple[int, ...]) -> tuple[int, ...]:
    """A shape that depends on the data is taken to hold as much as went in."""
    if shape is None:
        return largest
    first, rest = shape.index(None), math.prod(side or 1 for side in shape)
    most = max(1, math.prod(largest) // rest)
    return tuple(most if axis == first else side or 1 for axis, side in enumerate(shape))


def _infer_container(node: Node, inputs: list[Value]) -> None:
    """A list is described as the tensor that stacking it would give. An optional is its content."""
    op, first, (port, *others) = node.op, (*inputs, _UNKNOWN)[0], node.outputs
    if op in ("TensorListFromTensor", "OptionalFromValue"):
        _allocate(port, replace(first, elements=True, known=None))
    elif op == "TensorListReserve":
        length = 1 if inputs[1].known is None else int(inputs[1].known)
        sides = () if first.known is None else np.atleast_1d(first.known).clip(1)
        dtype = tf.as_dtype(node.attr["element_dtype"].type)
        port.value = Value(0, (length, *map(int, sides)), dtype, elements=True)
    elif op in _STORES:
        item = inputs[-1]
        port.value = Value(0, ((*first.shape, 1)[0], *item.shape), item.dtype, elements=True)
    elif op == "TensorListGetItem":
        port.value = Value(0, first.shape[1:], port.dtype)
    elif op == "TensorListPopBack":
        port.value = first
        others[0].value = Value(
            0, first.shape[1:], others[0].dtype, elements=others[0].dtype == tf.variant
        )
    elif op in ("TensorListStack", "TensorListConcatV2", "TensorListGather"):
        _allocate(port, Value(0, first.shape, port.dtype))
    elif op == "OptionalGetValue":
        port.value, port.view_of = Value(0, first.shape, port.dtype), 0
    elif op == "TensorListLength":
        port.value = Value(0, (), port.dtype, known=np.int32((*first.shape, 1)[0]))
    elif port.dtype == tf.variant:
        _allocate(port, first if first.elements else replace(_UNKNOWN, elements=True))
    else:
        port.value = Value(0, (), port.dtype)


def _infer_call(node: Node, inputs: list[Value], rates: Rates) -> None:
    """Of two branches, the first gives the shapes."""
    for body in node.bodies.values():
        infer(body, rates, inputs)
    body, counted = next(iter(node.bodies.values())), set()
    for port, result in zip(node.outputs, body.results):
        storage = storage_of(result)
        port.value = result.value if node.op in CALLS else replace(result.value, known=None)
        port.size = storage.size if storage.node and storage not in counted else 0
        counted.add(storage)
    node.seconds = sum(inner.seconds for inner in body.nodes)


def _infer_loop(node: Node, inputs: list[Value], rates: Rates) -> None:
    """The first iteration stands for all."""
    for function in node.bodies.values():
        infer(function, rates, inputs)
    body, iterations = node.bodies["body"], _iterations(node.bodies["cond"])
    for number, (port, result) in enumerate(zip(node.outputs, body.results)):
        storage = storage_of(result)
        port.reuses = (number,)
        if storage is body.arguments[number]:
            port.value = inputs[number]
        elif storage.node and storage.node.op in _STORES:
            port.value = replace(result.value, shape=(iterations, *result.value.shape[1:]))
            item = storage.node.inputs[-1]
            port.size = 0 if _is_shared(storage_of(item), body) else iterations * item.value.size
        elif result.value.elements:
            port.value = result.value
        else:
            _allocate(port, replace(result.value, known=_last(inputs[number], result, iterations)))
    node.seconds = iterations * sum(inner.seconds for inner in body.nodes)


def _is_shared(storage: Port, body: Function) -> bool:
    """Whether it is the same buffer in every iteration."""
    if storage.node:
        return storage.node.op in ("ReadVariableOp", "Const")
    return storage_of(body.results[body.arguments.index(storage)]) is storage


def _iterations(condition: Function) -> int:
    """From each comparison of a counter with its limit."""
    pairs = [[p.value.known for p in node.inputs] for node in condition.nodes if node.op == "Less"]
    spans = [
        int(np.max(stop - start)) for start, stop in pairs if start is not None and stop is not None
    ]
    return min((span for span in spans if span > 0), default=1)


def _last(first: Value, second: Port, iterations: int) -> Any:
    """A counter's value when its loop ends."""
    if (
        first.known is None
        or second.value.known is None
        or first.shape
        or not first.dtype.is_integer
    ):
        return None
    return np.asarray(
        first.known + (second.value.known - first.known) * iterations, first.known.dtype
    )


def _seconds(node: Node, rates: Rates) -> float:
    moved = sum(port.value.size for port in (*node.inputs, *node.outputs))
    return _arithmetic(node) / rates.flops + moved / rates.bytes_per_second


def _arithmetic(node: Node) -> float:
    """Its floating-point operations, where they outweigh its memory traffic."""
    shapes = [port.value.shape for port in (*node.inputs, node.outputs[0])]
    counts = [math.prod(shape) for shape in shapes]
    if "Conv" in node.op and len(shapes) >= 3:
        kernel = shapes[-1] if "Filter" in node.op else shapes[1]
        positions = counts[2] if "Backprop" in node.op else counts[-1]
        return 2.0 * positions * math.prod(kernel[: -2 if "Depthwise" in node.op else -1])
    if "MatMul" in node.op and len(shapes[0]) >= 2:
        is_transposed = any(node.attr[k].b for k in ("transpose_a", "adj_x") if k in node.attr)
        return 2.0 * counts[-1] * shapes[0][-2 if is_transposed else -1]
    if node.op == "Einsum":
        sides: dict[str, int] = {}
        for labels, shape in zip(einsum_labels(node), shapes):
            sides.update(zip(labels, shape))
        return 2.0 * math.prod(sides.values())
    return 0.0


def einsum_labels(node: Node) -> list[str]:
    """Of each operand and of the result, with digits for the axes under an ellipsis."""
    terms = re.split(",|->", node.attr["equation"].s.decode())
    ranks = (len(port.value.shape) for port in (*node.inputs, *node.outputs))
    return [
        term.replace("...", "0123456789"[: rank - len(term) + 3][::-1])
        for term, rank in zip(terms, ranks)
    ]

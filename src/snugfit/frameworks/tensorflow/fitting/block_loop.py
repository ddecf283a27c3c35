"""Which operations can run on a block of a weight's rows, and the loop that runs them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from snugfit.frameworks.tensorflow import private as tf_private
from snugfit.frameworks.tensorflow.fitting import private
from snugfit.frameworks.tensorflow.fitting.graph import (
    Copier,
    Node,
    Port,
    new_node,
    written_by,
)
from snugfit.frameworks.tensorflow.fitting.row_rules import ELEMENTWISE
from snugfit.records.sizes import MIB

LOOP_NAME = "blocked_update"
_BLOCK_BYTES, _FEWEST_BLOCKS, _MOST_BLOCKS = 2 * MIB, 48, 256
_BLOCKS_ALIVE = 10  # A weight, its slots, its gradient and their temporaries, with some to spare.
UNCHANGED_IF_WHOLE = ("Reshape", "Sum", "BroadcastTo", "EnsureShape")
SPREADS = {"BroadcastTo": 0, "Tile": 0, "Fill": 1}  # The input that holds the one value.
_FUSED_UPDATES = re.compile(
    "ResourceApply(GradientDescent|(Keras)?Momentum|Adam(WithAmsgrad)?|AdaMax|Adagrad(V2)?|Adadelta"
    "|(Centered)?RMSProp|Ftrl(V2)?)"
)
SCATTERS = {
    "ResourceScatterAdd": "AssignAddVariableOp",
    "ResourceScatterSub": "AssignSubVariableOp",
}
_ASSIGNS = ("AssignVariableOp", *SCATTERS.values())
REDUCTIONS = {"Sum": tf.add, "L2Loss": tf.add, "All": tf.logical_and}
touches_all_rows = True  # Otherwise each block is the first, so offloaded state takes no RAM.


def whole_inputs(node: Node, shape: tuple[int, ...]) -> list[Port] | None:
    """The inputs of which a block of this node needs the same block. None if it needs more."""
    shapes = [port.value.shape for port in node.inputs]
    is_elementwise = ELEMENTWISE.fullmatch(node.op) or _FUSED_UPDATES.fullmatch(node.op)
    if is_elementwise or node.op in (*_ASSIGNS, "Select"):
        whole = [p for p in node.inputs if p.value.shape == shape and p.dtype != tf.resource]
        return whole if all(one == shape or math.prod(one) == 1 for one in shapes) else None
    if node.op in UNCHANGED_IF_WHOLE and shapes[0] == shape:
        return node.inputs[:1]
    if node.op in SPREADS:
        return [] if math.prod(shapes[SPREADS[node.op]]) == 1 else None
    if node.op == "MatMul":
        return [] if sum(map(math.prod, shapes)) < math.prod(shape) else None
    if node.op in (*SCATTERS, "UnsortedSegmentSum"):
        return [] if len(shape) == 2 and len(shapes[1]) == 1 else None
    return [] if node.op == "ReadVariableOp" else None


def block_loop(
    copier: Copier, region: set[Node], shape: tuple[int, ...], total: Node | None = None
) -> Node:
    """A node that runs the region on each block. With `total`, it sums that node's results."""
    nodes = [node for node in copier.source.nodes if node in region]
    given = list(dict.fromkeys(p for node in nodes for p in node.inputs if p.node not in region))
    count, row_bytes = math.prod(shape[:-1]), 4 * shape[-1]
    blocks = min(max(count * row_bytes // _BLOCK_BYTES, _FEWEST_BLOCKS), _MOST_BLOCKS)
    step = -(-count // blocks)

    def run(*tensors: Any) -> list[Any]:
        outer = dict(zip(given, tensors))

        def body(start: Any, so_far: Any) -> tuple[Any, Any]:
            rows = tf.range(
                tf.cast(start, tf.int64), tf.cast(tf.minimum(start + step, count), tf.int64)
            )
            found = _Block(outer, shape, rows if touches_all_rows else rows % step).run(
                nodes, total
            )
            return start + step, REDUCTIONS[total.op](so_far, found) if total else so_far

        first = (
            tf.constant(total.op == "All", total.outputs[0].dtype)
            if total and total.op == "All"
            else tf.zeros((), total.outputs[0].dtype if total else tf.float32)
        )
        _, result = tf.while_loop(
            lambda start, _: start < count, body, (0, first), parallel_iterations=1
        )
        for port in given:
            if (
                port.dtype == tf.resource
            ):  # After a gather, every read would copy the whole variable.
                tf.raw_ops.DisableCopyOnRead(resource=outer[port])
        return [tf.reshape(result, total.outputs[0].value.shape)] if total else []

    specs = [
        tf.TensorSpec(None if p.dtype == tf.resource else [None] * len(p.value.shape), p.dtype)
        for p in given
    ]
    concrete = tf.function(run, autograph=False).get_concrete_function(*specs)
    types = [port.dtype for port in total.outputs] if total else []
    inputs = [copier.ports[port] for port in given]
    loop = new_node(
        "StatefulPartitionedCall",
        LOOP_NAME,
        inputs,
        Tin=[p.dtype for p in given],
        Tout=types,
        f=concrete.name,
    )
    loop.after = copier.waits(one for node in nodes for one in node.after)
    loop.owned, loop.workspace = concrete, _BLOCKS_ALIVE * step * row_bytes
    loop.seconds = sum(node.seconds for node in nodes)
    for port, original in zip(loop.outputs, total.outputs if total else ()):
        port.value = original.value
    return loop


class _Block:
    """Builds one iteration. A tensor of any rank is taken as a matrix of its last axis."""

    def __init__(self, outer: dict[Port, Any], shape: tuple[int, ...], rows: Any) -> None:
        self.outer, self.shape, self.rows = outer, shape, rows
        strides = np.cumprod((1, *shape[-2:0:-1]))[::-1][: len(shape) - 1]
        self.indices = rows[:, None] // strides % np.array(shape[:-1], np.int64)
        self.tensors: dict[Port, Any] = {}
        self.stand_ins: dict[Any, Any] = {}  # For each variable, one that holds this block of it.

    def run(self, nodes: list[Node], total: Node | None) -> Any:
        for node in nodes:
            with tf.device(node.device or None):
                if node is total:
                    whole = self._block_of(node.inputs[0])
                    reduce: Callable[[Any], Any] = {"Sum": tf.reduce_sum, "All": tf.reduce_all}.get(
                        node.op, tf.nn.l2_loss
                    )
                    return reduce(whole)
                self.tensors.update(zip(node.outputs, self._outputs(node)))
        written = {port.value.variable: port for node in nodes for port in written_by(node)}
        for key, port in written.items():
            block = tf.raw_ops.ReadVariableOp(resource=self.stand_ins[key], dtype=port.value.dtype)
            tf.raw_ops.ResourceScatterNdUpdate(
                ref=self.outer[port], indices=self.indices, updates=block
            )
        return None

    def _outputs(self, node: Node) -> list[Any]:
        whole = whole_inputs(node, self.shape) or []
        given = [self.outer.get(port) for port in node.inputs]
        if node.op in UNCHANGED_IF_WHOLE and whole:
            return [self._block_of(whole[0])]
        if node.op in SPREADS:
            value = tf.reshape(given[SPREADS[node.op]], ())
            return [tf.fill((tf.size(self.rows), self.shape[-1]), value)]
        if node.op == "UnsortedSegmentSum":
            return [self._summed_rows(given[0], given[1])]
        if node.op in SCATTERS:
            assign = getattr(tf.raw_ops, SCATTERS[node.op])
            assign(
                resource=self._stand_in(node.inputs[0]), value=self._summed_rows(given[2], given[1])
            )
            return []
        if node.op == "MatMul":
            given[0] = tf.gather(given[0], self.rows, axis=int(node.attr["transpose_a"].b))
        for number, port in enumerate(node.inputs):
            if port.dtype == tf.resource:
                given[number] = self._stand_in(port)
            elif port in whole:
                given[number] = self._block_of(port)
            elif port.value.shape and math.prod(port.value.shape) == 1 and node.op != "MatMul":
                given[number] = tf.reshape(given[number], ())
        attr = {key: value for key, value in node.attr.items() if key != "validate_shape"}
        graph = tf.compat.v1.get_default_graph()
        return list(tf_private.add_node(graph, replace(node, attr=attr), given).outputs)

    def _block_of(self, port: Port) -> Any:
        if port not in self.tensors:
            self.tensors[port] = tf.gather_nd(self.outer[port], self.indices)
        return self.tensors[port]

    def _stand_in(self, handle: Port) -> Any:
        key, dtype = handle.value.variable, handle.value.dtype
        if key not in self.stand_ins:
            block = tf.raw_ops.ResourceGatherNd(
                resource=self.outer[handle], indices=self.indices, dtype=dtype
            )
            self.stand_ins[key] = tf.raw_ops.VarHandleOp(
                dtype=dtype, shape=None, shared_name=private.ANONYMOUS
            )
            tf.raw_ops.AssignVariableOp(resource=self.stand_ins[key], value=block)
        return self.stand_ins[key]

    def _summed_rows(self, values: Any, indices: Any) -> Any:
        """A negative index drops its row."""
        places, count = tf.cast(indices, tf.int64) - self.rows[0], tf.size(self.rows, tf.int64)
        return tf.math.unsorted_segment_sum(values, tf.where(places < count, places, -1), count)

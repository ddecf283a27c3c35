"""Keeping one stream of random numbers across the rewrites of a function.

A seeded operation such as `RandomUniform` counts its draws inside its kernel, so each rewrite would
start the stream again. Its twin draws the same numbers, and keeps the count in a variable.
"""

from __future__ import annotations

import uuid
from typing import Any

import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting.graph import Copier, Function, Node, new_node

_TWINS = {
    "RandomUniform": "StatefulUniform",
    "RandomStandardNormal": "StatefulStandardNormalV2",
    "TruncatedNormal": "StatefulTruncatedNormal",
    "RandomUniformInt": "StatefulUniformInt",
}
_PHILOX = tf.make_tensor_proto(tf.random.Algorithm.PHILOX.value, tf.int64)


class Generators:
    def __init__(self) -> None:
        self._states: dict[str, tuple[dict[str, Any], str]] = {}  # By the name of the node.

    def shared_by(self, function: Function) -> Function:
        copier = Copier(function)
        for node in function.nodes:
            new = copier.copy(node)
            if node.op in _TWINS and (node.attr["seed"].i or node.attr["seed2"].i):
                variable, new.device = self._state(node)
                state = new_node("VarHandleOp", "generator", [], **variable)
                algorithm = new_node("Const", "algorithm", [], value=_PHILOX, dtype=tf.int64)
                state.device = new.device
                copier.nodes[-1:-1] = state, algorithm
                types = {"dtype": new.outputs[0].dtype, "shape_dtype": new.inputs[0].dtype}
                new.op, new.attr = _TWINS[node.op], new_node(_TWINS[node.op], "", [], **types).attr
                new.inputs = [*state.outputs, *algorithm.outputs, *new.inputs]
        return copier.finish()

    def _state(self, node: Node) -> tuple[dict[str, Any], str]:
        """How a graph names the variable, and its device. It holds Philox's counter and key."""
        if node.name not in self._states:
            variable = {"dtype": tf.int64, "shape": [3], "shared_name": uuid.uuid4().hex}
            with tf.init_scope(), tf.device(node.device or None):
                handle = tf.raw_ops.VarHandleOp(**variable)
                value = tf.constant([0, node.attr["seed2"].i, node.attr["seed"].i], tf.int64)
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            self._states[node.name] = variable, handle.device
        return self._states[node.name]

"""The runtime turns what depends only on shapes into constants, which then stay in the pool."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting.block_loop import SPREADS
from snugfit.frameworks.tensorflow.fitting.graph import Copier, Function, Node, Port, new_node
from snugfit.frameworks.tensorflow.fitting.memory import SMALL
from snugfit.frameworks.tensorflow.fitting.shapes import Rates, infer_node, storage_of

_FILLS = {"ZerosLike": 0, "OnesLike": 1}
_READ_NO_VALUES = ("Shape", "ShapeN", "Size", *_FILLS)
_LARGEST_FOLDED = 10 << 20  # The runtime's own limit, in bytes.
_WORTH_HIDING = 1 << 17  # Bytes.


def _constant_nodes(function: Function) -> set[Node | None]:
    """Those that depend only on shapes."""
    found: set[Node | None] = set()
    for node in function.nodes:
        is_constant = all(port.node in found for port in node.inputs) and not node.is_stateful
        if is_constant or node.op in _READ_NO_VALUES:
            found.add(node)
    return found


def folded_bytes(function: Function) -> int:
    constant = _constant_nodes(function)
    used = (port for node in function.nodes if node not in constant for port in node.inputs)
    folded = {storage_of(port) for port in used if port.node in constant}
    sizes = (port.size for port in folded if port.dtype != tf.variant)
    return sum(size for size in sizes if SMALL <= size <= _LARGEST_FOLDED)


def without_folding(function: Function, rates: Rates) -> Function:
    """Hides the shape of each large tensor of one value, so that it is made only for its use."""
    copier, constant = Copier(function), _constant_nodes(function)

    def add(op: str, inputs: list[Port], **attributes: Any) -> Port:
        copier.nodes.append(new := new_node(op, f"{node.name}/{op}", inputs, **attributes))
        new.device = node.device
        infer_node(new, rates)
        return new.outputs[0]

    def hidden(shape: Port) -> Port:
        return add("GuaranteeConst", [shape], T=shape.dtype)  # Optimizers leave it as it is.

    for node in function.nodes:
        inputs = [copier.ports[port] for port in node.inputs]
        is_folded = node in constant and sum(port.size for port in node.outputs) >= _WORTH_HIDING
        if is_folded and node.op in _FILLS and (dtype := inputs[0].dtype).is_floating:
            shape = hidden(add("Shape", inputs, T=dtype, out_type=tf.int32))
            value = add(
                "Const", [], value=tf.make_tensor_proto(_FILLS[node.op], dtype), dtype=dtype
            )
            copier.ports[node.outputs[0]] = add(
                "Fill", [shape, value], T=dtype, index_type=tf.int32
            )
            copier.skip(node)
            continue
        if is_folded and node.op in SPREADS:
            inputs[1 - SPREADS[node.op]] = hidden(inputs[1 - SPREADS[node.op]])
        copier.copy(node, inputs)
    return copier.finish()

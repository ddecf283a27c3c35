"""Putting a function's nodes in an order that frees memory early. Every edge is kept."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting.block_loop import LOOP_NAME
from snugfit.frameworks.tensorflow.fitting.graph import (
    LOOPS,
    Copier,
    Function,
    Node,
    Port,
    in_order,
    written_by,
)
from snugfit.frameworks.tensorflow.fitting.memory import SMALL
from snugfit.frameworks.tensorflow.fitting.shapes import storage_of

_SHAPES = ("Shape", "ShapeN", "Size", "Rank")


def without_needless_holds(function: Function) -> Function:
    """Takes each shape as soon as its tensor is made, and lets no loop pass on its constants.

    Either would make a tensor seem to be needed for longer than it is.
    """
    copier = Copier(function)
    for node in function.nodes:
        new = copier.copy(node)
        for number, port in enumerate(node.outputs if node.op in LOOPS else ()):
            body = node.bodies["body"]
            if (
                port.dtype != tf.resource
                and _source(body.results[number]) is body.arguments[number]
            ):
                copier.ports[port] = new.inputs[number]
    function = copier.finish()
    places = {node: place for place, node in enumerate(function.nodes)}
    for node in function.nodes:
        if node.op in _SHAPES:
            places[node] = max((places[one] for one in node.predecessors), default=0)
    return _sorted_by(function, places)


def with_peers_first(function: Function) -> Function:
    """Whatever follows a collective follows its peers too, so that no order can deadlock.

    Replicas are alike, so the peers are those with the same number on each device.
    """
    by_device: dict[str, list[Node]] = {}
    for node in function.nodes:
        if node.is_collective:
            by_device.setdefault(node.device, []).append(node)
    peers = {node: group for group in zip(*by_device.values()) for node in group}
    for node in function.nodes if peers else ():
        awaited = (peer for one in node.predecessors for peer in peers.get(one, ()))
        others = (peer for peer in awaited if peer not in peers.get(node, ()))
        node.after = list(dict.fromkeys([*node.after, *others]))
    return replace(function, nodes=in_order(function.nodes)) if peers else function


def _source(port: Port) -> Port:
    while port.node and port.node.op == "Identity":
        port = port.node.inputs[0]
    return port


def with_early_updates(function: Function) -> Function:
    """Updates each variable once its gradient is there and its old value is no longer needed.

    The gradients then never pile up, nor lie between the activations and fragment the pool.
    """
    weight_shapes = function.weight_shapes
    places = {node: place for place, node in enumerate(function.nodes)}
    earliest: dict[Node, int] = {}
    last_needed: dict[object, int] = {}  # By variable: the last fixed node to use a read of it.
    for place, node in enumerate(function.nodes):
        ready = max((earliest[one] for one in node.predecessors), default=0)
        if not _is_part_of_an_update(node, weight_shapes):
            ready = place
            reads = (storage_of(port).node for port in node.inputs)
            last_needed.update(
                (r.inputs[0].value.variable, place) for r in reads if r and r.op == "ReadVariableOp"
            )
        elif written := written_by(node):
            ready = places[node] = max(
                ready, *(last_needed.get(port.value.variable, 0) for port in written)
            )
        earliest[node] = ready
    return _sorted_by(function, places)


def _is_part_of_an_update(node: Node, weight_shapes: set[tuple[int, ...]]) -> bool:
    values = [port.value for port in (*node.inputs, *node.outputs)]
    is_light = all(value.size < SMALL or value.shape in weight_shapes for value in values)
    return node.name == LOOP_NAME or (is_light and not node.bodies and "MatMul" not in node.op)


def _sorted_by(function: Function, places: dict[Node, int]) -> Function:
    """A node that moves up takes with it whatever it depends on."""
    return replace(
        function, nodes=in_order(sorted(function.nodes, key=places.__getitem__)), origin=None
    )

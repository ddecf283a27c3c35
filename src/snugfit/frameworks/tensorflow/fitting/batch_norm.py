"""Keras 2's fused batch normalization as plain operations, which can run on micro-batches.

Only the sums over the batch then need all of it, so the statistics are still the whole batch's.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting import graph
from snugfit.frameworks.tensorflow.fitting.graph import Copier, Function, Node
from snugfit.frameworks.tensorflow.fitting.shapes import Rates, infer

_FORWARD, _BACKWARD = "FusedBatchNormV3", "FusedBatchNormGradV3"


def unfused(function: Function, rates: Rates) -> Function:
    """All or none, since a kernel's saved statistics mean something only to its own gradient."""
    fused = [node for node in function.walk() if node.op.startswith("FusedBatchNorm")]
    if not fused or not set(fused) <= {n for n in function.nodes if n.op in (_FORWARD, _BACKWARD)}:
        return function
    copier = Copier(function)
    for node in function.nodes:
        if node not in fused:
            copier.copy(node)
            continue
        body = graph.read(_definition(node))
        for port, given in zip(body.arguments, node.inputs):
            port.value, port.is_certain = given.value, given.is_certain
            copier.ports[port] = copier.ports[given]
        infer(body, rates)
        for inner in body.nodes:
            new = copier.copy(inner)
            new.name, new.device = f"{node.name}/{inner.name}", node.device
        copier.skip(node)
        copier.ports.update(zip(node.outputs, (copier.ports[port] for port in body.results)))
    return copier.finish()


def _definition(node: Node) -> Any:
    attr, rank = node.attr, len(node.inputs[0].value.shape)
    channels = 1 if attr["data_format"].s.startswith(b"NC") else rank - 1
    factor = attr["exponential_avg_factor"].f if node.op == _FORWARD else None
    types = tuple(port.dtype for port in node.inputs)
    return _traced(types, rank, channels, attr["is_training"].b, attr["epsilon"].f, factor)


@cache
def _traced(
    types: tuple[Any, ...],
    rank: int,
    channels: int,
    trains: bool,
    epsilon: float,
    factor: float | None,
) -> Any:
    """With no `factor` for the moving averages, it is the gradient."""
    axes = [axis for axis in range(rank) if axis != channels]
    spread = partial(tf.reshape, shape=[-1 if axis == channels else 1 for axis in range(rank)])
    widened = partial(tf.cast, dtype=tf.float32)

    def count_of(x: Any) -> Any:
        return widened(tf.reduce_prod(tf.gather(tf.shape(x, tf.int64), axes)))

    def forward(x: Any, scale: Any, offset: Any, old_mean: Any, old_variance: Any) -> list[Any]:
        mean = tf.reduce_mean(widened(x), axes) if trains else old_mean
        centred = widened(x) - spread(mean)
        variance = tf.reduce_mean(tf.square(centred), axes) if trains else old_variance
        y = centred * spread(scale * tf.math.rsqrt(variance + epsilon)) + spread(offset)
        moving = [mean, variance]
        if trains:
            moving[1] *= count_of(x) / tf.maximum(count_of(x) - 1, 1)
        if trains and factor is not None and factor != 1:
            olds = old_mean, old_variance
            moving = [(1 - factor) * old + factor * new for old, new in zip(olds, moving)]
        return [tf.cast(y, x.dtype), *moving, mean, variance, tf.zeros(())]

    def backward(upstream: Any, x: Any, scale: Any, mean: Any, variance: Any, _: Any) -> list[Any]:
        upstream, centred = widened(upstream), widened(x) - spread(mean)
        inverse = tf.math.rsqrt(variance + epsilon)
        total, weighted = tf.reduce_sum(upstream, axes), tf.reduce_sum(upstream * centred, axes)
        if trains:
            slope = weighted * tf.square(inverse) / count_of(x)
            upstream = upstream - spread(total / count_of(x)) - centred * spread(slope)
        gradient = tf.cast(upstream * spread(scale * inverse), x.dtype)
        return [gradient, weighted * inverse, total, tf.zeros([0]), tf.zeros([0])]

    function = tf.function(backward if factor is None else forward, autograph=False)
    return function.get_concrete_function(*(tf.TensorSpec(None, one) for one in types)).function_def

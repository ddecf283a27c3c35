"""Each operation and its gradient, in a graph that is split into micro-batches and in a whole one.

Every side is 6 where it can be, so that a rule that took the wrong axis for the batch would still
find shapes that agree. Some operations work across the batch, and must be left whole.
"""

import numpy as np
import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting.remedies import Options
from snugfit.frameworks.tensorflow.fitting.rewrite import Program, Rewriter, traced
from snugfit.frameworks.tensorflow.fitting.shapes import CPU

SHAPE = 6, 6, 6, 6
W = tf.constant(np.random.default_rng(0).normal(size=SHAPE), tf.float32)
ROW, MATRIX = W[0, 0, 0], W[0, 0]


def normalized(x, **options):
    y, *moving = tf.compat.v1.nn.fused_batch_norm(x, x[0, 0, 0], ROW, ROW, ROW**2, **options)
    return y + sum(map(tf.stop_gradient, moving))


def flat(x):
    return tf.reshape(x, (-1, 6))


APART = {
    "broadcasts": lambda x: tf.nn.elu(x * W[0] + W[:1] - tf.reduce_max(x, (1, 3), keepdims=True)),
    "selects": lambda x: tf.where(x > 0, x, W) * tf.nn.sigmoid_cross_entropy_with_logits(W, x),
    "convolves": lambda x: tf.nn.bias_add(tf.nn.conv2d(x, W[:3, :3], 2, "SAME"), ROW),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x, W[:2, :2, :, :1], [1] * 4, "VALID"),
    "pools": lambda x: tf.nn.max_pool(x, 2, 2, "SAME") + tf.nn.avg_pool(x, 2, 2, "SAME"),
    "resizes": lambda x: tf.image.resize(x, (9, 9)) + tf.image.resize(x, (9, 9), "nearest"),
    "repeats": lambda x: tf.repeat(x, 2, axis=1),
    "flattens": lambda x: tf.nn.log_softmax(flat(x) @ MATRIX),
    "attends": lambda x: tf.einsum("abcd,aecd->acbe", x, x) @ x @ MATRIX,
    "slices": lambda x: x[..., 1:3] + x[:, ::-1, :, :2] + tf.slice(x, [0] * 4, [-1, -1, -1, 2]),
    "joins": lambda x: tf.stack(tf.split(tf.concat([x, x**2], -1), 2, 1), -1),
    "pads": lambda x: tf.transpose(tf.pad(x, [[0, 0], [1, 0], [0, 2], [0, 0]]), (0, 3, 1, 2)),
    "indexes": lambda x: (y := tf.transpose(x, (2, 0, 3, 1)))[0] * y[1] + sum(tf.unstack(y)),
    "moments": lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(x, (0, 1)), ROW, ROW, 1e-3),
    "fused": lambda x: normalized(x, exponential_avg_factor=0.1),
    "frozen": lambda x: normalized(x, is_training=False),
}
ACROSS = {
    "similarities": lambda x: tf.nn.softmax(tf.matmul(flat(x), flat(x), transpose_b=True)),
    "covariance": lambda x: flat(x) @ tf.matmul(flat(x), flat(x), transpose_a=True),
    "mixes": lambda x: tf.einsum("abcd,ea->ebcd", x, MATRIX) + tf.einsum("abcd,bacd->abcd", x, x),
    "reverses": lambda x: x[::-1] + x[None][0] + tf.transpose(x) + x[..., ::-1, :, :, :] + x[0],
    "shifts": lambda x: tf.pad(x[1:], [[1, 0], [0, 0], [0, 0], [0, 0]]) + tf.cumsum(x),
    "restacks": lambda x: tf.stack(tf.unstack(x, axis=1)) + tf.concat(tf.split(x, 2)[::-1], 0),
    "transposes": lambda x: tf.transpose(tf.nn.softmax(tf.transpose(x))) + tf.transpose(x)[..., 0],
    "tiles": lambda x: tf.tile(x, (2, 1, 1, 1)) - tf.reduce_max(x, 0),
    "masks": lambda x: tf.boolean_mask(flat(x), flat(x)[:, 0] > 0) * ROW,
}


def compare(operation):
    """The largest relative difference, and how many tensors had to be joined."""

    @tf.function(autograph=False)
    def step(seed):
        x = tf.tanh(seed * W[:1])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = operation(x)
            loss = tf.reduce_mean(tf.sin(y))
        return y, loss, tape.gradient(loss, x)

    seed = W[..., :1] / 2
    concrete = step.get_concrete_function(seed)
    arguments = [seed, *concrete.captured_inputs]
    functions = (
        Rewriter(traced(concrete), arguments, CPU).stages(Options(micro_batches=4)).functions
    )
    pairs = zip(step(seed), Program(functions)(arguments), strict=True)
    joins = sum(node.name.endswith("/joined") for node in functions[0].nodes)
    return max(float(np.abs(a - b).max() / np.abs(a).max()) for a, b in pairs), joins


def compare_all():
    found = {name: compare(operation) for name, operation in (APART | ACROSS).items()}
    return {
        "wrong": {name: error for name, (error, _) in found.items() if not error < 1e-5},
        "not split": [name for name in APART if found[name][1] != 2],  # The two results.
    }

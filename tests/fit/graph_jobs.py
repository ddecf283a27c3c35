"""Trains jobs below Keras 3, stock and rewritten: python graph_jobs.py CASE:SHARE...

The budget is a share of the stock job's real peak, and the fitted job's real peak is measured too.
"""

import gc
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np
import split_operations
import tensorflow as tf
import tf_keras as keras
from comparing import largest_difference, report
from tf_keras import layers, optimizers

from snugfit.frameworks.tensorflow.fitting import functions, keras2, private
from snugfit.records.fit_request import Request


def data(*shape):
    return np.random.rand(*shape).astype("float32")


def deep(inputs, outputs, *between):
    stack = [keras.Input((inputs,))]
    for _ in range(7):
        stack += [layers.Dense(96, "tanh"), *(make() for make in between)]
    return keras.Sequential([*stack, layers.Dense(outputs)])


def minimize(optimizer, tape, loss, model):
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def tape_loop(nested=False, repeats=0, compiled=False):
    """Its dropout draws from a generator with a state, and its statistics update in the graph."""
    noise = [] if compiled else [lambda: layers.Dropout(0.1)]
    model, optimizer = deep(8, 1, layers.BatchNormalization, *noise), optimizers.SGD(0.01, 0.9)
    optimizer.build(model.trainable_variables)
    forward = tf.function(model) if nested else model

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((forward(x, training=True) - x[:, :1]) ** 2)
        minimize(optimizer, tape, loss, model)

    def steps(x):
        tf.while_loop(
            lambda n: n < repeats, lambda n: (step(x), n + 1)[1:], (0,), parallel_iterations=1
        )

    function = tf.function(steps if repeats else step, jit_compile=compiled, autograph=False)
    return [model], partial(function, tf.constant(data(4000, 8)))


def gan():
    """Two updates in a step, and a penalty on a gradient."""
    maker, critic = deep(8, 8), deep(8, 1)
    first, second = optimizers.SGD(0.01), optimizers.SGD(0.01)

    @tf.function(autograph=False)
    def step(real):
        with tf.GradientTape() as tape:
            fake = maker(tf.random.normal(tf.shape(real)))
            with tf.GradientTape() as inner:
                inner.watch(fake)
                score = critic(fake)
            loss = tf.reduce_mean(score - critic(real)) + tf.reduce_mean(
                inner.gradient(score, fake) ** 2
            )
        minimize(first, tape, loss, critic)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(critic(maker(tf.random.normal(tf.shape(real)))))
        minimize(second, tape, loss, maker)

    return [maker, critic], partial(step, tf.constant(data(3000, 8)))


def fitting(stack, optimizer, x, y, batch_size, **options):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *stack])
    model.compile(optimizer, "mse", **options)
    return [model], partial(model.fit, x, y, batch_size, shuffle=False, verbose=0)


def several_steps():
    """Keras 2 reads its batches inside the graph, and the last is smaller."""
    stack = [deep(8, 1, layers.BatchNormalization)]
    return fitting(
        stack, optimizers.SGD(0.01), data(9000, 8), data(9000, 1), 4000, steps_per_execution=2
    )


def recurrent():
    stack = [*(layers.SimpleRNN(64, return_sequences=True) for _ in range(5)), layers.Dense(1)]
    return fitting(stack, optimizers.SGD(0.01), data(400, 20, 8), data(400, 20, 1), 400)


def shallow(*between):
    """Recomputing can't help: each of its few activations is a large part of the peak."""
    stack = [layers.Dense(512, "tanh"), *between, layers.Dense(64), layers.Dropout(0.2)]
    stack += [layers.Lambda(lambda x: x + keras.backend.random_normal((64,))), layers.Dense(1)]
    x, y = data(9000, 8), data(9000, 1)
    model, train = fitting(stack, optimizers.SGD(0.01, 0.9), x, y, 4000)
    return model, partial(train, validation_data=(x, y))


def wide(optimizer, jit_compile=False, **dense):
    stack = [layers.Dense(2000, "tanh", **dense), layers.Dense(1)]
    return fitting(stack, optimizer, data(20, 2001), data(20, 1), 8, jit_compile=jit_compile)


def clipped():
    inner = optimizers.AdamW(global_clipnorm=0.1, epsilon=1e-4)
    return wide(keras.mixed_precision.LossScaleOptimizer(inner), kernel_regularizer="l2")


def embedding():
    stack = [layers.Embedding(60000, 64), layers.Flatten(), layers.Dense(1)]
    return fitting(
        stack, optimizers.Adam(), np.random.randint(60000, size=(64, 5)), data(64, 1), 32
    )


def convolution():
    stack = [*(layers.Conv2D(400, 3) for _ in range(3)), layers.Flatten(), layers.Dense(1)]
    return fitting(stack, optimizers.Adam(amsgrad=True), data(2, 7, 7, 400), data(2, 1), 1)


CASES = {
    "nested": partial(tape_loop, nested=True),
    "in_a_loop": partial(tape_loop, repeats=2),
    "compiled": partial(tape_loop, compiled=True),
    "normalized": lambda: shallow(layers.BatchNormalization()),
    "fused_adam": lambda: wide(optimizers.legacy.Adam()),
    "compiled_adam": lambda: wide(optimizers.Adam(epsilon=1e-4), jit_compile=True),
} | globals()


def in_use(figure="current"):
    return tf.config.experimental.get_memory_info("CPU:0")[figure]


def train(case, budget=None):
    keras.backend.clear_session()
    gc.collect()
    keras.utils.set_random_seed(1)
    others = in_use()
    with ExitStack() as stack:
        if budget:
            placement = functions.placement_for(Request(others + budget, "cpu"))
            stack.enter_context(placement.active())
            stack.enter_context(private.intercepting(partial(functions.call, placement)))
        models, step = CASES[case]()
        step()
        tf.config.experimental.reset_memory_stats("CPU:0")
        step()
    return [weight for model in models for weight in model.get_weights()], in_use("peak") - others


def compare(case, share):
    stock, stock_peak = train(case)
    fitted, peak = train(case, int(share * stock_peak))
    return {"weights": largest_difference(stock, fitted), "share": peak / stock_peak}


if __name__ == "__main__":
    tf.raw_ops.Empty(shape=[600, 1 << 18], dtype=tf.float32)  # The pool is then in one piece.
    keras2.install(Request())
    for name in sys.argv[1:]:
        case, share = name.split(":")
        report(case, partial(compare, case, float(share)))
    report("operations", split_operations.compare_all)

"""Trains seeded random jobs as stock Keras does and in micro-batches: python random_jobs.py SEED...

Each job's first batch is unlike its later ones, and its last batch is smaller.
"""

import sys
from unittest.mock import patch

import keras
import numpy as np
from comparing import largest_difference, report
from keras import layers, losses, ops, optimizers

import snugfit

BATCH, ROWS, STEPS, CLASSES = 200, 470, 6, 3
LATER = np.arange(ROWS)[:, None] >= BATCH


def known_only(truth, guess):
    known = ops.logical_not(ops.isnan(truth))
    errors = ops.where(known, ops.nan_to_num(truth) - guess, 0)
    return ops.sum(ops.square(errors)) / ops.maximum(ops.sum(ops.cast(known, "float32")), 1)


def dice_and_entropy(truth, guess):
    return losses.dice(truth, guess) + ops.mean(losses.binary_crossentropy(truth, guess))


def per_sample(truth, guess):
    return ops.mean(ops.abs(truth - guess) ** 3, axis=-1)


def real(rng):
    return rng.normal(size=(ROWS, STEPS, CLASSES))


def with_gaps(rng):
    return np.where(LATER[..., None] & (rng.random((ROWS, 1, 1)) < 0.6), np.nan, real(rng))


def classes(rng):
    return rng.integers(CLASSES, size=(ROWS, STEPS))


def with_ignored(rng):
    return np.where(LATER & (np.arange(ROWS)[:, None] % BATCH < 70), -1, classes(rng))


def mostly_empty(rng):
    return (real(rng) > 1) * LATER[..., None]


def binary_at_first(rng):
    return np.where(
        LATER[..., None] & (np.arange(ROWS) % 97 == 0)[:, None, None], -1, real(rng) > 0
    )


# Each is a loss, its targets, the last activation, and whether it is a mean over samples.
LOSSES = [
    (lambda: "mse", real, None, True),
    (
        lambda: losses.SparseCategoricalCrossentropy(True, ignore_class=-1),
        with_ignored,
        None,
        False,
    ),
    (lambda: "sparse_categorical_crossentropy", classes, "softmax", True),
    (losses.Dice, mostly_empty, "sigmoid", False),
    (lambda: per_sample, real, None, True),
    (lambda: known_only, with_gaps, None, False),
    (lambda: losses.Huber(reduction="mean_with_sample_weight"), real, None, False),
    (lambda: "hinge", binary_at_first, None, False),
    (lambda: dice_and_entropy, mostly_empty, "sigmoid", False),
    (lambda: losses.MeanAbsoluteError(reduction="sum"), real, None, False),
]
OPTIMIZERS = [
    lambda: optimizers.SGD(0.01, momentum=0.9, global_clipnorm=1.0),
    lambda: optimizers.RMSprop(epsilon=1e-5),
    lambda: optimizers.AdamW(epsilon=1e-2, weight_decay=0.1),
    lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.01, clipnorm=1.0)),
]


class Positions(layers.Layer):
    """Its rows are the same for every micro-batch."""

    def __init__(self):
        super().__init__()
        self.supports_masking, self.table = True, layers.Embedding(STEPS, 8)
        self.table.build(None)

    def call(self, x):
        return x + self.table(ops.arange(STEPS))


def train(seed, budget=None):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    loss, targets, activation, is_mean = LOSSES[seed % len(LOSSES)]
    is_masked, is_weighted, has_two_outputs, is_regularized = rng.random(4) < 0.45
    tokens = rng.integers(1, 20, (ROWS, STEPS)) + 20 * LATER  # Later batches use other rows.
    tokens *= ~LATER | (np.arange(STEPS) < rng.integers(1, STEPS, (ROWS, 1)))
    inputs = keras.Input((STEPS,), dtype="int32")
    x = Positions()(layers.Embedding(40, 8, mask_zero=bool(is_masked))(inputs))
    x = layers.Dense(1024, "tanh", kernel_regularizer="l2" if is_regularized else None)(x)
    # A large bias saturates a sigmoid, where only its logits still give a gradient.
    bias = keras.initializers.Constant([0, 0, -20 * (loss() is dice_and_entropy)])
    outputs = [layers.Dense(CLASSES, activation, bias_initializer=bias, name="first")(x)]
    y, all_losses = [targets(rng).astype("float32")], [loss()]
    if has_two_outputs:
        outputs.append(layers.Dense(CLASSES, name="second")(x))
        y, all_losses = (
            [*y, (real(rng) + 3 * LATER[..., None]).astype("float32")],
            [*all_losses, "mae"],
        )
    weights = rng.uniform(0, 1 + 4 * LATER, (ROWS, STEPS)).astype("float32")
    model = keras.Model(inputs, outputs if has_two_outputs else outputs[0])
    model.compile(OPTIMIZERS[(seed + seed // 4) % len(OPTIMIZERS)](), all_losses)
    if budget:
        snugfit.fit_model(model, budget, device="cpu")
    history = model.fit(
        tokens.astype("int32"),
        y if has_two_outputs else y[0],
        sample_weight=([weights] * 2 if has_two_outputs else weights) if is_weighted else None,
        batch_size=BATCH,
        epochs=2,
        shuffle=False,
        verbose=0,
    ).history
    return (
        model.get_weights(),
        history,
        is_mean and not (is_masked and (has_two_outputs or is_regularized)),
    )


def compare(seed):
    (stock, stock_history, is_mean), (fitted, history, _) = train(seed), train(seed, "4MiB")
    assert history.keys() == stock_history.keys()
    ratios = [np.divide(history[key], values) for key, values in stock_history.items()]
    return {
        "weights": largest_difference(stock, fitted),
        "history": largest_difference(ratios, np.ones_like(ratios)),
        "is_mean": bool(is_mean),
    }


if __name__ == "__main__":
    if keras.config.backend() == "tensorflow":  # As for a model whose graph can't be split.
        patch("snugfit.frameworks.tensorflow.fitting.step._MOST_MICRO_BATCHES", 1).start()
    for seed in sys.argv[1:]:
        report(seed, lambda: compare(int(seed)))  # noqa: B023

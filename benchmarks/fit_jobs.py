"""The jobs of the fit benchmark. As a script it trains one: python fit_jobs.py JOB graph|xla"""

import sys

import keras
import numpy as np
from keras import layers


def attention():
    x = inputs = keras.Input((128, 128))
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "relu")(x)))
    return inputs, layers.GlobalAveragePooling1D()(x), 64


def convolutions():
    x = inputs = keras.Input((64, 64, 3))
    for _ in range(6):
        x = layers.Conv2D(24, 3, padding="same", activation="relu")(x)
    return inputs, layers.GlobalAveragePooling2D()(x), 128


def kernel():
    inputs = keras.Input((7000,))
    return inputs, layers.Dense(100, "relu")(layers.Dense(7000, "relu")(inputs)), 32


def batch_norm():
    inputs = keras.Input((32, 32, 3))
    x = layers.Conv2D(32, 3, padding="same")(inputs)
    for _ in range(8):
        y = x
        for _ in range(2):
            y = layers.ReLU()(layers.BatchNormalization()(y))
            y = layers.Conv2D(32, 3, padding="same", use_bias=False)(y)
        x = x + y
    return inputs, layers.GlobalAveragePooling2D()(x), 64


def build(job, mode, accumulation=None):
    """A compiled model and one batch."""
    inputs, features, rows = globals()[job]()
    model = keras.Model(inputs, layers.Dense(10, "softmax")(features))
    optimizer = keras.optimizers.Adam(1e-4, gradient_accumulation_steps=accumulation)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=mode == "xla")
    rng = np.random.default_rng(0)
    return model, rng.random((rows, *inputs.shape[1:]), "float32"), rng.integers(10, size=rows)


if __name__ == "__main__":
    model, x, y = build(*sys.argv[1:])
    model.fit(x, y, batch_size=len(x), epochs=2, verbose=0)

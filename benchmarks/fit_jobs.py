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


def mixer():
    x = inputs = keras.Input((96, 80))
    for _ in range(4):
        x = x + layers.Dense(80)(layers.Dense(320, "gelu")(layers.LayerNormalization()(x)))
    return inputs, layers.GlobalMaxPooling1D()(x), 150


def sequences():
    inputs = keras.Input((120, 24))
    x = layers.LSTM(64, return_sequences=True)(inputs)
    return inputs, layers.GRU(64)(x), 384


def flat():
    inputs = keras.Input((48, 48, 3))
    x = layers.Flatten()(layers.Conv2D(16, 3, activation="relu")(inputs))
    return inputs, layers.Dense(1100, "relu")(x), 16


def plain_batch_norm():
    inputs = keras.Input((48, 48, 3))
    x = layers.Conv2D(24, 3, padding="same")(inputs)
    for n in (24, 24, 24, 48, 48, 48, 48):
        x = layers.Activation("swish")(
            layers.BatchNormalization()(layers.Conv2D(n, 3, padding="same")(x))
        )
    return inputs, layers.GlobalAveragePooling2D()(x), 40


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

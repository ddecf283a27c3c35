"""A convolutional network compiled by XLA."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

stack = [layers.Conv2D(32, 3, activation="relu") for _ in range(3)]
model = keras.Sequential([keras.Input((56, 56, 3)), *stack, layers.Flatten(), layers.Dense(64)])
model.compile("adam", "mse", jit_compile=True)
model.fit(rng.random((96, 56, 56, 3), "float32"), rng.random((96, 64)), batch_size=48, verbose=0)

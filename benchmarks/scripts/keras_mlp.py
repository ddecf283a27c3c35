"""A wide dense network under Adam."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

stack = [layers.Dense(units, "relu") for units in (4000, 700, 100)]
model = keras.Sequential([keras.Input((5000,)), *stack, layers.Dense(8, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(rng.random((96, 5000), "float32"), rng.integers(8, size=96), batch_size=32, verbose=0)

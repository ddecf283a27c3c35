"""An autoencoder in mixed precision."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
keras.mixed_precision.set_global_policy("mixed_bfloat16")

stack = [layers.Dense(units, "relu") for units in (1024, 256, 1024)]
model = keras.Sequential([keras.Input((3000,)), *stack, layers.Dense(3000, dtype="float32")])
model.compile("adam", "mse")
rows = rng.random((3072, 3000), "float32")
model.fit(rows, rows, batch_size=1024, verbose=0)

"""Residual blocks with batch normalisation."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

inputs = keras.Input((48, 48, 3))
x = layers.Conv2D(32, 3, padding="same")(inputs)
for _ in range(4):
    y = x
    for _ in range(2):
        y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(32, 3, padding="same")(y)))
    x = layers.Add()([x, y])
model = keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(rng.random((96, 48, 48, 3), "float32"), rng.integers(10, size=96), 32, verbose=0)

"""Stacked convolutions under SGD with momentum, with validation."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

model = keras.Sequential([keras.Input((64, 64, 3))])
for filters in (32, 64, 128):
    model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
    model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
    model.add(layers.MaxPooling2D())
for layer in (layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(10, "softmax")):
    model.add(layer)
model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
images, labels = rng.random((240, 64, 64, 3), "float32"), rng.integers(10, size=240)
model.fit(images, labels, batch_size=64, validation_split=0.2, verbose=0)

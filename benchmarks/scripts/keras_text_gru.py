"""An embedding and a bidirectional GRU, on padded text from tf.data."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)

stack = [layers.Embedding(20000, 128, mask_zero=True), layers.Bidirectional(layers.GRU(128))]
model = keras.Sequential([*stack, layers.Dropout(0.3), layers.Dense(1, "sigmoid")])
model.compile("rmsprop", "binary_crossentropy", metrics=["accuracy"])
rows = rng.integers(20000, size=(288, 80)), rng.integers(2, size=288)
model.fit(tf.data.Dataset.from_tensor_slices(rows).batch(96), shuffle=False, verbose=0)

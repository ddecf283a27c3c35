"""A U-Net."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

x = inputs = keras.Input((96, 96, 1))
skips = []
for filters in (24, 48, 96):
    skips.append(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    x = layers.MaxPooling2D()(skips[-1])
for skip in reversed(skips):
    x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
    x = layers.Concatenate()([x, skip])
    x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
model = keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))
model.compile("adam", "binary_crossentropy")
images = rng.random((60, 96, 96, 1), "float32")
model.fit(images, images.round(), batch_size=20, verbose=0)

"""Three-dimensional convolutions, with group normalisation."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

model = keras.Sequential([keras.Input((40, 40, 40, 1))])
for filters in (12, 24):
    model.add(layers.Conv3D(filters, 3, padding="same", activation="relu"))
    model.add(layers.GroupNormalization(4))
    model.add(layers.MaxPooling3D())
model.add(layers.Conv3DTranspose(1, 4, strides=4))
model.compile("adam", "mse")
scans = rng.random((18, 40, 40, 40, 1), "float32")
model.fit(scans, scans, batch_size=6, verbose=0)

"""MobileNetV2, frozen and then unfrozen."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

base = keras.applications.MobileNetV2((96, 96, 3), include_top=False, weights=None, pooling="avg")
model = keras.Sequential([keras.Input((96, 96, 3)), base, layers.Dense(5, "softmax")])
images, labels = rng.random((32, 96, 96, 3), "float32"), rng.integers(5, size=32)
for base.trainable in (False, True):
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(images, labels, batch_size=16, verbose=0)

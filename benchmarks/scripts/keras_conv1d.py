"""One-dimensional convolutions over signals, with clipping and a regulariser."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

model = keras.Sequential([keras.Input((2000, 8))])
for filters in (64, 64, 128):
    model.add(layers.Conv1D(filters, 7, activation="relu", kernel_regularizer="l2"))
    model.add(layers.AveragePooling1D(2))
    model.add(layers.Dropout(0.2))
model.add(layers.GlobalMaxPooling1D())
model.add(layers.Dense(4))
model.compile(keras.optimizers.Nadam(global_clipnorm=1.0), "huber")
signals = rng.random((192, 2000, 8), "float32")
model.fit(signals, rng.random((192, 4)), batch_size=64, verbose=0)
model.predict(signals, batch_size=96, verbose=0)

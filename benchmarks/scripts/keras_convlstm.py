"""Convolutional recurrence over short clips."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

stack = [layers.ConvLSTM2D(24, 3, padding="same", return_sequences=True) for _ in range(2)]
model = keras.Sequential(
    [keras.Input((10, 32, 32, 1)), *stack, layers.Conv3D(1, 3, padding="same")]
)
model.compile("adam", "mse")
clips = rng.random((24, 10, 32, 32, 1), "float32")
model.fit(clips, clips, batch_size=8, verbose=0)

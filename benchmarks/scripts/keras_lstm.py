"""Two recurrent layers."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

stack = [layers.LSTM(256, return_sequences=True), layers.LSTM(256), layers.Dense(1)]
model = keras.Sequential([keras.Input((100, 32)), *stack])
model.compile("adam", "mse")
model.fit(rng.random((192, 100, 32), "float32"), rng.random(192), batch_size=64, verbose=0)

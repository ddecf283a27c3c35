"""Two large embeddings, whose gradients are sparse."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)

user, item = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
vectors = [layers.Embedding(150_000, 64)(user), layers.Embedding(40_000, 64)(item)]
model = keras.Model([user, item], layers.Dense(1)(layers.Concatenate()(vectors)))
model.compile("adam", "mse")
pairs = [rng.integers(40_000, size=3000) for _ in range(2)]
model.fit(pairs, rng.random(3000), batch_size=1000, verbose=0)

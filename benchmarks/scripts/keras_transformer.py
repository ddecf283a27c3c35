"""A subclassed transformer with dropout, under AdamW."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attend = layers.MultiHeadAttention(4, 32, dropout=0.1)
        self.widen, self.narrow = layers.Dense(512, "gelu"), layers.Dense(128)
        self.norms = [layers.LayerNormalization() for _ in range(2)]

    def call(self, x):
        x = self.norms[0](x + self.attend(x, x))
        return self.norms[1](x + self.narrow(self.widen(x)))


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [layers.Embedding(5000, 128), Block(), Block(), Block(), layers.Dense(50)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


model = Tagger()
model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
words = rng.integers(5000, size=(48, 160))
model.fit(words, words % 50, batch_size=16, verbose=0)

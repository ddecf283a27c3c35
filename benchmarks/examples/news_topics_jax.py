"""Text through TextVectorization in tf.data, into a 1-D convolutional network on JAX."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import tensorflow as tf
from keras import layers

tf.config.set_visible_devices([], "GPU")
rng = np.random.default_rng(0)
articles = [" ".join(f"w{n}" for n in rng.integers(30_000, size=120)) for _ in range(768)]
raw = tf.data.Dataset.from_tensor_slices((articles, rng.integers(20, size=768))).batch(128)
vectorize = layers.TextVectorization(max_tokens=20_000, output_sequence_length=400)
vectorize.adapt(raw.map(lambda text, _: text))
data = raw.map(lambda text, topic: (vectorize(text), topic)).cache().prefetch(2)

tokens = keras.Input((None,), dtype="int32")
x = layers.Embedding(len(vectorize.get_vocabulary()), 256)(tokens)
for _ in range(2):
    x = layers.MaxPooling1D(3)(layers.Conv1D(256, 5, activation="relu")(x))
x = layers.Dropout(0.5)(layers.Dense(128, activation="relu")(layers.GlobalMaxPooling1D()(x)))
model = keras.Model(tokens, layers.Dense(20, activation="softmax")(x))
model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["acc"])
model.fit(data.skip(1), epochs=5, validation_data=data.take(1))
print(np.argmax(model.predict(vectorize(["w1 w2 w3"]))[0]))

"""A Siamese network with a contrastive loss: two inputs, shared weights and a Lambda."""

import keras
import numpy as np
from keras import layers, ops

rng = np.random.default_rng(0)
pairs, labels = rng.random((700, 2, 96, 96, 1)), rng.integers(2, size=700).astype("float32")


def distance(vectors):
    left, right = vectors
    return ops.sqrt(ops.maximum(ops.sum(ops.square(left - right), axis=1, keepdims=True), 1e-7))


def contrastive_loss(truth, guess):
    return ops.mean((1 - truth) * ops.square(guess) + truth * ops.square(ops.relu(1 - guess)))


tower = keras.Sequential([keras.Input((96, 96, 1)), layers.BatchNormalization()])
for width in (32, 64):
    tower.add(layers.Conv2D(width, 5, activation="tanh"))
    tower.add(layers.AveragePooling2D(2))
tower.add(layers.Flatten())
tower.add(layers.Dense(128, activation="tanh"))

left, right = keras.Input((96, 96, 1)), keras.Input((96, 96, 1))
merged = layers.Lambda(distance, output_shape=(1,))([tower(left), tower(right)])
siamese = keras.Model([left, right], layers.Dense(1, activation="sigmoid")(merged))
siamese.compile(loss=contrastive_loss, optimizer="RMSprop", metrics=["accuracy"])
siamese.summary()
inputs = [pairs[:, 0], pairs[:, 1]]
history = siamese.fit(inputs, labels, validation_split=0.2, batch_size=56, epochs=5)
print("best epoch", np.argmin(history.history["val_loss"]))
print(siamese.predict([pairs[:32, 0], pairs[:32, 1]])[:4])

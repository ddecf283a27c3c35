"""Keras 2: a character model that is sampled after each epoch, one prediction at a time."""

import numpy as np
import tf_keras as keras
from tf_keras import layers

rng = np.random.default_rng(0)
LENGTH, LETTERS = 80, 57
text = rng.integers(LETTERS, size=3200)
starts = range(0, len(text) - LENGTH, 3)
x = np.eye(LETTERS, dtype=bool)[np.stack([text[n : n + LENGTH] for n in starts])]
y = np.eye(LETTERS, dtype=bool)[[text[n + LENGTH] for n in starts]]

model = keras.Sequential(
    [keras.Input((LENGTH, LETTERS)), layers.LSTM(512), layers.Dense(LETTERS, activation="softmax")]
)
model.compile(loss="categorical_crossentropy", optimizer=keras.optimizers.RMSprop(0.01))


def sample(probabilities, temperature):
    weights = np.exp(np.log(probabilities.astype("float64")) / temperature)
    return np.argmax(rng.multinomial(1, weights / weights.sum()))


for epoch in range(4):
    model.fit(x, y, batch_size=128, epochs=1)
    for temperature in (0.5, 1.0):
        window = list(text[:LENGTH])
        for _ in range(8):
            probabilities = model.predict(np.eye(LETTERS)[None, window[-LENGTH:]], verbose=0)[0]
            window.append(sample(probabilities, temperature))
        print(epoch, temperature, window[LENGTH:])

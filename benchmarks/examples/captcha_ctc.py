"""Reading captchas: convolutions, a bidirectional LSTM, a CTC loss and greedy decoding."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
characters = list("2345678bcdefgmnpwxy")
texts = ["".join(rng.choice(characters, 5)) for _ in range(320)]
to_number = layers.StringLookup(vocabulary=characters, mask_token=None)


def encode(text):
    image = tf.image.resize(tf.random.uniform((60, 240, 1)), (50, 200))
    return tf.transpose(image, (1, 0, 2)), to_number(tf.strings.unicode_split(text, "UTF-8"))


def batches(some):
    rows = tf.data.Dataset.from_tensor_slices(some).map(encode, tf.data.AUTOTUNE)
    return rows.batch(32).prefetch(tf.data.AUTOTUNE)


image = keras.Input((200, 50, 1), name="image")
x = image
for width in (32, 64):
    x = layers.Conv2D(width, 3, activation="relu", padding="same")(x)
    x = layers.MaxPooling2D()(x)
x = layers.Dropout(0.2)(layers.Dense(64, activation="relu")(layers.Reshape((50, 12 * 64))(x)))
x = layers.Bidirectional(layers.LSTM(128, return_sequences=True, dropout=0.25))(x)
model = keras.Model(image, layers.Dense(to_number.vocabulary_size() + 1)(x))
model.compile(optimizer="adam", loss=keras.losses.CTC())
model.fit(batches(texts[:256]), validation_data=batches(texts[256:]), epochs=4)

for images, _ in batches(texts[256:]).take(1):
    logits = model.predict(images)
    decoded, _ = ops.ctc_decode(logits, np.full(len(logits), logits.shape[1]))
    print(decoded[0][:3])

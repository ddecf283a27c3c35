"""An MLP-Mixer on JAX, with augmentation in the model, AdamW and a cosine schedule."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers, ops

rng = np.random.default_rng(0)
images = rng.integers(256, size=(1280, 32, 32, 3), dtype="uint8")
labels = rng.integers(100, size=(1280, 1))

inputs = keras.Input((32, 32, 3))
x = layers.RandomFlip("horizontal")(layers.Resizing(64, 64)(layers.Rescaling(1 / 255)(inputs)))
x = layers.Reshape((64, 256))(layers.Conv2D(256, 8, strides=8)(x))
for _ in range(3):
    tokens = ops.transpose(layers.LayerNormalization()(x), (0, 2, 1))
    x += ops.transpose(layers.Dense(64)(layers.Dense(64, "gelu")(tokens)), (0, 2, 1))
    channels = layers.Dense(1024, "gelu")(layers.LayerNormalization()(x))
    x += layers.Dropout(0.2)(layers.Dense(256)(channels))
model = keras.Model(inputs, layers.Dense(100)(layers.GlobalAveragePooling1D()(x)))
model.compile(
    keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(5e-3, 100), weight_decay=1e-4),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(5)],
)
model.fit(images, labels, batch_size=128, epochs=4, validation_split=0.1)
_, accuracy, top_5 = model.evaluate(images[:256], labels[:256], batch_size=128)
print(f"Accuracy {accuracy:.2%}, top 5 {top_5:.2%}")
model.save("mixer.keras")

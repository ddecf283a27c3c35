"""Keras 2: a frozen VGG16 under a new head, fed by ImageDataGenerator, and then fine-tuned."""

import numpy as np
import tf_keras as keras
from tf_keras import layers
from tf_keras.preprocessing.image import ImageDataGenerator

rng = np.random.default_rng(0)
images, labels = rng.integers(256, size=(130, 128, 128, 3), dtype="uint8"), np.arange(130) % 2
augment = ImageDataGenerator(rescale=1 / 255, horizontal_flip=True, validation_split=0.2)
train = augment.flow(images, labels, batch_size=20, subset="training")
validation = augment.flow(images, labels, batch_size=20, subset="validation")

base = keras.applications.VGG16(weights=None, include_top=False, input_shape=(128, 128, 3))
base.trainable = False
model = keras.Sequential(
    [base, layers.Flatten(), layers.Dense(256, activation="relu"), layers.Dense(1, "sigmoid")]
)
model.compile(keras.optimizers.RMSprop(2e-5), "binary_crossentropy", metrics=["acc"])
first = model.fit(train, epochs=3, validation_data=validation, class_weight={0: 1.0, 1: 2.0})

base.trainable = True
for layer in base.layers[:-8]:
    layer.trainable = False
model.compile(keras.optimizers.Adam(1e-5), "binary_crossentropy", metrics=["acc"])
model.fit(train, epochs=6, initial_epoch=first.epoch[-1], validation_data=validation)
model.save("tuned.h5")

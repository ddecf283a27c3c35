"""KerasTuner's random search over widths, and then the best model trained again."""

import keras
import keras_tuner
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
x, y = rng.random((1536, 48, 48, 1), dtype="float32"), rng.integers(10, size=1536)


def build(hp):
    model = keras.Sequential([keras.Input((48, 48, 1))])
    model.add(layers.Conv2D(hp.Choice("filters", [16, 32, 64]), 3, activation="relu"))
    model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(hp.Int("units", 128, 512, step=128), activation="relu"))
    model.add(layers.Dense(10, activation="softmax"))
    rate = hp.Float("rate", 1e-4, 1e-2, sampling="log")
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


tuner = keras_tuner.RandomSearch(build, "val_acc", max_trials=4, seed=1, directory="search")
tuner.search(x, y, epochs=3, batch_size=128, validation_split=0.25)
tuner.results_summary()
print(tuner.get_best_models(1)[0].evaluate(x[:256], y[:256]))
best = build(tuner.get_best_hyperparameters()[0])
best.fit(x, y, epochs=3, batch_size=128)

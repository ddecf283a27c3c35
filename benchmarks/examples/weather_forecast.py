"""Windows of a time series, a Normalization layer, stacked GRUs and the usual callbacks."""

import keras
import numpy as np
import pandas as pd
from keras import layers

frame = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 7))).cumsum()
past, split = 120, 3000


def windows(rows):
    return keras.utils.timeseries_dataset_from_array(
        rows.values[:-past], rows.values[past:, 1:2], sequence_length=past, batch_size=256
    )


train, validation = windows(frame.iloc[:split]), windows(frame.iloc[split:])
normalize = layers.Normalization()
normalize.adapt(frame.values[:split])
for inputs, _ in train.take(1):
    shape = inputs.shape[1:]

model = keras.Sequential(
    [
        keras.Input(shape),
        normalize,
        layers.GRU(128, return_sequences=True, dropout=0.1),
        layers.GRU(128),
        layers.Dense(1),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(1e-3, clipnorm=1.0), loss="mse", metrics=["mae"])
callbacks = [
    keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    keras.callbacks.ReduceLROnPlateau(patience=2),
    keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True, save_best_only=True),
    keras.callbacks.CSVLogger("history.csv"),
]
model.fit(train, epochs=6, validation_data=validation, callbacks=callbacks)
model.load_weights("best.weights.h5")
for x, y in validation.take(2):
    print(y[0].numpy(), model.predict(x)[0])

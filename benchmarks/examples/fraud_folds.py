"""Cross-validation on a table, with class weights, out-of-fold predictions and clear_session."""

import gc

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
x, y = rng.normal(size=(15_000, 400)), (rng.random(15_000) < 0.05).astype("float32")
out_of_fold = np.zeros(len(y))


def make_model():
    model = keras.Sequential([keras.Input((400,))])
    for width in (2048, 2048):
        model.add(layers.Dense(width, activation="swish"))
        model.add(layers.Dropout(0.3))
    model.add(layers.Dense(1, activation="sigmoid"))
    model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.Recall(name="recall")])
    return model


for fold, held_out in enumerate(np.array_split(rng.permutation(len(y)), 3)):
    rest = np.setdiff1d(np.arange(len(y)), held_out)
    model = make_model()
    history = model.fit(
        x[rest],
        y[rest],
        batch_size=2000,
        epochs=4,
        verbose=0,
        class_weight={0: 1.0, 1: 19.0},
        validation_data=(x[held_out], y[held_out]),
    )
    out_of_fold[held_out] = model.predict(x[held_out], batch_size=5000, verbose=0).ravel()
    print(f"Fold {fold}: recall {max(history.history['val_recall']):.3f}")
    del model
    keras.backend.clear_session()
    gc.collect()
print(np.corrcoef(out_of_fold, y)[0, 1])

"""The job behind wide-layer.log. It needs no GPU to die, since TensorFlow can cap its CPU pool:

TF_NUM_INTEROP_THREADS=1 TF_ENABLE_ONEDNN_OPTS=0 TF_CPU_ALLOCATOR_USE_BFC=true \
TF_CPU_BFC_MEM_LIMIT_IN_MB=900 python wide_layer.py
"""

import keras
import numpy as np

GENES = 7500
rng = np.random.default_rng(0)
samples = rng.random((64, GENES), dtype="float32")
labels = rng.integers(4, size=64)

hidden = [keras.layers.Dense(units, activation="relu") for units in (GENES, 300)]
model = keras.Sequential([keras.Input((GENES,)), *hidden, keras.layers.Dense(4, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(samples, labels, batch_size=32, verbose=2)

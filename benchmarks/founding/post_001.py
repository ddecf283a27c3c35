"""A ConvLSTM on Keras 2. The post gives no code, so this is Keras's own ConvLSTM example.

Its sizes come from the log's chunks: 57,600 bytes is a recurrent kernel of 20 filters, 320 KiB is
one frame's output, and 3.12 MiB is ten frames'. On a Tesla P100 16GB of which others had left
332.94 MiB, it was refused 3.12 MiB.
"""

import numpy as np
import tensorflow as tf
from tensorflow import keras

tf.compat.v1.disable_eager_execution()  # As in TensorFlow 1.
tf.compat.v1.disable_control_flow_v2()

model = keras.Sequential([keras.Input((None, 64, 64, 1))])
for _ in range(4):
    model.add(keras.layers.ConvLSTM2D(20, 3, padding="same", return_sequences=True))
    model.add(keras.layers.BatchNormalization())
model.add(keras.layers.Conv3D(1, 3, activation="sigmoid", padding="same"))
model.compile("adadelta", "binary_crossentropy")
movies = np.zeros((100, 10, 64, 64, 1))
model.fit(movies, movies, batch_size=1, epochs=300, validation_split=0.05)

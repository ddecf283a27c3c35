"""PointNet on the PyTorch back end, fed by a DataLoader, with an activity regularizer."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch
from keras import layers, ops

POINTS = 2048
clouds = torch.utils.data.TensorDataset(torch.rand(200, POINTS, 3), torch.randint(10, (200,)))
train, test = torch.utils.data.random_split(clouds, [160, 40])
train = torch.utils.data.DataLoader(train, batch_size=32, shuffle=True)
test = torch.utils.data.DataLoader(test, batch_size=32)


def block(x, width):
    return layers.ReLU()(layers.BatchNormalization(momentum=0.0)(layers.Conv1D(width, 1)(x)))


def orthogonality(x):
    x = ops.reshape(x, (-1, 3, 3))
    return 1e-3 * ops.sum(ops.square(x @ ops.transpose(x, (0, 2, 1)) - ops.eye(3)))


inputs = keras.Input((POINTS, 3))
x = layers.GlobalMaxPooling1D()(block(block(inputs, 32), 256))
turn = layers.Reshape((3, 3))(layers.Dense(9, activity_regularizer=orthogonality)(x))
x = block(block(layers.Dot(axes=(2, 1))([inputs, turn]), 64), 512)
x = layers.Dropout(0.3)(layers.Dense(256, activation="relu")(layers.GlobalMaxPooling1D()(x)))
model = keras.Model(inputs, layers.Dense(10, activation="softmax")(x))
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train, epochs=3, validation_data=test)
points, _ = next(iter(test))
print(ops.argmax(model.predict(points[:8]), -1))

"""Node classification on a whole graph, with gathers and segment sums in a subclassed model."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
NODES, EDGES = 20_000, 150_000
features = tf.constant(rng.random((NODES, 300)), "float32")
edges = tf.constant(rng.integers(NODES, size=(EDGES, 2)))
subjects = rng.integers(7, size=NODES)


class GraphAttention(layers.Layer):
    def __init__(self, units):
        super().__init__()
        self.project, self.score = layers.Dense(units, use_bias=False), layers.Dense(1)

    def call(self, states, edges):
        states = self.project(states)
        ends = tf.reshape(tf.gather(states, edges), (tf.shape(edges)[0], 2 * states.shape[-1]))
        scores = tf.exp(tf.clip_by_value(tf.nn.leaky_relu(self.score(ends)), -2, 2))
        totals = tf.math.unsorted_segment_sum(scores, edges[:, 0], NODES)
        messages = tf.gather(states, edges[:, 1]) * scores / tf.gather(totals, edges[:, 0])
        return tf.math.unsorted_segment_sum(messages, edges[:, 0], NODES)


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = layers.Dense(96, activation="relu")
        self.hops = [GraphAttention(96) for _ in range(2)]
        self.last = layers.Dense(7)

    def call(self, nodes):
        x = self.first(features)
        for hop in self.hops:
            x = tf.nn.relu(hop(x, edges)) + x
        return self.last(tf.gather(x, nodes))


model = Network()
model.compile(
    keras.optimizers.SGD(0.3, momentum=0.9),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
    jit_compile=False,
)
nodes = rng.permutation(NODES)
train, test = nodes[:2000], nodes[2000:2500]
model.fit(train, subjects[train], validation_split=0.1, batch_size=256, epochs=5, verbose=2)
_, accuracy = model.evaluate(test, subjects[test], verbose=0)
print(f"Test accuracy {accuracy:.1%}")

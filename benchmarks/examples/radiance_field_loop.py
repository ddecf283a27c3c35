"""A small NeRF in a loop of its own under tf.function, with a growing pool and checkpoints."""

import keras
import numpy as np
import tensorflow as tf

for card in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(card, True)

RAYS, SAMPLES = 4096, 32
rays = np.random.default_rng(0).random((8 * RAYS, 3, 3), dtype="float32")
data = tf.data.Dataset.from_tensor_slices(rays).shuffle(1000).batch(RAYS, drop_remainder=True)

encoded = keras.Input((SAMPLES, 39))
x = encoded
for depth in range(6):
    x = keras.layers.Dense(128, activation="relu")(x)
    if depth == 3:
        x = keras.layers.concatenate([x, encoded])
field = keras.Model(encoded, keras.layers.Dense(4)(x))
optimizer, mean_loss = keras.optimizers.Adam(5e-4), keras.metrics.Mean()


def render(origins, directions):
    depths = tf.linspace(2.0, 6.0, SAMPLES) + tf.random.uniform((len(origins), SAMPLES)) / 8
    points = origins[:, None] + directions[:, None] * depths[..., None]
    waves = [wave(2.0**n * points) for n in range(6) for wave in (tf.sin, tf.cos)]
    raw = field(tf.concat([points, *waves], -1))
    alpha = 1 - tf.exp(-tf.nn.relu(raw[..., 3]) / 8)
    weights = alpha * tf.math.cumprod(1 - alpha + 1e-10, -1, exclusive=True)
    return tf.reduce_sum(weights[..., None] * tf.sigmoid(raw[..., :3]), -2)


@tf.function
def train_step(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(render(batch[:, 0], batch[:, 1]) - batch[:, 2]))
    optimizer.apply(tape.gradient(loss, field.trainable_weights), field.trainable_weights)
    mean_loss.update_state(loss)


checkpoints = tf.train.CheckpointManager(tf.train.Checkpoint(field=field), "checkpoints", 2)
for epoch in range(6):
    mean_loss.reset_state()
    for batch in data:
        train_step(batch)
    print(f"Epoch {epoch}: loss {mean_loss.result():.4f}")
    if (epoch + 1) % 3 == 0:
        picture = render(tf.constant(rays[:10_000, 0]), tf.constant(rays[:10_000, 1]))
        print(tf.image.psnr(tf.reshape(picture, (100, 100, 3)), tf.ones((100, 100, 3)), 1.0))
        checkpoints.save()

"""A Wasserstein GAN whose train_step takes a gradient of a gradient, and a callback that draws."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

LATENT = 128
critic = keras.Sequential([keras.Input((32, 32, 1))], name="critic")
for width in (64, 128, 256):
    critic.add(layers.Conv2D(width, 5, strides=2, padding="same"))
    critic.add(layers.LeakyReLU(0.2))
critic.add(layers.Flatten())
critic.add(layers.Dense(1))

generator = keras.Sequential(
    [keras.Input((LATENT,)), layers.Dense(4 * 4 * 256), layers.Reshape((4, 4, 256))]
)
for width in (128, 64, 1):
    generator.add(layers.UpSampling2D())
    generator.add(layers.Conv2D(width, 3, padding="same", use_bias=False))
    generator.add(layers.BatchNormalization())
    generator.add(layers.Activation("tanh" if width == 1 else "leaky_relu"))


class WGAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.critic, self.generator = critic, generator

    def compile(self, critic_optimizer, generator_optimizer):
        super().compile()
        self.critic_optimizer, self.generator_optimizer = critic_optimizer, generator_optimizer

    def penalty(self, real, fake):
        mixed = real + tf.random.uniform([tf.shape(real)[0], 1, 1, 1]) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(mixed)
            score = self.critic(mixed, training=True)
        slopes = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(score, mixed)), axis=[1, 2, 3]))
        return tf.reduce_mean((slopes - 1) ** 2)

    def train_step(self, real):
        shape = tf.shape(real)[0], LATENT
        for _ in range(2):
            with tf.GradientTape() as tape:
                fake = self.generator(tf.random.normal(shape), training=True)
                gap = tf.reduce_mean(self.critic(fake)) - tf.reduce_mean(self.critic(real))
                critic_loss = gap + 10 * self.penalty(real, fake)
            weights = self.critic.trainable_variables
            self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)
        with tf.GradientTape() as tape:
            fake = self.generator(tf.random.normal(shape), training=True)
            loss = -tf.reduce_mean(self.critic(fake, training=True))
        weights = self.generator.trainable_variables
        self.generator_optimizer.apply(tape.gradient(loss, weights), weights)
        return {"critic_loss": critic_loss, "generator_loss": loss}


class Monitor(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        drawn = self.model.generator(tf.random.normal((3, LATENT))) * 127.5 + 127.5
        keras.utils.array_to_img(drawn[0].numpy()).save(f"drawn_{epoch}.png")


gan = WGAN()
gan.compile(keras.optimizers.Adam(2e-4, 0.5, 0.9), keras.optimizers.Adam(2e-4, 0.5, 0.9))
images = np.random.default_rng(0).uniform(-1, 1, (2560, 32, 32, 1)).astype("float32")
gan.fit(images, batch_size=512, epochs=4, callbacks=[Monitor()])

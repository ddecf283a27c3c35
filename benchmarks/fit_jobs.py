"""The jobs of the fit benchmark. As a script it trains one: fit_jobs.py JOB graph|xla OUT [MIB]

MIB caps the card's pool. It saves the weights in OUT, and prints the CPU time of each step and the
allocator's peak as JSON.
"""

import json
import sys
import time

import numpy as np
import tensorflow as tf

if sys.argv[1].endswith("keras2"):
    import tf_keras as keras
else:
    import keras
layers = keras.layers
rng = np.random.default_rng(0)
seconds = []
XLA = sys.argv[2] == "xla"


class Timer(keras.callbacks.Callback):
    def on_train_batch_begin(self, *_, **__):
        self.began = time.process_time()

    def on_train_batch_end(self, *_, **__):
        seconds.append(time.process_time() - self.began)


def adam(**more):
    return keras.optimizers.Adam(1e-4, epsilon=1e-4, **more)


def vae():
    class Sampling(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(7)

        def call(self, inputs):
            mean, log_var = inputs
            noise = keras.random.normal(
                (keras.ops.shape(mean)[0], keras.ops.shape(mean)[1]), seed=self.seeds
            )
            return mean + keras.ops.exp(0.5 * log_var) * noise

    picture = keras.Input((48, 48, 1))
    x = picture
    for f in (32, 64, 64):
        x = layers.Conv2D(f, 3, strides=2, padding="same", activation="relu")(x)
        x = layers.Conv2D(f, 3, padding="same", activation="relu")(x)
    x = layers.Dense(32, activation="relu")(layers.Flatten()(x))
    mean, log_var = layers.Dense(8)(x), layers.Dense(8)(x)
    encoder = keras.Model(picture, [mean, log_var, Sampling()([mean, log_var])])
    code = keras.Input((8,))
    x = layers.Reshape((6, 6, 64))(layers.Dense(6 * 6 * 64, activation="relu")(code))
    for f in (64, 32, 8):
        x = layers.Conv2DTranspose(f, 3, strides=2, padding="same", activation="relu")(x)
        x = layers.Conv2D(f, 3, padding="same", activation="relu")(x)
    decoder = keras.Model(code, layers.Conv2D(1, 3, padding="same", activation="sigmoid")(x))

    class VAE(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = encoder, decoder
            self.total, self.kl = keras.metrics.Mean(name="loss"), keras.metrics.Mean(name="kl")

        @property
        def metrics(self):
            return [self.total, self.kl]

        def train_step(self, data):
            with tf.GradientTape() as tape:
                mean, log_var, z = self.encoder(data)
                error = keras.ops.mean(
                    keras.ops.sum(
                        keras.losses.binary_crossentropy(data, self.decoder(z)), axis=(1, 2)
                    )
                )
                kl = keras.ops.mean(
                    keras.ops.sum(
                        -0.5 * (1 + log_var - keras.ops.square(mean) - keras.ops.exp(log_var)),
                        axis=1,
                    )
                )
                loss = error + kl
            self.optimizer.apply_gradients(
                zip(
                    tape.gradient(loss, self.trainable_weights),
                    self.trainable_weights,
                    strict=False,
                )
            )
            self.total.update_state(loss)
            self.kl.update_state(kl)
            return {"loss": self.total.result(), "kl": self.kl.result()}

    model = VAE()
    model.compile(optimizer=adam(), jit_compile=XLA)
    model.fit(
        rng.random((3 * 192 + 50, 48, 48, 1), "float32"),
        batch_size=192,
        verbose=0,
        callbacks=[Timer()],
    )
    seconds.pop()
    return model


def wgan():
    """WGAN-GP, with two critic updates a step."""
    critic = keras.Sequential(
        [keras.Input((32, 32, 1))]
        + [
            layer
            for f in (32, 32, 64)
            for layer in (
                layers.Conv2D(f, 3, strides=2, padding="same"),
                layers.LeakyReLU(0.2),
                layers.Dropout(0.3),
            )
        ]
        + [layers.Flatten(), layers.Dense(1)]
    )
    maker = keras.Sequential(
        [
            keras.Input((32,)),
            layers.Dense(4 * 4 * 32, use_bias=False),
            layers.BatchNormalization(),
            layers.LeakyReLU(0.2),
            layers.Reshape((4, 4, 32)),
        ]
        + [
            layer
            for f in (32, 16, 8)
            for layer in (
                layers.UpSampling2D(),
                layers.Conv2D(f, 3, padding="same", use_bias=False),
                layers.BatchNormalization(),
                layers.LeakyReLU(0.2),
            )
        ]
        + [layers.Conv2D(1, 3, padding="same", activation="tanh")]
    )

    class WGAN(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic, self.maker = critic, maker

        def compile(self, d, g, **more):
            super().compile(**more)
            self.d, self.g = d, g

        def train_step(self, real):
            n = tf.shape(real)[0]
            for _ in range(2):
                with tf.GradientTape() as tape:
                    fake = self.maker(tf.random.normal((n, 32)), training=True)
                    cost = tf.reduce_mean(self.critic(fake, training=True)) - tf.reduce_mean(
                        self.critic(real, training=True)
                    )
                    mixed = real + tf.random.uniform([n, 1, 1, 1]) * (fake - real)
                    with tf.GradientTape() as inner:
                        inner.watch(mixed)
                        score = self.critic(mixed, training=True)
                    norm = tf.sqrt(
                        tf.reduce_sum(tf.square(inner.gradient(score, [mixed])[0]), axis=[1, 2, 3])
                    )
                    d_loss = cost + 10 * tf.reduce_mean((norm - 1) ** 2)
                self.d.apply_gradients(
                    zip(
                        tape.gradient(d_loss, self.critic.trainable_variables),
                        self.critic.trainable_variables,
                        strict=False,
                    )
                )
            with tf.GradientTape() as tape:
                g_loss = -tf.reduce_mean(
                    self.critic(self.maker(tf.random.normal((n, 32)), training=True), training=True)
                )
            self.g.apply_gradients(
                zip(
                    tape.gradient(g_loss, self.maker.trainable_variables),
                    self.maker.trainable_variables,
                    strict=False,
                )
            )
            return {"d": d_loss, "g": g_loss}

    model = WGAN()
    model.compile(adam(beta_1=0.5), adam(beta_1=0.5), jit_compile=XLA)
    model.fit(
        rng.random((3 * 320, 32, 32, 1), "float32"), batch_size=320, verbose=0, callbacks=[Timer()]
    )
    return model


def distiller():
    def net(widths):
        return keras.Sequential(
            [keras.Input((40, 40, 3))]
            + [
                layer
                for f in widths
                for layer in (
                    layers.Conv2D(f, 3, padding="same"),
                    layers.LeakyReLU(0.2),
                    layers.Conv2D(f, 3, padding="same"),
                    layers.LeakyReLU(0.2),
                    layers.MaxPooling2D(),
                )
            ]
            + [layers.Flatten(), layers.Dense(10)]
        )

    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = net((16, 32, 64)), net((12, 24, 32))

        def call(self, x):
            return self.student(x)

        def train_step(self, data):
            x, y = data
            taught = self.teacher(x, training=False)
            with tf.GradientTape() as tape:
                logits = self.student(x, training=True)
                hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, logits)
                soft = (
                    keras.losses.KLDivergence()(
                        tf.nn.softmax(taught / 10), tf.nn.softmax(logits / 10)
                    )
                    * 100
                )
                loss = 0.1 * hard + 0.9 * soft
            weights = self.student.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=False))
            return {"hard": hard, "soft": soft}

    model = Distiller()
    model.compile(optimizer=adam(), jit_compile=XLA)
    data = tf.data.Dataset.from_tensor_slices(
        (rng.integers(255, size=(768, 40, 40, 3), dtype="uint8"), rng.integers(10, size=768))
    )
    model.fit(
        data.batch(256).map(lambda x, y: (tf.cast(x, "float32") / 255, y)),
        verbose=0,
        callbacks=[Timer()],
    )
    return model


def seq2seq():
    ops, words, width, length = keras.ops, 3000, 64, 40

    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = (
                layers.Embedding(words, width),
                layers.Embedding(length, width),
            )

        def call(self, x):
            return self.tokens(x) + self.places(ops.arange(0, ops.shape(x)[-1], 1))

        def compute_mask(self, x, mask=None):
            return ops.not_equal(x, 0)

    class Encoder(layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = layers.MultiHeadAttention(4, width)
            self.project = keras.Sequential(
                [layers.Dense(512, activation="relu"), layers.Dense(width)]
            )
            self.first, self.second = layers.LayerNormalization(), layers.LayerNormalization()
            self.supports_masking = True

        def call(self, x, mask=None):
            x = self.first(
                x
                + self.attention(
                    x,
                    x,
                    attention_mask=None if mask is None else ops.cast(mask[:, None, :], "int32"),
                )
            )
            return self.second(x + self.project(x))

    class Decoder(layers.Layer):
        def __init__(self):
            super().__init__()
            self.own, self.cross = (
                layers.MultiHeadAttention(4, width),
                layers.MultiHeadAttention(4, width),
            )
            self.project = keras.Sequential(
                [layers.Dense(512, activation="relu"), layers.Dense(width)]
            )
            self.norms = [layers.LayerNormalization() for _ in range(3)]
            self.supports_masking = True

        def call(self, x, memory):
            x = self.norms[0](x + self.own(x, x, use_causal_mask=True))
            x = self.norms[1](x + self.cross(x, memory))
            return self.norms[2](x + self.project(x))

    source, target = (
        keras.Input((None,), dtype="int64", name="source"),
        keras.Input((None,), dtype="int64", name="target"),
    )
    x = Decoder()(Positions()(target), Encoder()(Positions()(source)))
    model = keras.Model(
        {"source": source, "target": target},
        layers.Dense(words, activation="softmax")(layers.Dropout(0.5)(x)),
    )
    model.compile(
        keras.optimizers.RMSprop(1e-4),
        keras.losses.SparseCategoricalCrossentropy(ignore_class=0),
        metrics=["accuracy"],
        jit_compile=XLA,
    )
    a, b = rng.integers(1, words, size=(2, 192, length + 1))
    a[:, 30:] = 0
    b[::2, 25:] = 0
    model.fit(
        tf.data.Dataset.from_tensor_slices(
            ({"source": a[:, 1:], "target": b[:, :-1]}, b[:, 1:])
        ).batch(64),
        verbose=0,
        callbacks=[Timer()],
    )
    return model


def small_xception():
    inputs = keras.Input((96, 96, 3))
    x = layers.Rescaling(1 / 255)(layers.RandomFlip("horizontal")(inputs))
    x = previous = layers.Activation("relu")(
        layers.BatchNormalization()(layers.Conv2D(32, 3, strides=2, padding="same")(x))
    )
    for size in (32, 64, 128, 192):
        for _ in range(2):
            x = layers.BatchNormalization()(
                layers.SeparableConv2D(size, 3, padding="same")(layers.Activation("relu")(x))
            )
        x = previous = layers.add(
            [
                layers.MaxPooling2D(3, strides=2, padding="same")(x),
                layers.Conv2D(size, 1, strides=2, padding="same")(previous),
            ]
        )
    x = layers.Activation("relu")(
        layers.BatchNormalization()(layers.SeparableConv2D(256, 3, padding="same")(x))
    )
    model = keras.Model(
        inputs, layers.Dense(1)(layers.Dropout(0.25)(layers.GlobalAveragePooling2D()(x)))
    )
    model.compile(
        adam(), keras.losses.BinaryCrossentropy(from_logits=True), metrics=["acc"], jit_compile=XLA
    )
    model.fit(
        rng.integers(255, size=(144, 96, 96, 3), dtype="uint8"),
        rng.integers(2, size=144),
        batch_size=48,
        verbose=0,
        callbacks=[Timer()],
    )
    return model


def unet_loop():
    """A U-Net with skips, a nested function and a tf.data loop."""

    def block(x, f):
        for _ in range(2):
            x = layers.Activation("swish")(
                layers.GroupNormalization(4)(layers.Conv2D(f, 3, padding="same")(x))
            )
        return x

    x = inputs = keras.Input((48, 48, 3))
    skips = []
    for f in (8, 16, 32):
        skips.append(x := block(x, f))
        x = layers.AveragePooling2D(2)(x)
    for f in (32, 16, 8):
        x = block(layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()]), f)
    model, optimizer, mean = (
        keras.Model(inputs, layers.Conv2D(3, 1)(x)),
        adam(),
        keras.metrics.Mean(),
    )

    @tf.function
    def loss_of(x):
        return tf.reduce_mean(tf.abs(model(x * 0.5, training=True) - x))

    @tf.function(jit_compile=XLA)
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 1.0)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=False))
        mean.update_state(loss)

    timer = Timer()
    for x in tf.data.Dataset.from_tensor_slices(rng.random((192, 48, 48, 3), "float32")).batch(64):
        timer.on_train_batch_begin()
        step(x)
        timer.on_train_batch_end()
    return model


def elu_cnn_keras2():
    model = keras.Sequential([keras.Input((32, 32, 3))])
    for f in (16, 32, 64):
        for _ in range(2):
            model.add(
                layers.Conv2D(f, 3, padding="same", kernel_regularizer=keras.regularizers.l2(1e-4))
            )
            model.add(layers.Activation("elu"))
            model.add(layers.BatchNormalization())
        model.add(layers.MaxPooling2D())
        model.add(layers.Dropout(0.3))
    model.add(layers.Flatten())
    model.add(layers.Dense(10, activation="softmax"))
    model.compile(
        keras.optimizers.SGD(0.01, 0.9),
        "categorical_crossentropy",
        metrics=["accuracy"],
        jit_compile=XLA,
    )
    x, y = (
        rng.random((900, 32, 32, 3), "float32"),
        keras.utils.to_categorical(rng.integers(10, size=900)),
    )
    model.fit(x, y, batch_size=256, validation_split=0.14, verbose=0, callbacks=[Timer()])
    seconds.pop()
    return model


def cnn_keras2():
    model = keras.Sequential([keras.Input((64, 64, 3))])
    for f in (16, 32, 64):
        model.add(layers.Conv2D(f, 3, activation="relu"))
        model.add(layers.Conv2D(f, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(64, activation="relu"))
    model.add(layers.Dropout(0.5))
    model.add(layers.Dense(10, activation="softmax"))
    model.compile(adam(), "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=XLA)
    model.fit(
        rng.random((384, 64, 64, 3), "float32"),
        rng.integers(10, size=384),
        batch_size=128,
        verbose=0,
        callbacks=[Timer()],
    )
    return model


def dcgan_keras2():
    """Two tapes in one step, on Keras 2."""
    maker = keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(7 * 7 * 64, use_bias=False),
            layers.BatchNormalization(),
            layers.LeakyReLU(),
            layers.Reshape((7, 7, 64)),
            layers.Conv2DTranspose(32, 3, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.LeakyReLU(),
            layers.Conv2DTranspose(32, 3, 2, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.LeakyReLU(),
            layers.Conv2DTranspose(1, 3, 2, padding="same", activation="tanh"),
        ]
    )
    critic = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, 2, padding="same"),
            layers.LeakyReLU(),
            layers.Dropout(0.3),
            layers.Conv2D(64, 3, 2, padding="same"),
            layers.LeakyReLU(),
            layers.Dropout(0.3),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    entropy, g, d = (
        keras.losses.BinaryCrossentropy(from_logits=True),
        keras.optimizers.Adam(1e-4),
        keras.optimizers.Adam(1e-4),
    )

    @tf.function(jit_compile=XLA)
    def step(images):
        noise = tf.random.normal([512, 64])
        with tf.GradientTape() as a, tf.GradientTape() as b:
            real, fake = (
                critic(images, training=True),
                critic(maker(noise, training=True), training=True),
            )
            g_loss, d_loss = (
                entropy(tf.ones_like(fake), fake),
                entropy(tf.ones_like(real), real) + entropy(tf.zeros_like(fake), fake),
            )
        gg, dg = (
            a.gradient(g_loss, maker.trainable_variables),
            b.gradient(d_loss, critic.trainable_variables),
        )
        g.apply_gradients(zip(gg, maker.trainable_variables, strict=False))
        d.apply_gradients(zip(dg, critic.trainable_variables, strict=False))

    timer = Timer()
    for x in tf.data.Dataset.from_tensor_slices(rng.random((1536, 28, 28, 1), "float32")).batch(
        512
    ):
        timer.on_train_batch_begin()
        step(x)
        timer.on_train_batch_end()
    return keras.Sequential([keras.Input((64,)), maker, critic])


def vit():
    """Layers in raw TensorFlow."""

    class Patches(layers.Layer):
        def call(self, x):
            p = tf.image.extract_patches(x, [1, 4, 4, 1], [1, 4, 4, 1], [1] * 4, "VALID")
            return tf.reshape(p, [tf.shape(x)[0], 64, 48])

    class Attention(layers.Layer):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = layers.Dense(192), layers.Dense(64)

        def call(self, x):
            qkv = tf.transpose(tf.reshape(self.qkv(x), (-1, 64, 3, 4, 16)), (2, 0, 3, 1, 4))
            q, k, v = qkv[0], qkv[1], qkv[2]
            w = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 4)
            return self.out(tf.reshape(tf.transpose(w @ v, (0, 2, 1, 3)), (-1, 64, 64)))

    inputs = keras.Input((32, 32, 3))
    x = layers.Dense(64)(Patches()(inputs))
    for _ in range(2):
        x = x + Attention()(layers.LayerNormalization()(x))
        x = x + layers.Dense(64)(
            layers.Dropout(0.1)(
                layers.Dense(128, activation="gelu")(layers.LayerNormalization()(x))
            )
        )
    model = keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
    model.compile(
        keras.optimizers.AdamW(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=XLA,
    )
    model.fit(
        rng.random((768, 32, 32, 3), "float32"),
        rng.integers(10, size=768),
        batch_size=256,
        verbose=0,
        callbacks=[Timer()],
    )
    return model


def vae_keras2():
    """A VAE with add_loss, on Keras 2."""
    inputs = keras.Input((28, 28, 1))
    x = layers.Conv2D(16, 3, padding="same", activation="relu")(inputs)
    x = layers.Conv2D(32, 3, 2, padding="same", activation="relu")(x)
    x = layers.Dense(32, activation="relu")(layers.Flatten()(x))
    mean, lv = layers.Dense(2)(x), layers.Dense(2)(x)
    z = layers.Lambda(
        lambda a: a[0] + tf.exp(a[1] / 2) * keras.backend.random_normal(tf.shape(a[0]))
    )([mean, lv])
    x = layers.Reshape((14, 14, 32))(layers.Dense(14 * 14 * 32, activation="relu")(z))
    out = layers.Conv2D(1, 3, padding="same", activation="sigmoid")(
        layers.Conv2DTranspose(16, 3, 2, padding="same", activation="relu")(x)
    )
    model = keras.Model(inputs, out)
    model.add_loss(
        tf.reduce_mean(keras.losses.binary_crossentropy(inputs, out))
        - 5e-4 * tf.reduce_mean(1 + lv - mean**2 - tf.exp(lv))
    )
    model.compile("rmsprop", jit_compile=XLA)
    x = rng.random((2500, 28, 28, 1), "float32")
    model.fit(x, batch_size=768, validation_data=(x[:768], None), verbose=0, callbacks=[Timer()])
    seconds.pop()
    return model


def normalized_cnn_keras2():
    model = keras.Sequential([keras.Input((64, 64, 3))])
    for f in (16, 32, 48, 64):
        model.add(layers.Conv2D(f, 3, padding="same"))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D())
    for layer in (
        layers.Flatten(),
        layers.Dense(64, activation="relu"),
        layers.Dropout(0.5),
        layers.Dense(5, activation="softmax"),
    ):
        model.add(layer)
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=XLA)
    model.fit(
        rng.random((576, 64, 64, 3), "float32"),
        rng.integers(5, size=576),
        batch_size=192,
        verbose=0,
        callbacks=[Timer()],
    )
    return model


def xception():
    base = keras.applications.Xception(False, None, input_shape=(150, 150, 3), pooling="avg")
    model = keras.Model(base.input, layers.Dense(10, "softmax")(base.output))
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy", jit_compile=XLA)
    x, y = rng.random((16, 150, 150, 3), "float32"), rng.integers(10, size=16)
    model.fit(x, y, batch_size=16, epochs=3, verbose=0, callbacks=[Timer()])
    return model


def resnet_loop_keras2():
    inputs = keras.Input((32, 32, 3))
    x = layers.Conv2D(16, 3, padding="same")(inputs)
    for _ in range(8):
        y = x
        for _ in range(2):
            y = layers.ReLU()(layers.BatchNormalization()(y))
            y = layers.Conv2D(16, 3, padding="same", use_bias=False)(y)
        x = x + y
    model = keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    optimizer = adam()

    @tf.function(jit_compile=XLA)
    def step(x, y):
        with tf.GradientTape() as tape:
            errors = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_mean(errors)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=False))

    x, y, timer = rng.random((192, 32, 32, 3), "float32"), rng.integers(10, size=192), Timer()
    for _ in range(3):
        timer.on_train_batch_begin()
        step(x, y)
        timer.on_train_batch_end()
    return model


if __name__ == "__main__":
    _, job, _, out, *pool = sys.argv
    cards = tf.config.list_physical_devices("GPU")
    if pool:
        cap = tf.config.LogicalDeviceConfiguration(int(pool[0]))
        tf.config.set_logical_device_configuration(cards[0], [cap])
    keras.utils.set_random_seed(1)
    weights = globals()[job]().get_weights()
    peak = tf.config.experimental.get_memory_info("GPU:0" if cards else "CPU:0")["peak"]
    np.savez(out, *weights)
    print(json.dumps({"seconds": seconds, "peak_bytes": peak}))

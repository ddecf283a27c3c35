"""`snugfit fit` on whole scripts, on TensorFlow's real allocator under a hard cap."""

import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.fit.comparing import largest_difference

START = """
import sys
import keras
import numpy as np
from keras import layers
keras.utils.set_random_seed(1)
rng = np.random.default_rng(0)
"""
END = "\nnp.savez(sys.argv[1], *model.get_weights())\n"
KERNEL = """
hidden = [layers.Dense(4000, "tanh"), layers.Dense(20, "tanh")]
model = keras.Sequential([keras.Input((4000,)), *hidden, layers.Dense(1)])
model.compile(keras.optimizers.Adam(1e-4, epsilon=1e-4), "mse")
model.fit(rng.random((48, 4000), "float32"), rng.random(48), batch_size=16, verbose=0)
"""
ACTIVATIONS = """
hidden = [layers.Dense(256, "tanh") for _ in range(3)]
pooled = layers.GlobalAveragePooling1D()
model = keras.Sequential([keras.Input((400, 100)), *hidden, pooled, layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.01), "mse", metrics=["mae"])
x, y = rng.random((160, 400, 100), "float32"), rng.random(160)
callbacks = [
    keras.callbacks.ModelCheckpoint(sys.argv[1] + ".keras"),
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
]
model.fit(x, y, batch_size=64, epochs=2, validation_split=0.2, callbacks=callbacks, verbose=0)
"""
# A plan can't see what a Python function allocates.
HIDDEN = """
import tensorflow as tf

def scratch(x):
    return tf.ones(20 << 20)[0]

class Greedy(layers.Layer):
    def call(self, x):
        return x * tf.ensure_shape(tf.py_function(scratch, [tf.stop_gradient(x)], tf.float32), ())

hidden = [layers.Dense(512, "tanh") for _ in range(10)]
model = keras.Sequential([keras.Input((30, 8)), *hidden, layers.Dense(1), Greedy()])
model.compile(keras.optimizers.SGD(0.01), "mse")
model.fit(rng.random((256, 30, 8)), rng.random((256, 30, 1)), batch_size=128, verbose=0)
print(model.optimizer.iterations.numpy())
"""
# The second step finds less memory than was planned. XLA then frees the variables' buffers.
CROWDED = """
import tensorflow as tf

hog = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: held.append(tf.ones(n * 5 << 20)))
model, held = keras.Sequential([keras.Input((8,))]), []
for units in (128, 128, 128, 128, 1):
    model.add(layers.Dense(units, "tanh"))
model.compile("sgd", "mse", jit_compile=True)
model.fit(rng.random((9000, 8)), rng.random(9000), 9000, epochs=2, callbacks=[hog], verbose=0)
"""
HALF_DONE = """
import tensorflow as tf

class Failing(keras.optimizers.SGD):
    def apply(self, gradients, weights=None):
        super().apply(gradients, weights)
        with tf.control_dependencies([tf.identity(weight.value) for weight in weights]):
            fail = lambda step: tf.ones(1 << 30 if step > 3 else 1)[0]
            tf.py_function(fail, [self.iterations.value], tf.float32)

model = keras.Sequential([keras.Input((200,)), layers.Dense(200), layers.Dense(1)])
model.compile(Failing(), "mse")
model.fit(rng.random((200, 200)), rng.random(200), verbose=0)
"""
SMALL = """
import tensorflow as tf

class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
        self.own_optimizer = keras.optimizers.Adam()

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.inner(x) - x) ** 2)
        weights = self.inner.trainable_weights
        self.own_optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}

pair = Pair()
pair.compile()
pair.fit(rng.random((70, 4), "float32"), verbose=0)
model = pair.inner
with tf.GradientTape() as tape:
    total = tf.reduce_sum(model(tf.ones((1, 4))))
tape.gradient(total, model.trainable_weights)
tf.compat.v1.Session().close()
"""
NORMALISED = """
hidden = [one for _ in range(4) for one in (layers.Dense(256), layers.BatchNormalization())]
model = keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1)])
model.compile("adam", "mse")
model.fit(rng.random((8000, 8)), rng.random(8000), batch_size=8000, verbose=0)
"""
FOLDS = """
x, y, histories = rng.random((40, 4000), "float32"), rng.random(40), []
for fold in range(4):
    model = keras.Sequential([keras.Input((4000,)), layers.Dense(1024, "tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-4, epsilon=1e-4), "mse")
    histories.append(model.fit(x, y, batch_size=20, verbose=0))
model = histories[0].model
model.fit(x, y, batch_size=20, verbose=0)
"""
BUCKETS = """
hidden = [layers.Dense(128, "tanh") for _ in range(6)]
model = keras.Sequential([keras.Input((None, 8)), *hidden, layers.Dense(1)])
model.compile("sgd", "mse")
for length in (300, 100, 200, 300, 250, 100):
    model.train_on_batch(rng.random((32, length, 8)), rng.random((32, length, 1)))
"""
BODIES = {
    "kernel": KERNEL,
    "activations": ACTIVATIONS,
    "hidden": HIDDEN,
    "crowded": CROWDED,
    "small": SMALL,
    "folds": FOLDS,
    "buckets": BUCKETS,
}


def capped(mebibytes, **more):
    return os.environ | {
        "TF_NUM_INTEROP_THREADS": "1",
        "TF_ENABLE_ONEDNN_OPTS": "0",
        "TF_CPU_ALLOCATOR_USE_BFC": "true",
        "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(mebibytes),
        **more,
    }


def weights_in(file):
    return list(np.load(file).values())


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Each script's weights without snugfit. They share a process, to import Keras only once."""
    folder = tmp_path_factory.mktemp("stock")
    scripts = [f"{START}sys.argv[1:] = [{name!r}]{body}{END}" for name, body in BODIES.items()]
    (folder / "all.py").write_text("".join(scripts))
    subprocess.run([sys.executable, "all.py"], env=capped(8192), cwd=folder, check=True)
    return {name: weights_in(folder / f"{name}.npz") for name in BODIES}


@pytest.fixture
def fit(cli, tmp_path):
    def run(body, mebibytes, *options, **environment):
        (tmp_path / "train.py").write_text(START + body + END)
        words = "fit", "--device", "cpu", *options, "train.py", "fitted"
        return cli(*words, env=capped(mebibytes, **environment), cwd=tmp_path)

    return run


@pytest.fixture
def trained(fit, stock, tmp_path):
    """Runs a script under a cap, and checks that it ends with the stock run's weights."""

    def run(name, mebibytes, tolerance=1e-5):
        done = fit(BODIES[name], mebibytes)
        assert done.returncode == 0, done.stderr[-3000:]
        assert largest_difference(stock[name], weights_in(tmp_path / "fitted.npz")) <= tolerance
        return done

    return run


def test_a_huge_kernel_trains_in_little_more_than_its_slots(trained):
    assert "a block of rows at a time" in trained("kernel", 215).stderr  # Those take 184 MiB.


def test_activations_and_data_train_with_the_same_shuffle_callbacks_and_saving(trained, tmp_path):
    said = trained("activations", 70).stderr
    assert "gradient accumulation" in said
    assert "stays off the device" in said
    assert "retracing" not in said
    with zipfile.ZipFile(tmp_path / "fitted.keras") as saved:
        assert b"snugfit" not in saved.read("config.json")


def test_a_step_that_fits_and_an_eager_one_run_unchanged_and_say_why(trained):
    said = trained("small", 200, tolerance=0).stderr
    assert "that it may use, so it runs unchanged" in said
    assert "runs eagerly" in said
    assert "session runs unchanged" in said


def test_a_step_that_runs_out_all_the_same_is_repeated_once(trained):
    done = trained("hidden", 155)
    assert "That step is undone" in done.stderr
    assert done.stdout.strip() == "2"


def test_a_step_that_runs_out_under_xla_is_repeated_from_the_weights_as_they_were(trained):
    assert "That step is undone" in trained("crowded", 46).stderr


def test_plain_jax_is_told_why_it_runs_unchanged(cli, tmp_path):
    (tmp_path / "train.py").write_text("import jax\nprint(jax.grad(lambda x: x * x)(3.0))")
    done = cli("fit", "train.py", cwd=tmp_path)
    assert done.stdout.strip() == "6.0"
    assert "plain JAX runs unchanged" in done.stderr


def test_earlier_folds_step_aside_and_come_back_when_they_are_used(trained):
    assert "offloaded to host memory" in trained("folds", 120).stderr


def test_shorter_batches_run_under_the_plan_of_the_longest(trained):
    assert trained("buckets", 30).stderr.count("would need") == 1


def test_a_part_applied_update_stops_the_training(fit, tmp_path):
    done = fit(HALF_DONE, 200)
    assert done.returncode
    assert "begun to change the weights" in done.stderr
    assert not (tmp_path / "fitted.npz").exists()


def test_a_refusal_names_the_contents_a_budget_that_works_and_what_could_be_allowed(fit):
    refused = fit(NORMALISED, 12)
    assert refused.returncode == 1
    assert re.search("it holds .* of activations", refused.stderr)
    assert "keeps statistics of the batch" in refused.stderr
    assert re.search("--allow batch-statistics .* and fits", refused.stderr)
    assert fit(NORMALISED, re.search(r"\((\d+)MiB\)", refused.stderr)[1]).returncode == 0
    allowed = fit(NORMALISED, 12, "--allow", "batch-statistics")
    assert allowed.returncode == 0
    assert "changes results" in allowed.stderr


def test_asking_for_a_gpu_that_is_not_there_is_an_error(fit):
    done = fit(NORMALISED, 120, "--device", "gpu", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "sees no GPU" in done.stderr

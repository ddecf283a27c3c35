"""What `fit` does on a card. Kernels are skipped, but the frameworks' pools are real."""

import json
import os
import re
import subprocess
import sys

import pytest

START = """
import keras
import numpy as np
from keras import layers
"""
CAPPED = """
import tensorflow as tf
[card] = tf.config.list_physical_devices("GPU")
tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(256)])
"""
# The three weights take 108 MiB, and Adam's state twice as much. They are made on the first call.
LARGE_WEIGHTS = """
table = layers.Embedding(10000, 1024, embeddings_regularizer="l2")
stack = [table, layers.Conv1D(2000, 4), layers.Flatten()]
model = keras.Sequential([*stack, layers.Dense(5000), layers.Dense(1)])
model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
model.fit(np.ones((16, 4), "int32"), np.ones(16), batch_size=8, verbose=0)
print(*(slot.path for slot in model.optimizer.variables if "CPU" in slot.value.device))
"""
SHALLOW = """
model = keras.Sequential([keras.Input((8,)), layers.Dense(2048)])
model.add(layers.Lambda(lambda x: tf.sin(x)))
model.add(layers.Dense(1))
model.compile("sgd", "mse")
model.fit(np.ones((20000, 8)), np.ones(20000), batch_size=20000, verbose=0)
assert model.jit_compile
"""
ONLY_IN_16_BITS = """
model = keras.Sequential([keras.Input((8,)), layers.Dense(1024)])
model.add(layers.Lambda(lambda x: tf.cumsum(x)))
model.compile("sgd", lambda _, y: tf.reduce_mean(y), jit_compile=False)
model.fit(np.ones((33000, 8)), np.ones(33000), batch_size=33000, verbose=0)
assert not model.jit_compile
"""
NORMALISED = """
blocks = [(layers.Dense(256, "tanh"), layers.BatchNormalization()) for _ in range(5)]
model = keras.Sequential([keras.Input((8,)), *sum(blocks, ()), layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
model.fit(np.ones((40000, 8)), np.ones(40000), batch_size=20000, verbose=0)
"""
FOLDS = """
histories = []
for fold in range(4):
    model = keras.Sequential([keras.Input((3000,)), layers.Dense(2000), layers.Dense(1)])
    model.compile("adam", "mse")
    histories.append(model.fit(np.ones((8, 3000)), np.ones(8), verbose=0))
print(histories[0].model.predict(np.ones((8, 3000)), verbose=0).shape)
"""


@pytest.fixture
def fit(tmp_path):
    def run(script, *options, allow=None, **environment):
        (tmp_path / "train.py").write_text(START + script)
        card = sys.executable, "-m", "snugfit.simulator", "--gpu", "T4", *options
        allowed = ("--allow", allow) if allow else ()
        done = subprocess.run(
            [*card, "--", sys.executable, "-m", "snugfit", "fit", *allowed, "train.py"],
            env=os.environ | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        assert "undone" not in done.stderr
        return done

    return run


def test_under_xla_state_stays_on_the_host_and_a_batch_is_split_and_an_old_card_gets_float16(fit):
    done = fit(CAPPED + ONLY_IN_16_BITS + SHALLOW + LARGE_WEIGHTS, allow="mixed-precision")
    assert "optimizer state is offloaded to host memory" in done.stderr
    assert all(layer in done.stdout for layer in ("embedding", "conv1d", "dense"))
    assert re.search(r"MiB:\n(  - var.*\n)?  - .*operations run on micro-batches", done.stderr)
    assert "layers compute in float16" in done.stderr


def test_a_plan_shows_fit_where_it_works(fit, cli, tmp_path):
    assert "recomputed or offloaded" in fit(CAPPED + NORMALISED).stderr
    plan = json.loads(cli("plan", "--json", "--gpu", "T4", "train.py", cwd=tmp_path).stdout)
    assert plan["fits"] is False
    [what_if] = [one for one in plan["what_ifs"] if re.match("snugfit fit", one["code"])]
    assert what_if["fits"]
    assert not what_if["changes_results"]


def test_earlier_folds_step_aside_on_jax(fit):
    done = fit(FOLDS, "--memory", "400MiB", KERAS_BACKEND="jax")
    assert "Earlier models are offloaded" in done.stderr
    assert done.stdout.strip() == "(8, 1)"


def test_keras_on_pytorch_is_fitted_as_any_pytorch_job_is(fit):
    done = fit(NORMALISED, "--memory", "300MiB", KERAS_BACKEND="torch")
    assert "offloaded" in done.stderr

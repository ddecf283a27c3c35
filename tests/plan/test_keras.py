"""Keras jobs whose steps are traced: for the CPU, in a notebook, or with no CUDA build."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from benchmarks.doomed import capped_environment

MIB = 1 << 20
WORST_ERROR = 0.08  # As the page of benchmarks claims.
ROOT = Path(__file__).parents[2]

FINE_TUNE = """
    import keras, numpy as np
    from keras import layers

    first = layers.Conv2D(32, 3, padding="same", activation="relu", name="first")
    second = layers.Conv2D(32, 3, padding="same", activation="relu", name="second")
    base = keras.Sequential([first, second, layers.GlobalAveragePooling2D()])
    model = keras.Sequential([keras.Input((64, 64, 3)), base, layers.Dense(10, "softmax")])
    x, y = np.zeros((160, 64, 64, 3), "float32"), np.zeros(160, "int64")
    base.trainable = False
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x, y, batch_size=64, epochs=3, validation_split=0.2)
    assert len(history.history["val_accuracy"]) == 3
    model.save("head.keras")
    base.trainable = True
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, batch_size=64)
    assert model.predict(x).shape == (160, 10)
"""
FEATURE_MAP = 64 * 64 * 64 * 32 * 4


def run_python(*words, cwd=ROOT, env=os.environ, backend="tensorflow"):
    settings = {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *words], env=env | settings, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def true_peak(job, backend="tensorflow", env=os.environ):
    what = "pytorch" if backend == "torch" else backend
    words = "-m", "benchmarks.true_peak", what, "train.py"
    printed = run_python(*words, cwd=job, env=env, backend=backend)
    return json.loads(printed.splitlines()[-1])["peak_bytes"]


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_a_fine_tune_is_followed_past_its_save_and_peaks_after_unfreezing(plan, job, backend):
    options = "--device", "cpu", "--memory", "1GiB", "--html", job.parent / "plan.html"
    answer = plan(FINE_TUNE, *options, KERAS_BACKEND=backend)

    worst, *others = answer["calls"]
    assert (worst["name"], worst["place"]) == ("fit", "train.py:16")
    assert {call["name"] for call in others} == {"fit", "validation", "predict"}
    assert (answer["fits"], answer["stopped"], answer["simulated"]) == (True, None, False)
    assert answer["peak_bytes"] == sum(answer["by_kind"].values())
    assert answer["batch_size"] == 64 < answer["max_batch_size"]
    assert not (job / "head.keras").exists()
    peaks = {one["change"]: one["peak_bytes"] for one in answer["what_ifs"]}
    assert peaks["a batch of 32"] < 0.65 * answer["peak_bytes"]
    assert "train.py:16" in (job.parent / "plan.html").read_text("utf-8")
    if backend == "jax":  # Its CPU convolutions take buffers that nothing reports.
        assert "convolutions take for themselves" in answer["caveats"][0]
        assert answer["workspace_bytes"] > 2 * FEATURE_MAP
    else:
        assert answer["peak_bytes"] == pytest.approx(true_peak(job, backend), rel=WORST_ERROR)


def test_folds_run_in_the_pool_that_was_planned_and_their_histories_count(plan, job):
    script = """
        import keras, numpy as np

        x, histories = np.ones((64, 2048), "float32"), []
        for fold in range(6):
            model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048)])
            model.compile("adam", "mse")
            best = keras.callbacks.ModelCheckpoint("best.keras")
            histories.append(model.fit(x, x, epochs=2, callbacks=[best], verbose=0))
            keras.backend.clear_session()
        keras.models.load_model("best.keras", compile=False).predict(x, verbose=0)
    """
    answer = plan(script, "--device", "cpu", "--memory", "200MiB")
    assert (answer["stopped"], answer["diagnosis"]["cause"]) == (None, "leak")
    freeing = answer["what_ifs"][0]
    assert (freeing["change"], freeing["fits"]) == ("freeing earlier models", True)
    peak = true_peak(job, env=capped_environment(answer["required_bytes"] // MIB))
    assert answer["peak_bytes"] == pytest.approx(peak, rel=WORST_ERROR)


def test_direct_calls_count_with_the_outputs_that_the_script_keeps(plan, job):
    script = """
        import keras, numpy as np

        stack = [keras.layers.Dense(1024) for _ in range(6)]
        model = keras.Sequential([keras.Input((16,)), *stack])
        kept = [model(np.ones((2048, 16), "float32"), training=False) for _ in range(10)]
    """
    answer = plan(script, "--device", "cpu")
    assert answer["calls"][0]["name"] == "model call"
    assert answer["peak_bytes"] == pytest.approx(true_peak(job), rel=WORST_ERROR)


def test_loops_that_start_alike_keep_their_own_lists(plan, job):
    script = """
        import keras, numpy as np

        both_ways = keras.layers.Bidirectional(keras.layers.GRU(16))
        model = keras.Sequential([keras.Input((40, 16)), both_ways, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones((2048, 40, 16), "float32"), np.ones(2048), 2048, verbose=0)
    """
    answer = plan(script, "--device", "cpu")
    assert answer["peak_bytes"] == pytest.approx(true_peak(job), rel=WORST_ERROR)


def test_a_job_that_is_kept_off_the_card_is_estimated_and_never_allocated(plan):
    script = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import keras, numpy as np, tensorflow as tf

        small = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        small.predict(np.zeros((8, 4)))
        wide = keras.layers.Dense(100_000, name="wide")
        model = keras.Sequential([keras.Input((100_000,)), wide, keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=False)
        model.fit(np.zeros((8, 100_000), "float32"), np.zeros(8))
    """
    answer = plan(script, "--gpu", "A100 80GB")
    assert (answer["fits"], answer["max_batch_size"], answer["simulated"]) == (False, 0, False)
    assert answer["peak_bytes"] == pytest.approx(5 * 4 * 100_000**2, rel=WORST_ERROR)
    assert answer["diagnosis"]["cause"] == "model-state"
    assert next(iter(answer["by_layer"])) == "wide"


def test_unusual_models_are_followed_until_a_loop_of_the_scripts_own(run_plan):
    script = """
        import keras, numpy as np, tensorflow as tf
        from keras import layers

        class Pair(keras.Model):  # Two optimizers, no call, and nothing built until it trains.
            def __init__(self):
                super().__init__()
                self.parts = layers.Dense(1024), layers.Dense(1024)
                self.optimizers = keras.optimizers.Adam(), keras.optimizers.Adam()

            def train_step(self, x):
                for part, optimizer in zip(self.parts, self.optimizers):
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_sum(part(x))
                    optimizer.apply(tape.gradient(loss, part.weights), part.weights)
                return {"gap": loss}

            def test_step(self, x):
                return {"gap": tf.reduce_sum(self.parts[0](x))}

        pair = Pair()
        pair.compile()
        endless = tf.data.Dataset.from_tensors(tf.ones((4, 1024))).repeat()
        assert pair.fit(endless, steps_per_epoch=9).history["gap"]
        assert pair.evaluate(endless, steps=2, return_dict=True).keys() == {"gap"}

        texts = tf.constant(["a b c", "d e"] * 64)
        words = layers.TextVectorization(output_sequence_length=500, vocabulary=list("abcde"))
        stack = words, layers.Embedding(8, 256), layers.GlobalMaxPooling1D(), layers.Dense(1)
        model = keras.Sequential([keras.Input((), dtype="string"), *stack])
        model.compile("sgd", "mse")
        model.fit(texts, np.ones(128), batch_size=128)

        inputs = [keras.Input((1,), name=name) for name in "ab"]
        named = keras.Model(inputs, layers.Dense(1)(layers.concatenate(inputs)))
        rows = tf.data.Dataset.from_tensor_slices({"a": np.ones(70), "b": np.ones(70)})
        predictions = named.predict(rows.filter(lambda _: True).batch(2))
        assert predictions.shape == (70, 1) and 0 < predictions[0][0] < 1
        with tf.GradientTape():
            named([np.ones((2, 1))] * 2)
    """
    done = run_plan(script, "--json", "--device", "cpu", "--memory", "1GiB")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"]) == (3, None)
    assert "train.py:39" in answer["stopped"]
    peaks = {call["place"]: call["peak_bytes"] for call in answer["calls"]}
    assert peaks["train.py:23"] > 2 * 3 * 4 * MIB  # Each kernel has two slots.
    assert peaks["train.py:31"] > 128 * 500 * 256 * 4


def test_a_model_in_a_notebook_is_planned_and_left_as_it_was():
    script = """
        import keras, numpy as np, pytest, snugfit

        layers = keras.layers.Dense(1024, "relu"), keras.layers.Dense(10, "softmax")
        model = keras.Sequential([keras.Input((64,)), *layers])
        with pytest.raises(Exception, match="compiled"):
            snugfit.plan_model(model, gpu="T4")
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
        before = model.get_weights()
        plan = snugfit.plan_model(model, batch_size=16384, gpu="T4")
        assert plan.fits and "fits" in str(plan) and "fits" in plan._repr_html_()
        assert not model.optimizer.built
        assert all(map(np.array_equal, before, model.get_weights()))

        x, y = np.ones((16384, 64), "float32"), np.zeros(16384)
        tight = snugfit.plan_model(model, x, y, batch_size=16384, memory=plan.peak_bytes)
        assert not tight.fits and 0 < tight.max_batch_size < 16384
        assert tight.diagnosis.cause == "activations"
        edge = snugfit.plan_model(model, batch_size=16384, memory=plan.required_bytes)
        assert edge.fits and edge.borderline

        model.fit(x[:8], y[:8], verbose=0)
        assert not np.array_equal(before[0], model.get_weights()[0])
    """
    run_python("-c", dedent(script))

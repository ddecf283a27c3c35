import json
import os
import subprocess
import sys
from importlib.util import find_spec
from textwrap import dedent

import pytest

MIB, GIB = 1 << 20, 1 << 30
HAS_XLA = any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
ONE_THREAD = {"TF_NUM_INTEROP_THREADS": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}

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
    base.trainable = True
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, batch_size=64)
    assert model.predict(x).shape == (160, 10)
"""
FEATURE_MAP = 64 * 64 * 64 * 32 * 4


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_a_fine_tune_peaks_after_unfreezing(plan, job, backend):
    options = "--gpu", "GTX 1080", "--html", job.parent / "plan.html"
    answer = plan(FINE_TUNE, *options, KERAS_BACKEND=backend)

    worst, *others = answer["calls"]
    assert (worst["name"], worst["place"]) == ("fit", "train.py:15")
    assert {call["name"] for call in others} == {"fit", "validation", "predict"}
    assert all(call["peak_bytes"] > FEATURE_MAP / 2 for call in others)
    assert 2 * FEATURE_MAP < answer["peak_bytes"] < 8 * FEATURE_MAP
    assert answer["peak_bytes"] == sum(answer["by_kind"].values())
    parts = ("peak_bytes", "fragmentation_bytes", "workspace_bytes")
    assert answer["required_bytes"] == sum(answer[part] for part in parts)
    assert answer["limit_bytes"] + answer["context_bytes"] == pytest.approx(8 * GIB, rel=0.03)
    assert (answer["fits"], answer["borderline"]) == (True, False)
    assert (answer["diagnosis"], answer["stopped"]) == (None, None)
    assert answer["batch_size"] == 64 < answer["max_batch_size"]
    is_rough = backend != "torch" and not HAS_XLA
    assert any("rougher" in caveat for caveat in answer["caveats"]) == is_rough

    peaks = {one["change"]: one["peak_bytes"] for one in answer["what_ifs"]}
    assert {"recomputing activations", "SGD with no momentum", "mixed precision"} < set(peaks)
    assert peaks["a batch of 32"] < 0.6 * answer["peak_bytes"]
    page = (job.parent / "plan.html").read_text("utf-8")
    assert all(words in page for words in ("It fits", "<svg", "train.py:15", "a batch of 32"))


def test_a_layer_too_large_for_the_card_is_named_and_never_allocated(plan):
    script = """
        import keras, numpy as np, tensorflow as tf

        tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
        wide = keras.layers.Dense(100_000, name="wide")
        model = keras.Sequential([keras.Input((100_000,)), wide, keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=False)
        model.fit(np.zeros((8, 100_000), "float32"), np.zeros(8))
    """
    answer = plan(script, "--gpu", "A100 80GB")
    assert (answer["fits"], answer["max_batch_size"]) == (False, 0)
    assert answer["peak_bytes"] > 4 * 4 * 100_000**2
    assert answer["diagnosis"]["cause"] == "model-state"
    assert "wide" in json.dumps(answer["diagnosis"])
    assert next(iter(answer["by_layer"])) == "wide"
    [sgd] = (one for one in answer["what_ifs"] if "SGD" in one["change"])
    assert sgd["saves_bytes"] >= 2 * 4 * 100_000**2


def test_folds_do_not_add_up_and_the_scripts_own_cap_counts(plan):
    script = """
        import gc, keras, numpy as np, tensorflow as tf

        for gpu in tf.config.list_physical_devices("GPU"):
            cap = tf.config.LogicalDeviceConfiguration(memory_limit=2048)
            tf.config.set_logical_device_configuration(gpu, [cap])
        x = np.zeros((64, 2048), "float32")
        for fold in range(4):
            model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048)])
            model.compile("adam", "mse", jit_compile=False)
            model.fit(x, x)
            del model
            keras.backend.clear_session()
            gc.collect()
        raise ValueError("the scores are all zero")
    """
    answer = plan(script, "--gpu", "T4")
    peaks = [call["peak_bytes"] for call in answer["calls"]]
    assert len(peaks) == 4
    assert max(peaks) < 1.05 * min(peaks)
    assert answer["limit_bytes"] == 2 * GIB
    assert "the scores are all zero" in answer["stopped"]


def test_models_that_are_never_freed_are_a_leak_and_a_checkpoint_can_be_loaded(plan):
    script = """
        import keras, numpy as np

        x = np.zeros((64, 2048), "float32")
        for fold in range(3):
            model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048)])
            model.compile("adam", "mse", jit_compile=False)
            model.fit(x, x, callbacks=[keras.callbacks.ModelCheckpoint("best{epoch:02d}.keras")])
        from tensorflow.keras.models import load_model
        load_model("best01.keras").evaluate(x, x)
    """
    answer = plan(script, "--memory", "190MiB")
    assert (answer["stopped"], answer["diagnosis"]["cause"]) == (None, "leak")
    assert "evaluate" in {call["name"] for call in answer["calls"]}
    freeing = answer["what_ifs"][0]
    assert (freeing["change"], freeing["fits"]) == ("freeing earlier models", True)
    assert "snugfit fit" in answer["diagnosis"]["fixes"][-1]["action"]


def test_a_mirrored_job_is_planned_for_one_replica(plan):
    script = """
        import keras, numpy as np, tensorflow as tf

        with tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"]).scope():
            layers = keras.layers.Dense(4096, "relu"), keras.layers.Dense(1)
            model = keras.Sequential([keras.Input((16,)), *layers])
            model.compile("adam", "mse")
        x = np.zeros((8192, 16), "float32")
        model.fit(x, x[:, :1], batch_size=8192)
    """
    answer = plan(script, "--gpu", "T4")
    hidden = 4096 * 4096 * 4
    assert answer["batch_size"] == 8192
    assert 2 * hidden <= answer["peak_bytes"] < 4 * hidden
    assert "as a graph" in answer["method"]


def test_unusual_models_in_one_script(plan):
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

        pair = Pair()
        pair.compile(jit_compile=False)
        endless = tf.data.Dataset.from_tensors(tf.ones((4, 1024))).repeat()
        assert pair.fit(endless, steps_per_epoch=9).history["gap"]

        texts = tf.constant(["a b c", "d e"] * 64)
        words = layers.TextVectorization(output_sequence_length=500, vocabulary=list("abcde"))
        stack = words, layers.Embedding(8, 256), layers.GlobalMaxPooling1D(), layers.Dense(1)
        model = keras.Sequential([keras.Input((), dtype="string"), *stack])
        model.compile("sgd", "mse")
        model.fit(texts, np.ones(128), batch_size=128)

        model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        saved = keras.saving.serialize_keras_object(model)
        loaded = keras.saving.deserialize_keras_object(saved)
        loaded.evaluate(np.ones((4, 4)), np.ones(4))
        while True:
            loaded.optimizer.apply(loaded.get_weights(), loaded.weights)
    """
    answer = plan(script, "--device", "cpu")
    pair, text, loaded = sorted(answer["calls"], key=lambda call: call["place"])
    assert pair["peak_bytes"] > 2 * 3 * 4 * MIB  # Each kernel has two slots.
    assert text["peak_bytes"] > 128 * 500 * 256 * 4
    assert loaded["name"] == "evaluate"
    assert "a loop of its own" in answer["stopped"]


@pytest.mark.skipif(not HAS_XLA, reason="needs the xla extra")
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_xlas_own_compiler_gives_the_figure_for_a_card(plan, backend):
    script = """
        import keras, numpy as np

        layers = keras.layers.Dense(4096, "relu"), keras.layers.Dense(64)
        model = keras.Sequential([keras.Input((64,)), *layers])
        model.compile("adam", "mse")
        x = np.ones((4096, 64), "float32")
        model.fit(x, x, batch_size=4096)
    """
    answer = plan(script, "--gpu", "GTX 1080", KERAS_BACKEND=backend)
    assert "compiled by XLA for the GPU" in answer["method"]
    assert not answer["caveats"]
    assert 64 * MIB < answer["peak_bytes"] < 256 * MIB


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
        assert plan.fits and "It fits" in str(plan) and "It fits" in plan._repr_html_()
        assert not model.optimizer.built
        assert all(map(np.array_equal, before, model.get_weights()))

        x, y = np.ones((16384, 64), "float32"), np.zeros(16384)
        tight = snugfit.plan_model(model, x, y, batch_size=16384, memory=plan.peak_bytes)
        assert not tight.fits and 0 < tight.max_batch_size < 16384
        assert tight.diagnosis.cause == "activations"
        edge = snugfit.plan_model(model, batch_size=16384, memory=plan.required_bytes)
        assert edge.fits and str(edge).startswith("Borderline")

        model.fit(x[:8], y[:8], verbose=0)
        assert not np.array_equal(before[0], model.get_weights()[0])
    """
    run_python(script)


def test_a_job_runs_in_the_pool_that_was_planned(plan):
    script = """
        import keras, numpy as np, tensorflow as tf
        from keras import layers

        stack = [layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
        model = keras.Sequential([keras.Input((64, 64, 3)), *stack, layers.Dense(256)])
        model.compile("adam", "mse")
        model.fit(np.ones((384, 64, 64, 3), "float32"), np.ones((384, 256)), 128, verbose=0)
        print(tf.config.experimental.get_memory_info("CPU:0")["peak"])
    """
    answer = plan(script, "--device", "cpu")
    peak = run_python(
        script,
        **ONE_THREAD,
        TF_CPU_ALLOCATOR_USE_BFC="true",
        TF_CPU_BFC_MEM_LIMIT_IN_MB=str(answer["required_bytes"] // MIB),
    )
    # The pool's own peak counts the padding of its chunks, so it can only be the higher.
    assert 0.75 * int(peak) < answer["peak_bytes"] < 1.05 * int(peak)
    assert answer["required_bytes"] < 2 * int(peak)


def test_loops_that_start_alike_keep_their_own_lists(plan):
    script = """
        import keras, numpy as np, tensorflow as tf

        both_ways = keras.layers.Bidirectional(keras.layers.GRU(16))
        model = keras.Sequential([keras.Input((40, 16)), both_ways, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones((2048, 40, 16), "float32"), np.ones(2048), 2048, verbose=0)
        print(tf.config.experimental.get_memory_info("CPU:0")["peak"])
    """
    peak = run_python(script, TF_CPU_ALLOCATOR_USE_BFC="true", **ONE_THREAD)
    assert plan(script, "--device", "cpu")["peak_bytes"] == pytest.approx(int(peak), rel=0.15)


def test_the_columns_of_a_3d_convolution_count(plan):
    script = """
        import keras, numpy as np, tensorflow as tf

        stack = keras.layers.Dense(8), keras.layers.Conv3D(8, 3, padding="same")
        model = keras.Sequential([keras.Input((32, 32, 32, 1)), *stack])
        model.compile("sgd", "mse")
        model.fit(np.ones((16, 32, 32, 32, 1)), np.ones((16, 32, 32, 32, 1)), 16, verbose=0)
        print(tf.config.experimental.get_memory_info("CPU:0")["peak"])
    """
    peak = int(run_python(script, TF_CPU_ALLOCATOR_USE_BFC="true", **ONE_THREAD))
    assert 0.7 * peak < plan(script, "--device", "cpu")["peak_bytes"] < 1.1 * peak


def test_jax_on_the_cpu_sets_memory_aside_for_convolutions(plan):
    answer = plan(FINE_TUNE, "--device", "cpu", KERAS_BACKEND="jax")
    assert "convolutions take for themselves" in answer["caveats"][0]
    assert answer["workspace_bytes"] > 2 * FEATURE_MAP  # As much as they were seen to take.


def run_python(script, **variables):
    settings = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(
        [sys.executable, "-c", dedent(script)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout

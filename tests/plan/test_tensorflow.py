"""TensorFlow jobs on the simulated GPU, against whole runs there in the pool that was planned."""

import json

import pytest

from benchmarks.plan_simulated import whole_run

MIB = 1 << 20
ERROR = 0.03  # The median that the docs claim.


def places(answer):
    """The highest peak at each line of the script, in MiB."""
    found = {}
    for call in answer["calls"]:
        found.setdefault(int(call["place"].rpartition(":")[2]), call["peak_bytes"] / MIB)
    return found


def test_a_compiled_keras_job_runs_in_its_pool_at_its_own_batch_and_the_largest(plan, job):
    script = """
        import os, keras, numpy as np
        from keras import layers

        image = keras.Input((64, 64, 3), name="image")
        x = layers.Conv2D(64, 3, activation="relu", name="first")(image)
        x = layers.Conv2D(64, 3, activation="relu", name="second")(x)
        x = layers.Dense(64, name="wide")(layers.Flatten()(layers.MaxPooling2D()(x)))
        model = keras.Model({"image": image}, layers.Dense(1, "sigmoid")(x))
        model.compile("adam", "binary_crossentropy")
        x, y = {"image": np.ones((1280, 64, 64, 3), "uint8")}, np.ones(1280)
        batch, best = int(os.getenv("BATCH", 64)), keras.callbacks.ModelCheckpoint("best.keras")
        history = model.fit(x, y, batch, 7, 0, [best], validation_data=(x, y), validation_freq=4)
        assert [len(history.history[name]) for name in ("loss", "val_loss")] == [7, 1]
        predictions = keras.models.load_model("best.keras", compile=False).predict(x, verbose=0)
        assert predictions.shape == (1280, 1) and 0 <= predictions[0][0] <= 1
    """
    answer = plan(script, "--memory", "1GiB")
    assert (answer["fits"], answer["simulated"], answer["batch_size"]) == (True, True, 64)
    assert {call["name"] for call in answer["calls"]} == {"fit", "validation", "predict"}
    kernel = 30 * 30 * 64 * 64 * 4
    assert answer["by_kind"]["weights"] == pytest.approx(kernel, rel=0.02)
    assert answer["by_kind"]["optimizer"] == pytest.approx(2 * kernel, rel=0.02)
    assert "second" in next(iter(answer["by_layer"]))
    assert not (job / "best.keras").exists()

    train, card = job / "train.py", "A100 80GB"
    peak = whole_run(train, answer["required_bytes"], card)
    assert answer["peak_bytes"] == pytest.approx(peak, rel=ERROR)
    peak = whole_run(train, 1024 * MIB, card, BATCH=str(answer["max_batch_size"]))
    assert peak > 0.6 * 1024 * MIB  # The rest is left for fragmentation and cuDNN.


def test_keras_2_runs_its_loops_masks_and_loss_scaling_as_real_values_would(plan, job):
    script = """
        import os, numpy as np, tensorflow as tf, tf_keras as keras
        from tf_keras import layers

        def compiled(shape, *stack, optimizer="sgd"):
            model = keras.Sequential([keras.Input(shape), *stack, layers.Dense(1, "sigmoid")])
            model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC()])
            return model

        y, frames, tokens = np.ones(256), np.ones((256, 100, 1)), np.ones((256, 100), "int32")
        tokens[:, 80:] = 0
        compiled((100, 1), layers.SimpleRNN(256)).fit(frames, y, 256, verbose=0)
        masked = compiled((100,), layers.Embedding(9, 8, mask_zero=True), layers.LSTM(64))
        masked.fit(tokens, y, 256, verbose=0)
        masked.evaluate(tokens, y, verbose=0)
        scaled = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.legacy.SGD())
        wide = compiled((100,), layers.Dense(8192), layers.Dense(8192), optimizer=scaled)
        wide.fit(tokens, y, epochs=5, verbose=0)
        assert int(scaled.dynamic_counter) > 0, "no gradient was found to be finite"
        with tf.Graph().as_default():  # As in TensorFlow 1.
            old = compiled((1,), layers.Dense(1024))
            old.fit(np.ones((10**6, 1)), np.ones(10**6), 100, int(os.getenv("EPOCHS", 999)), 0)
    """
    answer = plan(script, "--gpu", "T4")
    assert (answer["fits"], answer["stopped"]) == (True, None)
    states = 100 * 256 * 4 / MIB  # Of one unit, over all time steps.
    assert places(answer)[11] > 256 * states
    assert places(answer)[13] == pytest.approx(9 * 64 * states, rel=0.25)  # cuDNN's two buffers.
    assert 21 in places(answer)
    # The widest kernel is larger than the holes that the recurrent models leave, which vary.
    peak = whole_run(job / "train.py", EPOCHS="0")
    assert answer["peak_bytes"] == pytest.approx(peak, rel=ERROR)


def test_folds_run_in_the_pool_that_was_planned_and_earlier_models_are_blamed(plan, job):
    script = """
        import keras, numpy as np, tensorflow as tf

        x = np.ones((64, 2048), "float32")
        for fold in range(4):
            model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048)])
            model.compile("adam", "mse")
            history = model.fit(x, x, epochs=2, verbose=0)
    """
    answer = plan(script, "--memory", "140MiB")
    assert (answer["stopped"], answer["diagnosis"]["cause"]) == (None, "leak")
    assert {one["change"]: one["fits"] for one in answer["what_ifs"]}["freeing earlier models"]
    assert whole_run(job / "train.py", answer["required_bytes"], "A100 80GB")


def test_a_search_is_planned_at_the_largest_of_its_space_and_a_graph_to_its_last_batch(plan):
    script = """
        import keras_tuner, keras, numpy as np

        class Search(keras_tuner.RandomSearch):
            def run_trial(self, trial):
                layer = keras.layers.Dense(trial.hyperparameters.Int("units", 1, 50_000))
                model = keras.Sequential([keras.Input((1,)), layer])
                rows = []
                loss = lambda _, outputs: rows.append(outputs.shape[0]) or outputs[:, 0]
                model.compile("sgd", loss, jit_compile=False)
                model.fit(np.ones((3210, 1)), np.ones(3210), 32, verbose=0)
                tried.append((layer.units, rows[-1]))
                return 0.0

        tried = []
        Search(max_trials=20).search()
        assert tried[:-1] == [(50_000, None), (1, None)]  # None: a graph for any batch size.
    """
    answer = plan(script, "--gpu", "T4")
    assert (answer["fits"], answer["stopped"]) == (True, None)
    assert answer["peak_bytes"] > 32 * 50_000 * 4
    assert "search at train.py:15" in answer["caveats"][0]


def test_an_eager_loop_that_keeps_its_outputs_outgrows_the_limit_that_it_set(plan):
    script = """
        import numpy as np, tensorflow as tf

        [card] = tf.config.list_physical_devices("GPU")
        limit = tf.config.LogicalDeviceConfiguration(memory_limit=2048)
        tf.config.set_logical_device_configuration(card, [limit])
        assert int(tf.math.ceil(tf.constant(7.0) / 2)) == 4
        assert tf.boolean_mask(tf.range(10), tf.range(10) > 3).shape == (6,)
        scores = tf.sigmoid(tf.ones((1000, 8)) @ tf.ones((8, 1)))[:, 0]
        assert tf.boolean_mask(scores, scores > 0.5).shape == (1000,)
        np.random.choice(1000, p=tf.nn.softmax(scores).numpy())
        towns = tf.keras.layers.IntegerLookup()
        towns.adapt(np.arange(200_000) % 3000)
        assert towns.vocabulary_size() == 3001

        weight, step, kept = tf.Variable(tf.ones((512, 512))), tf.Variable(0, dtype=tf.int64), []
        for _ in range(100_000):
            with tf.GradientTape() as tape:
                outputs = tf.ones((512, 512)) @ weight
            weight.assign_sub(tape.gradient(outputs, weight))
            step.assign_add(1)
            kept.append(outputs)
        assert int(step) > 2
    """
    answer = plan(script, "--gpu", "T4")
    assert (answer["fits"], answer["stopped"], answer["limit_bytes"]) == (False, None, 2048 * MIB)
    assert answer["peak_bytes"] == pytest.approx(100_000 * MIB, rel=ERROR)
    assert answer["diagnosis"]["cause"] == "leak"


def test_a_tensor_too_large_even_to_simulate_is_counted(plan):
    script = """
        import tensorflow as tf

        points = tf.ones((10_000_000, 1))
        distances = tf.abs(points - tf.transpose(points))
    """
    answer = plan(script, "--gpu", "T4")
    assert (answer["fits"], answer["diagnosis"]["cause"]) == (False, "oversized-tensor")
    assert answer["diagnosis"]["request"]["bytes"] == 4 * 10_000_000**2


def test_a_notebook_that_mirrors_its_model_shares_each_batch_among_the_cards(cli, job):
    cells = [
        "%matplotlib inline\nimport keras, tensorflow as tf",
        "strategy = tf.distribute.MirroredStrategy()\nassert strategy.num_replicas_in_sync == 2",
        "with strategy.scope():\n"
        "    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4096)])\n"
        "    model.compile('sgd', keras.losses.SparseCategoricalCrossentropy(True))",
        "batch = tf.ones((8192, 8)), tf.zeros(8192)",
        "model.fit(tf.data.Dataset.from_tensors(batch).repeat(99), epochs=9)",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells]}
    (job / "train.ipynb").write_text(json.dumps(notebook))
    done = cli("plan", "--json", "--gpu", "T4", "--cards", "2", "train.ipynb", cwd=job)
    assert done.returncode == 0, done.stderr + done.stdout
    answer, outputs_on_one_card = json.loads(done.stdout), 4096 * 4096 * 4
    assert answer["batch_size"] == 8192
    # Each operation of this loss and its gradient needs the one before, so their order is fixed.
    assert answer["peak_bytes"] == pytest.approx(outputs_on_one_card, rel=ERROR)

"""Jobs built to die of a known cause, with seeded sizes, on TensorFlow's real allocator.

python -m benchmarks.doomed FOLDER [SEED] writes their logs, and prints how `explain` does on them.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PREAMBLE = """\
import numpy as np
import tensorflow as tf
import keras
from keras import layers
def data(*shape):
    return np.random.default_rng(0).random(shape, dtype="float32")
def train(stack, shape, batch, optimizer="adam", steps=2):
    model = keras.Sequential([keras.Input(shape), *stack, layers.Dense(1)])
    model.compile(optimizer, "mse")
    model.fit(data(batch * steps, *shape), data(batch * steps, 1), batch_size=batch, verbose=2)
    return model
"""


def capped_environment(megabytes):
    return os.environ | {
        "TF_NUM_INTEROP_THREADS": "1",
        "TF_ENABLE_ONEDNN_OPTS": "0",
        "TF_CPU_ALLOCATOR_USE_BFC": "true",
        "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(megabytes),
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "PYTHONUNBUFFERED": "1",
    }


def wide_layer(rng):
    inputs, units = rng.randrange(3000, 9000), rng.choice([2048, 3000, 4096])
    stack = f"[layers.Dense({units}, activation='relu'), layers.Dense(128)]"
    cap = inputs * units * 4 * rng.uniform(2.2, 4.6)
    return "model-state", cap, f"train({stack}, ({inputs},), {rng.choice([16, 32, 50])})"


def flattened_image(rng):
    side, units = rng.randrange(60, 120), rng.choice([256, 500, 512])
    stack = (
        "[layers.Conv2D(32, 3, activation='relu'), layers.MaxPooling2D(), layers.Flatten(), "
        f"layers.Dense({units})]"
    )
    cap = ((side - 2) // 2) ** 2 * 32 * units * 4 * rng.uniform(3.4, 4.8)
    return "model-state", cap, f"train({stack}, ({side}, {side}, 3), {rng.choice([8, 20, 32])})"


def deep_stack(rng):
    depth, units = rng.randrange(8, 24), rng.choice([1024, 1500, 2048])
    stack = f"[layers.Dense({units}, activation='relu') for _ in range({depth})]"
    cap = depth * units * units * 4 * rng.uniform(1.5, 3.3)
    return "model-state", cap, f"train({stack}, (100,), {rng.choice([32, 64])})"


def vocabulary(rng):
    words, width = rng.randrange(50_000, 200_000), rng.choice([128, 300])
    stack = f"[layers.Embedding({words}, {width}), layers.GlobalAveragePooling1D()]"
    return "model-state", words * width * 4 * rng.uniform(2.2, 4.5), f"train({stack}, (40,), 32)"


def convolutions(rng):
    side, batch, depth = rng.choice([64, 96, 100]), rng.choice([48, 64, 100, 128]), 4
    extra = rng.choice(["layers.BatchNormalization()", "layers.Dropout(0.1)", "layers.ReLU()"])
    stack = (
        f"[part for _ in range({depth}) for part in (layers.Conv2D(32, 3, padding='same', "
        f"activation='relu'), {extra})] + [layers.GlobalAveragePooling2D()]"
    )
    cap = batch * side * side * 32 * 4 * rng.uniform(2.5, 5.5)
    return "activations", cap, f"train({stack}, ({side}, {side}, 3), {batch})"


def pyramid(rng):
    side, batch = rng.choice([128, 150, 180]), rng.choice([32, 60, 64])
    stack = (
        "[part for width in (32, 64, 128, 128) for part in (layers.Conv2D(width, 3, "
        "activation='relu'), layers.MaxPooling2D())] + [layers.Flatten(), layers.Dense(256)]"
    )
    cap = batch * side * side * 32 * 4 * rng.uniform(2.1, 3.2)
    return "activations", cap, f"train({stack}, ({side}, {side}, 3), {batch})"


def recurrent(rng):
    steps, batch, units = rng.randrange(100, 300), rng.choice([256, 500]), rng.choice([128, 200])
    stack = f"[layers.{rng.choice(['LSTM', 'GRU'])}({units})]"
    cap = steps * batch * units * 4 * rng.uniform(3, 5)
    return "activations", cap, f"train({stack}, ({steps}, 16), {batch})"


def attention(rng):
    length, batch = rng.choice([256, 300, 512]), rng.choice([12, 16, 24])
    script = f"""\
x = inputs = keras.Input(({length}, 64))
for _ in range(3):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 16)(x, x))
train([keras.Model(inputs, x), layers.GlobalAveragePooling1D()], ({length}, 64), {batch})"""
    return "activations", batch * 8 * length * length * 4 * rng.uniform(2.3, 4.5), script


def broadcast_slip(rng):
    count = rng.randrange(15_000, 60_000)
    script = f"print(tf.reduce_mean(tf.square(tf.constant(data({count}, 1)) - data({count}))))"
    return "oversized-tensor", rng.uniform(2e8, 7e8), script


def scaled_on_device(rng):
    count, shape = rng.randrange(20_000, 50_000), rng.choice([(32, 32, 3), (28, 28, 1), (1500,)])
    size = count * 4 * (shape[0] if len(shape) == 1 else shape[0] * shape[1] * shape[2])
    script = f"x = tf.identity(data({count}, *{shape})) + 1\ny = (x - 0.5) / 0.2\nz = y * 2 - x"
    return "dataset-on-device", size * rng.uniform(1.3, 2.4), script


def resident_data(rng):
    count, side, batch = rng.randrange(5000, 9000), rng.choice([48, 64]), rng.choice([32, 64])
    script = f"""\
held = tf.random.uniform(({count}, {side}, {side}, 3))
stack = [layers.Conv2D(64, 3, activation="relu") for _ in range(3)]
train([*stack, layers.GlobalAveragePooling2D()], ({side}, {side}, 3), {batch})"""
    return "dataset-on-device", side * side * 4 * (count * 3 + batch * 64 * 2.2), script


def scattered(rng):
    cap, piece = rng.uniform(3e8, 6e8), rng.randrange(200_000, 900_000)
    script = f"""\
kept = [tf.fill([{piece}], 1.0) for _ in range({int(cap * 0.75 / piece / 4)})]
kept = kept[::{rng.choice([3, 5])}]
large = tf.fill([{int(cap * 0.3 / 4000)}, 1000], 1.0)"""
    return "fragmentation", cap, script


def kept_models(rng):
    units = rng.choice([1000, 1500, 2048])
    script = f"""\
kept = []
for fold in range(40):
    kept.append(train([layers.Dense({units}), layers.Dense({units})], (300,), 32))"""
    return "leak", units * units * 4 * rng.uniform(25, 40), script


def kept_outputs(rng):
    batch, side = rng.choice([16, 25]), rng.choice([48, 60])
    script = f"""\
net = keras.Sequential([layers.Conv2D(16, 3, padding="same"), layers.Conv2D(24, 3)])
history = []
for step in range(1000):
    history.append(net(data({batch}, {side}, {side}, 3)))
    if step % 10 == 0:
        print(step, float(tf.reduce_mean(history[-1])))"""
    return "leak", rng.uniform(3e8, 5e8), script


JOBS = [
    *(wide_layer, flattened_image, deep_stack, vocabulary),
    *(convolutions, pyramid, recurrent, attention),
    *(broadcast_slip, scaled_on_device, resident_data, scattered, kept_models, kept_outputs),
]


def run(job, seed, python=sys.executable):
    """The job's cause, and its log, or None where it survived."""
    cause, cap, script = job(random.Random(f"{job.__name__} {seed}"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(f"{PREAMBLE}{script}\n")
        done = subprocess.run(
            ["timeout", "-s", "KILL", "150", python, "train.py"],
            cwd=folder,
            env=capped_environment(int(cap) >> 20),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    log = done.stdout.replace(f"{folder}/", "").replace(str(Path(python).parents[1]), "venv")
    return cause, log if done.returncode and "ran out of memory" in log else None


def main(folder, seed="0", python=sys.executable):
    import snugfit

    def write(job):
        cause, log = run(job, seed, python)
        if log:
            Path(folder, f"{cause}.{job.__name__}.{seed}.log").write_text(log)

    Path(folder).mkdir(exist_ok=True)
    with ThreadPoolExecutor(7) as threads:  # Most of the time is TensorFlow waiting for a free.
        list(threads.map(write, JOBS))
    tally = Counter()
    for path in sorted(Path(folder).glob(f"*.{seed}.log")):
        cause = snugfit.explain(path).cause
        right = path.name.startswith(cause)
        tally["right" if right else "unknown" if cause == "unknown" else "wrong"] += 1
        if not right:
            print(f"{path.name}: {cause}")
    print(dict(tally))


if __name__ == "__main__":
    main(*sys.argv[1:])

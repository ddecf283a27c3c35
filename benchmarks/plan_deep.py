"""What a plan of a deep Keras model costs: python -m benchmarks.plan_deep [NAME]...

Each is planned for a T4, with Keras 3 on TensorFlow. The cost of importing Keras is taken off.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.plan_simulated import CARD, run

SCRIPT = """
import keras, numpy as np
model = {}
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
x = np.zeros((256, *model.input_shape[1:]), "float32")
model.fit(x, np.zeros(256, "int32"), batch_size=32, epochs=10)
"""
MODELS = {
    "resnet-50": "keras.applications.ResNet50(weights=None)",
    "densenet-201": "keras.applications.DenseNet201(weights=None)",
    "lstm-1000": "keras.Sequential([keras.Input((1000, 16)), keras.layers.LSTM(256), "
    "keras.layers.Dense(10, 'softmax')])",
}


def timed(*words):
    began = time.perf_counter()
    printed, cpu = run(*words, env=os.environ | {"KERAS_BACKEND": "tensorflow"})
    return printed, time.perf_counter() - began, cpu


def main(names):
    _, import_seconds, import_cpu = timed("-c", "import keras")
    print(f"The import takes {import_seconds:.1f} s and {import_cpu:.1f} CPU s.\n")
    print("| Model | Peak MiB | Seconds | CPU seconds | Load |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            (script := Path(folder, "train.py")).write_text(SCRIPT.format(MODELS[name]))
            printed, seconds, cpu = timed("-m", "snugfit", "plan", "--json", "--gpu", CARD, script)
            print(
                f"| {name} | {json.loads(printed)['peak_bytes'] >> 20} "
                f"| {seconds - import_seconds:.0f} | {cpu - import_cpu:.0f} "
                f"| {os.getloadavg()[0]:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)

"""Each remedy, on each backend, against stock Keras in the same process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SPLIT, TWICE = "samples at a time\n", "each run again"
RECOMPUTED, BLOCKS = "recomputed", "rows at a time"
COMMON = {"weighted:6": SPLIT, "coupled_loss:6": TWICE, "dropout:18": RECOMPUTED}
RUNS = {
    ("tensorflow", "plain"): COMMON
    | {"scaled:8": SPLIT, "masked:8": SPLIT, "recurrent:16": SPLIT, "convolutional:100": SPLIT}
    | {"custom_step:6": TWICE}
    | dict.fromkeys(["kernel_adam:100", "kernel_nadam:100", "kernel_rmsprop:100"], BLOCKS),
    ("tensorflow", "compiled"): {"masked:8": SPLIT, "normalised:14": RECOMPUTED}
    | {"kernel_adam:100": BLOCKS},
    ("tensorflow", "mirrored"): {"weighted:9": SPLIT, "normalised:15": RECOMPUTED}
    | {"kernel_nadam:110": BLOCKS},
    ("jax", "compiled"): {"masked:8": SPLIT, "coupled_loss:6": TWICE, "dropout:24": RECOMPUTED}
    | {"kernel_adam:105": BLOCKS},
    ("torch", "plain"): COMMON | {"masked:8": SPLIT, "kernel_adam:100": BLOCKS},
}


@pytest.mark.parametrize(("backend", "mode"), RUNS)
def test_a_fitted_model_trains_to_the_same_weights(backend, mode):
    cases = RUNS[backend, mode]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("same_weights.py"), mode, *cases],
        env=os.environ | {"KERAS_BACKEND": backend, "TF_ENABLE_ONEDNN_OPTS": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for line, remedy in zip(done.stdout.splitlines(), cases.values(), strict=True):
        result = json.loads(line)
        assert "error" not in result, result["error"]
        assert remedy in result["said"], result
        assert result["weights"] < 1e-5, result
        assert result["history"] < 1e-5, result

"""Each remedy, on each backend, against the stock job in the same process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SUMMED, TWICE = "gradient accumulation", "each run again"
RECOMPUTED, BLOCKS = "activation checkpointing", "a block of rows at a time"
MODELS = {
    ("tensorflow", "plain"): {
        "recurrent:16": SUMMED,
        "dropout:10": RECOMPUTED,
        "dropout_split:4": "draw other numbers",
        "custom_step:3": SUMMED,
        "kernel_rmsprop:100": BLOCKS,
    },
    ("tensorflow", "compiled"): {"masked:5": SUMMED},
    ("tensorflow", "mirrored"): {"weighted:4": SUMMED},
    ("jax", "compiled"): {"dropout:24": RECOMPUTED, "kernel_adam:105": BLOCKS},
}
GRAPHS = {
    "nested:0.45": RECOMPUTED,
    "in_a_loop:0.5": RECOMPUTED,
    "compiled:0.7": RECOMPUTED,
    "gan:0.8": RECOMPUTED,
    "several_steps:0.45": RECOMPUTED,
    "recurrent:1.15": RECOMPUTED,
    "shallow:0.45": SUMMED,
    "normalized:0.45": SUMMED,
    "fused_adam:0.88": BLOCKS,
    "compiled_adam:0.88": BLOCKS,
    "clipped:0.72": BLOCKS,
    "embedding:0.72": BLOCKS,
    "convolution:1.05": BLOCKS,
}


def results(script, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(script), *arguments],
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = [json.loads(line) for line in done.stdout.splitlines()]
    for result in found:
        assert "error" not in result, result["error"]
    return found


@pytest.mark.parametrize(("backend", "mode"), MODELS)
def test_a_fitted_model_trains_to_the_same_weights(backend, mode):
    cases = MODELS[backend, mode]
    found = results("same_weights.py", mode, *cases, KERAS_BACKEND=backend)
    for result, remedy in zip(found, cases.values(), strict=True):
        assert remedy in result["said"], result
        if "draw other numbers" not in remedy:
            assert result["weights"] < 1e-5, result
            assert result["history"] < 1e-5, result


@pytest.mark.parametrize(
    ("backend", "seeds"), [("tensorflow", (0, 1, 3, 4, 5, 9)), ("jax", (2, 8))]
)
def test_micro_batches_match_the_stock_step_whatever_the_loss_and_the_later_batches(backend, seeds):
    found = results("random_jobs.py", *map(str, seeds), KERAS_BACKEND=backend)
    assert len(found) == len(seeds)
    for result in found:
        assert (SUMMED if result["is_mean"] else TWICE) in result["said"], result
        assert result["weights"] < 1e-5, result
        assert result["history"] < 1e-5, result


def test_a_rewritten_graph_keeps_to_its_budget_and_trains_to_the_same_weights():
    pool = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "1024"}
    *found, operations = results("graph_jobs.py", *GRAPHS, TF_NUM_INTEROP_THREADS="1", **pool)
    assert (operations["wrong"], operations["not split"]) == ({}, [])
    for result, (case, remedy) in zip(found, GRAPHS.items(), strict=True):
        assert remedy in result["said"], result
        assert result["share"] <= float(case.split(":")[1]), result
        assert result["weights"] < 1e-6, result

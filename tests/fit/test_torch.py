"""PyTorch jobs run in a third of their memory, to the same bits."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KINDS = ("own_loop", "batch_norm", "gradient_penalty", "trainer", "lightning")
HAZARDS = ("escapes", "custom_kernels", "recurrent_and_sparse")
ON_THE_CARD = (*KINDS, "large_model", "generate", *HAZARDS, "side_streams")
IN_RAM = ("own_loop", "batch_norm", "gradient_penalty", *HAZARDS)
RANKS = ("ddp", "fsdp", "first_fsdp")
CHECKS = tuple(re.findall(r"def (check_\w+)", (HERE / "torch_checks.py").read_text()))
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(HERE.parents[1]),
    "OMP_NUM_THREADS": "1",
    # The jobs are so small that cuBLAS's usual workspaces would be most of their memory.
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",
    "CUBLASLT_WORKSPACE_SIZE": "128",
}


def simulator(*options):
    return sys.executable, "-m", "snugfit.simulator", "--gpu", "T4", *options, "--", sys.executable


@cache
def run(*command):
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=1200)


def reports(name, *command):
    done = run(*command)
    found = [
        one for one in map(json.loads, re.findall("(?m)^{.*", done.stdout)) if one["name"] == name
    ]
    assert found, done.stderr[-4000:]
    for report in found:
        assert not report.get("error"), report["error"]
    return found


@pytest.mark.parametrize("job", ON_THE_CARD)
def test_on_a_card_a_third_the_size(job):
    command = *simulator("--real-values"), HERE / "torch_driver.py", "cuda", *ON_THE_CARD
    [report] = reports(job, *command)
    assert report["is_same"] and not report["by_rows"]


@pytest.mark.parametrize("job", IN_RAM)
def test_in_a_third_of_the_ram(job):
    [report] = reports(job, sys.executable, HERE / "torch_driver.py", "cpu", *IN_RAM)
    assert report["is_same"]
    assert job in HAZARDS or report["share"] <= 1


@pytest.mark.parametrize("job", RANKS)
def test_on_two_ranks(job):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    command = *simulator("--real-values", "--cards", "2"), *torchrun, HERE / "torch_driver.py"
    assert [one["is_same"] for one in reports(job, *command, "cuda", *RANKS)] == [True, True]


@pytest.mark.parametrize("check", CHECKS)
def test_on_the_card(check):
    needs_values = "values" in check
    checks = [one for one in CHECKS if ("values" in one) == needs_values]
    options = ("--real-values", "--cards", "2") * needs_values
    assert reports(check, *simulator(*options), HERE / "torch_checks.py", *checks)


def test_plan_expects_the_slowdown_that_fit_then_gives():
    job = HERE.parents[1] / "examples" / "transformer.py"
    planned = run(sys.executable, "-m", "snugfit", "plan", "--json", "--gpu", "T4", job)
    assert planned.stdout, planned.stderr
    [what_if] = [one for one in json.loads(planned.stdout)["what_ifs"] if one["slowdown"]]
    assert what_if["fits"] and not what_if["changes_results"]
    fitted = run(*simulator(), "-m", "snugfit", "fit", job)
    assert fitted.returncode == 0 and "OOM" not in fitted.stderr, fitted.stderr
    slowdown = float(re.search(r"take ([\d.]+)x as long", fitted.stderr)[1])
    assert slowdown == pytest.approx(what_if["slowdown"], abs=0.05)


def test_plan_prices_recomputation_in_ram(tmp_path):
    (job := tmp_path / "job.py").write_text(
        """import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), *(torch.nn.Tanh() for _ in range(24)))
for _ in range(3):
    model(torch.ones(1 << 16, 64)).sum().backward()"""
    )
    target = "--device", "cpu", "--memory", "200MiB"
    planned = run(sys.executable, "-m", "snugfit", "plan", "--json", *target, job)
    [what_if] = [one for one in json.loads(planned.stdout)["what_ifs"] if one["slowdown"]]
    assert what_if["fits"] and 1.1 < what_if["slowdown"] < 1.6 and not what_if["host_bytes"]

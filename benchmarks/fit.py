"""What `fit` saves and costs on TensorFlow: python -m benchmarks.fit graph|xla [JOB[:SHARE]]...

Each job is trained as it is, and then under a hard cap that is a share of the pool that it needed.
Graphs run on the CPU, and XLA on a simulated T4, where times and weights mean nothing.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.doomed import capped_environment

MIB = 1 << 20
SCRIPT = Path(__file__).with_name("fit_jobs.py")
SHALLOW = (
    "vae wgan distiller seq2seq unet_loop cnn_keras2 elu_cnn_keras2 "
    "dcgan_keras2 vit vae_keras2 normalized_cnn_keras2"
)
DEEP = "small_xception xception resnet_loop_keras2"
SHARES = dict.fromkeys(SHALLOW.split(), 0.45) | dict.fromkeys(DEEP.split(), 0.33)
COLUMNS = (
    "Job",
    "Stock pool, MiB",
    "Cap, MiB",
    "Step time",
    "First step, s",
    "Weights differ by",
    "Remedies",
)


def train(prefix, job, mode, out, cap):
    command = [sys.executable, *prefix, SCRIPT, job, mode, out]
    environment = capped_environment(cap) | {
        "TF_NUM_INTRAOP_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    if mode == "xla":
        card = sys.executable, "-m", "snugfit.simulator", "--gpu", "T4", "--"
        command, environment = [*card, *command, str(cap)], os.environ
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return (None if done.returncode else json.loads(done.stdout.splitlines()[-1])), done.stderr


def measure(job, mode, share, folder):
    stock, said = train((), job, mode, folder / "stock", 8192)
    assert stock, said
    pool = peak = stock["peak_bytes"] // MIB
    for cap in (int(factor * peak) for factor in (1.1, 1.2, 1.3, 1.4, 1.5) if mode == "graph"):
        if train((), job, mode, folder / "trial", cap)[0]:
            break
        pool = cap  # It needs more than this.
    cap = int(share * pool)
    fitted, said = train(("-m", "snugfit", "fit"), job, mode, folder / "fit", cap)
    row = [job, pool, f"{cap} ({share:.0%})"]
    if not fitted:
        return [*row, "", "", "", " ".join(said.rpartition("snugfit: ")[2].split())[:400]]
    before, after = (np.load(folder / f"{name}.npz") for name in ("stock", "fit"))
    times = [min(run["seconds"][1:]) for run in (stock, fitted)]
    return [
        *row,
        f"{times[1] / times[0]:.2f}x",
        f"{fitted['seconds'][0] - stock['seconds'][0]:+.1f}",
        f"{max(np.abs(before[name] - after[name]).max() for name in before):.0e}",
        "; ".join(re.findall(r"(?m)^  - ([^:\n]*)", said)) + ", on a retry" * ("undone" in said),
    ]


if __name__ == "__main__":
    _, mode, *jobs = sys.argv
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for word in jobs or SHARES:
        job, _, share = word.partition(":")
        with TemporaryDirectory() as folder:
            row = measure(job, mode, float(share or SHARES[job]), Path(folder))
        print("|", " | ".join(map(str, row)), "|", flush=True)

"""Runs jobs as they are, and then in a third of their memory: torch_driver.py DEVICE JOB...

On the simulated card the limit is the card's own. It prints one JSON object for each job.
"""

import contextlib
import gc
import hashlib
import json
import os
import sys
import traceback

import torch

from benchmarks.torch_jobs import JOBS
from snugfit.frameworks.torch.fitting.buffers import tensors_in
from snugfit.frameworks.torch.fitting.install import turn_on
from snugfit.simulator import inside
from tests.fit import torch_hazards  # noqa: F401  It adds to the jobs.

AMPLE = 1 << 40


def digest(name, device):
    torch.manual_seed(0)
    with contextlib.redirect_stdout(sys.stderr):
        tensors = [one.detach().cpu() for one in tensors_in(JOBS[name](device))]
    assert tensors and all(one.isfinite().all() for one in tensors)
    found = hashlib.sha1(b"".join(one.numpy(force=True).tobytes() for one in tensors)).hexdigest()
    del tensors
    gc.collect()
    return found


def stock_run(name, device):
    """The job's digest, and the memory that it takes."""
    if device == "cpu":
        with turn_on(AMPLE, "cpu") as outcome:
            digest(name, device)
        return digest(name, device), outcome.peak_bytes
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return digest(name, device), torch.cuda.max_memory_reserved()


def fitted_run(name, device, expected, stock_bytes):
    budget = stock_bytes // 3
    if device == "cuda":
        torch.cuda.empty_cache()
        inside.set_memory(budget)
    with turn_on(*((budget, "cpu") if device == "cpu" else ())) as outcome:
        try:
            is_same = digest(name, device) == expected
        finally:
            if device == "cuda":
                inside.set_memory(AMPLE)  # Whatever is left comes back to the card.
    return {"is_same": is_same, "by_rows": outcome.by_rows, "share": outcome.peak_bytes / budget}


def main(device, *names):
    gc.freeze()
    if "RANK" in os.environ:
        if device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    # These come first, since fitting changes how the allocator takes memory.
    stock = {name: stock_run(name, device) for name in names}
    for name in names:
        try:
            report = fitted_run(name, device, *stock[name])
        except Exception:
            report = {"error": traceback.format_exc()}
        print(json.dumps({"name": name, **report}) + "\n", end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What `snugfit fit` saves and costs.

python -m benchmarks.fit caps TRUE_PEAK [JOB]...   whether each job trains under its target
python -m benchmarks.fit curve JOB graph|xla       memory against time

TRUE_PEAK is the program that benchmarks.plan describes.
"""

import contextlib
import io
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.doomed import capped_environment
from benchmarks.plan import MIB, last_json

SCRIPT = Path(__file__).with_name("fit_jobs.py")
SHARES = {
    "attention": 1 / 3,
    "convolutions": 1 / 3,
    "kernel": 0.7,
    "batch_norm": 0.6,
    "mixer": 1 / 3,
    "sequences": 1 / 3,
    "flat": 0.7,
    "plain_batch_norm": 0.6,
}
POOL_OVER_PEAK = 1.2
ROUNDS = 5


def caps(true_peak, *jobs):
    print("| Job | Mode | Stock pool MiB | Cap MiB | Outcome | Remedies |\n" + "|---" * 6 + "|")
    for job in jobs or SHARES:
        for mode in ("graph", "xla"):
            peak = last_json(true_peak, "tensorflow", SCRIPT, job, mode)["peak_bytes"]
            pool = POOL_OVER_PEAK * peak / MIB
            cap = int(pool * SHARES[job])
            command = [sys.executable, "-m", "snugfit", "fit", "--device", "cpu", SCRIPT, job, mode]
            done = subprocess.run(
                command, env=capped_environment(cap), capture_output=True, text=True
            )
            outcome = "fails" if done.returncode else "trains"
            outcome += ", after a retry" * ("Tightening" in done.stderr)
            remedies = "; ".join(re.findall(r"(?m)^  - (.*)", done.stderr)) or done.stderr[-400:]
            print(f"| {job} | {mode} | {pool:.0f} | {cap} | {outcome} | {remedies} |", flush=True)


def curve(job, mode):
    """Every variant takes its turn in each round. Memory is the allocator's own peak."""
    os.environ.update(capped_environment(16384))
    import tensorflow as tf

    import snugfit
    from benchmarks.fit_jobs import build

    def in_use(key="current"):
        return tf.config.experimental.get_memory_info("CPU:0")[key]

    def variant(parts=1, budget=None):
        others = in_use()
        model, x, y = build(job, mode, parts if parts > 1 else None)
        if budget:
            snugfit.fit_model(model, others + budget, device="cpu")

        def step():
            began = time.perf_counter()
            for part in range(parts):
                model.train_on_batch(x[part::parts], y[part::parts])
            return time.perf_counter() - began

        with contextlib.redirect_stderr(io.StringIO()):
            step()
        tf.config.experimental.reset_memory_stats("CPU:0")
        step()
        return step, in_use("peak") - others

    variants = {"stock": variant()}
    stock_peak = variants["stock"][1]
    for share in (0.7, 0.5, 0.25):
        with contextlib.suppress(snugfit.SnugfitError):
            variants[f"snugfit, {share:.0%}"] = variant(budget=int(share * stock_peak))
    for parts in (2, 4) if job != "batch_norm" else ():  # There it would change the result.
        variants[f"accumulation, {parts} parts"] = variant(parts)
    rounds = [[step() for step, _ in variants.values()] for _ in range(ROUNDS)]
    for place, (name, (_, peak)) in enumerate(variants.items()):
        ratio = statistics.median(times[place] / times[0] for times in rounds)
        print(f"| {job} | {mode} | {name} | {peak / stock_peak:.0%} | {ratio:.2f} |")


if __name__ == "__main__":
    {"caps": caps, "curve": curve}[sys.argv[1]](*sys.argv[2:])

"""What `snugfit run` costs: python -m benchmarks.watch [SECONDS]

Prints its share of one core around idle jobs, its speed against `cat`, and its peak memory.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from snugfit.records.run import Sample
from snugfit.watch.history import History
from tests.watch import standin

WRAPPER = [sys.executable, "-m", "snugfit", "run", "--"]
LINE = b"Epoch 3/90 step 1200/5004 - loss: 0.6931 - accuracy: 0.5012 - 41ms/step\n"
FILE_BYTES, COPIES, ROUNDS = 256 << 20, 16, 5


def share_of_a_core(wrapper, workers, seconds):
    """Ours and our helpers', once start-up is over."""
    job = ["sh", "-c", f"for n in `seq {workers}`; do sleep {seconds + 5} & done; wait"]
    with subprocess.Popen([*wrapper, *job], stderr=subprocess.DEVNULL) as process:
        time.sleep(3)
        us = psutil.Process(process.pid)
        ours = [us, *(child for child in us.children() if child.name() != "sh")]
        before = sum(sum(one.cpu_times()[:2]) for one in ours)
        time.sleep(seconds)
        return (sum(sum(one.cpu_times()[:2]) for one in ours) - before) / seconds


def passing_seconds(path):
    """Through `cat` and through us into a pipe that is read, start-up and verdict included."""
    source = ["cat", *[path] * COPIES]
    scripts = {
        "cat": ["sh", "-c", '"$@" | cat | cat >/dev/null', "sh", *source],
        "run": ["sh", "-c", '"$@" 2>/dev/null | cat >/dev/null', "sh", *WRAPPER, *source],
    }
    times = {name: [] for name in scripts}
    for _ in range(ROUNDS):
        for name, command in scripts.items():
            start = time.perf_counter()
            subprocess.run(command, check=True)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}


def peak_mebibytes(command):
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=-3, stderr=-3);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    )
    return int(subprocess.check_output([sys.executable, "-c", measure, *WRAPPER, *command]))


def samples_after_a_week():
    history = History()
    for second in range(7 * 86400):
        history.add(Sample(second, 1, 1.0))
    return len(history.samples())


def main(seconds="60"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        path.write_bytes(LINE * (FILE_BYTES // len(LINE)))
        times, gibibytes = passing_seconds(path), FILE_BYTES * COPIES / 2**30
        for name, taken in times.items():
            print(f"{gibibytes:.0f} GiB through {name}: {gibibytes / taken:.2f} GiB/s")
        print(f"run's speed over cat's: {times['cat'] / times['run']:.2f}")
        for copies in (0, 1, COPIES):
            peak = peak_mebibytes(["cat", "/dev/null", *[path] * copies])
            print(f"peak memory with {copies * FILE_BYTES >> 20} MiB of output: {peak} MiB")
        print(f"samples kept after a week: {samples_after_a_week()}")

        standin.Machine(folder).set(*[standin.card()] * 8)
        with_cards = [sys.executable, standin.__file__, folder, "run", "--"]
        for name, wrapper, workers in (
            ("1 worker", WRAPPER, 1),
            ("64 workers", WRAPPER, 64),
            ("8 workers, 8 stand-in cards", with_cards, 8),
        ):
            print(f"{name}: {share_of_a_core(wrapper, workers, int(seconds)):.2%} of one core")


if __name__ == "__main__":
    main(*sys.argv[1:])

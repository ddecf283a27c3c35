"""Array programs on the pool, beside the default allocator: python -m benchmarks.arrays [NAME]...

Each cell is the median of three new processes, since glibc tunes itself to the sizes that it has
seen, and cache conflicts differ from one process to the next. Within each, the two allocators take
turns. `cupy` times one allocation and free, and needs a GPU.
"""

import contextvars
import multiprocessing
import os
import re
import statistics
import sys
import time
import timeit

import numpy as np

import snugfit
from snugfit.records.sizes import KIB, MIB, format_size

SIZES = [8, KIB, 4 * KIB, 32 * KIB, 256 * KIB, MIB, 2 * MIB, 4 * MIB, 8 * MIB, 64 * MIB, 256 * MIB]
LIMIT = "4GiB"
SECONDS = 0.2  # For each allocator in each process, if that leaves enough turns.


def adam(count, advance=True):
    state = [np.full(count, 0.5, np.float32) for _ in range(4)]

    def step():
        weight, gradient, mean, square = state
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient * gradient
        weight = weight - 0.001 * (mean / 0.1) / (np.sqrt(square / 0.001) + 1e-8)
        if advance:
            state[:] = weight, gradient, mean, square

    return step


def adam_trial(count):
    """The same step with its result dropped, so that all it makes is temporary."""
    return adam(count, advance=False)


def add(count):
    one, other = np.ones(count, np.float32), np.ones(count, np.float32)
    return lambda: one + other


def in_place(count):
    one, other = np.ones(count, np.float32), np.ones(count, np.float32)
    return lambda: np.add(one, other, out=one)


def empty(count):
    return lambda: np.empty(count, np.float32)


def zeros(count):
    return lambda: np.zeros(count, np.float32)


def kept_zeros(count):
    return lambda: [np.zeros(count, np.float32) for _ in range(8)]


def filled_zeros(count):
    return lambda: np.zeros(count, np.float32).fill(1)


def growing(count):
    def step():
        array = np.empty(1, np.float32)
        for part in range(1, 17):
            array.resize(count * part // 16 + 1, refcheck=False)

    return step


PROGRAMS = {
    program.__name__: program
    for program in (
        adam,
        adam_trial,
        add,
        in_place,
        empty,
        zeros,
        kept_zeros,
        filled_zeros,
        growing,
    )
}


def speed_up(theirs, ours):
    """The median ratio over turns. Each of the two runs a given number of steps, and times it."""
    once = max(min(run(1) for _ in range(2)) for run in (theirs, ours))
    steps = max(3 if once < 0.05 else 1, int(0.002 / once))
    turns = max(5, int(SECONDS / (steps * once)))
    return statistics.median(theirs(steps) / ours(steps) for _ in range(turns))


def timer(step):
    """In the thread's own time, which has its page faults but not its wait for a core."""
    return timeit.Timer(step, timer=time.thread_time).timeit


def numpy_cell(name, size):
    outside = contextvars.copy_context()
    theirs = timer(PROGRAMS[name](size // 4))
    with snugfit.numpy_pool(LIMIT):
        ours = timer(PROGRAMS[name](size // 4))
        return speed_up(lambda steps: outside.run(theirs, steps), ours)


def kernel_cell(name, size):
    """The share of the default allocator's run that goes to page faults and system calls."""
    run = timer(PROGRAMS[name](size // 4))
    steps = max(1, int(SECONDS / min(run(1) for _ in range(3))))
    before = os.times().system
    took = run(steps)
    return (os.times().system - before) / took


def numpy_table(names):
    heads = (re.sub(r"\.0+", "", format_size(size)) for size in SIZES)
    print(f"| Program | {' | '.join(heads)} |\n" + "|---" * (1 + len(SIZES)) + "|")
    rows = [(name, name, numpy_cell, ".2f") for name in names]
    rows += [(f"{n}: default in kernel", n, kernel_cell, ".0%") for n in names if "adam" in n]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as children:
        for label, name, cell, style in rows:
            runs = ([children.apply(cell, (name, size)) for _ in range(3)] for size in SIZES)
            cells = (format(statistics.median(values), style) for values in runs)
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


def cupy_table():
    import cupy

    own = cupy.get_default_memory_pool().malloc
    streams = {"default stream": cupy.cuda.Stream.null, "second stream": cupy.cuda.Stream()}
    print("| Allocate and free | CuPy's pool, ns | Speed-up |\n|---|---|---|")
    with snugfit.cupy_pool("1GiB"):
        ours = cupy.cuda.get_allocator()
        for name, stream in streams.items():
            for size in (KIB, MIB, 64 * MIB):
                with stream:
                    theirs = timer(lambda size=size: own(size))
                    ratio = speed_up(theirs, timer(lambda size=size: ours(size)))
                    each = theirs(100_000) * 1e4
                print(f"| {format_size(size)}, {name} | {each:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:] == ["cupy"]:
        cupy_table()
    else:
        numpy_table(sys.argv[1:] or PROGRAMS)

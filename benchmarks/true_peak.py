"""Really runs a script, and prints its peak as JSON: python -m benchmarks.true_peak WHAT SCRIPT...

`tensorflow` and `pytorch` run it on the CPU, and sum the requests in the framework's profiler.
TensorFlow gets one inter-op thread, with which its figure repeats, and both go without oneDNN.
`counter` reads the framework's own peak of the first card, real or simulated.
"""

import json
import os
import runpy
import sys
from itertools import accumulate


def tensorflow(run):
    os.environ.update(
        TF_NUM_INTEROP_THREADS="1",
        TF_ENABLE_ONEDNN_OPTS="0",
        TF_CPU_ALLOCATOR_USE_BFC="true",
        CUDA_VISIBLE_DEVICES="",
    )
    from snugfit.frameworks.tensorflow.profiled import ALLOCATION, Profiler

    profiler = Profiler()
    run()
    events = sorted(profiler.take_events(), key=lambda event: event.time)
    sizes = (int(event.details["requested_bytes"]) for event in events)
    signs = (1 if event.name == ALLOCATION else -1 for event in events)
    return max(accumulate(sign * size for sign, size in zip(signs, sizes, strict=True)))


def pytorch(run):
    import torch

    torch.backends.mkldnn.enabled = False
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    recorded = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in recorded if e.name() == "[memory]")
    return max(accumulate(change for _, change in changes))


def counter(run):
    run()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized():
        return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]
    return sys.modules["tensorflow"].config.experimental.get_memory_info("GPU:0")["peak"]


if __name__ == "__main__":
    _, what, *sys.argv = sys.argv
    measure = {"tensorflow": tensorflow, "pytorch": pytorch, "counter": counter}[what]
    script = sys.argv[0]
    if script.endswith(".ipynb"):
        from snugfit.startup import notebook

        sys.argv.insert(0, script := notebook.__file__)
    peak = measure(lambda: runpy.run_path(script, run_name="__main__"))
    print("\n" + json.dumps({"peak_bytes": peak}))

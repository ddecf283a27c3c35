"""What `snugfit fit` saves and costs on PyTorch, beside what people do by hand.

python -m benchmarks.fit_torch [curve | peers | host]...

It runs on a simulated A100, where a step's time is modelled and the host's time is measured.
`on_a_card` gives the same tables, with every time measured.
"""

import gc
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

from snugfit.records.sizes import GIB
from snugfit.simulator import inside

SHARES = (0.75, 0.5, 0.33, 0.2, 0.1)
WARM_UP, ROUNDS = 3, 3
# A transformer's depth and width, and a batch's shape.
SHAPES = {"activations": (24, 1024, (32, 1024)), "weights": (12, 1024, (2, 1024))}


class Result(NamedTuple):
    pool: int
    seconds: float
    flops: int = 0
    moved: int = 0


def checkpointing(model, stack):
    from torch.utils.checkpoint import checkpoint

    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def save_on_cpu(model, stack):
    import torch

    stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=True))


def fsdp_offload(model, stack):
    import torch.distributed as dist
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    stack.callback(dist.destroy_process_group)
    for module in (*model.blocks, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())


PEERS = {
    "activations": {"gradient checkpointing": checkpointing, "save_on_cpu": save_on_cpu},
    "weights": {"FSDP's CPU offload": fsdp_offload},
}


def make_step(job, stack, change=None):
    """Float32 weights under bfloat16 autocast, with fused AdamW."""
    import torch

    from benchmarks.torch_jobs import Transformer

    depth, width, batch = SHAPES[job]
    with torch.device("cuda"):
        model, tokens = Transformer(depth, width, 8192), torch.randint(8192, batch)
    if change:
        change(model, stack)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(job, change=None, budget=None, timer=None, beneath=None):
    """With no `timer`, the time is modelled. `beneath` is a dispatch mode."""
    import torch

    from benchmarks.stream_clock import StreamClock
    from snugfit.frameworks.torch.fitting.install import turn_on

    clock = None if timer else StreamClock()
    gc.collect()
    torch.cuda.empty_cache()
    with clock or beneath or nullcontext(), turn_on(budget) if budget else nullcontext():
        with ExitStack() as stack:
            step = make_step(job, stack, change)
            for _ in range(WARM_UP if budget else 1):
                step()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            if clock:
                clock.reset()
                step()
                costs = clock.seconds, clock.flops, clock.moved
            else:
                costs = (statistics.median(timed(step, timer) for _ in range(ROUNDS)),)
            result = Result(torch.cuda.max_memory_reserved(), *costs)
        del step
        gc.collect()
    return result


def timed(step, timer):
    import torch

    torch.cuda.synchronize()
    start = timer()
    step()
    torch.cuda.synchronize()
    return timer() - start


def show(job, name, result, stock):
    extra = (
        f"{result.flops / stock.flops - 1:.0%} | {result.moved / GIB:.1f}" if stock.flops else "|"
    )
    ratio = result.seconds / stock.seconds
    print(f"| {job} | {name} | {result.pool / GIB:.1f} | {ratio:.2f} | {extra} |", flush=True)


def heading():
    print("\n| Job | Run | Pool GiB | Time | Extra FLOPs | GiB moved |\n" + "|---" * 6 + "|")


def curve(timer=None):
    heading()
    for job in SHAPES:
        show(job, "stock", stock := measure(job, timer=timer), stock)
        for share in SHARES:
            show(
                job, f"fit, {share:.0%}", measure(job, None, int(share * stock.pool), timer), stock
            )


def peers(timer=None):
    heading()
    for job, changes in PEERS.items():
        stock = measure(job, timer=timer)
        for name, change in changes.items():
            show(job, name, peer := measure(job, change, timer=timer), stock)
            show(job, "fit, in the same pool", measure(job, None, peer.pool, timer), stock)


def host():
    """The CPU time of a step, over that under a dispatch mode which only passes calls on."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class PassOn(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    print("\n| Job | Budget | Host time |\n|---|---|---|")
    for job in SHAPES:
        base = measure(job, timer=time.process_time, beneath=PassOn())
        for share in (1.2, 0.75, 0.33):
            fitted = measure(job, None, int(share * base.pool), time.process_time)
            print(f"| {job} | {share:.0%} | {fitted.seconds / base.seconds:.2f} |", flush=True)


def same_bits():
    """Whether the losses of a few steps are those of the stock job, in a third of its pool."""
    import torch

    from snugfit.frameworks.torch.fitting.install import turn_on

    def losses(job):
        torch.manual_seed(0)
        step = make_step(job, None)
        return [step().item() for _ in range(WARM_UP + 1)]

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    for job in SHAPES:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        expected, pool = losses(job), torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        with turn_on(pool // 3):
            print(f"{job}: {'the same' if losses(job) == expected else 'OTHER'} losses", flush=True)
    torch.use_deterministic_algorithms(False)


def from_host_ram():
    """Whether kernels find the right values in a tensor that is too large for the budget."""
    import torch

    from snugfit.frameworks.torch.fitting.install import turn_on

    table, rows = torch.rand(1 << 20, 64), torch.randint(1 << 20, (999,))
    torch.cuda.empty_cache()
    with turn_on(torch.cuda.memory_reserved() + table.nbytes // 2):
        is_same = torch.equal(table.cuda()[rows.cuda()].cpu(), table[rows])
    print(f"a tensor in host RAM: {'the same' if is_same else 'OTHER'} values", flush=True)


def prepare():
    from snugfit.frameworks.torch.fitting.private import expand_segments

    expand_segments()  # `fit` turns this on, so every run gets it.


def on_a_card():
    """The stock runs need a card of 40 GB."""
    prepare()
    from_host_ram()
    same_bits()
    peers(time.perf_counter)
    curve(time.perf_counter)


def main(*names):
    if not inside.is_simulated():
        own = [sys.executable, "-m", "benchmarks.fit_torch", *names]
        sys.exit(subprocess.call([sys.executable, "-m", "snugfit.simulator", "--", *own]))
    prepare()
    for name in names or ("curve", "peers", "host"):
        {"curve": curve, "peers": peers, "host": host}[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])

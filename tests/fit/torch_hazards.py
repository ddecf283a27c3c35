"""Jobs that reach their tensors' memory in ways that a dispatch mode could miss."""

import copy
import ctypes
import io
import pickle
import threading

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

from benchmarks.torch_jobs import job

WIDTH, ROWS = 64, 2048


def layers(device, depth=32, width=WIDTH):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout()) for _ in range(depth))
    return nn.Sequential(*blocks).to(device)


def train(model, device, forward=None, rows=ROWS, width=WIDTH, optimizer=torch.optim.Adam):
    optimizer = optimizer(model.parameters())
    for _ in range(3):
        (forward or model)(torch.randn(rows, width).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


def values_at(address, count, kind=ctypes.c_float):
    """As a kernel finds them. The simulated card's memory is the process's own."""
    return np.ctypeslib.as_array((kind * count).from_address(address))


@job
def escapes(device):
    """Each way reads a tensor of its own, which has long been evicted."""

    def by_address(tensor):
        return torch.tensor(list(ctypes.string_at(tensor.data_ptr(), 256)))

    def saved(tensor):
        torch.save(tensor, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    def in_a_thread(tensor):
        thread = threading.Thread(target=lambda: found.append(tensor + 1))
        thread.start()
        thread.join()

    def scripted(tensor):
        module = nn.Identity()
        module.register_buffer("values", tensor)
        torch.jit.save(torch.jit.script(module), file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue())).values

    def negated(tensor):
        torch.ops.hazards.negate(tensor)
        return tensor

    def efficient_zeros(tensor):
        source = tensor.clone().requires_grad_()
        return torch.autograd.grad(source.sgn().sum(), source)

    ways = [
        efficient_zeros,
        lambda tensor: torch.func.jvp(lambda one: one * start + start, (tensor,), (tensor,)),
        scripted,
        negated,
        lambda tensor: torch.tensor([tensor[3, 4], tensor[5, 6]]),
        lambda tensor: torch.from_dlpack(torch.to_dlpack(tensor)),
        by_address,
        saved,
        in_a_thread,
        copy.deepcopy,
        torch.from_dlpack,
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        lambda tensor: safetensors.torch.load(safetensors.torch.save({"t": tensor})),
        lambda tensor: torch.tensor(tensor[5].tolist()),
        lambda tensor: torch.tensor(list(repr(tensor).encode())),
        lambda tensor: torch.from_numpy(tensor.cpu().numpy()),
        lambda tensor: tensor.untyped_storage().cpu()[77] + torch.zeros(1),
        lambda tensor: tensor.new_empty(0).set_(tensor.untyped_storage()),
        lambda tensor: tensor.resize_(ROWS + 1, WIDTH)[:ROWS],
        lambda tensor: tensor.cpu().to_sparse().to_dense(),
        lambda tensor: torch.vmap(torch.sin)(tensor),
    ]
    torch.set_default_dtype(torch.float64)
    start, found = torch.randn(ROWS, WIDTH).float().to(device), [torch.ones(9999, device=device)]
    torch.set_default_dtype(torch.float32)
    tensors = [(start * number).sin() for number in range(160)]
    start.zero_()  # What is recomputed from it must have its earlier value.
    for way, tensor in zip(ways, tensors[1:], strict=False):
        found.append(way(tensor))
    for tensor in tensors[20:]:  # What the ways have changed must leave and come back.
        tensor.sum()
    return found


@torch.library.custom_op("hazards::double", mutates_args=())
def double(source: torch.Tensor) -> torch.Tensor:
    """As a kernel of another library's would, it goes by addresses alone."""
    result = torch.empty_like(source)
    ctypes.memmove(result.data_ptr(), source.data_ptr(), source.nbytes)
    return result.mul_(2)


@torch.library.impl("hazards::negate", "default")
def negate(tensor):
    values_at(tensor.data_ptr(), tensor.numel())[:] *= -1


torch.library.define("hazards::negate", "(Tensor tensor) -> ()")  # It admits to no change.
double.register_autograd(lambda _, gradient: double(gradient.contiguous()))


@job
def custom_kernels(device):
    """With the job's own activation checkpointing too."""
    model = layers(device)

    def forward(x):
        for number, block in enumerate(model):
            x = double(block(x)) if number % 8 else checkpoint(block, x, use_reentrant=False)
        return x

    return train(model, device, forward)


@job
def recurrent_and_sparse(device):
    table = nn.Embedding(99, WIDTH, sparse=device == "cpu")  # The simulated card has none such.
    model = nn.ModuleList([table, nn.GRU(WIDTH, 8), layers(device)])
    embed, recurrent, rest = model.to(device)

    def forward(x):
        x = rest(x + embed(torch.randint(99, (ROWS,)).to(device)))
        return recurrent(x[:64].view(4, 16, WIDTH))[0]

    return train(model, device, forward, optimizer=torch.optim.SGD)


@job
def side_streams(device):
    model, side = layers(device), torch.cuda.Stream()

    def forward(x):
        for number, block in enumerate(model):
            x = block(x)
            if number % 8 == 0:
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    scale = x.detach().abs().amax()
                torch.cuda.current_stream().wait_stream(side)
                scale.record_stream(torch.cuda.current_stream())
                x = x / scale
        return x

    return train(model, device, forward)


def _train_rank(model, device):
    torch.manual_seed(dist.get_rank())
    return train(model, device)


@job
def ddp(device):
    model = nn.parallel.DistributedDataParallel(layers(device), bucket_cap_mb=0.1)
    return _train_rank(model, device)


@job
def fsdp(device):
    model, mesh = layers(device), init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model[::4], model):
        fully_shard(module, mesh=mesh)
    return [weight.to_local() for weight in _train_rank(model, device)]


@job
def first_fsdp(device):
    def wrap(module):
        return FullyShardedDataParallel(module, device_id=torch.empty(0, device=device).device)

    model = wrap(nn.Sequential(*(wrap(layers(device, 8)) for _ in range(4))))
    return _train_rank(model, device)

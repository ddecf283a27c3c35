"""Every use of PyTorch's private API in planning. Tested with 2.5, 2.13 and 2.14."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.data._utils.fetch import _MapDatasetFetcher

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_map_only", "tree_unflatten"]
BACKWARD_ENGINE = torch.autograd, "_engine_run_backward"
FETCH_BATCH = _MapDatasetFetcher, "fetch"
START_CUDA = torch.cuda, "_lazy_init"
_record_history = torch.cuda.memory._record_memory_history


def storage_key(storage: Any) -> int:
    return int(storage._cdata)


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def makes_a_graph(engine_arguments: tuple[Any, ...]) -> bool:
    """Whether a call of `BACKWARD_ENGINE` has `create_graph`, as for a gradient penalty."""
    return any(engine_arguments[3:4])


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """Autograd numbers its nodes in the order in which the forward pass makes them."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def shape_made_by(node: Any) -> list[int]:
    """Of the first output of the operation that this node of autograd's graph stands for."""
    return list(node._input_metadata[0].shape)


def mutates(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def returns_tensors(operation: Any) -> bool:
    return any("Tensor" in str(result.type) for result in operation._schema.returns)


def update_all_weights_at_once() -> None:
    """As optimizers do by default on a GPU, which takes a temporary of each weight together."""
    module = import_module("torch.optim.optimizer")
    devices = module._get_foreach_kernels_supported_devices()
    module._get_foreach_kernels_supported_devices = lambda: [*devices, "cpu"]  # type: ignore[attr-defined]


def record_allocator_history() -> None:
    """From when CUDA starts. The script's own recording would discard ours, so it does nothing."""
    torch.cuda._lazy_call(lambda: _record_history("all", context=None))
    torch.cuda.memory._record_memory_history = lambda *args, **kwargs: None


def take_allocator_history() -> tuple[list[list[dict[str, Any]]], str]:
    """Each card's entries since the last call, and the allocator's settings."""
    if not torch.cuda.is_initialized():
        return [], ""
    snapshot = torch.cuda.memory._snapshot()
    _record_history(None)
    _record_history("all", context=None)
    return snapshot["device_traces"], snapshot["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def on_allocation(note: Callable[[int], None]) -> None:
    """It is given each address that the caching allocator hands out, on the thread that asked."""
    trace = import_module("torch.cuda._gpu_trace")
    torch._C._activate_gpu_trace()
    trace.register_callback_for_memory_allocation(note)
    # Tracing turns an exception into a SystemError if a tensor is freed as it passes through C++.
    # A checkpoint raises one to end its recomputation, and must still know it.
    vars(import_module("torch.utils.checkpoint"))["_StopRecomputationError"] = SystemError


def on_free(note: Callable[[int], None]) -> None:
    """It is given each address that comes back. It needs `on_allocation` too."""
    import_module("torch.cuda._gpu_trace").register_callback_for_memory_deallocation(note)


def import_for_optimizers() -> None:
    """The first optimizer imports this, which takes seconds. A fork should find it done."""
    import_module("torch._dynamo")


def allow_forks() -> None:
    """A real driver does not survive a fork, but the simulated one does."""
    torch.cuda.init()
    torch.cuda._is_in_bad_fork = lambda: False

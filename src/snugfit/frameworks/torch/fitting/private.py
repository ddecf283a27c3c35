"""The fitter's uses of PyTorch's private API. Tested with 2.5 and 2.14."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_C = BINDINGS = torch._C

# These run for each operation, so they are PyTorch's own functions with nothing around them.
graph_task: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", lambda _: 0)
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", lambda: 0)
set_stream: Callable[[int, int, int], None] = getattr(_C, "_cuda_setStream", lambda *_: None)
push_mode = _C._push_on_torch_dispatch_stack
pop_mode = partial(_C._pop_torch_dispatch_stack, None)
without_torch_function = _C.DisableTorchFunction
storage_bytes = _C.StorageBase.nbytes
storage_address = _C.StorageBase.data_ptr
storage_at = _C._construct_storage_from_data_pointer  # Of an address, a device and a size.
resize_storage = _C.StorageBase.resize_
swap_storages = getattr(_C.StorageBase, "_swap_data_ptr_", None)  # Older releases copy instead.

tree_map_only = _pytree.tree_map_only
# At its default level, 1, PyTorch's C++ code logs a warning when the card refuses a request.
log_level = ctypes.c_int()
with suppress(ValueError):  # A build with gflags keeps it elsewhere.
    log_level = ctypes.c_int.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_log_level")
USUAL_LEVEL = log_level.value
QUIET = 2 if USUAL_LEVEL == 1 else USUAL_LEVEL

COMPOSITE = "CompositeImplicitAutograd"
# Older releases must be told when a weak reference has given a storage back to Python.
fix_weak_reference = _C.StorageBase._fix_weakref if torch.__version__ < "2.13" else None

# Their gradients have another formula under any dispatch mode.
OTHER_GRADIENTS = ("prod", "cumprod") if torch.__version__ < "2.14" else ("prod",)

OPTIMIZER_GROUPING = "_group_tensors_by_device_and_dtype"
# Methods of a storage that reach its memory with no operation, and those that let another
# process go on doing so.
STORAGE_ACCESS = ("copy_", "fill_", "resize_", "__setitem__", "_write_file", "_set_from_file")
STORAGE_SHARING = ("_share_cuda_", "_share_fd_cpu_", "_share_filename_cpu_")
# Among PyTorch's bindings, those that hand addresses to NCCL, as under DataParallel.
BETWEEN_CARDS = [name for name in dir(_C) if name.startswith(("_broadcast", "_nccl_"))]
# These modules use addresses only to tell which tensors share memory or have any.
COMPARES_ADDRESSES = (
    "accelerate.",
    "huggingface_hub.serialization.",
    "peft.tuners.tuners_utils",
    "safetensors.torch",
    "timm.models._helpers",
    "torch._tensor",
    "torch.autograd.graph",
    "torch.distributed.fsdp.",
    "torch.distributed.utils",
    "torch.serialization",
    "transformers.integrations.moe",
    "transformers.modeling_utils",
    "transformers.pytorch_utils",
    "transformers.trainer",
)
# These hand an address to a kernel, and are done with it when they return.
LAUNCHES_KERNELS = ("triton.", "bitsandbytes.functional", "bitsandbytes.backends.")
# These pass an address on to their own caller, as does the code that Triton writes, with no name.
PASSES_ADDRESSES = ("torch.storage", "")
# These call `torch.compile` only to find the tensors that a function uses, for their gradients.
TRACES_FUNCTIONS = ("torch._higher_order_ops.", "torch.nn.attention.")
SANITIZER_MODULE = "torch.cuda._sanitizer"


class Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper costs as much as an operation, and nothing is compiled.


def is_watching() -> bool:
    """Whether this thread's operations reach the fitter, as they don't while it handles one."""
    count = _C._len_torch_dispatch_stack()
    return count > 0 and any(isinstance(_C._get_dispatch_stack_at(at), Mode) for at in range(count))


@contextmanager
def quietly() -> Iterator[None]:
    log_level.value = QUIET
    try:
        yield
    finally:
        log_level.value = USUAL_LEVEL


@contextmanager
def beneath_the_fitter() -> Iterator[None]:
    """The state in which a mode handles an operation, for our work at any other time."""
    modes = []
    while is_watching():
        modes.append(pop_mode())
    try:
        with (
            quietly(),
            without_torch_function(),
            _C._AutoDispatchBelowADInplaceOrView(),
            _C._DisableAutocast(),
            _C._DisableFuncTorch(),
        ):
            yield
    finally:
        for mode in reversed(modes):
            push_mode(mode)


def schema(function: Any) -> Any:
    return function._schema


def direct(function: Any) -> Callable[..., Any]:
    return function._op  # type: ignore[no-any-return]


def out_variant(function: Any) -> Callable[..., Any] | None:
    """The overload whose own kernel writes the one result into `out`."""
    packet, types = function.overloadpacket, [one.type for one in schema(function).arguments]
    for other in (getattr(packet, name) for name in packet.overloads()):
        *given, last = schema(other).arguments or [None]
        is_alike = [one.type for one in given] == types and getattr(last, "name", "") == "out"
        if is_alike and torch.Tag.generated not in other.tags:
            return direct(other)
    return None


def has_kernel(function: Any, key: str) -> bool:
    name = function.name()
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def run_kernel(function: Any, key: str, args: Any, kwargs: Any) -> Any:
    """Runs the kernel itself, so that a mode which is on sees the operations inside it."""
    if key == COMPOSITE:
        return function._op_dk(getattr(_C.DispatchKey, key), *args, **kwargs)
    return function.redispatch(_C.DispatchKeySet(getattr(_C.DispatchKey, key)), *args, **kwargs)


def has_real_memory(kind: type) -> bool:
    """False for the tensors of tracing, which a mode beneath ours answers for."""
    return not kind.__module__.startswith("torch._subclasses.")


def is_wrapper(tensor: Any) -> bool:
    """Whether it only stands for other tensors, as a DTensor does, or one under `vmap`."""
    return has_own_dispatch(type(tensor)) or not _C._has_storage(tensor)


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_weight(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def card_tensor(
    storage: Any, dtype: Any, offset: int = 0, shape: Any = None, strides: Any = (1,)
) -> Any:
    """With no operation, which takes less than half the time."""
    shape = (storage_bytes(storage) // dtype.itemsize,) if shape is None else shape
    layout = {"size": shape, "stride": strides, "storage_offset": offset, "dtype": dtype}
    return _C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def stream_name(stream: Any) -> tuple[int, int, int]:
    """What `set_stream` takes."""
    return stream.stream_id, stream.device_index, stream.device_type


def cuda_stream(stream: Any) -> Any:
    """An operation is given only the kind of stream that serves any device."""
    names = "stream_id", "device_index", "device_type"
    return torch.cuda.Stream(**dict(zip(names, stream_name(stream))))


def is_higher_order(function: Any) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


def build_literals_on_host(is_on: bool) -> None:
    """Otherwise `torch.tensor(data, device=...)` allocates where no mode sees. For one thread."""
    _C._set_only_lift_cpu_tensors(is_on)


def fuse_torchscript(is_on: bool) -> bool:
    """Fused kernels go round the dispatcher. Returns the earlier setting."""
    was_on: bool = _C._jit_texpr_fuser_enabled()
    _C._jit_set_texpr_fuser_enabled(is_on)
    return was_on


def compile_eagerly(is_eager: bool) -> None:
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager" if is_eager else "default")
    else:
        torch._dynamo.config.disable = is_eager


def mend_ctc_loss() -> Callable[[], None]:
    """Under any dispatch mode, it rejects lengths on the host. Returns what undoes this."""
    losses, library = torch.ops.aten.ctc_loss, torch.library.Library("aten", "IMPL")

    def loss(scores: Any, targets: Any, *rest: Any) -> Any:
        if rest[0].is_cuda and rest[1].is_cuda:
            return run_kernel(losses.Tensor, COMPOSITE, (scores, targets, *rest), {})
        lengths = [one.flatten().tolist() for one in rest[:2]]
        return losses.IntList(scores, targets, *lengths, *rest[2:])

    for key in ("AutogradCUDA", "CUDA"):
        library.impl(losses.Tensor, loss, key)
    return library._destroy  # type: ignore[no-any-return]


def memory_fraction(device: Any) -> float:
    getter = getattr(_C, "_cuda_getMemoryFraction", lambda _: 1.0)
    return float(getter(device.index))


def expand_segments() -> None:
    # PyTorch then asks the card for a feature of multi-node NVLink, and warns if it has none.
    warnings.filterwarnings("ignore", "nvmlDeviceGetGpuFabricInfoV failed")
    setter = getattr(_C, "_accelerator_setAllocatorSettings", None)
    (setter or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")


def observe_refusals(observer: Callable[..., None]) -> None:
    """It is given the card, the bytes asked for and two more figures. It stays for good."""
    _C._cuda_attach_out_of_memory_observer(observer)


def unbox_work(result: Any) -> Any:
    return torch._C._distributed_c10d.Work.unbox(result)


def takes_tensors(library: str) -> bool:
    """Whether a loaded extension links to the library that unwraps Python's tensors."""
    try:
        return hasattr(ctypes.CDLL(library, getattr(os, "RTLD_NOLOAD", 0)), "THPVariableClass")
    except OSError:
        return False


def _kernel_settings() -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    names = ["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled"]
    if not hasattr(_C, "_get_fp32_precision_getter"):
        names += ["cudnn_allow_tf32", "float32_matmul_precision"]
    pairs = [(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")) for name in names]
    if hasattr(_C, "_get_fp32_precision_getter"):
        getter, setter = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
        kinds = [(library, kind) for library in ("cuda", "mkldnn") for kind in ("matmul", "conv")]
        pairs += [(partial(getter, *kind), partial(setter, *kind)) for kind in kinds]
    return [*pairs, (torch.get_default_dtype, torch.set_default_dtype)]


# The switches that choose a kernel or the type of its result, as getters and setters.
KERNEL_SETTINGS = _kernel_settings()

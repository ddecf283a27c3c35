"""The environment variables that change how a framework takes GPU memory."""

import re
from collections.abc import Iterator, Mapping

from snugfit.records.machine import Check, Status

_EFFECTS = {
    "CUDA_VISIBLE_DEVICES": "chooses the cards",
    "CUDA_DEVICE_ORDER": "sets how CUDA numbers the cards",
    "CUDA_LAUNCH_BLOCKING": "decides whether every kernel is waited for",
    "TF_FORCE_GPU_ALLOW_GROWTH": "decides whether TensorFlow takes memory only as it needs it",
    "TF_GPU_ALLOCATOR": "replaces TensorFlow's allocator",
    "TF_CUDA_MALLOC_ASYNC_SUPPORTED_PREALLOC": "sets what cuda_malloc_async takes at the start",
    "TF_FORCE_UNIFIED_MEMORY": "decides whether the pool may spill into RAM",
    "TF_GPU_HOST_MEM_LIMIT_IN_MB": "caps TensorFlow's pinned host memory",
    "TF_CUDNN_WORKSPACE_LIMIT_IN_MB": "caps cuDNN's scratch space",
    "TF_CPU_ALLOCATOR_USE_BFC": "decides whether TensorFlow pools its RAM",
    "TF_CPU_BFC_MEM_LIMIT_IN_MB": "caps TensorFlow's pool of RAM",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "decides whether JAX takes its pool at the start",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "sets JAX's share of the card",
    "XLA_CLIENT_MEM_FRACTION": "sets JAX's share of the card",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "chooses JAX's allocator",
    "PYTORCH_CUDA_ALLOC_CONF": "tunes PyTorch's allocator",
    "PYTORCH_ALLOC_CONF": "tunes PyTorch's allocator",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "decides whether PyTorch pools memory at all",
    "CUPY_GPU_MEMORY_LIMIT": "caps CuPy's pool",
}
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_SLOW = "makes every step much slower"
_TRAPS = (  # A name, the values that bring trouble, and which trouble.
    ("CUDA_LAUNCH_BLOCKING", "1", _SLOW),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", _SLOW),
    ("XLA_PYTHON_CLIENT_ALLOCATOR", "(?i)platform", _SLOW),
    ("TF_GPU_ALLOCATOR", "cuda_malloc|memory_guard", _SLOW),
    ("TF_FORCE_GPU_ALLOW_GROWTH", "(?!(true|false)$).*", "is ignored: only true and false count"),
    (
        "XLA_PYTHON_CLIENT_PREALLOCATE",
        "(?!(false|False|0|true|True|1)$).+",
        "counts as true: only false, False and 0 turn it off",
    ),
    ("XLA_(PYTHON_)?CLIENT_MEM_FRACTION", r"0?\.[0-4]\d*", "holds JAX to under half of the card"),
)


def check_variables(environment: Mapping[str, str]) -> Iterator[Check]:
    names = [name for name in _EFFECTS if name in environment]
    if not names:
        yield Check("Variables", Status.OK, "No allocator variable is set.")
    if environment.get("XLA_CLIENT_MEM_FRACTION") and environment.get(_OLD_FRACTION):
        summary = f"JAX refuses the GPU with both XLA_CLIENT_MEM_FRACTION and {_OLD_FRACTION} set."
        yield Check("Variables", Status.PROBLEM, summary, f"`unset {_OLD_FRACTION}`.")
    for name in names:
        value = environment[name]
        troubles = (
            trouble
            for pattern, values, trouble in _TRAPS
            if re.fullmatch(pattern, name) and re.fullmatch(values, value)
        )
        if trouble := next(troubles, None):
            fix = f"Unless you meant that, correct it or `unset {name}`."
            yield Check("Variable", Status.WARNING, f"{name}={value} {trouble}.", fix)
        else:
            yield Check("Variable", Status.OK, f"{name}={value} {_EFFECTS[name]}.")

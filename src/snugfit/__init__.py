"""Why a training job ran out of GPU memory, and what would fit."""

from importlib import import_module
from typing import Any

# Each name loads on first use, so that `snugfit explain` needs no compiler and starts at once.
_HOMES = {
    "Diagnosis": "records.diagnosis",
    "SnugfitError": "records.errors",
    "Trace": "records.trace",
    "explain": "api.explain",
    "OutOfMemory": "api.pool",
    "Pool": "api.pool",
    "read_trace": "api.pool",
    "replay": "api.pool",
    "write_trace": "api.pool",
    "DeviceMemory": "pool.cuda",
    "HostMemory": "pool.host",
    "PinnedMemory": "pool.cuda",
    "cupy_pool": "api.arrays",
    "numpy_pool": "api.arrays",
    "plan_model": "api.plan",
    "fit_model": "api.fit",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"snugfit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__

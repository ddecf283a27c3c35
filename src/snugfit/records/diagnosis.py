"""Why memory ran out, and what to do about it."""

from dataclasses import dataclass, field
from enum import StrEnum

from snugfit.records.heap import Heap
from snugfit.records.incident import Device, Evidence, PoolState, Request
from snugfit.records.timeline import Timeline


class Cause(StrEnum):
    MODEL_STATE = "model-state"
    ACTIVATIONS = "activations"
    OVERSIZED_TENSOR = "oversized-tensor"
    DATASET_ON_DEVICE = "dataset-on-device"
    FRAGMENTATION = "fragmentation"
    LEAK = "leak"
    OTHER_PROCESS = "other-process"
    POOL_LIMIT = "pool-limit"
    LIBRARY_WORKSPACE = "library-workspace"
    PINNED_HOST = "pinned-host"
    HOST_RAM = "host-ram"
    NOT_A_FAILURE = "not-a-failure"
    HEALTHY = "healthy"
    NO_GPU = "no-gpu"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Fix:
    action: str
    saves_bytes: int | None = None
    changes_results: bool = False


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    summary: str
    framework: str | None = None
    failed: bool | None = None
    request: Request = Request()
    pool: PoolState = PoolState()
    device: Device = Device()
    evidence: tuple[Evidence, ...] = ()
    fixes: tuple[Fix, ...] = ()  # Best first.
    notes: tuple[str, ...] = ()
    heap: Heap = field(default=Heap(), repr=False)
    timeline: Timeline | None = field(default=None, repr=False)

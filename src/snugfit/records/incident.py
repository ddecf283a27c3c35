"""What was known when memory ran out. Any part may be missing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from snugfit.records.heap import Heap, Owner
from snugfit.records.timeline import Timeline


class Evidence(NamedTuple):
    line: int | None  # Counted from 1; None for a measurement.
    text: str


@dataclass(frozen=True)
class Request:
    """The allocation that was refused."""

    bytes: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    op: str | None = None
    owner: Owner | None = None


@dataclass(frozen=True)
class PoolState:
    name: str | None = None
    limit_bytes: int | None = None
    in_use_bytes: int | None = None
    largest_free_bytes: int | None = None
    reserved_bytes: int | None = None  # Taken from the system so far, in use or not.
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Device:
    name: str | None = None
    total_bytes: int | None = None
    free_at_start_bytes: int | None = None


@dataclass(frozen=True)
class Incident:
    framework: str | None = None  # tensorflow, jax, pytorch or onnxruntime.
    failed: bool | None = None
    request: Request = Request()
    pool: PoolState = PoolState()
    device: Device = Device()
    heap: Heap = Heap()
    batch_size: int | None = None
    timeline: Timeline | None = field(default=None, repr=False)

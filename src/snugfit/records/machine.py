"""The machine as it is now. What the system withholds is None, never zero."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class CardProcess(NamedTuple):
    pid: int  # In a container, it may be the host's.
    bytes: int | None


@dataclass(frozen=True)
class CardReading:
    index: int  # As nvidia-smi numbers it. The MIG instances of one card share it.
    uuid: str | None = None
    name: str | None = None
    capability: float | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    load_percent: int | None = None  # The share of the last moment in which any kernel ran.
    processes: tuple[CardProcess, ...] | None = None

    @property
    def used_bytes(self) -> int | None:
        """With the driver's own reservation."""
        if self.total_bytes is None or self.free_bytes is None:
            return None
        return self.total_bytes - self.free_bytes

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})" if self.name else f"GPU {self.index}"


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda: tuple[int, int] | None = None  # The newest CUDA that it supports.
    absent: bool = False
    fault: str | None = None  # Why one that is installed does not answer.


@dataclass(frozen=True)
class Gpus:
    driver: Driver = Driver()
    cards: tuple[CardReading, ...] = ()  # All of the machine's.
    visible: tuple[CardReading, ...] = ()  # Those that this process may use, in CUDA's order.


@dataclass(frozen=True)
class Ram:
    """Under the limit that is nearest to being reached: a cgroup's, or the machine's."""

    limit_bytes: int
    free_bytes: int  # Counting the file cache, which the kernel gives back.
    is_cgroup: bool = False


class Status(StrEnum):
    PROBLEM = "problem"
    WARNING = "warning"
    UNKNOWN = "unknown"
    OK = "ok"


@dataclass(frozen=True)
class Check:
    topic: str
    status: Status
    summary: str
    fix: str | None = None


@dataclass(frozen=True)
class Framework:
    """What a framework said of itself, in a process of its own."""

    name: str
    version: str | None = None
    gpu_build: bool | None = None
    cuda: str | None = None  # The version that it was built for.
    gpus: int | None = None
    architectures: tuple[str, ...] = ()  # Such as `sm_86` and `compute_90`.
    instructions: str | None = None  # The widest CPU instruction set that it uses.
    error: str | None = None


@dataclass(frozen=True)
class Checkup:
    summary: str
    status: Status
    checks: tuple[Check, ...]
    python: str
    driver: Driver
    cards: tuple[CardReading, ...]
    frameworks: tuple[Framework, ...]
    ram: Ram

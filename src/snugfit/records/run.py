"""A job that was watched."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from snugfit.records.diagnosis import Diagnosis, Fix


class GpuUse(StrEnum):
    BUSY = "busy"
    CPU_BOUND = "cpu-bound"
    WAITING = "waiting"
    UNUSED = "unused"
    NO_GPU = "no-gpu"
    UNKNOWN = "unknown"


class Sample(NamedTuple):
    """A stretch of the job's life. None is not known, and a share runs from 0 to 1."""

    at: float  # When it ended, in seconds from the start.
    seconds: float
    cores: float | None = None  # CPU time per second, over all of the job's processes.
    runnable_share: float | None = None  # A process ran, or was waiting only for a core.
    compiling_share: float | None = None
    read_bytes_per_second: float | None = None  # From storage.
    ram_bytes: int | None = None  # Resident, with shared pages counted once for each process.
    ram_used_bytes: int | None = None  # By everything under the limit, the job or not.
    ram_limit_bytes: int | None = None
    cards_held: float | None = None
    cards_working: float | None = None
    gpu_percent: float | None = None  # Of the busiest card that the job holds.
    others_gpu_percent: float | None = None  # As much of that as may be someone else's.
    gpu_used_bytes: int | None = None  # On the fullest card that the job holds.
    gpu_total_bytes: int | None = None


@dataclass(frozen=True)
class Verdict:
    gpu_use: GpuUse
    summary: str
    evidence: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()


@dataclass(frozen=True)
class Run:
    command: tuple[str, ...]
    exit_code: int  # As a shell gives it: 128 and the signal's number, where one ended the job.
    signal: str | None
    seconds: float
    verdict: Verdict
    diagnosis: Diagnosis | None = None  # Where the job failed.
    notices: tuple[str, ...] = ()  # What was said while it ran.
    samples: tuple[Sample, ...] = ()


def format_duration(seconds: float) -> str:
    """`4.2 s`, `45 s`, `12 min`, `3.5 h`."""
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

"""The memory that a job may use, and the line through which `fit` talks to its user."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from snugfit.frameworks.fitting.what_if import DryRun
from snugfit.records.errors import InputError
from snugfit.records.fit_request import Request
from snugfit.records.sizes import MIB
from snugfit.simulator.inside import is_simulated
from snugfit.sizing.target import Target


@dataclass
class Budget:
    request: Request
    gpu_pool: Callable[[], int | None]  # The framework's limit on its card, if it has one.
    has_cpu_pool: bool = False  # Only TensorFlow's can be capped.
    notes: list[tuple[int, str]] = field(default_factory=list)  # Bytes saved already, and how.
    is_pool_taken: bool = False
    has_run_out: bool = False  # In spite of a plan.
    is_tight: bool = False  # Whether a step has needed a rewrite.
    _said: set[str] = field(default_factory=set)

    @cached_property
    def _pool(self) -> int | None:
        on_card = None if self.request.device == "cpu" else self.gpu_pool()
        return on_card or (
            cpu_cap() if self.has_cpu_pool and self.request.device != "gpu" else None
        )

    @property
    def is_the_whole_pool(self) -> bool:
        return self._pool == self.limit

    @property
    def is_dry_run(self) -> bool:
        return isinstance(self.request, DryRun)

    @property
    def keeps_state(self) -> bool:
        """On the simulated GPU an optimizer's state means nothing, so none of it takes RAM."""
        return not (self.is_dry_run or is_simulated())

    @cached_property
    def target(self) -> Target:
        """Found late, since a script may choose and cap its card after importing its framework."""
        memory, device, pool = self.request.memory, self.request.device, self._pool
        if device == "gpu" and pool is None and memory is None:
            raise InputError(
                "The job's framework sees no GPU here. Give --memory, or --device cpu."
            )
        is_on_gpu = device == "gpu" or (device is None and bool(self.gpu_pool()))
        return Target(
            "gpu" if is_on_gpu else "cpu",
            memory=min(filter(None, (pool, memory)), default=0) or free_ram(),
            in_one_piece=True,
            has_one_thread=os.environ.get("TF_NUM_INTEROP_THREADS") == "1",
        )

    @property
    def limit(self) -> int:
        return self.target.memory or 0

    def say(self, message: str) -> None:
        self.request.say(message)

    def say_once(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self.say(message)


def cpu_cap() -> int | None:
    """The limit of TensorFlow's pool on the CPU, where it has one."""
    if os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("true", "1"):
        return int(os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB", 65536)) * MIB
    return None


def free_ram() -> int:
    with Path("/proc/meminfo").open() as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if "MemAvailable" in line)

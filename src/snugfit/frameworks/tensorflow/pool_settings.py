"""Notes how a script sets TensorFlow's pool up, and gives it a far larger one instead."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from snugfit.frameworks.xla.recording import Pool
from snugfit.frameworks.xla.unlimited import most_recorded
from snugfit.records.sizes import MIB
from snugfit.records.trace import Allocator
from snugfit.simulator import inside
from snugfit.sizing.target import Target

_OTHER_ALLOCATOR = (
    "TF_GPU_ALLOCATOR={} was left out: this is the usual pool's figure. The other allocator loses "
    "less to fragmentation."
)
_VARIABLES = (
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "TF_ENABLE_GPU_GARBAGE_COLLECTION",
    "TF_GPU_ALLOCATOR",
    "TF_DEVICE_MIN_SYS_MEMORY_IN_MB",
)


class PoolSettings:
    def __init__(self, target: Target, is_a_what_if: bool) -> None:
        self._target = target
        self.memory = most_recorded(target, is_a_what_if)  # Of the card that it really gets.
        self.pool = Pool(Allocator(collect_garbage=True))
        self.is_fixed = False  # The first session or context to open a card makes its pool.
        self._variables: dict[str, str] = {}

    def lift(self, options: Any) -> Any:
        """Changes a `GPUOptions` in place."""
        virtual = options.experimental.virtual_devices
        if not self.is_fixed:
            self._note(options, [limit for card in virtual for limit in card.memory_limit_mb])
        options.allow_growth, options.per_process_gpu_memory_fraction = True, 0
        for card in virtual:
            count = len(card.memory_limit_mb)
            card.memory_limit_mb[:] = [self.memory // MIB // (count + 1)] * count
        return options

    def _note(self, options: Any, megabytes: list[float]) -> None:
        self._variables.update((n, os.environ.pop(n)) for n in _VARIABLES if n in os.environ)
        forced, collects, other, reserve = map(self._variables.get, _VARIABLES)
        growth = {"true": True, "false": False}.get(forced or "", options.allow_growth)
        collect_garbage = collects != "false"
        pool = self.pool
        pool.allocator = replace(pool.allocator, growth=growth, collect_garbage=collect_garbage)
        pool.fraction = options.per_process_gpu_memory_fraction or None
        pool.limit = int(min(megabytes, default=0) * MIB) or None
        if reserve and self._target.card and not pool.limit:  # It overrides the fraction.
            pool.fraction = 1.0
            pool.limit = max(1, (self._target.limit("pytorch") or 0) - int(reserve) * MIB)
        limit = self._target.capped_limit("tensorflow", pool.fraction, pool.limit)
        inside.report_pool_limit(limit or 0)
        if other and other != "memory_guard":
            pool.caveats[_OTHER_ALLOCATOR.format(other)] = None

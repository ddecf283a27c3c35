"""How many bytes of tensors the device may hold, and how that changes as the job shows more."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from snugfit.devices.estimates import CACHE_FLUSH_SECONDS
from snugfit.frameworks.torch.fitting import costs, private, workspaces
from snugfit.records.sizes import MIB

_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
CARD_SHARE = 0.9  # Of the pool. The rest is for kernels' workspaces and for fragmentation.
_LEAST_SHARE = 0.6
_TIGHTER = 0.95
_MOST_STOPPED = 0.25  # Of a step's time. A tighter schedule costs time too.
_GIVE = 1.1
# Left outside the pool once the card has been full, for libraries that allocate for themselves.
_OUTSIDE_SHARE, _OUTSIDE_MOST = 0.02, 256 * MIB
_OUTSIDE_LEAST = 8 * MIB  # Less would help no library, and could cost a small pool a whole page.
_SMALLEST_SHARE = 1 << 14  # A tensor of less than the pool over this is not worth moving.


class Budget:
    """A budget for tensors in RAM. Nothing refuses there, so the job can go over it."""

    rates = costs.CPU_RATES
    share = 0.95  # Of the pool, for the tensors of a schedule.
    can_idle = True

    def __init__(self, pool: int) -> None:
        self.pool = pool
        self.limit = self.share * pool  # What a schedule keeps within.
        self.ceiling = self.limit  # Past this, tensors are evicted on demand.
        self.peak = 0
        self.largest = 0  # The most that one operation has made.
        self.is_scheduled = False
        self.is_idle = False  # While the job fits, its operations are not recorded.

    @property
    def smallest(self) -> int:
        return max(self.pool // _SMALLEST_SHARE, 512)

    def reset_ceiling(self) -> None:
        """With no schedule, the next operation's results are unknown, and need space."""
        self.ceiling = self.limit - (0 if self.is_scheduled else min(self.largest, self.limit / 4))

    def give_way(self, used: int) -> None:
        """Nothing more could leave, so it is not tried again at every operation."""
        self.ceiling = max(self.ceiling, min(used * _GIVE, max(self.limit, used * 1.02)))

    def refused(self, used: int) -> None:
        pass

    def review(self, was_refused: bool, seconds: float) -> None:
        pass

    def close(self) -> None:
        pass


class CardBudget(Budget):
    """There is no limit until the card first refuses, so a job that fits is left alone."""

    share = CARD_SHARE

    def __init__(self, device: Any, memory: int | None) -> None:
        self.device, self._total = device, torch.cuda.get_device_properties(device).total_memory
        self.rates = costs.rates_of(device)
        self._cap = min(memory or self._total, self._total)
        super().__init__(self._cap)
        self.limit = self.ceiling = float("inf")
        self._retries = 0
        workspaces.observe()
        self.follow_jobs_cap()
        if sys.platform == "linux" and not any(map(os.environ.get, _ALLOCATOR_SETTINGS)):
            private.expand_segments()  # Otherwise a small tensor pins a large segment.

    def _usable(self) -> int:
        free = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return int(min(self._cap, self._jobs_fraction * self._total, free))

    def _cap_pool(self, size: int) -> None:
        torch.cuda.memory.set_per_process_memory_fraction(size / self._total, self.device)

    def follow_jobs_cap(self) -> None:
        """The job may cap its own pool too, and the lower cap holds."""
        self._jobs_fraction = private.memory_fraction(self.device)
        self.pool = self._usable()
        if self._cap < self._jobs_fraction * self._total:
            self._cap_pool(self._cap)
        if self.limit < float("inf"):
            self.limit = CARD_SHARE * self.pool
            self.reset_ceiling()

    def refused(self, used: int) -> None:
        usable, self.is_idle = self._usable(), False
        if self.limit < float("inf") and usable >= self.pool:
            return
        if usable < min(self._cap, int(self._jobs_fraction * self._total)):
            outside = min(int(usable * _OUTSIDE_SHARE), _OUTSIDE_MOST)
            usable -= outside if outside >= _OUTSIDE_LEAST else 0
            self._cap_pool(usable)
        self.pool = usable
        unseen = max(torch.cuda.memory_allocated(self.device) - used, 0)
        self.limit = min(self.limit, max(CARD_SHARE * usable - unseen, _LEAST_SHARE * usable))
        self.reset_ceiling()

    def review(self, was_refused: bool, seconds: float) -> None:
        """After a step of that length. To empty its cache, the allocator stops the card."""
        if self.limit < float("inf"):
            before, self._retries = self._retries, self._allocator_retries()
            stopped = (self._retries - before) * CACHE_FLUSH_SECONDS
            if self.is_scheduled and (was_refused or stopped > _MOST_STOPPED * seconds):
                self.limit = max(self.limit * _TIGHTER, min(self.limit, _LEAST_SHARE * self.pool))

    def _allocator_retries(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self.device)["num_alloc_retries"])

    def close(self) -> None:
        torch.cuda.memory.set_per_process_memory_fraction(self._jobs_fraction, self.device)

"""Takes one sample of a job, and remembers what its verdict and diagnosis will need."""

import time
from typing import Any

from snugfit.records.machine import Gpus, Ram
from snugfit.records.run import Sample
from snugfit.watch.history import History
from snugfit.watch.job.tree import Activity, Tree
from snugfit.watch.machine import holders
from snugfit.watch.machine.holders import Claim
from snugfit.watch.machine.limits import Limits

_SUSPENDED_SECONDS = 60  # So long a gap is Ctrl-Z or a sleeping laptop, not a job that waits.


class Sampler:
    def __init__(self, gpus: Gpus) -> None:
        self.gpus = gpus  # As they were before the job began.
        self.history = History()
        self.claim: Claim | None = None  # The latest, on the job's fullest card.
        self.ram: Ram | None = None
        self.killed_at: float | None = None  # When the kernel last killed something for RAM.
        self._limits = Limits()
        self.kills = self._limits.kills()
        self._activity = Activity(read_bytes=0)
        self._started = time.monotonic()
        self._at = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def sample(self, tree: Tree, gpus: Gpus) -> None:
        members = tree.members()
        now, before = tree.activity(members), self._activity
        at = self.elapsed
        seconds = at - self._at
        self.ram = self._limits.ram()
        self.count_kills()
        if now.ram_bytes is None:  # It has just ended.
            return
        reading = None
        if now.read_bytes is not None and before.read_bytes is not None:
            reading = max(0, now.read_bytes - before.read_bytes) / seconds
        self._activity, self._at = now, at
        if seconds > _SUSPENDED_SECONDS:
            return
        self.history.add(
            Sample(
                at,
                seconds,
                cores=max(0, now.cpu_seconds - before.cpu_seconds) / seconds,
                runnable_share=float(now.is_runnable),
                compiling_share=float(now.is_compiling),
                read_bytes_per_second=reading,
                ram_bytes=now.ram_bytes,
                ram_used_bytes=self.ram.limit_bytes - self.ram.free_bytes,
                ram_limit_bytes=self.ram.limit_bytes,
                **self._card_figures(gpus, {process.pid for process in members}),
            )
        )

    def count_kills(self) -> None:
        kills = self._limits.kills()
        if kills and self.kills and kills.total > self.kills.total:
            self.killed_at = self.elapsed
        self.kills = kills

    def _card_figures(self, gpus: Gpus, job: set[int]) -> dict[str, Any]:
        if not gpus.cards or len(gpus.cards) != len(self.gpus.cards):
            return {}
        # The job may choose its own cards, so a matching id counts on any of them.
        pairs = list(zip(gpus.cards, self.gpus.cards, strict=True))
        visible = [(card, before) for card, before in pairs if before in self.gpus.visible]
        claims = [one for pair in pairs if (one := holders.claim(*pair, job))] or [
            one for pair in visible if (one := holders.infer_claim(*pair, job))
        ]
        if not claims:
            is_absent = all(holders.rules_out(card) for card, _ in visible)
            return {"cards_held": 0} if is_absent or holders.has_started_cuda(job) is False else {}
        self.claim = max(claims, key=lambda one: one.card.used_bytes or 0)
        busiest = max(claims, key=lambda one: (one.card.load_percent or 0) - one.others_percent)
        loads = [one.card.load_percent for one in claims if one.card.load_percent is not None]
        return {
            "cards_held": len(claims),
            "cards_working": sum(load >= holders.IDLE_PERCENT for load in loads) if loads else None,
            "gpu_percent": busiest.card.load_percent,
            "others_gpu_percent": busiest.others_percent,
            "gpu_used_bytes": self.claim.card.used_bytes,
            "gpu_total_bytes": self.claim.card.total_bytes,
        }

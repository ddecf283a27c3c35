"""Where the job is to run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from snugfit.devices.cards import Card, find_card
from snugfit.devices.limits import pool_limit
from snugfit.records.errors import InputError
from snugfit.records.job import JobTrace
from snugfit.records.sizes import GIB, parse_size
from snugfit.records.trace import Allocator

Device = Literal["gpu", "cpu"]


@dataclass(frozen=True)
class Target:
    device: Device = "gpu"
    card: Card | None = None
    memory: int | None = None  # The pool's limit, where it was given outright.
    free_bytes: int | None = None  # Of a local card.
    in_one_piece: bool = False  # Whether a pool that would grow is taken whole instead.
    has_one_thread: bool = False  # Whether TensorFlow is known to run one operation at a time.

    def limit(self, framework: str) -> int | None:
        if self.memory is not None or self.card is None:
            return self.memory
        return pool_limit(self.card, framework, self.free_bytes)

    def limit_of(self, trace: JobTrace) -> int | None:
        caps = trace.memory_fraction, trace.memory_limit
        return self.capped_limit(trace.framework, *caps, trace.outside_bytes)

    def capped_limit(
        self, framework: str, fraction: float | None, cap: int | None, outside_bytes: int = 0
    ) -> int | None:
        """The pool's limit, which the job may have capped further itself."""
        card = self.card
        whole = card.total_bytes if card else self.memory
        limit = self.limit(framework)
        if card and limit:
            limit = max(1, limit - outside_bytes)
        if fraction and whole:
            # A fraction replaces the framework's default share. PyTorch's default is all there is.
            limit = min(int(whole * fraction), self.limit("pytorch") or whole)
        return min((size for size in (limit, cap) if size is not None), default=None)

    def allocator(self, framework: str, growth: bool = False) -> Allocator:
        if framework == "pytorch" and self.device == "gpu":
            return Allocator("pytorch")
        if self.device == "cpu":
            # Of the three, only TensorFlow has a pool there. It grows, and never collects.
            return Allocator(
                growth=framework == "tensorflow" and not self.in_one_piece,
                name="bfc_cpu_allocator_for_gpu",
            )
        return Allocator(growth=growth, collect_garbage=framework == "tensorflow")


def choose_target(gpu: str | None, memory: int | str | None, device: Device | None) -> Target:
    """With neither a card's name nor a limit, the card in this machine, if it has one."""
    if device not in (None, "gpu", "cpu"):
        raise InputError(f"There is no device {device!r}. Choose 'gpu' or 'cpu'.")
    if gpu and (memory is not None or device == "cpu"):
        raise InputError(
            "A card's name gives the limit, so it goes with no memory size and no CPU."
        )
    if gpu:
        return Target("gpu", find_card(gpu))
    if memory is not None or device == "cpu":
        return Target(device or "gpu", memory=None if memory is None else parse_size(memory))
    from snugfit.devices.nvml import visible_cards  # A job's own Python may lack its package.

    for local in visible_cards()[:1]:
        if total := local.total_bytes:
            card = Card(
                local.name or "this card", round(total / GIB), total, local.capability or 8.0
            )
            return Target("gpu", card, free_bytes=local.free_bytes)
    return Target()

"""A job as stages, and the record of allocations that playing them makes."""

from array import array
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Protocol

from snugfit.records.heap import Owner
from snugfit.records.plan import Call
from snugfit.records.trace import Trace


class Tensor(NamedTuple):
    """Memory that a step asks for."""

    size: int
    owner: Owner
    resize: Callable[[int], int] | None = None  # From a batch size, for one that depends on it.


@cache
def scaling(size: int, traced_batch: int, power: int) -> Callable[[int], int] | None:
    if not power:
        return None
    return lambda batch: int(size * batch**power // traced_batch**power)


class Threads(NamedTuple):
    """How many operations may run at once, and which of the possible orders they take."""

    workers: int = 1
    seed: int = 0


@dataclass
class Ledger:
    threads: Threads = Threads()
    tensors: list[Tensor] = field(default_factory=list)  # By block.
    events: array = field(default_factory=lambda: array("q"))  # type: ignore[type-arg]
    held: dict[Hashable, int] = field(default_factory=dict)  # The block of each variable.
    batch: int | None = None  # Of the call being played.
    replicas: int = 1  # How many cards share that batch.
    spans: list[tuple[Call, int]] = field(default_factory=list)  # With the event that ends each.
    # A block, with the batch and the replicas of its call.
    _resizable: list[tuple[int, int, int]] = field(default_factory=list)

    def allocate(self, tensor: Tensor) -> int:
        block = len(self.tensors)
        self.tensors.append(tensor)
        self.events.append(block)
        if tensor.resize and self.batch:
            self._resizable.append((block, self.batch, self.replicas))
        return block

    def free(self, block: int) -> None:
        self.events.append(~block)

    def trace(self, rebatch: dict[int, int] | None = None) -> Trace:
        """`rebatch` maps a batch size that the script uses to the one to have instead."""
        sizes = array("q", [tensor.size for tensor in self.tensors])
        for block, batch, replicas in self._resizable:
            resize = self.tensors[block].resize
            share = -(-(rebatch or {}).get(batch, batch) // replicas)
            sizes[block] = resize(share) if resize else 0
        return Trace(sizes, self.events, [tensor.owner for tensor in self.tensors])


class Stage(Protocol):
    def play(self, ledger: Ledger) -> None: ...


@dataclass(frozen=True)
class Hold:
    """A variable or a data set arrives. Making it may take `copies` of it for a moment."""

    key: Hashable
    tensor: Tensor
    copies: int = 1

    def play(self, ledger: Ledger) -> None:
        *temporaries, ledger.held[self.key] = (
            ledger.allocate(self.tensor) for _ in range(self.copies)
        )
        for block in reversed(temporaries):
            ledger.free(block)


@dataclass(frozen=True)
class Release:
    key: Hashable

    def play(self, ledger: Ledger) -> None:
        if self.key in ledger.held:
            ledger.free(ledger.held.pop(self.key))


@dataclass(frozen=True)
class Recorded:
    """Allocations in a fixed order. What is still alive at the end is then freed."""

    tensors: list[Tensor]
    events: list[int]

    def play(self, ledger: Ledger) -> None:
        blocks = {}
        for event in self.events:
            if event >= 0:
                blocks[event] = ledger.allocate(self.tensors[event])
            else:
                ledger.free(blocks.pop(~event))
        for block in blocks.values():
            ledger.free(block)


@dataclass(frozen=True)
class Calling:
    """The stages of one call of the script."""

    call: Call
    stages: tuple[Stage, ...]
    replicas: int = 1  # The stages are those of one.

    def play(self, ledger: Ledger) -> None:
        ledger.batch, ledger.replicas = self.call.batch_size, self.replicas
        for stage in self.stages:
            stage.play(ledger)
        ledger.spans.append((self.call, len(ledger.events)))


def play(stages: Iterable[Stage], threads: Threads = Threads()) -> Ledger:  # noqa: B008
    ledger = Ledger(threads)
    for stage in stages:
        stage.play(ledger)
    return ledger

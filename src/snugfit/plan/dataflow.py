"""A step as a graph of operations, played in the order of TensorFlow's executor.

Buffers are counted references. An operation writes over an input that nothing else holds, and a
variable that is updated while something reads it is copied first.
"""

import heapq
import random
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from snugfit.plan.ledger import Ledger, Tensor
from snugfit.records.heap import Kind

NO_BLOCK = -1
_EDGES_KEPT_IN_ORDER = 8


class Output(NamedTuple):
    value: int
    tensor: Tensor | None = None  # None where it shares the buffer of the first of `reuses`.
    reuses: tuple[int, ...] = ()  # Values that it may write over.


@dataclass(slots=True)
class Operation:
    inputs: list[int] = field(default_factory=list)  # Values.
    after: list[int] = field(default_factory=list)  # Operations.
    outputs: list[Output] = field(default_factory=list)
    scratch: tuple[Tensor, ...] = ()
    fed_by: int = 0  # How many of `after` give it inputs. They come first.
    rank: int = 0  # Those made ready together are taken in this order.
    is_cheap: bool = False  # Run at once by the thread that made it ready.
    work: int = 0
    reads: Hashable = None  # The variable that its output is.
    updates: Hashable = None  # The variable that it changes in place,
    assigns: Hashable = None  # or gives its last input to.


@dataclass
class Dataflow:
    operations: list[Operation]
    value_count: int
    given: dict[int, Tensor]  # Values that the caller holds throughout: the batch, and constants.
    repeats: int = 2  # A later step meets the holes and the moved variables of the first.
    in_order_of_readiness: bool = False  # As on a GPU, where no launch is worth another thread.

    def play(self, ledger: Ledger) -> None:
        for repeat in range(self.repeats):
            _Run(self, ledger, repeat).finish()

    def with_plain_updates(self) -> "Dataflow":
        """The same step under SGD, which scales each gradient in place and needs nothing else."""

        def plain(operation: Operation) -> Operation:
            kept = [
                o
                for o in operation.outputs
                if not o.tensor or o.tensor.owner.kind is not Kind.OPTIMIZER
            ]
            return (
                operation
                if len(kept) == len(operation.outputs)
                else replace(operation, outputs=kept)
            )

        return replace(self, operations=list(map(plain, self.operations)))

    @cached_property
    def uses(self) -> list[int]:
        uses = [0] * self.value_count
        for operation in self.operations:
            for value in operation.inputs:
                uses[value] += 1
        return uses

    @cached_property
    def in_rank_order(self) -> list[int]:
        return sorted(range(len(self.operations)), key=lambda number: self.operations[number].rank)

    @cached_property
    def followers(self) -> list[list[int]]:
        """Those that take an operation's outputs, and then those that only wait for it."""
        takers: list[list[int]] = [[] for _ in self.operations]
        waiters: list[list[int]] = [[] for _ in self.operations]
        for number in self.in_rank_order:
            operation = self.operations[number]
            for place, earlier in enumerate(operation.after):
                (takers if place < operation.fed_by else waiters)[earlier].append(number)
        return [first + then for first, then in zip(takers, waiters, strict=True)]


class _Run:
    def __init__(self, flow: Dataflow, ledger: Ledger, repeat: int) -> None:
        self.flow, self.ledger = flow, ledger
        self.block_of = [NO_BLOCK] * flow.value_count
        self.references = dict.fromkeys(ledger.held.values(), 1)
        self.waiting = [len(operation.after) for operation in flow.operations]
        self.random = random.Random(ledger.threads.seed * 100 + repeat)
        workers = 1 if flow.in_order_of_readiness else ledger.threads.workers
        self.inline: list[deque[int]] = [deque() for _ in range(workers)]
        self.queued: list[deque[int]] = [deque() for _ in range(workers)]

    def finish(self) -> None:
        given = [self._bind(value, self._new(t), extra=1) for value, t in self.flow.given.items()]
        self._make_ready(
            self._as_stored([n for n in self.flow.in_rank_order if not self.waiting[n]]), 0
        )
        if len(self.inline) == 1:
            while (number := self._next(0)) is not None:
                self._end(number, self._begin(number), 0)
        else:
            self._run_side_by_side()
        for block in given:
            self._drop(block)

    def _run_side_by_side(self) -> None:
        now, idle = 0.0, list(range(len(self.inline)))
        running: list[tuple[float, int, int, list[int]]] = []
        while True:
            for worker in idle[:]:
                if (number := self._next(worker)) is not None:
                    idle.remove(worker)
                    took = (self.flow.operations[number].work + 4000) * (0.5 + self.random.random())
                    heapq.heappush(running, (now + took, worker, number, self._begin(number)))
            if not running:
                return
            now, worker, number, scratch = heapq.heappop(running)
            self._end(number, scratch, worker)
            idle.insert(0, worker)

    def _next(self, worker: int) -> int | None:
        """A thread takes its own newest work, or else another's oldest."""
        if self.inline[worker]:
            return self.inline[worker].popleft()
        if self.queued[worker]:
            return self.queued[worker].pop()
        return next((queue.popleft() for queue in self.queued if queue), None)

    def _begin(self, number: int) -> list[int]:
        operation, held = self.flow.operations[number], self.ledger.held
        if operation.reads is not None:
            self._bind(operation.outputs[0].value, held.get(operation.reads, NO_BLOCK))
            return []
        if operation.updates in held and self.references[old := held[operation.updates]] > 1:
            self._give(operation.updates, self._new(self.ledger.tensors[old]))
        if operation.assigns in held and (block := self.block_of[operation.inputs[-1]]) >= 0:
            self._give(operation.assigns, block)
        temporary = []
        for value, tensor, reuses in operation.outputs:
            block = self._reusable(reuses) if tensor else self.block_of[reuses[0]]
            if tensor and block < 0:
                block = self._new(tensor)
            temporary.append(self._bind(value, block, extra=1))
        for tensor in operation.scratch:
            self.references[block := self._new(tensor)] = 1
            temporary.append(block)
        return temporary

    def _end(self, number: int, temporary: list[int], worker: int) -> None:
        operations = self.flow.operations
        for block in reversed(temporary):
            self._drop(block)
        for value in operations[number].inputs:
            self._drop(self.block_of[value])
        ready = []
        for follower in self._as_stored(self.flow.followers[number]):
            self.waiting[follower] -= 1
            if not self.waiting[follower]:
                ready.append(follower)
        if ready:
            self._make_ready(ready, worker)

    def _as_stored(self, followers: list[int]) -> list[int]:
        """Past a few, a node's edges are in a hash set, whose order differs between processes."""
        if len(followers) <= _EDGES_KEPT_IN_ORDER:
            return followers
        operations = self.flow.operations
        salt = operations[followers[0]].rank, self.ledger.threads.seed
        return sorted(followers, key=lambda number: hash((operations[number].rank, *salt)) % 8191)

    def _make_ready(self, numbers: list[int], worker: int) -> None:
        inline = self.inline[worker]
        costly: list[int] = []
        for number in numbers:
            is_cheap = self.flow.in_order_of_readiness or self.flow.operations[number].is_cheap
            (inline if is_cheap else costly).append(number)
        if costly and not inline:
            inline.append(costly.pop())
        self.queued[worker].extend(costly)

    def _reusable(self, values: tuple[int, ...]) -> int:
        for value in values:
            if self.references.get(block := self.block_of[value]) == 1:
                return block
        return NO_BLOCK

    def _new(self, tensor: Tensor) -> int:
        block = self.ledger.allocate(tensor)
        self.references[block] = 0
        return block

    def _bind(self, value: int, block: int, extra: int = 0) -> int:
        self.block_of[value] = block
        if block >= 0:
            self.references[block] += self.flow.uses[value] + extra
        return block

    def _give(self, variable: Hashable, block: int) -> None:
        self.references[block] += 1
        self._drop(self.ledger.held[variable])
        self.ledger.held[variable] = block

    def _drop(self, block: int) -> None:
        if block >= 0:
            self.references[block] -= 1
            if not self.references[block]:
                del self.references[block]
                self.ledger.free(block)

"""Activation checkpointing and offloading, as a rewrite of a differentiated graph.

The scheduler says which tensors to let go of. Each is then made again, by copies of the nodes that
made it, or fetched from the host. Only nodes with no side effects are copied, so nothing random is
drawn twice and no statistic is updated twice. Control edges hold the nodes to the planned order.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting import private
from snugfit.frameworks.tensorflow.fitting.graph import (
    VARIABLE_READS,
    Copier,
    Function,
    Node,
    Port,
    barrier,
    new_node,
)
from snugfit.frameworks.tensorflow.fitting.memory import SMALL, peak_of, workspace_of
from snugfit.frameworks.tensorflow.fitting.shapes import storage_of
from snugfit.sizing.schedule import (
    Action,
    Host,
    Kind,
    Operation,
    Schedule,
    Step,
    schedule,
    smallest_budget,
)

UNLIMITED = 1 << 62
_LARGE_BODY, _BODY_SHARE = 0.1, 0.6  # Of the budget: when a body is scheduled, and to what.
_OFFLOADABLE = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.bool, tf.int64)


class Rewritten(NamedTuple):
    function: Function
    schedule: Schedule
    is_leanest: bool  # Whether the budget was too small, so that this is the least it can need.


def checkpointed(
    function: Function, budget: int, host: Host | None = None, other_cards: Collection[str] = ()
) -> Rewritten:
    """Keeps the function's temporaries within the budget, or else as low as they can be."""
    function = _with_scheduled_bodies(function, budget)
    problem = _Problem(function, host is not None, other_cards)
    lasting = sum(problem.step.sizes[n] for n, port in enumerate(problem.tensors) if not port.node)
    found = schedule(problem.step, budget + lasting, host)
    leanest = found or schedule(problem.step, smallest_budget(problem.step, host), host)
    assert leanest
    return Rewritten(_Emitter(problem).emit(leanest), leanest, found is None)


def _with_scheduled_bodies(function: Function, budget: int) -> Function:
    """A loop may hold whole training steps, or micro-batches."""
    copier, threshold = Copier(function), _LARGE_BODY * min(budget, peak_of(function))
    for node in function.nodes:
        new = copier.copy(node)
        if node.bodies and not _is_swappable(node):
            new.bodies = dict(node.bodies)
            for key, body in node.bodies.items():
                if peak_of(body) > threshold:
                    inner = Function(body.arguments, body.nodes, body.results)
                    inner.is_compiled = function.is_compiled or body.is_compiled
                    new.bodies[key] = checkpointed(inner, int(_BODY_SHARE * budget)).function
                    new.bodies[key].is_compiled = body.is_compiled
    return copier.finish()


def _is_swappable(node: Node) -> bool:
    """The runtime may put cuDNN's LSTM in its place, whose outputs are other tensors."""
    return any(private.has_alternatives(body.origin) for body in node.bodies.values())


class _Problem:
    """The function in the scheduler's terms. A variable is a tensor of one byte."""

    def __init__(self, function: Function, offloads: bool, other_cards: Collection[str]) -> None:
        self.function = function
        self.tensors: list[Port] = []
        self.numbers: dict[Port, int] = {}
        self.nodes: list[Node] = []  # Those that are scheduled.
        sizes: list[int] = []
        operations, fixed = [], set()

        def add(port: Port, size: int, can_leave: bool) -> int:
            self.numbers[port] = len(sizes)
            self.tensors.append(port)
            sizes.append(size)
            if not can_leave:
                fixed.add(self.numbers[port])
            return self.numbers[port]

        variables = {}
        for port in function.arguments:
            if port.value.variable is not None:
                variables[port.value.variable] = add(port, 1, False)
            elif port.value.size >= SMALL:
                add(port, 1, False)
        # Where a node that reads a small variable is run again, that variable's writes matter.
        reread = {
            port.value.variable for node in function.nodes if node.bodies for port in node.inputs
        } - {None}
        for node in function.nodes:
            ports = (*node.inputs, *node.outputs)
            is_large = any(max(port.size, port.value.size) >= SMALL for port in ports)
            matters = (
                is_large or node.bodies or any(p.value.variable in reread for p in node.inputs)
            )
            if not matters or node.op == "Const" or node.device in other_cards:
                continue
            touched = {
                variables[key] for p in node.inputs if (key := p.value.variable) in variables
            }
            storages = (storage_of(port) for port in node.inputs if port.dtype != tf.resource)
            reads = touched | {self.numbers[one] for one in storages if one in self.numbers}
            is_free = not _is_swappable(node)
            makes = [
                add(port, port.size, is_free and (not offloads or port.dtype in _OFFLOADABLE))
                for port in node.outputs
                if port.size >= SMALL
            ]
            handles = (port for port in node.inputs if port.dtype == tf.resource)
            only_reads = _has_no_effects(node) and all(
                p.value.variable in variables for p in handles
            )
            self.nodes.append(node)
            operations.append(
                Operation(
                    tuple(sorted(reads)),
                    tuple(makes),
                    node.seconds,
                    only_reads and is_free,
                    () if only_reads else tuple(sorted(touched)),
                    workspace_of(node),
                )
            )
        results = (self.numbers.get(storage_of(port)) for port in function.results)
        held = {number: len(operations) for number in results if number is not None}
        self.step = Step(sizes, operations, held, fixed)


def _has_no_effects(node: Node) -> bool:
    if node.op.startswith("PyFunc") or node.is_collective:  # Some are marked stateless.
        return False
    if node.bodies:
        return all(_has_no_effects(one) for body in node.bodies.values() for one in body.nodes)
    return node.op in VARIABLE_READS or not node.is_stateful


class _Emitter:
    def __init__(self, problem: _Problem) -> None:
        self.problem, self.copier = problem, Copier(problem.function)
        self.is_compiled = problem.function.is_compiled
        self.latest: dict[Port, Port] = {}  # Each storage's newest instance, if not its first.
        self.views: dict[tuple[Node, Port], Node] = {}
        self.on_host: dict[Port, Node] = {}
        self.waits: list[Node] = []  # What the next node in the order comes after.
        self.recent: dict[Port, None] = {}  # Made since the last barrier.
        self.last_use = {
            problem.tensors[tensor]: index
            for index, operation in enumerate(problem.step.operations)
            for tensor in operation.reads
        }

    def emit(self, plan: Schedule) -> Function:
        places = {node: index for index, node in enumerate(self.problem.nodes)}
        for node in self.problem.function.nodes:
            if node in places:
                self._act(plan, places[node])
            new = self.copier.copy(node, [self._current(port, self.latest) for port in node.inputs])
            if node in places:
                self._in_turn(new)
                self.recent.update((p, None) for p in node.outputs if p in self.problem.numbers)
        self._act(plan, len(places))
        results = self.problem.function.results
        return self.copier.finish([self._current(port, self.latest) for port in results])

    def _act(self, plan: Schedule, index: int) -> None:
        for action in plan.before.get(index, ()):
            storage = self.problem.tensors[action.tensor]
            if action.kind is Kind.RECOMPUTE:
                self._recompute(action, index)
            elif action.kind is Kind.DROP:
                self.recent.pop(storage, None)
            elif action.kind is Kind.OFFLOAD:
                self._offload(storage)
            elif action.kind is Kind.RELEASE:
                self.waits.append(self.on_host.get(storage) or self._offload(storage))
            else:
                fetch = self._transfer(
                    "_CopyFromHostToGpu", storage, self.on_host[storage].outputs[0]
                )
                self.latest[storage] = fetch.outputs[0]
                fetch.outputs[0].size = storage.size

    def _current(self, port: Port, instances: dict[Port, Port]) -> Port:
        """A view of a tensor that has been made again is taken again too."""
        storage = storage_of(port)
        if storage not in instances:
            return self.copier.ports[port]
        if port is storage:
            return instances[port]
        assert port.node
        key = port.node, instances[storage]
        if key not in self.views or len(port.node.outputs) > 1:
            inputs = [self._current(one, instances) for one in port.node.inputs]
            self.views[key] = port.node.copy(inputs, self.copier.waits(port.node.after))
            self.copier.nodes.append(self.views[key])
        return self.views[key].outputs[port.node.outputs.index(port)]

    def _in_turn(self, node: Node) -> None:
        """An edge that the data implies is left out, since it would keep kernels from fusing.

        A call or a loop starts before all its inputs are there, so for them it implies nothing.
        """
        if not self.is_compiled:
            implied = node.after if node.bodies or node.owned else node.predecessors
            node.after = node.after + [one for one in self.waits if one not in implied]
        if not node.is_collective:
            self.waits = [node]

    def _recompute(self, action: Action, index: int) -> None:
        if self.is_compiled:
            self._barrier([self.problem.tensors[number] for number in action.sources], index)
        instances = dict(self.latest)
        for node in (self.problem.nodes[number] for number in action.operations):
            again = node.copy([self._current(port, instances) for port in node.inputs], [])
            self.copier.nodes.append(again)
            self._in_turn(again)
            pairs = zip(node.outputs, again.outputs)
            instances.update((old, new) for old, new in pairs if old in self.problem.numbers)
        storage = self.problem.tensors[action.tensor]
        self.latest[storage] = instances[storage]

    def _barrier(self, sources: list[Port], index: int) -> None:
        """XLA ignores control edges, and would merge a copy with its original.

        It can't see through a barrier, which also makes the sources wait for the latest results.
        """
        live = [port for port in self.recent if self.last_use.get(port, -1) >= index]
        tied = [
            port
            for port in dict.fromkeys(sources + live)
            if port.dtype.is_floating or port.dtype.is_bool
        ]
        self.recent = {}
        if tied:
            self.copier.nodes.append(node := barrier([self._current(p, self.latest) for p in tied]))
            self.latest.update(zip(tied, node.outputs))

    def _offload(self, storage: Port) -> Node:
        source = self._current(storage, self.latest)
        self.on_host[storage] = self._transfer("_CopyFromGpuToHost", storage, source)
        return self.on_host[storage]

    def _transfer(self, op: str, storage: Port, source: Port) -> Node:
        """It runs beside the nodes that follow it."""
        assert storage.node
        node = new_node(op, f"{storage.node.name}/{op[1:]}", [source], T=storage.dtype)
        node.after, node.device = list(self.waits), storage.node.device
        node.outputs[0].value = storage.value
        self.copier.nodes.append(node)
        return node

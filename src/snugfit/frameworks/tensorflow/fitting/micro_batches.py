"""Gradient accumulation, as a rewrite of a differentiated graph at one set of shapes.

Each operation that `row_rules` knows is replaced by one for each micro-batch. Where it reduces over
the batch, as a weight's gradient or a batch's statistics do, their results are added up. Any other
operation still sees whole tensors. So nothing is assumed of the model or its loss, and random
numbers are drawn once, for the whole batch.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting import graph, row_rules
from snugfit.frameworks.tensorflow.fitting.batch_norm import unfused
from snugfit.frameworks.tensorflow.fitting.graph import Copier, Function, Node, Port, new_node
from snugfit.frameworks.tensorflow.fitting.memory import SMALL
from snugfit.frameworks.tensorflow.fitting.row_rules import Rule, row_axis
from snugfit.frameworks.tensorflow.fitting.shapes import Rates, infer_node
from snugfit.frameworks.tensorflow.values import Shape

_COMMON = 0.05  # Of the activations' bytes. A rarer number of rows is not taken for the batch's.
_NEGLIGIBLE = 0.01  # Of the largest activation. Labels and masks are better left whole.
_DATA = {"Transpose": (0,), "StridedSlice": (0,), "StridedSliceGrad": (4,)}  # Otherwise all inputs.
_WHOLE = -1  # In place of a micro-batch's number.


def _activations(function: Function) -> list[Port]:
    weight_shapes = function.weight_shapes
    made = (port for node in function.nodes for port in node.outputs if port.size >= SMALL)
    return [port for port in made if port.value.shape not in weight_shapes]


def batch_size(function: Function) -> int:
    """The number that divides the rows of most activations, which may be flattened sequences."""
    sizes, rows = Counter[int](), 0
    for port in _activations(function):
        sizes[(*port.value.shape, 1)[0]] += port.size
    for length, size in sizes.most_common():
        if size >= _COMMON * sum(sizes.values()) and math.gcd(rows, length) > 1:
            rows = math.gcd(rows, length)
    return max(rows, 1)


def in_micro_batches(function: Function, count: int, rates: Rates) -> Function:
    if (rows := batch_size(function)) == 1:
        return function
    return _Splitter(unfused(function, rates), rows, min(count, rows), rates).split()


def is_mostly_split(function: Function) -> bool:
    """It is not where the work is in a loop, or where shapes depend on the data."""
    ports = _activations(function)
    split = sum(port.size for port in ports if port.node and port.node.micro_batch != _WHOLE)
    return 2 * split > sum(port.size for port in ports)


def with_barriers(function: Function) -> Function:
    """Keeps XLA from starting a micro-batch before the last one has given all its results."""
    copier, last_use = Copier(function), {port: n for n in function.nodes for port in n.inputs}
    weight_shapes, results = function.weight_shapes, list[Port]()
    for number, group in groupby(function.nodes, lambda node: node.micro_batch):
        nodes = dict.fromkeys(group)
        given = (port for node in nodes for port in node.inputs if port.node not in nodes)
        large = (port for port in given if port.value.size >= SMALL and port.value.known is None)
        sources = [port for port in large if port.value.shape not in weight_shapes]
        if number != _WHOLE and sources and results:
            tied, results = list(dict.fromkeys(results + sources)), []
            copier.nodes.append(barrier := graph.barrier([copier.ports[port] for port in tied]))
            copier.ports.update(zip(tied, barrier.outputs))
        for node in nodes:
            copier.copy(node)
            results += (
                port for port in node.outputs if number != _WHOLE and port.dtype.is_floating
            )
        results = [port for port in results if port in last_use and last_use[port] not in nodes]
    return copier.finish()


class _Splitter:
    def __init__(self, function: Function, rows: int, count: int, rates: Rates) -> None:
        self.copier, self.rows, self.rates = Copier(function), rows, rates
        self.weight_shapes = function.weight_shapes
        self.bounds = [(rows * n // count, rows * (n + 1) // count) for n in range(count)]
        largest = max(port.size for port in _activations(function))
        self.worth_splitting = max(SMALL, _NEGLIGIBLE * largest)
        self.parts: dict[Port, list[Port]] = {}  # Of a tensor, one for each micro-batch.
        self.axes: dict[Port, int] = {}  # Of the rows, where that is not the usual one.
        self.constants: dict[Any, Port] = {}
        self.sums: set[Node] = set()
        self.joins: set[Node] = set()  # Each needs every micro-batch.

    def split(self) -> Function:
        source = self.copier.source
        for node in source.nodes:
            known = [port.value.known for port in node.outputs if port.is_certain]
            if node.inputs and known and all(value is not None for value in known):
                # A shape is then no reason to wait for a tensor, nor to join its parts.
                for port in node.outputs:
                    self.copier.ports[port] = self._constant(port.value.known, port.dtype)
                self.copier.stand_ins[node] = self._waits(node)
            elif (rule := self._rule(node)) is not None:
                self._split_node(node, rule)
            elif (moving := self._moving(node)) is not None:
                self._split_node(node, *moving)
            else:
                new = self.copier.copy(node, [self._whole(port) for port in node.inputs])
                new.after = self._waits(node)
        function = self.copier.finish([self._whole(port) for port in source.results])
        return graph.without_dead_nodes(self._one_after_another(function))

    def _waits(self, node: Node) -> list[Node]:
        """Gradients use control edges only to save memory. Those would tie the micro-batches."""
        waits = self.copier.waits(node.after)
        return [one for one in waits if one.micro_batch == _WHOLE or node.is_stateful]

    def _has_rows(self, port: Port) -> bool:
        shape, axis = port.value.shape, row_axis(port.value.shape)
        is_plain = port.dtype != tf.resource and port.value.size > 0
        return is_plain and axis is not None and shape[axis] % self.rows == 0

    def _rule(self, node: Node) -> Rule | None:
        """None where splitting the node is wrong, or gains nothing."""
        if not node.outputs or not all(port.is_certain for port in (*node.inputs, *node.outputs)):
            return None
        if (rule := row_rules.rule_for(node)) is None:
            return None
        sliced, result = [node.inputs[n] for n in rule.sliced], node.outputs[0]
        if any(port in self.axes for port in sliced) or not all(
            map(self._has_rows, sliced + ([] if rule.is_summed else node.outputs))
        ):
            return None
        taken = sum(port.value.size for port in sliced)
        if rule.is_summed and result.value.size > taken:
            return None  # Its thin factors take less than a running sum would.
        if any(port in self.parts and port not in self.copier.ports for port in sliced):
            return rule
        if result.value.shape in self.weight_shapes or result.value.size < self.worth_splitting:
            return None
        # Random numbers stay whole until they have become a mask, which is smaller.
        is_elementwise = row_rules.ELEMENTWISE.fullmatch(node.op) or result.view_of is not None
        return rule if not is_elementwise or result.value.size > taken else None

    def _moving(self, node: Node) -> tuple[Rule, int] | None:
        """For a node that only rearranges what is split already: also the axis of its rows."""
        if not node.outputs or not all(port.is_certain for port in (*node.inputs, *node.outputs)):
            return None
        places = _DATA.get(node.op, tuple(range(len(node.inputs))))
        axes = {
            self._axis(node.inputs[n]) if node.inputs[n] in self.parts else None for n in places
        }
        axis = axes.pop() if len(axes) == 1 else None
        if axis is None or (moved := row_rules.moved_axis(node, axis)) is None:
            return None
        return Rule(places, shape_input=0 if node.op == "StridedSliceGrad" else None), moved

    def _axis(self, port: Port) -> int | None:
        return self.axes.get(port, row_axis(port.value.shape))

    def _split_node(self, node: Node, rule: Rule, axis: int | None = None) -> None:
        made = []
        if axis is not None:
            self.axes.update((p, axis) for p in node.outputs if axis != row_axis(p.value.shape))
        for number, (start, stop) in enumerate(self.bounds):
            inputs = [
                self._parts(port)[number] if place in rule.sliced else self._whole(port)
                for place, port in enumerate(node.inputs)
            ]
            result = node.outputs[0]
            shape = result.value.shape if rule.is_summed else self._scaled(result, stop - start)
            if row_rules.RESHAPES.fullmatch(node.op):
                inputs[1:] = [self._constant(shape)]
                new = new_node("Reshape", node.name, inputs, T=inputs[0].dtype, Tshape=tf.int32)
            else:
                if (place := rule.shape_input) is not None:
                    sides = np.array(shape) // (inputs[0].value.shape if node.op == "Tile" else 1)
                    inputs[place] = self._constant(sides, inputs[place].dtype)
                new = graph.new_like(node, inputs)
            new.after, new.device = self._waits(node), node.device
            made.append(self._add(new, number))
            if new.outputs[0].value.shape != shape:
                raise ValueError(f"A micro-batch of {node.name} has an unexpected shape")
        self.copier.stand_ins[node] = made
        if rule.is_summed:
            self.copier.ports[node.outputs[0]] = self._sum(node, [one.outputs[0] for one in made])
        else:
            self.parts.update(zip(node.outputs, map(list, zip(*(one.outputs for one in made)))))

    def _sum(self, node: Node, terms: list[Port]) -> Port:
        def combine(op: str, first: Port, second: Port, number: int) -> Port:
            new = new_node(op, f"{node.name}/{op}", [first, second], T=first.dtype)
            new.device = node.device
            return self._add(new, number).outputs[0]

        total = None
        for number, (term, (start, stop)) in enumerate(zip(terms, self.bounds)):
            if node.op == "Mean":
                share = self._constant((stop - start) / self.rows, term.dtype)
                term = combine("Mul", term, share, number)
            total = combine("AddV2", total, term, number) if total else term
            assert total.node
            self.sums.add(total.node)
        assert total
        assert total.node
        self.joins.add(total.node)
        return total

    def _parts(self, port: Port) -> list[Port]:
        """Those of a whole tensor share its buffer."""
        if port not in self.parts:
            whole, shape = self.copier.ports[port], port.value.shape
            self.parts[port] = []
            for number, (start, stop) in enumerate(self.bounds):
                begin = np.array(self._scaled(port, start))
                begin[np.arange(len(shape)) != row_axis(shape)] = 0
                inputs = [whole, *map(self._constant, (begin, self._scaled(port, stop - start)))]
                new = new_node("Slice", "micro_batch", inputs, T=port.dtype, Index=tf.int32)
                new.device = port.node.device if port.node else ""
                [part] = self._add(new, number).outputs
                if row_axis(shape) == 0:
                    part.size, part.view_of, new.seconds = 0, 0, 0.0
                self.parts[port].append(part)
        return self.parts[port]

    def _whole(self, port: Port) -> Port:
        if port not in self.copier.ports:
            assert port.node
            inputs = [*self.parts[port], self._constant(self._axis(port))]
            name, count = f"{port.node.name}/joined", len(self.bounds)
            new = new_node("ConcatV2", name, inputs, N=count, T=port.dtype, Tidx=tf.int32)
            new.device = port.node.device
            self.joins.add(self._add(new, count))
            self.copier.ports[port] = new.outputs[0]
        return self.copier.ports[port]

    def _scaled(self, port: Port, rows: int) -> Shape:
        axis, shape = self._axis(port), port.value.shape
        return tuple(
            side // self.rows * rows if n == axis else side for n, side in enumerate(shape)
        )

    def _constant(self, value: Any, dtype: Any = tf.int32) -> Port:
        array = np.asarray(value, dtype.as_numpy_dtype)
        if (key := (dtype, array.shape, array.tobytes())) not in self.constants:
            new = new_node("Const", "constant", [], value=tf.make_tensor_proto(array), dtype=dtype)
            self.constants[key] = self._add(new, _WHOLE).outputs[0]
        return self.constants[key]

    def _add(self, node: Node, number: int) -> Node:
        infer_node(node, self.rates)
        self.copier.nodes.append(node)
        node.micro_batch = number
        return node

    def _one_after_another(self, function: Function) -> Function:
        """Each micro-batch goes as far as it can without the others: to the end of a phase.

        Sums and updates are in the first phase that allows them, and the rest in the last.
        """
        phases: dict[Node, int] = {}
        for node in function.nodes:
            after = (phases[one] + (one in self.joins) for one in node.predecessors)
            phases[node] = max(after, default=0)
        needed_by: dict[Node, int] = {}
        for node in reversed(function.nodes):
            if not (node in self.sums or node in self.joins or graph.written_by(node)):
                phases[node] = needed_by.get(node, phases[node])
            for one in node.predecessors:
                needed_by[one] = min(needed_by.get(one, phases[node]), phases[node])
        order = sorted(function.nodes, key=lambda n: (phases[n], n.micro_batch))
        return replace(function, nodes=graph.in_order(order))

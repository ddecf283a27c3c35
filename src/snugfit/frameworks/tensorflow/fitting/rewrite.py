"""One traced function at one set of shapes, and what each set of options makes of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting import graph, memory, order, private, variables
from snugfit.frameworks.tensorflow.fitting.block_loop import LOOP_NAME
from snugfit.frameworks.tensorflow.fitting.blocks import in_blocks, is_fused_update
from snugfit.frameworks.tensorflow.fitting.checkpointing import UNLIMITED, checkpointed
from snugfit.frameworks.tensorflow.fitting.draws import Generators
from snugfit.frameworks.tensorflow.fitting.folding import without_folding
from snugfit.frameworks.tensorflow.fitting.graph import Function, Node, Port, written_by
from snugfit.frameworks.tensorflow.fitting.micro_batches import in_micro_batches, with_barriers
from snugfit.frameworks.tensorflow.fitting.remedies import Options
from snugfit.frameworks.tensorflow.fitting.shapes import Rates, infer
from snugfit.frameworks.tensorflow.values import Value
from snugfit.records.errors import SnugfitError
from snugfit.sizing.schedule import Host

_TAKES_A_BATCH = re.compile("IteratorGetNext(AsOptional|Sync)?|MultiDeviceIteratorGetNextFromShard")
_WORTH_OFFLOADING = 1 << 16  # Bytes.


class CannotRewrite(SnugfitError):
    pass


class TracedFunction:
    """A concrete function. If it takes its own batch from an iterator, that part runs first."""

    def __init__(self, concrete: Any) -> None:
        self.definition, self._kept = concrete.function_def, []  # type: ignore[var-annotated]
        self.name, self.pack = concrete.graph.name, concrete.function_type.pack_output
        self.inputs = [placeholder.shape for placeholder in concrete.inputs]
        self.variables = {  # By the identity of their handles.
            id(one.handle): one
            for variable in concrete.graph.variables
            for one in getattr(variable, "values", [variable])
        }
        self._unused: Function | None = graph.read(self.definition)
        self.trains = self._unused.trains
        self.generators = Generators()
        self._reader = self._rest = None
        self.uses_weights = any(variable.trainable for variable in concrete.graph.variables)
        if (self.trains or self.uses_weights) and (reading := _reading(self._unused)):
            first, rest = graph.split(self._unused, reading)
            self._reader, self._rest = (graph.write(one, self._kept) for one in (first, rest))
            self.definition, self._unused = private.function_def(self._rest.name), None

    def read(self) -> Function:
        function, self._unused = self._unused or graph.read(self.definition), None
        return function

    def with_batch(self, arguments: list[Any]) -> list[Any]:
        return arguments + self._reader(arguments) if self._reader else arguments

    def call_unchanged(self, concrete: Any, arguments: list[Any]) -> Any:
        return (
            self.pack(self._rest(arguments))
            if self._rest
            else private.call_unchanged(concrete, arguments)
        )


def traced(concrete: Any) -> TracedFunction:
    if "_snugfit_traced" not in vars(concrete):
        concrete._snugfit_traced = TracedFunction(concrete)
    return concrete._snugfit_traced  # type: ignore[no-any-return]


def _reading(function: Function) -> set[Node]:
    """The nodes that fetch the batch, with all that they need."""
    found: set[Node] = set()
    for node in function.nodes:
        inner = node.inner() if node.op not in (*graph.LOOPS, "ReduceDataset") else ()
        unwraps = any(port.node in found and port.dtype == tf.variant for port in node.inputs)
        if unwraps or any(_TAKES_A_BATCH.fullmatch(one.op) for one in (node, *inner)):
            found.add(node)
    found = graph.ancestors(found, lambda node: node.predecessors)
    return set() if Function([], list(found), []).trains else found


def data_shapes(arguments: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(one.shape) for one in arguments if one.dtype != tf.resource)


def _describe(port: Port, argument: Any, place: int) -> None:
    """A variable is known by its place among the arguments."""
    if argument.dtype != tf.resource:
        shape = tuple(argument.shape)
        is_count = argument.dtype.is_integer and not shape
        port.value = Value(0, shape, argument.dtype, known=argument.numpy() if is_count else None)
        port.is_certain = not is_count
    elif spec := private.variable_spec(argument):
        shape = tuple(side.value or 1 for side in spec[0].dims or ())
        port.value = Value(0, shape, spec[1], variable=place)
        port.is_certain = spec[0].is_fully_defined()
    else:
        port.value, port.is_certain = Value(0, (), tf.resource), False


class Stages(NamedTuple):
    """Functions to run in turn. Each takes the step's arguments and the results of the last."""

    functions: list[Function]
    on_host: frozenset[int] = frozenset()
    blocked: frozenset[int] = frozenset()
    slowdown: float = 0.0
    is_leanest: bool = False


class Rewriter:
    def __init__(
        self,
        step: TracedFunction,
        arguments: Sequence[Any],
        rates: Rates,
        planned: Sequence[Value] = (),
    ) -> None:
        """A batch's shape is taken from `planned`, where the function is open to that shape."""
        self.rates, self.shapes, self._generators = rates, data_shapes(arguments), step.generators
        self.variables = {
            place: variable
            for place, argument in enumerate(arguments)
            if (variable := step.variables.get(id(argument))) is not None
        }
        self.devices = [argument.device for argument in arguments]
        self.already_on_host = frozenset(
            n for n, one in enumerate(arguments) if variables.stays_on_host(one)
        )
        function = _flattened(step.read(), bool(rates.link_bytes_per_second))
        for place, (port, argument) in enumerate(zip(function.arguments, arguments)):
            _describe(port, argument, place)
        for port, spec, value in zip(function.arguments, step.inputs, planned):
            if port.dtype != tf.resource and spec.is_compatible_with(value.shape):
                port.value = value
        self.values = [port.value for port in function.arguments]
        infer(function, rates)
        self.function = order.with_peers_first(order.without_needless_holds(function))
        self._structures: dict[Any, tuple[Function, set[int]]] = {}
        self._stages: dict[Options, Stages] = {}

    @cached_property
    def seconds(self) -> float:
        """The stock step's modelled time."""
        return sum(node.seconds for node in self.function.nodes)

    @cached_property
    def written(self) -> set[int]:
        return {port.value.variable for node in self.function.nodes for port in written_by(node)}  # type: ignore[misc]

    @cached_property
    def optimizer_state(self) -> list[int]:
        """What the step updates but does not train, largest first."""
        found = [
            place
            for place, variable in self.variables.items()
            if place in self.written
            and not variable.trainable
            and self.values[place].size >= _WORTH_OFFLOADING
        ]
        return sorted(found, key=lambda place: -self.values[place].size)

    @cached_property
    def cards(self) -> list[str]:
        return sorted({node.device for node in self.function.nodes if "GPU" in node.device})

    def stages(self, options: Options) -> Stages:
        options = replace(options, offloads_idle=False, is_ordered=options.rewrites)
        if options not in self._stages:
            self._stages[options] = self._rewrite(options)
        return self._stages[options]

    def _on_host(self, share: float) -> frozenset[int]:
        chosen, left = (
            set(self.already_on_host),
            share * sum(self.values[n].size for n in self.optimizer_state),
        )
        for place in self.optimizer_state:
            if left > 0:
                chosen.add(place)
                left -= self.values[place].size
        return frozenset(chosen)

    def _restructured(
        self, smallest: int, on_host: frozenset[int], count: int
    ) -> tuple[Function, set[int]]:
        """With blocked updates and `count` micro-batches, and the variables that are in blocks."""
        if (key := (smallest, on_host, count)) not in self._structures:
            if count:
                function, blocked = self._restructured(smallest, on_host, 0)
                self._structures[key] = in_micro_batches(function, count, self.rates), blocked
            else:
                function, blocked = in_blocks(self.function, smallest, on_host)
                self._structures[key] = memory.count_copied_reads(function, on_host), blocked
        return self._structures[key]

    def _rewrite(self, options: Options) -> Stages:
        on_host = self._on_host(options.state_on_host)
        function, blocked = self._restructured(
            options.blocked_from or UNLIMITED, on_host, options.micro_batches
        )
        stages = Stages([function], on_host, frozenset(blocked))
        if any(is_fused_update(node) and _uses(node, on_host) for node in function.walk()):
            raise CannotRewrite("This optimizer's update needs its state on the card")
        if not options.rewrites and not on_host:
            return stages
        function = replace(function, is_compiled=function.is_compiled and not options.without_xla)
        if options.micro_batches and not function.is_compiled:
            function = self._generators.shared_by(function)
        functions = _apart_from_xla(function, on_host) if function.is_compiled else [function]
        for number, one in enumerate(functions):
            if not one.is_compiled:
                one = graph.with_lowered_branches(one) if on_host else one
                functions[number] = order.with_early_updates(without_folding(one, self.rates))
        link = None if function.is_compiled else self.rates.link_bytes_per_second
        budget = UNLIMITED if options.temporaries is None else options.temporaries
        for card in self.cards or [""]:
            others = {*self.cards, ""} - {card, *([""] if card in (*self.cards, "")[:1] else [])}
            host = Host(link) if link else None
            found = checkpointed(functions[0], budget, host, others)
            functions[0] = found.function
        if options.micro_batches and function.is_compiled:
            functions[0] = with_barriers(functions[0])
        functions[1:] = [checkpointed(one, UNLIMITED).function for one in functions[1:]]
        return stages._replace(
            functions=functions, slowdown=found.schedule.slowdown - 1, is_leanest=found.is_leanest
        )


def _flattened(function: Function, on_gpu: bool) -> Function:
    """If the training step is the one nested function that XLA compiles, it compiles the whole."""
    calls = [node.bodies["f"] for node in function.walk() if node.op in graph.CALLS]
    compiled = [body for body in calls if body.is_compiled and body.trains]
    loops = any(
        node.op in graph.LOOPS and any(b.trains for b in node.bodies.values())
        for node in function.nodes
    )
    is_top = any(node.bodies.get("f") in compiled for node in function.nodes)
    is_compiled = function.is_compiled or (len(compiled) == 1 and is_top and not loops)

    def is_wanted(body: Function) -> bool:
        is_own_program = body.is_compiled and not is_compiled and (body.trains or body.draws)
        return not is_own_program and not (on_gpu and private.has_alternatives(body.origin))

    flat = graph.without_dead_nodes(graph.untied(graph.inlined(function, is_wanted)))
    return replace(flat, is_compiled=is_compiled)


def _uses(node: Node, places: frozenset[int]) -> bool:
    return any(port.value.variable in places for port in node.inputs)


def _apart_from_xla(function: Function, on_host: frozenset[int]) -> list[Function]:
    """XLA can neither reach the host nor update rows in place, so those nodes run after it."""
    late: set[Node] = set()
    for node in function.nodes:
        has_blocks = any(one.name == LOOP_NAME for one in (node, *node.inner()))
        if has_blocks or _uses(node, on_host) or not late.isdisjoint(node.predecessors):
            late.add(node)
    if not late:
        return [function]
    if Function([], list(late), []).draws:
        raise CannotRewrite("The step draws random numbers after an update, within XLA")
    first, second = graph.split(function, set(function.nodes) - late)
    return [first, replace(second, is_compiled=False)]


class Program:
    """Rewritten functions, registered with the runtime."""

    def __init__(self, functions: list[Function]) -> None:
        self._kept: list[Any] = []
        self._stages = []
        for function in functions:
            used = {port for node in function.nodes for port in node.inputs} | set(function.results)
            places = [place for place, port in enumerate(function.arguments) if port in used]
            trimmed = replace(function, arguments=[function.arguments[place] for place in places])
            self._stages.append((graph.write(trimmed, self._kept), places))

    def __call__(self, arguments: list[Any]) -> list[Any]:
        results: list[Any] = []
        with private.keeping_layout():
            for run, places in self._stages:
                given = arguments + results
                results = run([given[place] for place in places])
        return results

    def compiled_hlo(self, arguments: list[Any], device: str) -> bytes:
        run, places = self._stages[0]
        return private.optimized_hlo(run.name, [arguments[place] for place in places], device)

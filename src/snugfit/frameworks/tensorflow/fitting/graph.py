"""A traced function as plain nodes, which can be copied, rearranged and written back."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from snugfit.frameworks.tensorflow.fitting import private
from snugfit.frameworks.tensorflow.values import Value

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf")
VARIABLE_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_BODIES = {
    **dict.fromkeys(CALLS, ("f",)),
    **dict.fromkeys(LOOPS, ("cond", "body")),
    **dict.fromkeys(BRANCHES, ("then_branch", "else_branch")),
    "ReduceDataset": ("f",),
}
_COLLECTIVES = re.compile("Collective(Reduce|Gather|Bcast|AllToAll)|Nccl")
_DRAWS = re.compile("Random|TruncatedNormal|Multinomial|CudnnRNN")


@dataclass(eq=False)
class Port:
    """A tensor: an output of a node, or an argument of the function."""

    node: Node | None
    label: str  # Within its node, such as "output:0".
    dtype: Any
    # The rest is filled in by `shapes.infer`.
    value: Value = field(default_factory=lambda: Value(0, (), tf.variant))
    size: int = 0  # The bytes that are allocated for it.
    view_of: int | None = None  # The input whose buffer it shares.
    reuses: tuple[int, ...] = ()  # Inputs that it overwrites, if nothing else needs them.
    is_certain: bool = True  # Whether `value` follows from the arguments' shapes alone.


@dataclass(eq=False)
class Node:
    op: str
    name: str
    attr: dict[str, Any]
    inputs: list[Port]
    after: list[Node]  # Control dependencies.
    device: str = ""
    bodies: dict[str, Function] = field(default_factory=dict)  # By the attribute that names each.
    outputs: list[Port] = field(default_factory=list)
    workspace: int = 0
    seconds: float = 0.0
    micro_batch: int = -1  # The number of the one that it works on, if the batch is split.
    owned: Any = None  # A function that the node calls, which lives only while it is referred to.

    @property
    def is_stateful(self) -> bool:
        if self.op in (*CALLS, *LOOPS, *BRANCHES) and self.bodies:
            return any(node.is_stateful for node in self.inner())
        return bool(private.op_def(self.op).is_stateful)

    @property
    def is_collective(self) -> bool:
        """It ends only once its peers on the other devices have started."""
        return any(_COLLECTIVES.match(node.op) for node in (self, *self.inner()))

    @property
    def predecessors(self) -> list[Node]:
        return [port.node for port in self.inputs if port.node] + self.after

    def inner(self) -> Iterator[Node]:
        for body in self.bodies.values():
            yield from body.walk()

    def copy(self, inputs: list[Port], after: list[Node]) -> Node:
        twin = Node(**{**vars(self), "inputs": inputs, "after": after})
        twin.outputs = [Port(**{**vars(port), "node": twin}) for port in self.outputs]
        return twin


@dataclass(eq=False)
class Function:
    arguments: list[Port]
    nodes: list[Node]  # Each comes after all that it depends on.
    results: list[Port]
    is_compiled: bool = False  # By XLA.
    origin: Any = None  # The FunctionDef that it was read from, while it is unchanged.

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            yield from node.inner()

    @property
    def trains(self) -> bool:
        """`GradientTape` and `tf.gradients` both name what they add."""
        return any("gradient_tape/" in n.name or "gradients/" in n.name for n in self.walk())

    @property
    def weight_shapes(self) -> set[tuple[int, ...]]:
        return {port.value.shape for port in self.arguments if port.value.variable is not None}

    @property
    def draws(self) -> bool:
        return any(_DRAWS.search(node.op) for node in self.walk())


class Copier:
    """Builds a changed function, node by node, beside the original."""

    def __init__(self, source: Function) -> None:
        self.source = source
        self.nodes: list[Node] = []
        self.ports: dict[Port, Port] = {port: port for port in source.arguments}
        self.stand_ins: dict[Node, list[Node]] = {}  # What to wait for in place of each node.

    def waits(self, nodes: Iterable[Node]) -> list[Node]:
        return list(dict.fromkeys(one for node in nodes for one in self.stand_ins.get(node, ())))

    def copy(self, node: Node, inputs: list[Port] | None = None) -> Node:
        inputs = [self.ports[port] for port in node.inputs] if inputs is None else inputs
        return self.put(node.copy(inputs, self.waits(node.after)), instead_of=node)

    def put(self, new: Node, instead_of: Node) -> Node:
        self.nodes.append(new)
        self.ports.update(zip(instead_of.outputs, new.outputs))
        self.stand_ins[instead_of] = [new]
        return new

    def skip(self, node: Node) -> None:
        """What waited for it then waits for whatever it waited for."""
        self.stand_ins[node] = self.waits(node.predecessors)

    def finish(self, results: list[Port] | None = None) -> Function:
        results = [self.ports[port] for port in self.source.results] if results is None else results
        return replace(self.source, nodes=self.nodes, results=results, origin=None)


def new_node(op: str, name: str, inputs: list[Port], **attributes: Any) -> Node:
    attr = {key: private.attribute(op, key, value) for key, value in attributes.items()}
    return _with_outputs(Node(op, name, attr, inputs, []))


def barrier(ports: list[Port]) -> Node:
    """XLA ignores control edges. It gives these tensors back only once all of them are made."""
    node = new_node("XlaOptimizationBarrier", "barrier", ports, T=[port.dtype for port in ports])
    for number, (source, port) in enumerate(zip(ports, node.outputs)):
        port.value, port.view_of = source.value, number
    return node


def new_like(node: Node, inputs: list[Port]) -> Node:
    """The same operation, for inputs of other shapes."""
    attr = {key: value for key, value in node.attr.items() if key != "_output_shapes"}
    return _with_outputs(Node(node.op, node.name, attr, inputs, []))


def _with_outputs(node: Node) -> Node:
    for output in private.op_def(node.op).output_arg:
        if output.type_list_attr:
            types = list(node.attr[output.type_list_attr].list.type)
        else:
            count = node.attr[output.number_attr].i if output.number_attr else 1
            types = [output.type or node.attr[output.type_attr].type] * count
        node.outputs += [
            Port(node, f"{output.name}:{number}", tf.as_dtype(dtype))
            for number, dtype in enumerate(types)
        ]
    return node


def read(definition: Any) -> Function:
    """From a FunctionDef."""
    ports = {a.name: Port(None, "", tf.as_dtype(a.type)) for a in definition.signature.input_arg}
    arguments, nodes = list(ports.values()), {}
    for proto in definition.node_def:
        attr = {key: value for key, value in proto.attr.items() if key != "_class"}
        node = nodes[proto.name] = _with_outputs(Node(proto.op, proto.name, attr, [], []))
        node.device = proto.device
        for key in _BODIES.get(node.op, ()):
            node.bodies[key] = read(private.function_def(attr[key].func.name))
        ports.update((f"{node.name}:{port.label}", port) for port in node.outputs)
    for proto in definition.node_def:
        nodes[proto.name].inputs = [ports[name] for name in proto.input if name[0] != "^"]
        nodes[proto.name].after = [
            nodes[name[1:]] for name in proto.input if name[1:] in nodes and name[0] == "^"
        ]
    results = [ports[definition.ret[output.name]] for output in definition.signature.output_arg]
    order = in_order(nodes.values())
    return Function(arguments, order, results, private.is_compiled(definition), definition)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """As they are given, except that each comes after all that it depends on."""
    placed: dict[Node, None] = {}
    for node in nodes:
        waiting = [node]
        while waiting:
            missing = [one for one in waiting[-1].predecessors if one not in placed]
            if missing:
                waiting += reversed(missing)
            else:
                placed[waiting.pop()] = None
    return list(placed)


def write(function: Function, registered: list[Any]) -> Any:
    """Registers it with TensorFlow. It can be called while `registered` is kept."""
    definition = private.new_function_def(function.is_compiled)
    references = {port: f"argument{number}" for number, port in enumerate(function.arguments)}
    for port, name in references.items():
        definition.signature.input_arg.add(name=name, type=port.dtype.as_datatype_enum)
    names: dict[Node, str] = {}
    for number, node in enumerate(function.nodes):
        name = names[node] = f"{node.name}_{number}n"
        inputs = [references[port] for port in node.inputs] + [f"^{names[n]}" for n in node.after]
        proto = definition.node_def.add(name=name, op=node.op, input=inputs, device=node.device)
        for key, value in node.attr.items():
            proto.attr[key].CopyFrom(value)
        for key, body in node.bodies.items():
            if body.origin is None:
                proto.attr[key].func.name = write(body, registered).name
        registered.append(node.owned)
        references.update((port, f"{name}:{port.label}") for port in node.outputs)
        if node.is_stateful:
            definition.signature.is_stateful = True
            definition.signature.control_output.append(f"effect{number}")
            definition.control_ret[f"effect{number}"] = name
    for number, port in enumerate(function.results):
        definition.signature.output_arg.add(
            name=f"result{number}", type=port.dtype.as_datatype_enum
        )
        definition.ret[f"result{number}"] = references[port]
    registered.append(private.Registered(definition))
    return registered[-1]


def written_by(node: Node) -> list[Port]:
    """The variables that it may change."""
    if node.op in VARIABLE_READS or node.op == "Identity" or not node.is_stateful:
        return []
    handles = [port for port in node.inputs if port.value.variable is not None]
    if node.bodies:
        keys = {port.value.variable for inner in node.inner() for port in written_by(inner)}
        return [port for port in handles if port.value.variable in keys]
    return handles


def ancestors(nodes: Iterable[Node], edges: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """These, and all that `edges` leads to from them."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        for other in edges(waiting.pop()):
            if other not in found:
                found.add(other)
                waiting.append(other)
    return found


def split(function: Function, early: Collection[Node]) -> tuple[Function, Function]:
    """Two functions to run in turn. The second takes the first's results as further arguments.

    `early` must hold all that its nodes depend on.
    """
    late = [node for node in function.nodes if node not in early]
    used = [port for node in late for port in node.inputs] + function.results
    crossing = list(dict.fromkeys(port for port in used if port.node in early))
    first = replace(function, nodes=[n for n in function.nodes if n in early], results=crossing)
    handed_on = [Port(None, "", port.dtype, port.value, port.size) for port in crossing]
    copier = Copier(replace(function, arguments=function.arguments + handed_on))
    copier.ports.update(zip(crossing, handed_on))
    for node in late:
        copier.copy(node)
    return replace(first, origin=None), copier.finish()


def without_dead_nodes(function: Function) -> Function:
    """Leaves out whatever gives no result and has no effect, as the runtime would."""
    roots = [port.node for port in function.results if port.node]
    roots += [n for n in function.nodes if n.op not in VARIABLE_READS and n.is_stateful]
    live = ancestors(roots, lambda node: (port.node for port in node.inputs if port.node))
    copier = Copier(function)
    for node in function.nodes:
        (copier.copy if node in live else copier.skip)(node)
    return copier.finish()


def untied(function: Function) -> Function:
    """Keras passes all gradients through one IdentityN, which would keep them all at once."""
    copier = Copier(function)
    for node in function.nodes:
        if node.op == "IdentityN" and not node.after:
            copier.skip(node)
            copier.ports.update(zip(node.outputs, (copier.ports[port] for port in node.inputs)))
        else:
            copier.copy(node)
    return copier.finish()


def inlined(function: Function, is_wanted: Callable[[Function], bool]) -> Function:
    """With the nodes of the nested functions that `is_wanted` accepts in place of their calls."""
    copier = Copier(function)

    def expand(nodes: list[Node], prefix: str, device: str, waits: list[Node]) -> None:
        for node in nodes:
            body = node.bodies["f"] if node.op in CALLS else None
            if body and is_wanted(body):
                copier.ports.update(zip(body.arguments, (copier.ports[p] for p in node.inputs)))
                first, before = len(copier.nodes), waits + copier.waits(node.after)
                expand(body.nodes, f"{prefix}{node.name}/", node.device or device, before)
                copier.ports.update(zip(node.outputs, (copier.ports[p] for p in body.results)))
                copier.stand_ins[node] = [
                    n for n in copier.nodes[first:] if n.is_stateful
                ] or before
                continue
            new = copier.copy(node)
            new.name, new.device = prefix + node.name, node.device or device
            if waits and new.is_stateful:
                new.after = list(dict.fromkeys(new.after + waits))
            if node.op in (*LOOPS, *BRANCHES):
                new.bodies = {key: _flat(body, is_wanted) for key, body in node.bodies.items()}

    expand(function.nodes, "", "", [])
    return copier.finish()


def _flat(body: Function, is_wanted: Callable[[Function], bool]) -> Function:
    return inlined(body, is_wanted) if any(node.op in CALLS for node in body.walk()) else body


def with_lowered_branches(function: Function) -> Function:
    """A branch that was traced for XLA runs on one device, unless it is marked as others are."""
    copier = Copier(function)
    for node in function.nodes:
        new = copier.copy(node)
        if node.op in BRANCHES:
            new.attr = {**node.attr, "_lower_using_switch_merge": tf.compat.v1.AttrValue(b=True)}
            new.bodies = {key: with_lowered_branches(body) for key, body in node.bodies.items()}
    return copier.finish()


def consumers(function: Function) -> Mapping[Port, list[Node | None]]:
    """None stands for the function's caller."""
    found: dict[Port, list[Node | None]] = {}
    for node in function.nodes:
        for port in node.inputs:
            found.setdefault(port, []).append(node)
    for port in function.results:
        found.setdefault(port, []).append(None)
    return found

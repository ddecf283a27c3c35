"""Turns each firing of a node into an Operation on buffers."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from snugfit.frameworks.tensorflow import kernels, lists
from snugfit.frameworks.tensorflow.dataflow import BARRIER, RETURN, Operation, Output
from snugfit.frameworks.tensorflow.values import Inference, Result, Shape, Value, is_knowable
from snugfit.records.heap import Kind, Owner
from snugfit.sizing.batch import Batching
from snugfit.sizing.stages import Tensor

_PASSES_ON = kernels.VIEWS - {"Reshape", "Squeeze", "ExpandDims", "Bitcast"}
_PASSES_ON |= {"_Retval", "IdentityN", *kernels.CONTROL_FLOW}
_PASSES_ON |= {"Assign", "AssignAdd", "DestroyTemporaryVariable"}  # A sum made in one buffer.


@dataclass
class Interpreter:
    arguments: list[tuple[Shape, Any, Hashable]]  # A variable has a key.
    traced_shapes: dict[str, Any]  # By node, before optimising. They know what a script asserts.
    layers: dict[str, str]  # By scope.
    optimizer: str | None
    batching: Batching
    on_gpu: bool
    other_cards: Collection[str] = ()  # What runs on these takes nothing from ours.
    operations: list[Operation] = field(default_factory=list)
    given: dict[int, Tensor] = field(default_factory=dict)
    unknowns: dict[str, None] = field(default_factory=dict)
    value_count: int = 0

    def __post_init__(self) -> None:
        self._inference = Inference()
        self._facts: dict[int, tuple[Hashable, str, Kind]] = {}  # By node.
        self._constants: dict[int, Value] = {}
        self._weight_shapes = {shape for shape, _, key in self.arguments if key is not None}
        self._copied_on_read: set[Hashable] = set()

    def fire(
        self, number: int, node: Any, inputs: list[Value], after: list[int]
    ) -> tuple[int, list[Value]]:
        op = node.op
        operation = Operation(
            [v.number for v in inputs],
            after,
            fed_by=len(inputs),
            node=number,
            is_cheap=op in kernels.CHEAP,
        )
        self.operations.append(operation)
        if number not in self._facts:
            self._facts[number] = self._facts_of(node)
        attributes, layer, kind = self._facts[number]
        firing = Firing(
            self, operation, layer or next((v.layer for v in inputs if v.layer), ""), kind
        )
        if op in _PASSES_ON:
            outputs = [
                firing.view(value) for value in (inputs if op == "IdentityN" else inputs[:1])
            ]
            if op == "Merge":
                outputs.append(self.value((), tf.int32))
            elif op == "Enter":
                lists.own_copy(outputs[0])
        elif op in ("Const", "_Arg"):
            outputs = [self._constants.get(number) or self._leaf(number, node, firing)]
        elif op in lists.RULES:
            outputs = lists.RULES[op](firing, node, inputs)
        elif op == "AddN" and inputs[0].elements:
            outputs = lists.add(firing, inputs)
        elif op == "ZerosLike" and inputs[0].elements:
            outputs = lists.zeros_like(firing, inputs[0])
        elif inputs and inputs[0].variable is not None and op != "VariableShape":
            outputs = self._on_variable(firing, node, attributes, inputs)
        else:
            outputs = self._compute(firing, node, attributes, inputs)
        if self.other_cards and node.device in self.other_cards:
            operation.outputs, operation.scratch, operation.reads = [], (), None
        return len(self.operations) - 1, outputs

    def barrier(self, after: list[int]) -> int:
        self.operations.append(Operation(after=after, node=BARRIER))
        return len(self.operations) - 1

    def hand_back(self, results: dict[int, Value]) -> None:
        """The caller gets them together, so each is held until the last firing that gives one."""
        held = [value.number for value in results.values()]
        self.operations.append(Operation(held, list(results), node=RETURN, is_cheap=True))

    def keep(self, firing: int, values: list[Value]) -> None:
        """Holds values, and what their lists hold, until a loop has ended."""
        for value in values:
            self.operations[firing].inputs += [v.number for v in (value, *lists.contents(value))]

    def note_unknown(self, what: str, where: str) -> None:
        named = (self.layers[part] for part in reversed(where.split("/")) if part in self.layers)
        is_update = self.optimizer and f"{self.optimizer}/" in where
        layer = next(named, "the optimizer" if is_update else where)
        self.unknowns[f"{what} in {layer}"] = None

    def value(self, shape: Shape, dtype: Any, layer: str = "", known: Any = None) -> Value:
        self.value_count += 1
        return Value(self.value_count - 1, shape, dtype, layer, known)

    def tensor(self, shape: Shape, dtype: Any, layer: str, kind: Kind) -> Tensor:
        if kind is Kind.GRADIENTS and shape not in self._weight_shapes:
            kind = Kind.ACTIVATIONS
        size = Value(0, shape, dtype).size
        return self.batching.tensor(size, Owner(kind, layer, shape, dtype.name))

    def _facts_of(self, node: Any) -> tuple[Hashable, str, Kind]:
        scopes = node.name.split("/")
        layer = next((self.layers[scope] for scope in reversed(scopes) if scope in self.layers), "")
        kind = Kind.ACTIVATIONS
        if self.optimizer and any(scope.startswith(self.optimizer) for scope in scopes[:3]):
            kind = Kind.OPTIMIZER
        elif "gradient" in node.name or node.op == "AddN":
            kind = Kind.GRADIENTS
        if node.op in _PASSES_ON or node.op == "Const":
            return None, layer, kind
        public = sorted(name for name in node.attr if not name.startswith("_"))
        return tuple(node.attr[name].SerializeToString() for name in public), layer, kind

    def _leaf(self, number: int, node: Any, firing: "Firing") -> Value:
        if node.op == "_Arg":
            shape, dtype, key = self.arguments[node.attr["index"].i]
            value = self.value(shape, dtype, "" if key is not None else "input")
            value.variable = key
        else:
            proto = node.attr["value"].tensor
            shape, dtype = tuple(d.size for d in proto.tensor_shape.dim), tf.as_dtype(proto.dtype)
            known = tf.make_ndarray(proto) if is_knowable(shape, dtype) else None
            value = self.value(shape, dtype, firing.layer, known)
        if value.variable is None and value.size >= 1024:
            self.given[value.number] = self.tensor(shape, dtype, value.layer, Kind.ACTIVATIONS)
        self._constants[number] = value
        return value

    def _on_variable(
        self, firing: "Firing", node: Any, attributes: Hashable, inputs: list[Value]
    ) -> list[Value]:
        handle, operation = inputs[0], firing.operation
        if node.op == "ReadVariableOp":
            if handle.variable in self._copied_on_read:
                return [firing.new(handle.shape, handle.dtype)]
            operation.reads = handle.variable
            return [firing.view(handle, handle.shape)]
        if node.op == "DisableCopyOnRead":
            self._copied_on_read.discard(handle.variable)
            return []
        if node.op == "AssignVariableOp":
            if handle.variable not in self._copied_on_read:
                operation.assigns = handle.variable
            return []
        if node.op.startswith(("ResourceGather", "ResourceScatter")):
            self._copied_on_read.add(handle.variable)  # From then on TensorFlow never shares it.
        if kernels.UPDATES.fullmatch(node.op):
            operation.updates, operation.work = handle.variable, inputs[-1].size
            return []
        return self._compute(firing, node, attributes, inputs)

    def _compute(
        self, firing: "Firing", node: Any, attributes: Hashable, inputs: list[Value]
    ) -> list[Value]:
        op, outputs = node.op, []
        if kernels.OPAQUE.fullmatch(op):
            self.note_unknown(f"the operation {op}", node.name)
        for port, (shape, dtype, known) in enumerate(self._results(node, attributes, inputs)):
            if shape is None or None in shape:
                shape = self._bound(node, port, shape, inputs)
            value = self._place(firing, node, port, shape, dtype, inputs)
            value.known = known
            outputs.append(value)
        if outputs:
            sizes = kernels.scratch(node, inputs, outputs[0].shape, self.on_gpu)
            firing.operation.scratch = tuple(
                self.tensor(*size, firing.layer, Kind.WORKSPACE) for size in sizes
            )
            if not self.on_gpu and (size := kernels.volume_patches(node, inputs, outputs[0].shape)):
                owner = Owner(Kind.WORKSPACE, firing.layer)
                firing.operation.scratch = (self.batching.uneven_tensor(size, owner),)
            heavy = 20 if "Conv" in op or "MatMul" in op or op == "Einsum" else 1
            firing.operation.work = heavy * max(value.size for value in (*inputs, *outputs))
        return outputs

    def _results(self, node: Any, attributes: Hashable, inputs: list[Value]) -> list[Result]:
        try:
            return self._inference.results(node, attributes, inputs)
        except (ValueError, tf.errors.OpError):
            if node.name not in self.traced_shapes:
                raise
            # An earlier bound was not the real shape, or the operation calls a function.
            outputs = self.traced_shapes[node.name].outputs
            return [(None, output.dtype, None) for output in outputs]

    def _place(
        self, firing: "Firing", node: Any, port: int, shape: Shape, dtype: Any, inputs: list[Value]
    ) -> Value:
        op, count = node.op, math.prod(shape)
        source = inputs[-1] if op == "Split" else inputs[0] if inputs else None
        if source and op in kernels.VIEWS:
            return firing.view(source, shape, dtype)
        if source and source.dtype == dtype and _is_a_view(node, source, shape):
            return firing.view(source, shape)
        reusable = inputs if op in kernels.IN_PLACE else []
        if "CrossEntropy" in op or op.startswith(("FusedBatch", "MaxPool")):
            reusable = reusable[:1]
        alike = [v for v in reusable if v.dtype == dtype and math.prod(v.shape) == count]
        return firing.new(shape, dtype, alike)

    def _bound(
        self, node: Any, port: int, shape: tuple[int | None, ...] | None, inputs: list[Value]
    ) -> Shape:
        """A shape that depends on data: what the trace knew of it, and else as much as went in."""
        traced = self.traced_shapes.get(node.name)
        if traced and port < len(traced.outputs) and traced.outputs[port].shape.rank is not None:
            hint = tuple(traced.outputs[port].shape)
            is_alike = shape is not None and len(shape) == len(hint)
            shape = (
                tuple(a or b for a, b in zip(shape or (), hint, strict=True)) if is_alike else hint
            )
        if node.op == "RaggedTensorToTensor" and shape and shape[0] is None:
            shape = (self.batching.traced, *shape[1:])  # As from TextVectorization.
        if shape is not None and None not in shape:
            return shape  # type: ignore[return-value]
        largest = max(inputs, key=lambda value: math.prod(value.shape), default=None)
        most = math.prod(largest.shape) if largest else 1
        if node.op != "Unique" and not node.op.startswith(("String", "Static", "Ragged", "Lookup")):
            self.note_unknown(f"the shape of {node.op}", node.name)
        if shape is None:
            return largest.shape if largest else ()
        if node.op != "Where":
            most //= math.prod(side or 1 for side in shape)
        first = shape.index(None)
        return tuple(
            max(most, 1) if axis == first else 1 if side is None else side
            for axis, side in enumerate(shape)
        )


@dataclass(slots=True)
class Firing:
    interpreter: Interpreter
    operation: Operation
    layer: str
    kind: Kind

    def new(self, shape: Shape, dtype: Any, reuses: list[Value] | None = None) -> Value:
        value = self.interpreter.value(shape, dtype, self.layer)
        if value.size:
            tensor = self.interpreter.tensor(shape, dtype, self.layer, self.kind)
            self.operation.outputs.append(
                Output(value.number, tensor, tuple(v.number for v in reuses or ()))
            )
        return value

    def view(self, source: Value, shape: Shape | None = None, dtype: Any = None) -> Value:
        """The same buffer. With no shape, the very same thing, handles and lists included."""
        value = self.interpreter.value(
            source.shape if shape is None else shape,
            dtype or source.dtype,
            source.layer or self.layer,
        )
        if shape is None:
            value.known, value.variable, value.elements = (
                source.known,
                source.variable,
                source.elements,
            )
        self.operation.outputs.append(Output(value.number, None, (source.number,)))
        return value

    def take(self, values: list[Value]) -> None:
        self.operation.inputs += [value.number for value in values]


def _is_a_view(node: Any, source: Value, shape: Shape) -> bool:
    if node.op == "Transpose":
        return sum(side > 1 for side in shape) <= 1
    if node.op in kernels.VIEWS_WHEN_WHOLE and math.prod(shape) == math.prod(source.shape):
        return True
    along_first_axis = len(shape) == len(source.shape) > 1 and shape[1:] == source.shape[1:]
    return node.op in ("Slice", "StridedSlice", "Split", "SplitV") and along_first_axis

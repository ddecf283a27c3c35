"""Which operations give the same result when they run on their inputs' rows a few at a time.

A tensor's rows lie along its first axis that is longer than 1. Each rule is about one operation and
holds whatever that axis means, so nothing here has to know which axis is the batch.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from snugfit.frameworks.tensorflow.fitting.graph import Node
from snugfit.frameworks.tensorflow.fitting.shapes import einsum_labels
from snugfit.frameworks.tensorflow.values import Shape

ELEMENTWISE = re.compile(
    "Add(V2|N)?|Sub|Mul(NoNan)?|(Real|Floor)?Div(NoNan)?|FloorMod|Pow|Maximum|Minimum|Neg|Abs|Sign"
    "|Square(dDifference)?|Cast|Identity|StopGradient|Is(Finite|Nan|Inf)|ClipByValue|SelectV2"
    "|(Not)?Equal|(Less|Greater)(Equal)?|Logical(And|Or|Not)|(Zeros|Ones)Like|X(logy|log1py|divy)"
    "|Exp(m1)?|Log(1p)?|Sin|Cos|Erfc?|Floor|Ceil|Round|Rint|Tan|A?(sin|cos|tan)h?|Sinh|Cosh|Atan2|Lgamma|Digamma"
    "|Bitwise(And|Or|Xor)|(Left|Right)Shift|Snapshot|PreventGradient"
    "|(Sqrt|Rsqrt|Reciprocal|Tanh|Sigmoid|Relu6?|LeakyRelu|Elu|Selu|Softplus|Softsign)(Grad)?"
)
RESHAPES = re.compile("Reshape|Squeeze|ExpandDims|EnsureShape")
_CONVOLUTION = "(Conv[23]D|DepthwiseConv2dNative)"


class Rule(NamedTuple):
    sliced: tuple[int, ...]  # The inputs that are split. The others are used whole.
    is_summed: bool = False  # Whether the results are added up. Otherwise they are rows too.
    shape_input: int | None = None  # The input that states the shape of the result.


def row_axis(shape: Shape) -> int | None:
    return next((axis for axis, side in enumerate(shape) if side != 1), None)


def rule_for(node: Node) -> Rule | None:
    find = next((find for pattern, find in _RULES if pattern.fullmatch(node.op)), None)
    shapes = [port.value.shape for port in node.inputs]
    return find(node, shapes, node.outputs[0].value.shape) if find else None


def moved_axis(node: Node, axis: int) -> int | None:
    """Where rows that lie along this axis of its data lie in its results. None if it is not known.

    Attention often puts the axis of queries, keys and values first, for a few operations.
    """
    if node.op == "Transpose" and (order := node.inputs[1].value.known) is not None:
        return [one % len(order) for one in order].index(axis)
    if node.op in ("AddN", "AddV2") and len({port.value.shape for port in node.inputs}) == 1:
        return axis
    on_first_axis = node.op in ("Pack", "Unpack") and node.attr["axis"].i == 0
    if node.op.startswith("StridedSlice") and node.inputs[3].value.shape == (1,):
        masks = {name for name, value in node.attr.items() if name.endswith("_mask") and value.i}
        on_first_axis = masks == {"shrink_axis_mask"}
    if on_first_axis and node.op in ("Pack", "StridedSliceGrad"):
        return axis + 1
    return axis - 1 if on_first_axis and axis else None


_Finder = Callable[[Node, "list[Shape]", Shape], "Rule | None"]


def _broadcasting(node: Node, inputs: list[Shape], result: Shape) -> Rule | None:
    """Shapes line up at their last axes."""
    if (axis := row_axis(result)) is None:
        return None
    depth = len(result) - axis
    return Rule(tuple(n for n, one in enumerate(inputs) if len(one) >= depth and one[-depth] > 1))


def _spreading(node: Node, inputs: list[Shape], result: Shape) -> Rule | None:
    axis, source = row_axis(result), inputs[node.op == "Fill"]
    if axis is None or (node.op == "Tile" and source[axis] not in (1, result[axis])):
        return None
    rule = _broadcasting(node, [source], result)
    return rule and rule._replace(shape_input=int(node.op != "Fill"))


def _by_sample(
    *sliced: int,
    is_summed: bool = False,
    shape_input: int | None = None,
    only_if: Callable[[Node], object] = lambda node: True,
) -> _Finder:
    """For an operation whose first axis is a batch. With no `sliced`, every input has it."""

    def find(node: Node, inputs: list[Shape], result: Shape) -> Rule | None:
        numbers = sliced or tuple(range(len(inputs) - (node.op == "ConcatV2")))
        results = () if is_summed else (port.value.shape for port in node.outputs)
        lengths = {shape[:1] for shape in (*(inputs[n] for n in numbers), *results)}
        is_batch = len(lengths) == 1 and lengths.isdisjoint([(), (1,)])
        return Rule(numbers, is_summed, shape_input) if is_batch and only_if(node) else None

    return find


def _reduction(node: Node, inputs: list[Shape], result: Shape) -> Rule | None:
    axes, axis = node.inputs[1].value.known, row_axis(inputs[0])
    if axes is None or axis is None:
        return None
    if axis not in {one % len(inputs[0]) for one in axes.flat}:
        return Rule((0,))
    return (
        Rule((0,), True)
        if node.op in ("Sum", "Mean") and node.outputs[0].dtype.is_floating
        else None
    )


def _product(node: Node, inputs: list[Shape], result: Shape) -> Rule | None:
    if node.op == "MatMul":
        first = "ki" if node.attr["transpose_a"].b else "ik"
        operands, out = [first, "jk" if node.attr["transpose_b"].b else "kj"], "ij"
    else:
        *operands, out = einsum_labels(node)
    label = operands[0][:1]
    sliced = tuple(n for n, labels in enumerate(operands) if label in labels)
    leads = all(one.rfind(label) <= 0 for one in (*operands, out))
    is_plain = label and leads and all(inputs[n][0] == inputs[0][0] > 1 for n in sliced)
    return Rule(sliced, label not in out) if is_plain else None


def _batched_product(node: Node, inputs: list[Shape], result: Shape) -> Rule | None:
    return _broadcasting(node, [shape[:-2] for shape in inputs], result[:-2])


def _takes_every_row(node: Node) -> bool:
    """Of a strided slice or its gradient: `x[:, ...]`, or `x[..., i]` with an axis to spare."""
    masks = {name: value.i for name, value in node.attr.items() if name.endswith("_mask")}
    strides = node.inputs[3].value.known
    whole = node.outputs[0] if node.op.endswith("Grad") else node.inputs[0]
    if strides is None or (masks["new_axis_mask"] | masks["shrink_axis_mask"]) & 1:
        return False
    if masks["ellipsis_mask"] & 1:
        return len(strides) - bin(masks["new_axis_mask"]).count("1") <= len(whole.value.shape)
    return bool(masks["begin_mask"] & masks["end_mask"] & 1 and strides[0] == 1)


def _spares_first_axis(place: int, data: int = 0) -> Callable[[Node], bool]:
    """`place` is the input that names the axis to work along."""

    def check(node: Node) -> bool:
        axis = node.inputs[place].value.known
        return axis is not None and bool(axis % len(node.inputs[data].value.shape))

    return check


def _stacks_elsewhere(node: Node) -> bool:
    rank = max(len(port.value.shape) for port in (node.inputs[0], node.outputs[0]))
    return bool(node.attr["axis"].i % rank)


def _has_columns(node: Node) -> bool:
    return len(node.inputs[0].value.shape) > 1


def _keeps_first_axis(node: Node) -> bool:
    order = node.inputs[1].value.known
    return order is not None and order[0] == 0


_FINDERS: dict[str, _Finder] = {
    ELEMENTWISE.pattern: _broadcasting,
    RESHAPES.pattern: lambda *_: Rule((0,)),
    "BroadcastTo|Tile|Fill": _spreading,
    "Sum|Mean|Max|Min|Prod|All|Any|Arg(Max|Min)": _reduction,
    "MatMul|Einsum": _product,
    "BatchMatMulV[23]": _batched_product,
    f"{_CONVOLUTION}|(Max|Avg)Pool(3D)?|LRN|DepthToSpace|SpaceToDepth|(Mirror)?Pad|PadV2"
    "|Resize(Bilinear|NearestNeighbor(Grad)?)": _by_sample(0),
    "BiasAdd|(Log)?Softmax": _by_sample(0, only_if=_has_columns),
    "Select|Bitcast|MaxPool(3D)?Grad|ResizeBilinearGrad": _by_sample(),
    "(Sparse)?SoftmaxCrossEntropyWithLogits": _by_sample(),
    "(Conv2D|DepthwiseConv2dNative)BackpropInput|Conv3DBackpropInputV2": _by_sample(
        2, shape_input=0
    ),
    f"{_CONVOLUTION}BackpropFilter(V2)?": _by_sample(0, 2, is_summed=True),
    "BiasAddGrad": _by_sample(0, is_summed=True, only_if=_has_columns),
    "AvgPool(3D)?Grad": _by_sample(1, shape_input=0),
    "Slice": _by_sample(0, shape_input=2),
    "StridedSlice": _by_sample(0, only_if=_takes_every_row),
    "StridedSliceGrad": _by_sample(4, shape_input=0, only_if=_takes_every_row),
    "Transpose": _by_sample(0, only_if=_keeps_first_axis),
    "ConcatV2": _by_sample(only_if=_spares_first_axis(-1)),
    "Split": _by_sample(1, only_if=_spares_first_axis(0, data=1)),
    "SplitV": _by_sample(0, only_if=_spares_first_axis(2)),
    "Pack|Unpack": _by_sample(only_if=_stacks_elsewhere),
    "OneHot": _by_sample(0, only_if=_stacks_elsewhere),
}
_RULES = [(re.compile(pattern), find) for pattern, find in _FINDERS.items()]

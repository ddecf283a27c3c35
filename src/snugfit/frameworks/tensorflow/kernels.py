"""What TensorFlow's kernels do with memory beyond allocating their outputs."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable
from itertools import groupby
from typing import Any

import tensorflow as tf

from snugfit.frameworks.tensorflow.values import Shape, Value

_CONVOLUTION_WORKING_SET = 30 << 20
_LEVEL_2_CACHE = 256 << 10
_SC_LEVEL3_CACHE_SIZE = 194  # glibc's name, which Python lacks.
_LEVEL_3_CACHE = os.sysconf(_SC_LEVEL3_CACHE_SIZE) if sys.platform == "linux" else 32 << 20
_MOST_3D_OVERHEAD = 25


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The output is the first input's buffer.
VIEWS = _names(
    "Identity Reshape Squeeze ExpandDims StopGradient PreventGradient EnsureShape CheckNumerics "
    "Bitcast PlaceholderWithDefault"
)
# Likewise, where they would change nothing.
VIEWS_WHEN_WHOLE = _names(
    "Cast Tile BroadcastTo Pad PadV2 Slice StridedSlice Sum Mean Max Min Prod Pack Unpack Split"
)
CONTROL_FLOW = _names("Switch Merge Enter Exit NextIteration LoopCond")
CHEAP = VIEWS | CONTROL_FLOW
CHEAP |= _names("Const NoOp IdentityN Shape ShapeN Size Rank _Arg _Retval VarHandleOp")
# They write over any input of the output's size and type that nothing else holds.
IN_PLACE = _names(
    "Add AddV2 AddN Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod Pow Maximum Minimum "
    "SquaredDifference Xlogy Xlog1py Xdivy Atan2 LogicalAnd LogicalOr LogicalNot Neg Abs Sign "
    "Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Sin Cos Tanh Sigmoid Erf Erfc Floor Ceil "
    "Round Relu Relu6 LeakyRelu Elu Selu Softplus Softsign SqrtGrad RsqrtGrad ReciprocalGrad "
    "TanhGrad SigmoidGrad ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad "
    "SoftsignGrad BiasAdd Softmax LogSoftmax Select SelectV2 ZerosLike OnesLike Snapshot "
    "ClipByValue FusedBatchNormV3 MaxPoolGrad SoftmaxCrossEntropyWithLogits "
    "SparseSoftmaxCrossEntropyWithLogits TensorScatterAdd TensorScatterUpdate "
    "TensorStridedSliceUpdate _UnaryOpsComposition _FusedBatchNormEx"
)
UPDATES = re.compile(r"Assign(Add|Sub)VariableOp|Resource(Scatter|Apply|SparseApply|Strided)\w+")
# Their insides are not followed.
OPAQUE = re.compile(r"\w*(PartitionedCall|If|While|Case|PyFunc\w*)|Xla(Launch|CallModule)|Cudnn\w+")

Sizes = list[tuple[Shape, Any]]  # Shapes with their types.


def scratch(node: Any, inputs: list[Value], shape: Shape, on_gpu: bool) -> Sizes:
    """The temporaries that live while the node runs. On a GPU, cuDNN's are optional."""
    rule = _SCRATCH.get(node.op)
    if rule is None or (on_gpu and rule not in (_einsum, _reduction)):
        return []
    return rule(node, inputs, shape)


def _patches(kernel: Shape, gradient: Value, is_for_input: bool) -> Sizes:
    """The images that are unrolled into columns at once, to fill the kernel's idea of a cache."""
    if len(kernel) != 4:
        return []
    pixels, depth, filters = math.prod(gradient.shape[1:3]), math.prod(kernel[:3]), kernel[3]
    work = (pixels * depth + pixels * filters + depth * filters) * gradient.dtype.size
    is_alone = is_for_input and work >= 2 * _LEVEL_2_CACHE
    images = 1 if is_alone else -(-_CONVOLUTION_WORKING_SET // max(work, 1))
    return [((images, pixels, depth), gradient.dtype)]


def volume_patches(node: Any, inputs: list[Value], shape: Shape) -> Callable[[float], int] | None:
    """The columns of a 3-D convolution's gradient, in bytes, when its batch is scaled.

    They fill this machine's cache, unless that would dwarf the tensors. So they don't grow evenly.
    """
    if not node.op.startswith("Conv3DBackprop"):
        return None
    is_for_input, gradient = "Input" in node.op, inputs[2]
    volume, kernel = (shape, inputs[1].shape) if is_for_input else (inputs[0].shape, shape)
    points, depth, item = math.prod(gradient.shape[1:4]), math.prod(kernel[:4]), gradient.dtype.size
    work = (points * depth + points * kernel[4] + depth * kernel[4]) * item

    def size(scale: float) -> int:
        is_alone = is_for_input and round(volume[0] * scale) == 1
        columns = (1 if is_alone else -(-_LEVEL_3_CACHE // work)) * points * depth
        tensors = (math.prod(volume) + math.prod(gradient.shape)) * scale + math.prod(kernel)
        return int(columns * item) if columns // tensors <= _MOST_3D_OVERHEAD else 0

    return size


def _reduction(node: Any, inputs: list[Value], shape: Shape) -> Sizes:
    """Past three runs of kept and reduced axes, it reorders a copy."""
    data, axes = inputs
    reduced = set() if axes.known is None else {a % (len(data.shape) or 1) for a in axes.known.flat}
    runs = groupby(axis in reduced for axis, side in enumerate(data.shape) if side > 1)
    return [(data.shape, data.dtype)] if len(list(runs)) > 3 else []


def _einsum(node: Any, inputs: list[Value], shape: Shape) -> Sizes:
    """It is a batched product, with a copy of whatever is not already in that order."""
    left, _, result = node.attr["equation"].s.decode().replace("...", "*").partition("->")
    operands = left.split(",")
    if len(operands) != 2:
        return []
    order = "".join(dict.fromkeys("".join(operands)))
    shared = [label for label in order if all(label in operand for operand in operands)]
    batch = sorted((label for label in shared if label in result), key=lambda label: label != "*")
    summed = [label for label in shared if label not in result]
    frees = [[label for label in order if label in o and label not in shared] for o in operands]
    copies = [
        (value.shape, value.dtype)
        for value, operand, free in zip(inputs, operands, frees)
        if list(operand) not in (batch + free + summed, batch + summed + free)
    ]
    in_order = list(result) == batch + frees[0] + frees[1]
    return copies if in_order else [*copies, (shape, inputs[0].dtype)]


def _widened_product(node: Any, inputs: list[Value], shape: Shape) -> Sizes:
    """The CPU multiplies 16-bit floats in float32 copies."""
    is_narrow = inputs[0].dtype in (tf.bfloat16, tf.float16)
    return [(one, tf.float32) for one in (inputs[0].shape, inputs[1].shape, shape) if is_narrow]


def _pooling_indices(node: Any, inputs: list[Value], shape: Shape) -> Sizes:
    """It pools again, to find where each maximum was, in 64 bits."""
    pooled = inputs[1]
    return [((*pooled.shape, 8 // pooled.dtype.size), pooled.dtype), (pooled.shape, pooled.dtype)]


_SCRATCH: dict[str, Callable[[Any, list[Value], Shape], Sizes]] = {
    "Conv2DBackpropFilter": lambda _, inputs, shape: _patches(shape, inputs[2], False),
    "Conv2DBackpropInput": lambda _, inputs, __: _patches(inputs[1].shape, inputs[2], True),
    "Einsum": _einsum,
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3"), _widened_product),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Prod"), _reduction),
    "MaxPoolGrad": _pooling_indices,
    "FusedBatchNormGradV3": lambda _, inputs, shape: [(shape, inputs[0].dtype)],
}

"""What PyTorch's CPU kernels allocate besides their outputs, with oneDNN off."""

import math
from typing import Any

import torch

Shapes = list[tuple[int, ...]]


def scratch(name: str, args: Any, result: Any) -> Shapes:
    """In elements of the first argument's type."""
    if name == "convolution":
        inputs, weight, _, stride, padding, _, transposed, _, groups = args
        return _columns(inputs, weight, result, stride, padding, transposed, groups)
    if name == "convolution_backward":
        gradient, inputs, weight, _, stride, padding, _, transposed, _, groups, wanted = args
        shapes = _columns(inputs, weight, gradient, stride, padding, transposed, groups)
        return (shapes if wanted[1] else []) + _copies(gradient)
    if name in ("native_layer_norm", "_softmax", "_log_softmax", "native_layer_norm_backward"):
        return _copies(args[0])
    if name == "_safe_softmax":
        return [tuple(args[0].shape)]
    return []


def _copies(tensor: Any) -> Shapes:
    return [] if tensor.is_contiguous() else [tuple(tensor.shape)]


def _columns(inputs: Any, weight: Any, outputs: Any, stride: Any, padding: Any, transposed: bool, groups: int) -> Shapes:
    """The whole batch's patches are unrolled into columns, and groups are done one by one."""
    window = math.prod(weight.shape[2:])
    pieces = [tuple(outputs.shape)] if groups > 1 else []
    if window == 1 and max(stride) == 1 and not any(padding) and not transposed:
        return pieces
    positions = math.prod((inputs if transposed else outputs).shape[2:])
    return [(inputs.shape[0], weight.shape[1] * window, positions), *pieces]


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta

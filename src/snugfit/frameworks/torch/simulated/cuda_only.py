"""CPU versions of the operations that only CUDA has, or that take arguments only CUDA accepts.

Each takes the operation's arguments, less the trailing ones that have their defaults, and returns
its leading results. What a backward pass needs of a random draw travels as a seed, in the result
that the real kernel keeps its own random state in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_Function = Callable[..., Any]
KERNELS: dict[str, _Function] = {}


def _kernel(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


def _gradients(forward: _Function, inputs: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """Of each input that is not None. A new thread has none of the job's modes and hooks."""

    def differentiate() -> list[Any]:
        leaves = [None if one is None else one.clone().requires_grad_() for one in inputs]
        pairs = zip(forward(*leaves), given)
        sum((one * gradient).sum() for one, gradient in pairs if gradient is not None).backward()  # type: ignore[union-attr]
        return [None if leaf is None else leaf.grad for leaf in leaves]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()


# Their inputs have been widened already.
KERNELS["_softmax"] = lambda x, dim, _, **out: aten._softmax(x, dim, False, **out)
KERNELS["_log_softmax"] = lambda x, dim, _, **out: aten._log_softmax(x, dim, False, **out)
KERNELS["mm.dtype"] = KERNELS["bmm.dtype"] = lambda a, b, _: a @ b
# The CPU's takes no integers, which is what a mixture's router counts its experts with.
KERNELS["histc"] = lambda x, *rest: aten.histc(x if x.is_floating_point() else x.double(), *rest)
# The CPU's needs a buffer that the card's forward pass leaves empty.
KERNELS["log_sigmoid_backward"] = lambda gradient, x, _: gradient * torch.sigmoid(-x)


# Convolutions and normalization.


@_kernel("cudnn_convolution")
def _convolution(x: Tensor, weight: Tensor, padding: Any, stride: Any, *rest: Any) -> Tensor:
    return aten.convolution(x, weight, None, stride, padding, rest[0], False, [0], rest[1])


@_kernel("cudnn_convolution_transpose")
def _transposed(x: Tensor, weight: Tensor, padding: Any, extra: Any, *rest: Any) -> Tensor:
    stride, dilation, groups = rest[:3]
    return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@_kernel("_conv_depthwise2d", "conv_depthwise3d")
def _depthwise(x: Tensor, weight: Tensor, _size: Any, bias: Any, *rest: Any) -> Tensor:
    return aten.convolution(x, weight, bias, *rest, False, [0], x.shape[1])


KERNELS["cudnn_batch_norm"] = aten.native_batch_norm


@_kernel("cudnn_batch_norm_backward")
def _batch_norm_backward(x: Tensor, gradient: Tensor, *rest: Any) -> Any:
    return aten.native_batch_norm_backward(gradient, x, *rest[:5], True, rest[5], [True] * 3)


@_kernel("_fused_rms_norm_backward")
def _rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], inverse_rms: Tensor, weight: Any, _mask: Any
) -> Any:
    axes = list(range(-len(shape), 0))
    inverse_rms = inverse_rms.reshape(*x.shape[: -len(shape)], *[1] * len(shape))
    normal, scaled = x * inverse_rms, gradient if weight is None else gradient * weight
    of_input = inverse_rms * (scaled - normal * (scaled * normal).mean(axes, keepdim=True))
    return of_input, (gradient * normal).reshape(-1, *shape).sum(0)


@_kernel("cudnn_grid_sampler")
def _sample(x: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


@_kernel("cudnn_grid_sampler_backward")
def _sample_backward(x: Tensor, grid: Tensor, gradient: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(gradient, x, grid, 0, 0, True, [True, True])


# Attention.


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Any,
    dropout: float,
    is_causal: bool,
    scale: Any,
    seed: Tensor,
) -> tuple[Tensor]:
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    is_empty = scores.isneginf().all(-1, keepdim=True)  # A row that is all masked gives zeros.
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    if dropout:
        generator = torch.Generator().manual_seed(seed.flatten()[0].item())
        kept = torch.rand(weights.shape, generator=generator) >= dropout
        weights = weights * kept / (1 - dropout)
    return (weights @ value,)


def _attention(seed_at: int, tensors: Any, dropout: float, is_causal: Any, scale: Any) -> Any:
    seed = torch.randint(1 << 31, ())
    (output,) = _attend(*tensors, dropout, is_causal, scale, seed)  # type: ignore[call-arg]
    return output, *[None] * (seed_at - 1), seed


def _attention_backward(gradient: Tensor, tensors: Any, *settings: Any) -> list[Any]:
    return _gradients(lambda *leaves: _attend(*leaves, *settings), tensors, [gradient])


@_kernel("_scaled_dot_product_flash_attention")
def _flash(
    q: Tensor, k: Tensor, v: Tensor, p: float = 0, causal: bool = False, *_: Any, scale: Any = None
) -> Any:
    return _attention(6, (q, k, v, None), p, causal, scale)


@_kernel("_scaled_dot_product_efficient_attention")
def _efficient(*args: Any, scale: Any = None) -> Any:
    dropout, is_causal = (*args[5:], 0, False)[:2]
    return _attention(2, args[:4], dropout, is_causal, scale)


@_kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(*args: Any, scale: Any = None) -> Any:
    dropout, is_causal = (*args[5:], 0, False)[:2]
    return _attention(6, args[:4], dropout, is_causal, scale)


@_kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(gradient: Tensor, *args: Any, scale: Any = None) -> Any:
    dropout, is_causal, seed = args[9:12]
    return _attention_backward(gradient, (*args[:3], None), dropout, is_causal, scale, seed)


@_kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(gradient: Tensor, *args: Any, scale: Any = None) -> Any:
    seed, _, dropout, _, is_causal = (*args[6:], False)[:5]
    return _attention_backward(gradient, args[:4], dropout, is_causal, scale, seed)


@_kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(gradient: Tensor, *args: Any, scale: Any = None) -> Any:
    seed, _, bias, *_, dropout, is_causal = args[5:]
    return _attention_backward(gradient, (*args[:3], bias), dropout, is_causal, scale, seed)


# Recurrent networks.


def _recur(
    x: Tensor, hidden: Tensor, cell: Any, weights: Any, per_layer: int, settings: Any, seed: Tensor
) -> Any:
    mode, _, _, layers, is_batch_first, dropout, is_training, is_bidirectional, lengths = settings
    run = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    state = hidden if cell is None else (hidden, cell)
    common = (weights, per_layer > 3, layers, dropout, is_training, is_bidirectional)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        if lengths:
            return run(x, torch.tensor(lengths), state, *common)
        return run(x, state, *common, is_batch_first)


@_kernel("_cudnn_rnn")
def _rnn(
    x: Tensor, weights: Any, per_layer: int, _flat: Any, hidden: Tensor, cell: Any, *rest: Any
) -> Any:
    seed = torch.randint(256, ())  # The reserve space holds bytes.
    return *(*_recur(x, hidden, cell, weights, per_layer, rest[:9], seed), None)[:3], seed


@_kernel("_cudnn_rnn_backward")
def _rnn_backward(x: Tensor, weights: Any, per_layer: int, _flat: Any, *rest: Any) -> Any:
    def forward(x: Tensor, hidden: Tensor, cell: Any, *weights: Tensor) -> Any:
        return _recur(x, hidden, cell, weights, per_layer, rest[6:15], rest[16][0])

    gradients = _gradients(forward, [x, *rest[:2], *weights], rest[3:6])
    return *gradients[:3], gradients[3:]


def _lstm_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


@_kernel("_thnn_fused_lstm_cell")
def _lstm_cell(from_input: Tensor, from_hidden: Tensor, cell: Tensor, *biases: Any) -> Any:
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    return *_lstm_step(gates, cell), gates


@_kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    of_hidden: Any, of_cell: Any, cell: Tensor, _new: Any, gates: Tensor, _: bool
) -> Any:
    of_gates, of_cell = _gradients(_lstm_step, [gates, cell], [of_hidden, of_cell])
    return of_gates, of_cell, of_gates.sum(0)


def _gru_step(saved: Tensor) -> tuple[Tensor]:
    reset, update, from_input, from_hidden, hidden = saved.chunk(5, 1)
    candidate = (from_input + reset.sigmoid() * from_hidden).tanh()
    return (candidate + update.sigmoid() * (hidden - candidate),)


@_kernel("_thnn_fused_gru_cell")
def _gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, *biases: Any) -> Any:
    if biases and biases[0] is not None:
        from_input, from_hidden = from_input + biases[0], from_hidden + biases[1]
    cut = 2 * hidden.shape[1]
    gates = (from_input + from_hidden)[:, :cut]
    saved = torch.cat([gates, from_input[:, cut:], from_hidden[:, cut:], hidden], 1)
    return *_gru_step(saved), saved


@_kernel("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(gradient: Tensor, saved: Tensor, _: bool) -> Any:
    reset, update, *candidates, hidden = _gradients(_gru_step, [saved], [gradient])[0].chunk(5, 1)
    gates = [torch.cat([reset, update, candidate], 1) for candidate in candidates]
    return *gates, hidden, *(gate.sum(0) for gate in gates)

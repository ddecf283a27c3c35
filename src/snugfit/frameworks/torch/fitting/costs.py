"""Models how long a call takes, from its arithmetic and the bytes that it touches."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import torch

from snugfit.devices.cards import card_like
from snugfit.frameworks.torch.fitting.buffers import Call
from snugfit.frameworks.torch.fitting.operators import ATTENTION, BLANK


class Rates(NamedTuple):
    """All are per second."""

    float32_flops: float
    half_flops: float
    memory_bytes: float
    link_bytes: float


# Only the ratio matters here, for choosing what to recompute.
CPU_RATES = Rates(2e11, 2e11, 2e10, 0.0)
_LAUNCH_SECONDS = 3e-6


def rates_of(device: Any) -> Rates:
    card = torch.cuda.get_device_properties(device)
    return rates_like(card.name, card.major + card.minor / 10)


def rates_like(name: str, capability: float) -> Rates:
    card = card_like(name, capability)
    flops = card.float32_flops, card.float16_flops
    return Rates(*flops, card.memory_bytes_per_second, card.link_bytes_per_second)


def call_seconds(call: Call, rates: Rates) -> float:
    if not call.seconds:
        call.seconds = _model(call, rates)
    return call.seconds


def _model(call: Call, rates: Rates) -> float:
    operands, made_bytes = call.operands, call.made_bytes
    if call.operator.name.startswith(BLANK):
        return 0.0
    touched = made_bytes + sum(
        min(prod(shape) * dtype.itemsize, buffer.size)
        for _, buffer, _, dtype, shape, *_ in operands
    )
    if len(call.writes) == 1:  # It is the result.
        touched += call.writes[0].size
    time = touched / rates.memory_bytes
    if operands:
        width = operands[0][3].itemsize
        work = flops(call.operator.name, [operand[4] for operand in operands], made_bytes // width)
        time = max(time, work / (rates.half_flops if width < 4 else rates.float32_flops))
    return _LAUNCH_SECONDS + float(time)


def flops(name: str, shapes: list[Any], made: int) -> int:
    """Of products, convolutions and attention. `made` counts the elements of the results."""
    if name in ("mm", "addmm", "bmm", "baddbmm") and len(shapes) > 1:
        return int(2 * prod(shapes[-2]) * shapes[-1][-1])
    if name == "convolution" and len(shapes) > 1:
        return int(2 * made * prod(shapes[1][1:]))
    if name == "convolution_backward" and len(shapes) > 2:
        return int(4 * prod(shapes[0]) * prod(shapes[2][1:]))
    if name.startswith(ATTENTION) and len(shapes) > 2:
        is_backward = name.endswith("backward")
        query, key = shapes[is_backward : is_backward + 2]
        return int((10 if is_backward else 4) * prod(query) * key[-2])
    return 0

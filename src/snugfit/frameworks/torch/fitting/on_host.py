"""Leaves a tensor that is too large for the card in pinned memory, where kernels reach it.

It is the last resort, since each read and write then crosses the link. The kernel is the same, and
so is its result.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.buffers import Call
from snugfit.frameworks.torch.fitting.on_demand import NoRoom
from snugfit.frameworks.torch.fitting.operators import BLANK, Operator
from snugfit.frameworks.torch.fitting.rows import Rows

Function = Callable[..., Any]
_LARGE = 1 / 8  # Of the pool. A smaller tensor is never why an operation does not fit.


def leave_largest(
    rows: Rows, call: Call, run: Function, args: Any, kwargs: Any, refusal: str
) -> tuple[int, Function]:
    """Of the call's operands and its result. Returns its size, and what runs the call now."""
    operands = [operand[1] for operand in call.operands]
    movable = [one for one in operands if not (one.kept_by or one.exposed or one.stays_on_host)]
    buffer = max(movable, key=lambda one: one.size, default=None)
    size, fill = buffer.size if buffer else 0, _filler(call.operator)
    like = _outline(call.operator, args, kwargs) if fill and run is call.operator.run else None
    if not private.swap_storages:
        raise NoRoom(refusal)
    if fill and like is not None and like.nbytes >= max(size, _LARGE * rows.budget.pool):
        result = rows.make_on_host(like, refusal)
        buffer, run = result.untyped_storage().snugfit_buffer, partial(fill, out=result)
    elif buffer and size >= _LARGE * rows.budget.pool:
        rows.to_host(buffer, refusal)
    else:
        raise NoRoom(refusal)
    if not (buffer and buffer.copy and buffer.copy.address):
        raise NoRoom(refusal)
    buffer.stays_on_host = True
    return buffer.size, run


def _filler(operator: Operator) -> Function | None:
    """What runs the operator into a given tensor."""
    if operator.name.startswith(BLANK):
        return lambda *_, out, **__: out
    if operator.name in ("zeros", "new_zeros"):
        return lambda *_, out, **__: out.zero_()
    return private.out_variant(operator.function)


def _outline(operator: Operator, args: Any, kwargs: Any) -> Any:
    """Its result on the meta device, or None where that depends on values."""

    def on_meta(one: Any) -> Any:
        return torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device="meta")

    args, kwargs = private.tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    if "device" in operator.names:
        kwargs["device"] = torch.device("meta")
    try:
        return operator.run(*args, **kwargs)
    except RuntimeError:
        return None

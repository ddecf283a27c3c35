"""Records an operation's arguments and results in terms of buffers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.buffers import Buffer, Call, tensors_in
from snugfit.frameworks.torch.fitting.memory import Memory
from snugfit.frameworks.torch.fitting.operators import Operator
from snugfit.frameworks.torch.fitting.replay import kernel_settings


class Irregular(Exception):
    """A tensor is sparse, nested or opaque, so no one storage and strides describe it."""


def describe(memory: Memory, operator: Operator, args: Any, kwargs: Any) -> Call:
    call = Call()
    call.operator, call.operands = operator, []
    template, count = list(args), len(args)
    call.args = template if operator.can_replay else None
    call.kwargs = kwargs
    for place in operator.places:
        if place < count:
            if type(args[place]) is Tensor:
                template[place] = add_operand(memory, call, place, args[place])
            else:
                template[place] = _add_any(memory, call, place, args[place])
        elif (name := operator.names[place]) in kwargs:
            call.kwargs = {**call.kwargs, name: _add_any(memory, call, name, kwargs[name])}
    if operator.written:
        _note_writes(call, args, kwargs)
    if operator.is_product or not (call.operands and call.operands[0][3].is_floating_point):
        call.settings = kernel_settings()
    return call


def _add_any(memory: Memory, call: Call, place: Any, value: Any) -> Any:
    """Returns the argument with None for its tensors."""
    if isinstance(value, Tensor):
        return add_operand(memory, call, place, value)
    if isinstance(value, (list, tuple)):
        return [
            add_operand(memory, call, (place, index), one) if isinstance(one, Tensor) else one
            for index, one in enumerate(value)
        ]
    return value


def add_operand(memory: Memory, call: Call, place: Any, tensor: Any) -> Any:
    try:
        storage, shape, strides = tensor.untyped_storage(), tensor.shape, tensor.stride()
    except RuntimeError:
        raise Irregular from None
    buffer = storage.snugfit_buffer
    if buffer is None:
        if storage.device != memory.device:
            call.args = None
            return None
        buffer = memory.adopt(storage)
    if buffer.kept_by and not buffer.is_weight:
        buffer.is_weight = private.is_weight(tensor)
    if call.args is not None and (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized):
        call.args = None
    offset = tensor.storage_offset()
    call.operands.append((place, buffer, buffer.version, tensor.dtype, shape, strides, offset))
    return None


def _note_writes(call: Call, args: Any, kwargs: Any) -> None:
    operator = call.operator
    written = operator.written
    if operator.statistics and operator.argument("training", args, kwargs) is False:
        written -= operator.statistics
    elif "grad_scale" in operator.names and kwargs.get("grad_scale") is None:
        written -= {1, "grads"}  # A fused optimizer writes them only to unscale them.
    call.writes = list(
        {
            operand[1]: None
            for operand in call.operands
            if (operand[0][0] if type(operand[0]) is tuple else operand[0]) in written
        }
    )


def note_random_state(call: Call, args: Any, kwargs: Any, device: Any) -> None:
    generator = call.operator.argument("generator", args, kwargs)
    if generator is None and device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    generator = generator or torch.default_generator
    call.random = generator, generator.get_state()


def track_results(memory: Memory, result: Any) -> list[Buffer]:
    makes = []
    for index, tensor in enumerate((result,) if type(result) is Tensor else _results(result)):
        if type(tensor) is Tensor:
            try:
                storage = tensor.untyped_storage()
            except RuntimeError:
                raise Irregular from None
            if storage.snugfit_buffer is None and storage.device == memory.device:
                makes.append(buffer := memory.track(storage))
                if index:
                    buffer.result = index
    return makes


def _results(result: Any) -> Any:
    if not isinstance(result, (list, tuple)):
        return ()
    return tensors_in(result) if any(isinstance(one, list) for one in result) else result


def regular(tensor: Any) -> bool:
    return bool(tensor.layout is torch.strided and not tensor.is_nested)


def storage_of(holder: Any) -> Any:
    if isinstance(holder, torch.UntypedStorage):
        return holder
    is_plain = isinstance(holder, Tensor) and not private.is_wrapper(holder)
    return holder.untyped_storage() if is_plain and regular(holder) else None

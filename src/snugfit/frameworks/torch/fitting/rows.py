"""Runs an operation that is too large for the card some rows at a time, from and to host memory.

This is the one remedy that can change a result: a smaller product may get another kernel, and a sum
is taken in another order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.buffers import OFFLOADED, Buffer, Call, tensor_on, tensors_in
from snugfit.frameworks.torch.fitting.on_demand import NoRoom, OnDemand
from snugfit.frameworks.torch.fitting.operators import Operator, Route

_SLICE_SHARE = 1 / 8  # Of the limit, for the widest tensor's slice and those of all operands.
_WIDEST = 4  # Bytes an element, assumed of results until the first slice shows them.
_ELEMENTWISE = frozenset(("_to_copy", "clone", "copy_", "fill_", "zero_", "zeros_like"))
_NOT_ELEMENTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_SOFTMAX = ("_softmax", "_log_softmax")
_NO_REDUCTION, _MEAN, _SUM = range(3)


class Split(NamedTuple):
    rows: int
    dims: dict[int, int]  # By each sliced tensor's id, its dimension that counts rows.
    result_dim: int | None  # None where the slices' results are added.
    result_elements: int


def _broadcast(tensors: list[Any], whole: int | None = None) -> Split | None:
    """Along the first long dimension, whose rows lie together in memory, other than `whole`."""
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    free = [dim for dim in range(len(shape)) if whole is None or dim != whole % len(shape)]
    if not free:
        return None
    dim = next((one for one in free if shape[one] >= 64), max(free, key=shape.__getitem__))
    places = {id(one): (dim - len(shape) + one.dim(), one) for one in tensors}
    dims = {key: at for key, (at, one) in places.items() if at >= 0 and one.shape[at] > 1}
    return Split(shape[dim], dims, dim, prod(shape))


def _product(args: Any) -> Split | None:
    """Of the two factors and the result, the smallest is the one that stays whole."""
    *bias, left, right = args
    (rows, inner), columns = left.shape, right.shape[1]
    choices = [(inner * columns, 0), (rows * inner, 1)] + [(rows * columns, 2)] * (not bias)
    dim = min(choices)[1]
    if dim == 2:
        return Split(inner, {id(left): 1, id(right): 0}, None, 0)
    dims = {id((left, right)[dim]): dim}
    for one in bias:
        if (at := dim - 2 + one.dim()) >= 0 and one.shape[at] > 1:
            dims[id(one)] = at
    return Split((rows, columns)[dim], dims, dim, rows * columns)


def _loss(operator: Operator, args: Any, kwargs: Any) -> Split | None:
    scores, target = (operator.argument(name, args, kwargs) for name in ("self", "target"))
    by_row = operator.argument("reduction", args, kwargs) == _NO_REDUCTION
    if scores.dim() != 2:
        return None
    dims = {id(scores): 0, id(target): 0, **({id(args[0]): 0} if by_row else {})}
    if operator.name == "nll_loss_backward":
        return Split(len(scores), dims, 0, scores.numel())
    return Split(len(scores), dims, 0 if by_row else None, 0)


def _sum(operator: Operator, args: Any, kwargs: Any) -> Split | None:
    dims, rank = operator.argument("dim", args, kwargs), args[0].dim()
    is_over_rows = not dims or 0 in [dim % rank for dim in dims]
    return Split(len(args[0]), {id(args[0]): 0}, None if is_over_rows else 0, 0) if rank else None


def is_exact(operator: Operator) -> bool | None:
    """Whether it gives the same bits by rows, or None if it can't run by rows."""
    name = operator.name
    if operator.is_random or name in _NOT_ELEMENTWISE:
        return None
    if operator.route is Route.LISTS or operator.is_pointwise or name in _ELEMENTWISE:
        return True
    if name.startswith((*_SOFTMAX, "nll_loss_")) or name in ("mm", "addmm", "bmm", "sum"):
        return name == "nll_loss_backward"
    return None


def split_of(operator: Operator, args: Any, kwargs: Any) -> Split | None:
    name, tensors = operator.name, list(tensors_in((args, kwargs)))
    if is_exact(operator) is None or "out" in kwargs or not tensors:
        return None
    if operator.route is Route.LISTS:
        return _broadcast(tensors) if len(args[0]) == 1 else None
    if name.startswith(_SOFTMAX):
        return _broadcast(tensors, whole=operator.argument("dim", args, kwargs))
    if name in ("mm", "addmm"):
        return _product(args) if len(args) == len(tensors) == len({*map(id, tensors)}) else None
    if name == "bmm":
        rows, elements = len(args[0]), prod(args[0].shape[:2]) * args[1].shape[2]
        return Split(rows, dict.fromkeys(map(id, tensors), 0), 0, elements)
    if name.startswith("nll_loss_"):
        return _loss(operator, args, kwargs)
    return _sum(operator, args, kwargs) if name == "sum" else _broadcast(tensors)


class Rows:
    def __init__(self, on_demand: OnDemand, tell: Callable[[str, bool], None]) -> None:
        self.on_demand, self.memory, self.budget = on_demand, on_demand.memory, on_demand.budget
        self.needed: set[tuple[Any, ...]] = set()
        self._tell = tell

    def is_needed(self, call: Call) -> bool:
        return _signature(call) in self.needed

    def can_run(self, call: Call, args: Any, kwargs: Any) -> bool:
        if call.operator.name == "cat" and not kwargs and len(call.operands) == len(args[0]):
            # With more dimensions, the result's layout depends on those of the inputs.
            return args[0][0].dim() < 4 and len({(one.dtype, one.dim()) for one in args[0]}) == 1
        split = split_of(call.operator, args, kwargs)
        return split is not None and split.rows > 1

    def run(self, call: Call, args: Any, kwargs: Any, refusal: str) -> Any:
        operator = call.operator
        if (split := split_of(operator, args, kwargs)) is None:
            return self._concatenate(call, *args)
        is_mean = operator.name == "nll_loss_forward" and args[3] == _MEAN
        if is_mean:
            args = (*args[:3], _SUM, *args[4:])
        wholes = self._place_operands(call, split, list(tensors_in((args, kwargs))), refusal)
        sliced = sum(wholes[key].numel() * wholes[key].element_size() for key in split.dims)
        slices = (sliced + _WIDEST * split.result_elements) / (_SLICE_SHARE * self.budget.limit)
        length = max(int(split.rows / max(slices, 2)), 1)
        written = [
            tensor
            for place, value in enumerate(args)
            if place in operator.written
            for tensor in tensors_in(value)
        ]
        results = _Results(self, split, refusal)
        for start in range(0, split.rows, length):
            rows = start, min(length, split.rows - start)
            views = {key: wholes[key].narrow(dim, *rows) for key, dim in split.dims.items()}
            attempt = partial(self._run_slice, operator, args, kwargs, views)
            result, given = self.on_demand.insist(0, attempt)
            for tensor in written:
                if id(tensor) in views and given[id(tensor)] is not views[id(tensor)]:
                    views[id(tensor)].copy_(given[id(tensor)])
            if not written:
                results.add(result, rows)
            is_none = result is None
            del result, given
        self.needed.add(_signature(call))
        self._tell(operator.name, bool(is_exact(operator)))
        if written:
            return None if is_none else args[0]
        whole = results.whole()
        return (whole[0] / whole[1], whole[1]) if is_mean else whole

    def _concatenate(self, call: Call, tensors: list[Any], dim: int = 0) -> Any:
        """One input at a time, as for the buckets that DDP broadcasts at its start."""
        memory, first = self.memory, tensors[0]
        shape, lengths = list(first.shape), [one.shape[dim] for one in tensors]
        shape[dim] = sum(lengths)
        result = self.on_demand.insist(prod(shape) * first.itemsize, first.new_empty, shape)
        depth = len(memory.locked)
        for target, source, operand in zip(result.split(lengths, dim), tensors, call.operands):
            memory.bring([operand[1]])
            target.copy_(source)
            del memory.locked[depth:]
        self.needed.add(_signature(call))
        self._tell("cat", True)
        return result

    def _place_operands(
        self, call: Call, split: Split, tensors: list[Any], refusal: str
    ) -> dict[int, Any]:
        """Sliced ones go to the host, and the rest to the card. Returns where to slice each."""
        memory = self.memory
        buffers = {id(one): one.untyped_storage().snugfit_buffer for one in tensors}
        staying = [one for key, one in buffers.items() if one and key not in split.dims]
        for buffer in call.writes:
            memory.recompute_dependents(buffer)
            buffer.version += 1
        for buffer in filter(None, buffers.values()):
            if buffer not in staying and not (buffer.kept_by or buffer.exposed):
                self.to_host(buffer, refusal)
        memory.bring(staying)
        for buffer in call.writes:
            buffer.recipe = ()
            if buffer.away != OFFLOADED:
                memory.before_write(buffer)
        memory.locked += filter(None, buffers.values())
        torch.cuda.synchronize(memory.device)  # The host itself will read and write the copies.
        return {id(one): _on_host(one) for one in tensors}

    def to_host(self, buffer: Buffer, refusal: str) -> None:
        memory = self.memory
        if buffer.away != OFFLOADED:
            depth = len(memory.locked)
            memory.bring([buffer])
            del memory.locked[depth:]
            if not memory.offload(buffer):
                raise NoRoom(refusal)

    def make_on_host(self, like: Any, refusal: str) -> Any:
        """A tensor with the layout of that meta tensor, which starts life offloaded."""
        memory, size = self.memory, like.untyped_storage().nbytes()
        if private.swap_storages:
            storage = private.storage_at(0, memory.device, size)
        else:
            storage = memory.insist(size, partial(torch.UntypedStorage, size, device=memory.device))
        tensor = tensor_on(storage, like.dtype, 0, like.shape, like.stride())
        buffer = memory.track(storage)
        buffer.kept_by = None
        if not (memory.reserve_copy(buffer) and memory.offload(buffer)):
            raise NoRoom(refusal)
        torch.cuda.synchronize(memory.device)  # An earlier copy may still be using that block.
        return tensor

    def _run_slice(self, operator: Operator, args: Any, kwargs: Any, views: Any) -> Any:
        tensors = {id(one): one for one in tensors_in((args, kwargs))}
        given = {key: view.to(tensors[key].device) for key, view in views.items()}
        named = {name: _replaced(value, given) for name, value in kwargs.items()}
        return operator.run(*_replaced(args, given), **named), given


class _Results:
    def __init__(self, rows: Rows, split: Split, refusal: str) -> None:
        self.rows, self.split, self.refusal = rows, split, refusal
        self.tensors: list[Any] = []
        self.targets: list[Any] = []
        self.kind: type = tuple

    def add(self, result: Any, rows: tuple[int, int]) -> None:
        self.kind, dim = type(result), self.split.result_dim
        for index, value in enumerate(tensors_in(result)):
            if index == len(self.tensors):
                self._start(value)
            if dim is None or not value.dim():
                self.targets[index].add_(value)
            else:
                self.targets[index].narrow(dim, *rows).copy_(value)

    def _start(self, value: Any) -> None:
        shape, dim = list(value.shape), self.split.result_dim
        insist = self.rows.on_demand.insist
        if dim is None or not shape:
            wide = torch.promote_types(value.dtype, torch.float32)
            tensor = insist(0, partial(torch.empty_like, value))
            dtype = wide if value.is_floating_point() else value.dtype
            target = insist(0, partial(torch.zeros_like, value, dtype=dtype))
        else:
            shape[dim] = self.split.rows
            if value.device != self.rows.memory.device:
                tensor = target = value.new_empty(shape)
            else:
                tensor = self.rows.make_on_host(value.new_empty(shape, device="meta"), self.refusal)
                target = _on_host(tensor)
        self.tensors.append(tensor)
        self.targets.append(target)

    def whole(self) -> Any:
        for index, tensor in enumerate(self.tensors):
            if self.split.result_dim is None or not tensor.dim():
                tensor.copy_(self.targets[index])
        return self.tensors[0] if self.kind is torch.Tensor else self.kind(self.tensors)


def _replaced(value: Any, by_id: dict[int, Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_replaced(one, by_id) for one in value]
    return by_id.get(id(value), value)


def _on_host(tensor: Any) -> Any:
    """The same tensor in its host copy, if it is offloaded."""
    buffer = tensor.untyped_storage().snugfit_buffer
    if not buffer or buffer.away != OFFLOADED:
        return tensor
    start = buffer.copy.start // tensor.itemsize + tensor.storage_offset()
    slab = buffer.copy.bytes.untyped_storage()
    return tensor_on(slab, tensor.dtype, start, tensor.shape, tensor.stride())


def _signature(call: Call) -> tuple[Any, ...]:
    return call.operator, *((operand[3], operand[4]) for operand in call.operands)

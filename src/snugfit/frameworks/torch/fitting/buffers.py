"""The records that the fitter keeps: one for each storage, and one for each operation."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from snugfit.frameworks.torch.fitting import private

if TYPE_CHECKING:
    from snugfit.frameworks.torch.fitting.operators import Operator
    from snugfit.frameworks.torch.fitting.pinned import Block
    from snugfit.frameworks.torch.fitting.replay import Program

# Where a buffer is. From OFFLOADED on, it takes no memory on the device.
PRESENT, ARRIVING, OFFLOADED, DROPPED = range(4)


class Buffer(weakref.ref[Any]):
    """A storage on the device. Calling it gives the storage, or None once the job has freed it."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    size: int
    born: int  # This, `used` and `died` count the job's operations.
    used: int
    died: int | None = None
    held_since: int | None = None  # When we began to keep it alive, which hides its true end.
    origin: tuple[int, int] | None = None  # Its operation's place in the step, and its own in that.
    away = PRESENT
    version = 0  # Rises with each write.
    recipe: tuple[Call, ...] = ()  # The call that made it, and then those that changed it.
    result = 0  # Which of that first call's results it is.
    copy: Block | None = None  # Its present value, in host memory.
    program: Program | None = None  # While it is dropped.
    dependents: set[Buffer] | None = None  # The dropped buffers that need its present value.
    exposed = 0  # How many kernels or collectives that we can't see may be using it.
    kept_by: str | None = None  # Who has its address for good.
    is_weight = False
    stays_on_host = False  # It is too large for the card, and kernels use its copy.
    streams: set[Any] | None = None  # The job's side streams that have used it.
    was_moved = False  # Whether work of ours has touched it, which those streams know nothing of.
    identity = 0  # What stands for its address, where that is only compared.

    if private.fix_weak_reference:

        def __call__(self) -> Any:
            storage = super().__call__()
            if storage is not None and private.fix_weak_reference:
                private.fix_weak_reference(storage)
            return storage


# A tensor among a call's arguments: its place there, its buffer and that buffer's version, and then
# its dtype, shape, strides and offset. The place is an index, a keyword, or one of those and an
# index into its list. These are plain tuples, since every operation makes a few.
Operand = tuple[Any, Buffer, int, Any, Any, Any, int]


class Call:
    operator: Operator
    tick: int
    operands: list[Operand]  # A call that was run briefly has no record of these.
    args: list[Any] | None = None  # With None for each tensor. None itself if it can't be replayed.
    kwargs: dict[str, Any]
    writes: list[Buffer] | tuple[()] = ()
    made_bytes = 0
    random: tuple[Any, Any] | None = None  # A generator, and its state before the call.
    settings: list[Any] | None = (
        None  # PyTorch's global settings, where its result depends on them.
    )
    seconds = 0.0

    def inputs(self) -> list[Operand]:
        """Without running statistics, on which the results of a training call don't depend."""
        statistics = self.operator.statistics
        if not statistics or not self.writes:
            return self.operands
        return [operand for operand in self.operands if operand[0] not in statistics]


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def tensor_on(storage: Any, dtype: Any, *layout: Any) -> Any:
    """`layout` is an offset, a shape and strides. With none, it is the whole storage."""
    if storage.device.type == "cuda":
        return private.card_tensor(storage, dtype, *layout)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)

"""Records a job on the simulated GPU, from the history that PyTorch's own allocator keeps.

Nothing stands between the job and its kernels, since a dispatch mode changes what some allocate.
"""

from __future__ import annotations

import ctypes
import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import torch

from snugfit.frameworks.allocations import Allocations
from snugfit.frameworks.torch import kernels, private
from snugfit.frameworks.torch.attribution import BATCH, Attribution
from snugfit.frameworks.torch.recorder import Recorder
from snugfit.frameworks.torch.simulated.small import tensors
from snugfit.records.heap import Kind, Owner
from snugfit.simulator import library

_UNKNOWN = Owner(Kind.OTHER, ""), None


class CardRecorder(Recorder):
    def __init__(self, attribution: Attribution) -> None:
        super().__init__(attribution)
        self.settings = ""
        self.wants_owners = True
        self.temporaries: set[int] = set()  # Blocks whose shape is only their operation's.
        self.computed: set[int] = set()  # Blocks whose values come from a model's inputs.
        self.streams = {(0, 0): 0}  # A number for each card and stream.
        # The history is read in bulk. Until then these wait, in the order of their allocation.
        self._waiting: list[tuple[int, Owner, str | None]] = []
        self._latest: dict[int, int] = {}  # The place among them of the last at each address.
        self._has_history = False  # Reading it is slow, even when it is empty.
        private.record_allocator_history()
        private.on_allocation(self._note)
        private.on_free(lambda _: setattr(self, "_has_history", True))

    @property
    def log(self) -> Allocations:
        if not self._has_history:
            return self._log
        self._has_history = False
        cards, self.settings = private.take_allocator_history()
        waiting, self._waiting, self._latest = self._waiting, [], {}
        log, noted = self._log, iter(waiting)
        for card, entry in _in_order(cards):
            action, address = entry["action"], entry.get("addr")
            if action == "alloc":
                owner, line = next((one[1:] for one in noted if one[0] == address), _UNKNOWN)
                stream = self.streams.setdefault((card, entry["stream"]), len(self.streams))
                log.at[address] = log.allocate(entry["size"], owner, line, stream)
            elif action == "free_requested" and address in log.at:
                log.free(log.at.pop(address))
            elif action in ("segment_free", "segment_unmap") and log.cache_emptied[-1:] != [
                len(log.events)
            ]:
                log.cache_emptied.append(len(log.events))
        return log

    def give_back_ram(self) -> None:
        """Once the script has ended, its process only waits for the planner's questions."""
        for segment in torch.cuda.memory_snapshot():
            library.functions().snugfit_zero(segment["address"], segment["total_size"])
        ctypes.CDLL(None).malloc_trim(0)

    def owner_of(self, tensor: Any) -> Owner | None:
        address = _address(tensor)
        if address in self._latest:
            return self._waiting[self._latest[address]][1]
        return self._log.owners[self._log.at[address]] if address in self._log.at else None

    def set_owner(self, tensor: Any, owner: Owner) -> None:
        address = _address(tensor)
        if address in self._latest:
            place = self._latest[address]
            self._waiting[place] = address, owner, self._waiting[place][2]
        elif address in self._log.at:
            self._log.owners[self._log.at[address]] = owner

    @contextmanager
    def with_shapes(self) -> Iterator[None]:
        """Each block gets its tensor's shape too, at about twice the time."""
        self.wants_owners = True
        with _Watching(self):
            yield

    def run_and_describe(self, operation: Any, args: Any, kwargs: Any) -> Any:
        first = len(self._waiting)
        result = operation(*args, **kwargs)
        if len(self._waiting) > first:
            inputs = list(filter(kernels.is_tensor, tensors((*args, *kwargs.values()))))
            sources = list(filter(None, map(self.owner_of, inputs)))
            if any(one.name == BATCH for one in sources) or any(map(self._is_computed, inputs)):
                logged = len(self._log.sizes)
                self.computed.update(range(logged + first, logged + len(self._waiting)))
            name, outputs = operation.overloadpacket.__name__, {}
            for tensor in filter(kernels.is_tensor, tensors([result])):
                if self._latest.get(_address(tensor), -1) >= first:
                    outputs[self._latest[_address(tensor)]] = self.attribution.describe(
                        name, sources, tensor
                    )
            for place in range(first, len(self._waiting)) if outputs else ():
                address, _, line = self._waiting[place]
                self._waiting[place] = (
                    address,
                    outputs.get(place) or next(iter(outputs.values())),
                    line,
                )
                if place not in outputs:
                    self.temporaries.add(len(self._log.sizes) + place)
        return result

    def _is_computed(self, tensor: Any) -> bool:
        address = _address(tensor)
        if address in self._latest:
            return len(self._log.sizes) + self._latest[address] in self.computed
        return self._log.at.get(address) in self.computed

    def _note(self, address: int) -> None:
        self._has_history = True
        if self.wants_owners:
            self._latest[address] = len(self._waiting)
            self._waiting.append((address, self.attribution.owner(), self.attribution.line()))


class _Watching(private.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: CardRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(
            kind is not torch.Tensor and not issubclass(kind, torch.nn.Parameter) for kind in types
        ):
            return NotImplemented  # A subclass, such as DTensor, comes back with plain tensors.
        return self.recorder.run_and_describe(operation, args, kwargs or {})


def _in_order(cards: list[list[Any]]) -> Iterator[tuple[int, Any]]:
    histories = [zip(repeat(card), entries) for card, entries in enumerate(cards)]
    return heapq.merge(*histories, key=lambda found: found[1]["time_us"])


def _address(tensor: Any) -> int:
    """Not through its storage, whose count of users decides what autograd does in place."""
    try:
        offset = tensor.storage_offset() * tensor.element_size()
        return int(tensor.data_ptr() - offset) if tensor.is_cuda else 0
    except RuntimeError:  # A wrapper around other tensors has no memory of its own.
        return 0

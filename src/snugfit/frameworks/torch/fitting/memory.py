"""Knows where each buffer is, and moves it. What to move is decided elsewhere.

Its methods run under the fitter's lock, beneath the dispatch mode, and on the home stream.

Where PyTorch can swap two storages' memory, an offloaded storage keeps its size and points at its
copy in pinned memory. A kernel can reach that over the link, so even code that we can't see finds
the right values. A dropped one points nowhere.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.buffers import (
    ARRIVING,
    DROPPED,
    OFFLOADED,
    PRESENT,
    Buffer,
    tensor_on,
)
from snugfit.frameworks.torch.fitting.pinned import PinnedMemory
from snugfit.frameworks.torch.fitting.replay import Program, run_program
from snugfit.frameworks.torch.fitting.transfers import Transfers

# No process can map an address from here up, so a kernel that is given one faults.
_NOWHERE = 1 << 60


@dataclass
class Totals:
    offloaded: int = 0
    dropped: int = 0
    recomputed: int = 0


class Memory:
    # Makes space for so many bytes, and runs a function until it is not refused.
    insist: Callable[..., Any]
    has_stand_ins = False  # As under `plan`, for tensors that PyTorch would own.

    def __init__(self, device: Any, host_capacity: float) -> None:
        self.device = device
        self.transfers = Transfers(device) if device.type == "cuda" else None
        self.host = PinnedMemory(host_capacity if self.transfers else 0)
        self.totals = Totals()
        self.tick = 0
        self.present: set[Buffer] = set()  # Those that take memory on the device.
        self.absent: set[Buffer] = set()
        self.used = self.absent_bytes = 0
        self.locked: list[Buffer] = []  # A stack of those that the work in hand needs.
        self.dead: deque[Buffer] = deque()  # A storage can die at any time, in any thread.
        self._note_death = self.dead.append
        self._next_identity = _NOWHERE

    def track(self, storage: Any) -> Buffer:
        buffer = storage.snugfit_buffer = Buffer(storage, self._note_death)
        buffer.size = size = private.storage_bytes(storage)
        buffer.born = buffer.used = self.tick
        self.present.add(buffer)
        self.used += size
        if not (storage.resizable() or self.has_stand_ins):
            buffer.kept_by = "memory that PyTorch does not own"
        return buffer

    def adopt(self, storage: Any) -> Buffer:
        """For one that we did not see made."""
        buffer = self.track(storage)
        buffer.born = -1
        try:
            private.storage_address(storage)
        except RuntimeError:
            buffer.kept_by = "a tensor of zeros that has no memory"
        return buffer

    def bury(self) -> None:
        while self.dead:
            buffer = self.dead.popleft()
            buffer.died = self.tick if buffer.died is None else buffer.died
            if buffer.away < OFFLOADED:
                self.present.discard(buffer)
                self.used -= buffer.size
            else:
                self.absent.discard(buffer)
                self.absent_bytes -= buffer.size
            if buffer.stays_on_host and self.transfers:
                self.transfers.follow_users(buffer)
            if buffer.copy:
                self.forget_copy(buffer)
            if buffer.program:
                self._release_sources(buffer)

    def note_size(self, buffer: Buffer) -> None:
        """After a write, which may have resized it."""
        storage = buffer()
        if storage is not None and buffer.away < OFFLOADED:
            size = private.storage_bytes(storage)
            if size != buffer.size:
                self.used += size - buffer.size
                buffer.size, buffer.identity = size, 0

    def identity(self, buffer: Buffer) -> int:
        """An address that is its alone for life, wherever it is."""
        if not buffer.identity:
            buffer.identity = self._next_identity
            self._next_identity += (buffer.size // 512 + 2) * 512
        return buffer.identity

    def forget_all(self) -> None:
        for buffer in self.present:
            if (storage := buffer()) is not None:
                del storage.snugfit_buffer

    def start_offload(self, buffer: Buffer) -> bool:
        """False if the host has no space."""
        storage = buffer()
        if buffer.copy or storage is None:
            return True
        if not self.transfers or not self.reserve_copy(buffer):
            return False
        self.transfers.follow_users(buffer)
        self.transfers.start(buffer, tensor_on(storage, torch.uint8), is_outward=True)
        self.totals.offloaded += buffer.size
        return True

    def reserve_copy(self, buffer: Buffer) -> bool:
        buffer.copy = self.host.allocate(buffer.size)
        if not buffer.copy:  # Copies of what is on the card anyway make way, the largest first.
            spare = [one for one in self.present if one.copy and one not in self.locked]
            spare.sort(key=lambda one: (one.size, one.born))
            while spare and not buffer.copy:
                self.forget_copy(spare.pop())
                buffer.copy = self.host.allocate(buffer.size)
        return buffer.copy is not None

    def offload(self, buffer: Buffer) -> bool:
        if not self.start_offload(buffer):
            return False
        self._vacate(buffer, OFFLOADED)
        return True

    def drop(self, buffer: Buffer, program: Program) -> None:
        self.forget_copy(buffer)
        buffer.program = program
        self.totals.dropped += buffer.size
        for source in program.sources:
            if not source.dependents:
                source.dependents, source.held_since = set(), self.tick
            source.dependents.add(buffer)
            source.was_moved = True
        self._vacate(buffer, DROPPED)

    def _vacate(self, buffer: Buffer, state: int) -> None:
        self.settle(buffer)
        if buffer.streams and self.transfers:
            self.transfers.hold_back_users(buffer)
        buffer.away, size = state, buffer.size
        self.present.remove(buffer)
        self.absent.add(buffer)
        self.used -= size
        self.absent_bytes += size
        if (storage := buffer()) is None:
            return
        if private.swap_storages:
            address = buffer.copy.address if buffer.copy else 0
            private.swap_storages(storage, private.storage_at(address, self.device, size))
        else:
            private.resize_storage(storage, 0)

    def _mark_present(self, buffer: Buffer, state: int) -> None:
        buffer.away, buffer.used = state, self.tick
        self.absent.remove(buffer)
        self.present.add(buffer)
        self.used += buffer.size
        self.absent_bytes -= buffer.size

    def start_fetch(self, buffer: Buffer) -> None:
        """The card may refuse, and then nothing has changed."""
        storage = buffer()
        if self.transfers and storage is not None:
            if private.swap_storages:
                on_card = torch.empty(buffer.size, dtype=torch.uint8, device=self.device)
            else:
                private.resize_storage(storage, buffer.size)
                on_card = tensor_on(storage, torch.uint8)
            self._mark_present(buffer, ARRIVING)
            self.transfers.start(buffer, on_card, is_outward=False)

    def settle(self, buffer: Buffer) -> None:
        """Waits for any copy of it that is under way."""
        if self.transfers and buffer in self.transfers.under_way:
            on_card = self.transfers.finish(buffer)
            if buffer.away == ARRIVING:
                buffer.away = PRESENT
                if private.swap_storages and (storage := buffer()) is not None:
                    private.swap_storages(storage, on_card.untyped_storage())

    def settle_all(self) -> None:
        for buffer in list(self.transfers.under_way) if self.transfers else ():
            self.settle(buffer)

    def bring(self, buffers: Iterable[Buffer]) -> None:
        """Makes them usable, and leaves them locked."""
        buffers = list(buffers)
        self.locked += buffers
        for buffer in buffers:
            if buffer.away == DROPPED:
                self._recompute(buffer)
        for buffer in buffers:
            if buffer.away == OFFLOADED and not buffer.stays_on_host:
                self.insist(buffer.size, self.start_fetch, buffer)
        for buffer in buffers:
            if buffer.away:
                self.settle(buffer)

    def _recompute(self, wanted: Buffer) -> None:
        """Sources that are dropped themselves come first. They may be too many for recursion."""
        waiting = [(wanted, len(self.locked))]
        while waiting:
            buffer, depth = waiting[-1]
            storage, program = buffer(), buffer.program
            if storage is None or program is None:
                waiting.pop()
                continue
            missing = next((one for one in program.sources if one.away == DROPPED), None)
            if missing:
                self.locked.append(missing)
                waiting.append((missing, len(self.locked)))
                continue
            self.bring(program.sources)
            self._fill(buffer, storage, run_program(program, buffer, self.insist))
            self.totals.recomputed += buffer.size
            del self.locked[depth:], program
            self._release_sources(buffer)
            waiting.pop()

    def _fill(self, buffer: Buffer, storage: Any, value: Any) -> None:
        if private.storage_bytes(value) != buffer.size:
            raise RuntimeError(f"snugfit recomputed {buffer.size} bytes as another size.")
        if private.swap_storages:
            private.swap_storages(storage, value)
        else:
            self.insist(2 * buffer.size, private.resize_storage, storage, buffer.size)
            tensor_on(storage, torch.uint8).copy_(tensor_on(value, torch.uint8))
        buffer.was_moved = True
        self._mark_present(buffer, PRESENT)

    def _release_sources(self, buffer: Buffer) -> None:
        assert buffer.program
        sources = list(buffer.program.sources)
        buffer.program = None
        for source in sources:
            assert source.dependents
            source.dependents.remove(buffer)
            if source() is None:
                source.died = source.held_since

    def before_write(self, buffer: Buffer) -> None:
        """Whatever needs the old value gets it now, and nothing can come to need it."""
        if buffer.dependents:
            self.recompute_dependents(buffer)
        if buffer.copy and buffer.away != OFFLOADED:
            self.forget_copy(buffer)
        buffer.version += 1
        buffer.recipe = ()

    def recompute_dependents(self, buffer: Buffer) -> None:
        """Until the write, none may be dropped again: a buffer that is exposed is no source."""
        buffer.exposed += 1
        try:
            while buffer.dependents:
                depth = len(self.locked)
                self.bring([next(iter(buffer.dependents))])
                del self.locked[depth:]
                self.bury()
        finally:
            buffer.exposed -= 1

    def forget_copy(self, buffer: Buffer) -> None:
        if buffer.copy:
            self.settle(buffer)
            self.host.free(buffer.copy)
            buffer.copy = None

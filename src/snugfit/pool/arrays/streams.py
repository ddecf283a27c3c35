"""A core as CuPy's allocator, which keeps CUDA streams apart. Cython compiles this file.

A free on the host does not mean that the GPU has finished with the block.

While one stream alone has allocated, its blocks go straight back to the core, since its own work
runs in order. Once there are several, the core's holes have no work pending: a freed block is held
on its stream's shelf, for that stream alone, until the device has been synchronised.

A block that is freed while another stream is current may be in use on both. It is held for nobody.

The GIL guards all of this. It can be lost where Python is called or a container is made, so neither
comes between a check and what relies on it.
"""

import threading
from typing import Any

import cython
from cython import cclass, cfunc, declare, final, no_gc
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.snugfit.pool.arena import give, take
from cython.cimports.snugfit.pool.arrays.abi import Py_IsInitialized
from cython.cimports.snugfit.pool.core import Core

_ROUNDING = declare(uint64_t, 511)  # CuPy's pool aligns to 512 bytes, as textures need.
_LEGACY = declare(uint64_t, 1)  # This handle and 0 are the one default stream.
_PER_THREAD = declare(uint64_t, 2)  # This one is another stream in each thread.
_MOST_LANES = declare(cython.int, 64)


@final
@cclass
class Shelf:
    """Freed blocks that may have work pending."""

    addresses: list[Any]
    count: cython.Py_ssize_t  # The rest are stale. Shortening a list would cost a realloc.
    is_listed: cython.bint  # In its pool's `stocked`.

    def __cinit__(self) -> None:
        self.addresses = []


@final
@cclass
class Lane:
    """One stream's place in the pool."""

    stream: object  # Kept alive, or a new stream could get its handle while its work runs.
    handle: object
    can_capture: cython.bint
    shelves: dict[object, Any]  # By size.

    @cfunc
    def shelf(self, size: object) -> Shelf:
        return self.shelves.get(size) or self.shelves.setdefault(size, Shelf())


@cclass
class Streams(Core):  # type: ignore[misc]
    """A subclass supplies `_on_miss(size)`, `_settle()` and `release_free_regions()`."""

    serving = declare(cython.bint, visibility="public")
    fallback = declare(object, visibility="public")  # The allocator for what is not served.
    held_bytes = declare(uint64_t, visibility="readonly")
    most_held: uint64_t
    live_blocks: uint64_t
    device: Any

    lanes: dict[object, Any]
    recent: Lane  # A shortcut past `lanes`.
    first: Lane | None
    several: cython.bint
    holes_pending: cython.bint  # The first stream's work may lie in holes that others could get.
    thread: Any

    nobodys: Shelf
    stocked: list[Any]  # The shelves that have held a block since the device last caught up.
    settling: list[Any]  # Addresses that are off their shelves, and wait for the device.

    get_device: Any
    get_stream: Any
    is_capturing: Any
    memory_type: Any
    pointer_type: Any

    def _connect(self, cuda: Any, device: int, most_held: int) -> None:
        self.get_device, self.is_capturing = cuda.runtime.getDevice, cuda.runtime.streamIsCapturing
        self.get_stream = cuda.get_current_stream
        self.memory_type, self.pointer_type = cuda.UnownedMemory, cuda.MemoryPointer
        self.device, self.most_held = device, most_held
        self.lanes, self.recent, self.thread = {}, Lane(), threading.local()
        self.nobodys, self.stocked, self.settling = Shelf(), [], []

    def malloc(self, size: int64_t) -> Any:
        """CuPy's allocator: a MemoryPointer to `size` bytes for the current stream."""
        if not self.serving or size <= 0 or self.get_device() != self.device:
            return self.fallback(size)
        lane: Lane = self._current_lane()
        if lane.can_capture and self.is_capturing(lane.handle):
            return self.fallback(size)  # A graph uses its blocks again at every launch.
        if self.first is None:
            self.first = lane
        elif lane is not self.first and not self.several:
            self.several = self.holes_pending = True

        rounded: uint64_t = (size + _ROUNDING) & ~_ROUNDING
        boxed: Any = rounded
        shelf: Shelf | None = lane.shelves.get(boxed) if self.several else None
        if shelf is not None and shelf.count:
            shelf.count -= 1
            address = shelf.addresses[shelf.count]
            self.held_bytes -= rounded
        else:
            address, shelf = self._take_hole(rounded) or self._on_miss(boxed), None
        block: Block = Block.__new__(Block)
        block.pool, block.lane, block.shelf = self, lane, shelf
        block.address, block.size = address, rounded
        self.live_blocks += 1
        return self.pointer_type(self.memory_type(address, boxed, block, self.device), 0)

    def _free_held(self, synchronize: Any) -> None:
        """Frees what is held now, once the device has caught up. One thread at a time calls it."""
        holes_pending: cython.bint = self.holes_pending
        while self.stocked:
            shelf: Shelf = self.stocked.pop()
            del shelf.addresses[shelf.count :]
            self.settling += shelf.addresses
            shelf.count, shelf.is_listed = 0, False
        self.held_bytes = 0
        self._tidy_lanes()
        if self.settling or holes_pending:
            synchronize()
        while self.settling:
            give(self.arena, self.settling.pop())
        if holes_pending:
            self.holes_pending = False

    @cfunc
    def _tidy_lanes(self) -> cython.void:
        lane: Lane
        for lane in list(self.lanes.values()):
            lane.shelves.clear()
        if len(self.lanes) > _MOST_LANES:
            self.lanes, self.recent = {}, Lane()

    @cfunc
    def _current_lane(self) -> Lane:
        stream = self.get_stream(self.device)
        if stream is self.recent.stream:
            return self.recent
        handle: uint64_t = stream.ptr
        key: object = None
        if handle == _PER_THREAD:
            key = vars(self.thread).setdefault("key", object())
        elif handle > _LEGACY:
            key = id(stream)
        lane: Lane = self.lanes.get(key)  # type: ignore[assignment]
        if lane is None:
            lane = Lane()
            lane.stream, lane.handle, lane.shelves = stream, handle, {}
            lane.can_capture = handle > _LEGACY
            lane = self.lanes.setdefault(key, lane)
        if handle != _PER_THREAD:
            self.recent = lane
        return lane

    @cfunc
    def _take_hole(self, size: uint64_t) -> uint64_t:
        # Held blocks scatter the live ones, and lanes keep their streams alive.
        if self.holes_pending or self.held_bytes > self.most_held or len(self.lanes) > _MOST_LANES:
            self._settle()
        return take(self.arena, size)

    @cfunc
    def _put_back(
        self, address: Any, size: uint64_t, lane: Lane, shelf: Shelf | None
    ) -> cython.void:
        if self._current_lane() is not lane:
            self._hold(address, size, self.nobodys)
        elif self.several:
            self._hold(address, size, lane.shelf(size) if shelf is None else shelf)
        else:
            give(self.arena, address)
        self.live_blocks -= 1
        if not self.live_blocks and not self.serving:
            self.release_free_regions()

    @cfunc
    def _hold(self, address: Any, size: uint64_t, shelf: Shelf) -> cython.void:
        if shelf.count < len(shelf.addresses):
            shelf.addresses[shelf.count] = address
        else:
            shelf.addresses.append(address)
        shelf.count += 1
        self.held_bytes += size
        if not shelf.is_listed:
            shelf.is_listed = True
            self.stocked.append(shelf)


@final
@no_gc
@cython.freelist(32)
@cclass
class Block:
    """Owns a chunk. The collector can't see its pool, which so outlasts it."""

    pool: Streams
    lane: Lane
    shelf: Shelf | None  # The one that it came from, which saves a look-up.
    address: Any
    size: uint64_t

    def __dealloc__(self) -> None:
        if Py_IsInitialized():
            self.pool._put_back(self.address, self.size, self.lane, self.shelf)

"""PyTorch's caching allocator, with its default settings, as a second policy on the same core."""

from collections.abc import MutableSequence, Sequence
from itertools import count

from snugfit.pool.regions import Regions, Stats
from snugfit.pool.sources import Addresses
from snugfit.records.heap import Heap
from snugfit.records.sizes import MIB, round_up
from snugfit.records.trace import Recording, Segment

GRANULARITY = 512
LARGEST_SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
MEDIUM_SEGMENT = 20 * MIB
SMALLEST_OWN_SEGMENT = 10 * MIB


def segment_size(size: int) -> int:
    if size <= LARGEST_SMALL_REQUEST:
        return SMALL_SEGMENT
    if round_up(size, GRANULARITY) < SMALLEST_OWN_SEGMENT:
        return MEDIUM_SEGMENT
    return round_up(size, 2 * MIB)


class _Cache(Regions):
    """The small or the large blocks of one stream."""

    def __init__(self, limit: int, source: Addresses, small: bool) -> None:
        # A large block splits only where more than 1 MiB is left over.
        super().__init__(limit, source, GRANULARITY, GRANULARITY if small else MIB + 1)

    def adopt(self, segment: Segment) -> None:
        end = segment.address
        for chunk in segment.chunks:
            if chunk.address > end:
                self._extend(segment.address, chunk.address - end)
            self._extend(segment.address, chunk.size, chunk.requested or chunk.size)
            end = chunk.address + chunk.size
        if segment.address + segment.size > end:
            self._extend(segment.address, segment.address + segment.size - end)


class CachingPool:
    """Plays one trace. With a recording, it starts from that state and uses its segments."""

    def __init__(self, limit: int, recording: Recording | None = None) -> None:
        self.limit = limit
        self._source = Addresses(_apart_from(recording)) if recording else Addresses()
        self._caches: dict[tuple[int, bool], _Cache] = {}
        self._pool_bytes = 0
        self._streams = recording.streams if recording else ()
        self._restored = 0
        if recording and sum(segment.size for segment in recording.start) > limit:
            recording = None  # That state does not fit, so its blocks are placed afresh.
        self._recording = recording  # Dropped at the first address that differs.
        self._addresses = recording.addresses if recording else ()
        for segment in recording.start if recording else ():
            self._cache(segment.stream, segment.small).adopt(segment)
            self._pool_bytes += segment.size
            self._restored += len(segment.chunks)
        self.peak_pool_bytes = self._pool_bytes

    @property
    def stats(self) -> Stats:
        parts = [cache.stats for cache in self._caches.values()]
        in_use = sum(part.in_use_bytes for part in parts)
        return Stats(
            limit_bytes=self.limit,
            pool_bytes=self._pool_bytes,
            in_use_bytes=in_use,
            peak_bytes=in_use,  # The caches peak at different moments, so only now is known.
            largest_allocation_bytes=max((p.largest_allocation_bytes for p in parts), default=0),
            largest_free_bytes=max((part.largest_free_bytes for part in parts), default=0),
            allocations=sum(part.allocations for part in parts),
        )

    def heap(self) -> Heap:
        heaps = [cache.heap() for cache in self._caches.values()]
        return Heap(
            tuple(sorted(chunk for heap in heaps for chunk in heap.chunks)),
            tuple(sorted(region for heap in heaps for region in heap.regions)),
        )

    def play(
        self,
        events: Sequence[int],
        sizes: Sequence[int],
        offsets: MutableSequence[int],
        base: int,
        span: range,
    ) -> int:
        """Plays a span of events, and returns where it stopped: early, at a refusal."""
        for position in span:
            event = events[position]
            block = max(event, ~event)
            if not (size := sizes[block]):
                continue
            stream = self._streams[block] if self._streams else 0
            cache = self._cache(stream, size <= LARGEST_SMALL_REQUEST)
            if event < 0:
                cache.free(offsets[block] + base if offsets[block] >= 0 else 0)
            elif address := self._place(cache, block, size):
                offsets[block] = address - base
            else:
                return position
        return span.stop

    def _place(self, cache: _Cache, block: int, size: int) -> int:
        if block < self._restored:
            return self._addresses[block]
        recording = self._recording
        for segment in recording.freed_segments.get(block, ()) if recording else ():
            for holder in self._caches.values():
                self._pool_bytes -= holder._release(segment) if segment in holder._regions else 0
        address: int = cache._take(size) or self._grow(cache, block, size)
        if recording and address != recording.addresses[block]:
            self._recording = None
        return address

    def _grow(self, cache: _Cache, block: int, size: int) -> int:
        needed = segment_size(size)
        if self._pool_bytes + needed > self.limit:
            self._pool_bytes -= sum(held.release_free_regions() for held in self._caches.values())
        if self._pool_bytes + needed > self.limit:
            return 0
        recorded = self._recording.new_segments.get(block) if self._recording else None
        cache.adopt(Segment(recorded or self._source.acquire(needed), needed, 0, False))
        self._pool_bytes += needed
        self.peak_pool_bytes = max(self.peak_pool_bytes, self._pool_bytes)
        return int(cache._take(size))

    def _cache(self, stream: int, small: bool) -> _Cache:
        if (stream, small) not in self._caches:
            self._caches[stream, small] = _Cache(self.limit, self._source, small)
        return self._caches[stream, small]


def _apart_from(recording: Recording) -> int:
    """Where to put the segments that were not recorded: in 16 TiB that the device did not use."""
    starts = [*(segment.address for segment in recording.start), *recording.new_segments.values()]
    used = {address >> 44 for address in starts}
    return next(span << 44 for span in count(1) if span not in used)

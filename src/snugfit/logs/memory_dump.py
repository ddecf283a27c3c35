"""The files that TensorFlow writes under TF_BFC_MEMORY_DUMP: a MemoryDump protocol buffer."""

import re
from collections import Counter
from collections.abc import Iterator

from snugfit.records.errors import InputError
from snugfit.records.heap import GRANULARITY, Chunk, Heap, SizeGroup, regions_of
from snugfit.records.incident import Incident, PoolState
from snugfit.records.sizes import round_up

_NAME, _CHUNK, _STATS = 1, 3, 5
_ADDRESS, _SIZE, _REQUESTED, _IN_USE = 1, 2, 3, 8
_ALLOCATIONS, _PEAK = 1, 3


def is_memory_dump(head: bytes) -> bool:
    """It opens with the allocator's name, and then the first bin."""
    match = re.match(rb"(?s)\n(.)([\w:.-]+)\x12", head)
    return match is not None and match[1][0] == len(match[2])


def read_memory_dump(content: bytes) -> Incident:
    name, chunks = None, []
    stats: Counter[int] = Counter()
    try:
        for number, value in _fields(content):
            if number == _NAME and isinstance(value, bytes):
                name = value.decode("utf-8", "replace")
            elif number == _CHUNK:
                fields = _numbers(value)
                in_use = bool(fields[_IN_USE])
                requested = fields[_REQUESTED] if in_use else None
                chunks.append(Chunk(fields[_ADDRESS], fields[_SIZE], in_use, requested))
            elif number == _STATS:
                stats = _numbers(value)
    except (IndexError, ValueError):
        raise InputError("it is a TensorFlow memory dump that is damaged or cut short.") from None
    chunks.sort(key=lambda chunk: chunk.address)
    # Sizes as asked for, since a chunk that was handed over whole hides its tensor's.
    copies = Counter(round_up(c.requested or c.size, GRANULARITY) for c in chunks if c.in_use)
    groups = tuple(SizeGroup(*group) for group in sorted(copies.items()))
    pool = PoolState(
        name,
        in_use_bytes=sum(chunk.size for chunk in chunks if chunk.in_use),
        largest_free_bytes=max((chunk.size for chunk in chunks if not chunk.in_use), default=0),
        reserved_bytes=sum(chunk.size for chunk in chunks),
        peak_bytes=stats.get(_PEAK),
        allocations=stats.get(_ALLOCATIONS),
    )
    # One is written at every failed attempt, so it can't tell whether the job died.
    heap = Heap(tuple(chunks), regions_of(chunks), groups)
    return Incident("tensorflow", None, pool=pool, heap=heap, dialect="tf2")


def _numbers(message: int | bytes) -> Counter[int]:
    if not isinstance(message, bytes):
        raise ValueError
    return Counter({number: value for number, value in _fields(message) if isinstance(value, int)})


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    place = 0
    while place < len(message):
        tag, place = _varint(message, place)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, place = _varint(message, place)
            yield number, value
            continue
        if wire_type == 2:
            length, place = _varint(message, place)
        else:
            length = [8, 4][[1, 5].index(wire_type)]
        if place + length > len(message):
            raise ValueError
        yield number, message[place : place + length]
        place += length


def _varint(message: bytes, place: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[place]
        place += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, place
    raise ValueError

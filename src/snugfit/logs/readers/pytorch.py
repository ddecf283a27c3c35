"""PyTorch's out-of-memory errors, in each of their wordings."""

from snugfit.logs.failure import Failure
from snugfit.logs.scan import note, on
from snugfit.logs.story import Hit, Story
from snugfit.records.incident import Sign

NAME = "pytorch"

note(Sign.CPU_BUILD, "compiled", "Torch not compiled with CUDA enabled", NAME)
note(Sign.CARD_UNSUPPORTED, "compatible", "is not compatible with the current PyTorch", NAME)
note(Sign.NO_CARD, "available:", "GPU available: False", NAME)
note(Sign.DEVICE_READY, "available:", r"GPU available: True(?: \(\w+\))?, used: True", NAME)
note(Sign.SHARED_MEMORY_FULL, "shared", r"(?:insufficient|out of) shared memory", NAME)


def _refused(story: Story, hit: Hit, size: int | None) -> Failure:
    failure = story.error(hit, NAME, size)
    failure.size_is_exact = False
    return failure


def _current(story: Story, hit: Hit) -> Failure:
    """The failure whose message this clause is part of."""
    failure = story.reported
    return failure if failure and failure.framework == NAME else _refused(story, hit, None)


@on("Tried", r"Tried to allocate (?:more than )?<size>(?! on \w{6,7} pool)")
def _request(story: Story, hit: Hit, size: int) -> None:
    if "MPS" not in hit.before(200):
        story.reported = _refused(story, hit, size)


@on(
    "capacity;",
    r"\(\w{3} <int>; <size> total capacity; <size> already allocated; (?:<size> current active; )?"
    r"<size> free; (?:<size> allowed; )?<size> (cached|reserved)",
)
def _early_figures(story: Story, hit: Hit, card: int, total: int, used: int, *rest: object) -> None:
    _, free, allowed, held, word = rest
    assert isinstance(held, int)
    failure = _current(story, hit)
    story.mention(NAME, "torch1")
    reserved = held + used if word == "cached" else held
    failure.card = card
    failure.device.update(total_bytes=total, free_bytes=free)
    failure.pool.update(in_use_bytes=used, reserved_bytes=reserved, limit_bytes=allowed)
    if allowed:
        failure.signs[Sign.CAPPED] = hit.evidence


@on("capac", r"PU <int> has a total capaci?ty of <size>(?:,? of which <size> is free)?")
def _card(story: Story, hit: Hit, card: int, total: int, free: int | None) -> None:
    failure = _current(story, hit)
    story.mention(NAME, "torch2")
    failure.card = card
    failure.device = {"total_bytes": total, "free_bytes": free} | failure.device


@on("process Process", r"(?:this p|P)rocess has <size> memory in use")
def _own_share(story: Story, hit: Hit, size: int) -> None:
    _current(story, hit).device.setdefault("own_bytes", size)


@on("allowed;", r"(?:use\.|free\.) <size> allowed;")
def _cap(story: Story, hit: Hit, size: int) -> None:
    failure = _current(story, hit)
    failure.pool["limit_bytes"] = size
    failure.signs[Sign.CAPPED] = hit.evidence


@on(
    "unallocated",
    r"allocated memory <size> is allocated by PyTorch,(?s:.){0,120}?and <size> is reserved",
)
def _figures(story: Story, hit: Hit, used: int, idle: int) -> None:
    failure = _current(story, hit)
    failure.pool = {"in_use_bytes": used, "reserved_bytes": used + idle} | failure.pool
    failure.signs.setdefault(Sign.IN_USE, hit.evidence)


@on(
    "MPS",
    r"MPS allocated: <size>, other allocations: <size>, max allowed: <size>\)"
    r"(?:\. Tried to allocate <size>)?",
)
def _metal(story: Story, hit: Hit, used: int, other: int, limit: int, size: int | None) -> None:
    failure = _refused(story, hit, size)
    failure.pool.update(name="mps", in_use_bytes=used, limit_bytes=limit)
    failure.device["own_bytes"] = used + other


@on("error", r"(?:CUDA|HIP) error: out of memory|cuda runtime error \(2\) : out of memory")
@on("DML", r"DML allocator out of memory")
@on("CUDA HIP XPU NPU", r"(?:CUDA|HIP|XPU|NPU) out of memory(?!\. Tried)")
def _bare_refusal(story: Story, hit: Hit) -> None:
    _refused(story, hit, None)


@on("DefaultCPUAllocator", r"DefaultCPUAllocator:(?s:.){0,40}?you tried to allocate <size>")
def _host_refused(story: Story, hit: Hit, size: int) -> None:
    failure = _refused(story, hit, size)
    failure.pool["name"] = "cpu"
    failure.signs[Sign.RAM_REFUSED] = hit.evidence

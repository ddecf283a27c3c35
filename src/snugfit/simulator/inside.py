"""What a process can ask about the simulated GPU that it is on. Standard library only.

Everything but `is_simulated` needs the process to be on it. A forked child starts from its
parent's figures, and from then on keeps its own.
"""

from __future__ import annotations

import ctypes
import os
from typing import TYPE_CHECKING, NamedTuple

from snugfit.simulator import library, workspaces

if TYPE_CHECKING:
    from snugfit.records.trace import Trace


class Copied(NamedTuple):
    to_card: int
    to_host: int


def is_simulated() -> bool:
    return library.is_loaded()


def has_real_values() -> bool:
    return library.settings().real_values


def unknown_calls() -> list[str]:
    """The calls that failed as unknown, in order, even where the framework swallowed the error."""
    return library.unknown_calls()


def bytes_copied() -> Copied:
    """So far, over all cards. A copy counts whether it was made or skipped."""
    state = library.state()
    return Copied(state.bytes_to_card, state.bytes_to_host)


def workspace_error_bytes() -> int:
    """How far the real library's largest workspace may lie from the model's, either way."""
    return workspaces.error_bytes


def optional_blocks(trace: Trace) -> frozenset[int]:
    """Convolutions' workspaces, each of which is freed as soon as its kernel is queued."""
    events, sizes = trace.events, workspaces.optional_sizes
    return frozenset(
        block
        for block, following in zip(events, events[1:])  # noqa: B905, RUF007
        if block >= 0 and following == ~block and trace.sizes[block] in sizes
    )


def used_bytes(card: int = 0) -> int:
    """What the frameworks hold of a card, the context aside."""
    return int(library.state().used[card])


def peak_bytes(card: int = 0) -> int:
    return int(library.state().peak[card])


def cards() -> int:
    return int(library.state().cards)


def set_cards(count: int) -> None:
    """For the programs that this process starts, and for itself if it has not yet counted them."""
    library.state().cards, name = count, f"{library.SETTING}_STATE"
    os.environ[name] = f"{count} {os.environ[name].partition(' ')[2]}"


def last_refused_bytes() -> int:
    """By TensorFlow's allocator, whose error does not always say. 0 if it has refused nothing."""
    return ctypes.c_int64.in_dll(library.functions(), "snugfit_last_refused").value


def report_pool_limit(limit: int) -> None:
    """The most that TensorFlow's allocators say they may hold, however much they really may."""
    ctypes.c_int64.in_dll(library.functions(), "snugfit_reported_limit").value = limit


def report_free(memory: int) -> float:
    """Of unlimited cards. Their total stays, as XLA compiles for it. Gives the ratio of the two."""
    state = library.state()
    state.memory = memory
    return memory / int(state.total)


def set_memory(memory: int, *, unlimited: bool = False) -> None:
    """Changes what each card can hand out, as `environment` would have set it."""
    state = library.state()
    if memory > state.total:
        state.total = memory + max(0, state.total - state.memory)
    state.memory = memory
    state.limit = 1 << 62 if unlimited else memory

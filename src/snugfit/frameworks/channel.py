"""How the planner and a job's process talk: pickles, over a socket in the run's folder.

The process connects and says one of the things below. Once it is `Ended` with a job, it answers
calls of that job's methods, each a name and its arguments, until the planner hangs up.
"""

from __future__ import annotations

import os
import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.records.job import Remedy
from snugfit.sizing.target import Target

FOLDER = "SNUGFIT_PLAN_FOLDER"
FIRST_PROCESS = "SNUGFIT_PLAN_PID"
REQUEST = "request"
RANKS = "ranks"  # The socket on which the planner asks for another rank.


class Request(NamedTuple):
    target: Target
    simulated: bool
    cards: int = 1
    remedies: tuple[Remedy, ...] = ()
    # Whether loops run to their ends, as the script failed when they were cut.
    in_full: bool = False
    recorded_pool: int | None = None  # Where an earlier start found the size that it must have.


class Ended(NamedTuple):
    is_last: bool  # Whether the command ends with this process.
    error: str | None = None  # Why there is no job.


class Forkable(NamedTuple):
    """The process waits. For each tuple of remedies and socket that it is sent, a copy goes on."""

    is_last: bool
    for_any_batch: Remedy | None = None  # A run with this on answers for every batch size.


class Restart(NamedTuple):
    """The command must be started again, with these fields of its `Request` changed."""

    changes: dict[str, Any]


@dataclass(frozen=True)
class Sealed:
    """A function that the planner passes on without importing its framework."""

    pickled: bytes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pickle.loads(self.pickled)(*args, **kwargs)


def sealed(remedy: Remedy) -> Remedy:
    return replace(remedy, turn_on=Sealed(pickle.dumps(remedy.turn_on)))


def unsealed(remedy: Remedy) -> Remedy:
    turn_on: Callable[..., Any] = remedy.turn_on
    return (
        replace(remedy, turn_on=pickle.loads(turn_on.pickled))
        if isinstance(turn_on, Sealed)
        else remedy
    )


@contextmanager
def address(folder: Path, name: str = "socket") -> Iterator[str]:
    """A socket's path may have only 108 bytes, so it is named through the open folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def connect(folder: Path, name: str = "socket") -> Connection:
    with address(folder, name) as path, socket.socket(socket.AF_UNIX) as end:
        end.setblocking(True)
        end.connect(path)
        return Connection(end.detach())

"""A job's processes, and what they are doing."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

import psutil

_COMPILERS = {"ptxas", "nvcc", "cicc", "nvlink", "cc1", "cc1plus", "cl.exe", "ptxas.exe"}


class Activity(NamedTuple):
    cpu_seconds: float = 0  # So far, like the bytes read.
    read_bytes: int | None = None
    ram_bytes: int | None = None
    is_runnable: bool = False
    is_compiling: bool = False


class Tree:
    """What we start from now on, and its offspring. A process stays in when its parent dies."""

    def __init__(self, is_helper: Callable[[int], bool]) -> None:
        self.leader: int | None = None
        self._is_helper = is_helper
        self._seen = set(psutil.pids())
        self._members: dict[int, psutil.Process] = {}
        self._lock = Lock()

    def members(self) -> list[psutil.Process]:
        """Only newcomers are examined, which keeps this cheap on a crowded node."""
        with self._lock:
            present = set(psutil.pids())
            parents = {}
            for pid in present - self._seen:
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    parents[process] = process.ppid()
            self._seen = present
            family = {*self._members, os.getpid()}
            while born := [process for process, parent in parents.items() if parent in family]:
                for process in born:
                    del parents[process]
                    family.add(process.pid)
                    self._members[process.pid] = process
            self._members = {
                pid: process
                for pid, process in self._members.items()
                if pid in present and not self._is_helper(pid)
            }
            return list(self._members.values())

    def living(self) -> list[psutil.Process]:
        alive = []
        for process in self.members():
            with suppress(psutil.Error):
                if not self._has_ended(process):
                    alive.append(process)
        return alive

    def activity(self, members: list[psutil.Process]) -> Activity:
        cpu_seconds, reads, sizes = 0.0, [], []
        is_runnable = is_compiling = False
        for process in members:
            with suppress(psutil.Error), process.oneshot():
                times = process.cpu_times()  # A child's time passes to the parent that reaps it.
                cpu_seconds += times.user + times.system + times.children_user
                cpu_seconds += times.children_system
                if self._has_ended(process):
                    continue
                # Elsewhere, every process that is not suspended is called running.
                is_runnable |= sys.platform == "linux" and process.status() == "running"
                is_compiling |= process.name() in _COMPILERS
                sizes.append(process.memory_info().rss)
                if hasattr(process, "io_counters"):
                    reads.append(process.io_counters().read_bytes)
        read_bytes, ram_bytes = (sum(figures) if figures else None for figures in (reads, sizes))
        return Activity(cpu_seconds, read_bytes, ram_bytes, is_runnable, is_compiling)

    def _has_ended(self, process: psutil.Process) -> bool:
        if process.status() != psutil.STATUS_ZOMBIE:
            return False
        if sys.platform != "win32" and process.pid != self.leader:
            with suppress(ChildProcessError):  # An orphan is ours to reap.
                os.waitpid(process.pid, os.WNOHANG)
        return True

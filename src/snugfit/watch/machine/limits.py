"""The RAM and CPU that this process and its children may use, and the kernel's kills for RAM."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from snugfit.records.machine import Ram

PROC = Path("/proc")


class Kills(NamedTuple):
    total: int
    is_cgroup: bool  # Otherwise it counts the whole machine's.


class Limits:
    """Reads cgroups of either version. A limit on any ancestor binds too."""

    def __init__(self) -> None:
        self._folders = _cgroup_folders("memory")
        machine = psutil.virtual_memory().total
        self._capped = [one for one in self._folders if 0 < (_memory_limit(one) or 0) < machine]

    def ram(self) -> Ram:
        machine = psutil.virtual_memory()
        # Slurm and Docker users need to hear of their limit, so a cgroup wins a tie.
        choices = [
            *filter(None, map(_cgroup_ram, self._capped)),
            Ram(machine.total, machine.available),
        ]
        return min(choices, key=lambda ram: ram.free_bytes)

    def cgroup_bytes(self) -> int | None:
        return min(filter(None, map(_memory_limit, self._capped)), default=None)

    def kills(self) -> Kills | None:
        """Version 2 counts a cgroup's descendants with it, and version 1 only its own processes."""
        for folder in self._folders:
            for name in ("memory.events", "memory.oom_control"):
                if (total := _table(folder / name).get("oom_kill")) is not None:
                    return Kills(total, is_cgroup=True)
        total = _table(PROC / "vmstat").get("oom_kill")
        return None if total is None else Kills(total, is_cgroup=False)


def usable_cores() -> float:
    process = psutil.Process()
    cores = [float(psutil.cpu_count() or 1)]
    if hasattr(process, "cpu_affinity"):
        cores.append(len(process.cpu_affinity()))
    for folder in _cgroup_folders("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(read_text(folder / name) for name in files).split()
        if len(words) == 2 and all(word.isdigit() for word in words):
            cores.append(int(words[0]) / int(words[1]))
    return min(cores)


def read_text(path: Path) -> str:
    """Empty where the system has no such file, or withholds it."""
    with suppress(OSError):
        return path.read_bytes().decode(errors="replace")
    return ""


def _cgroup_folders(controller: str) -> list[Path]:
    """Ours, then its ancestors."""
    lines = [line.split(":", 2) for line in read_text(PROC / "self/cgroup").splitlines()]
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    is_old = controller in paths
    path = PurePosixPath(paths.get(controller if is_old else "", "/"))
    for line in read_text(PROC / "self/mountinfo").splitlines():
        words = line.split()
        root, mount, options = words[3], words[4].replace("\\040", " "), words[-1].split(",")
        kind = words[words.index("-") + 1]
        if (kind == "cgroup" and controller in options) if is_old else kind == "cgroup2":
            # A container is often shown only its own cgroup, under the host's name for it.
            inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            return [Path(mount, part) for part in (inner, *inner.parents)]
    return []


def _memory_limit(folder: Path) -> int | None:
    return _number(folder, "memory.max", "memory.limit_in_bytes")


def _cgroup_ram(folder: Path) -> Ram | None:
    limit, used = _memory_limit(folder), _number(folder, "memory.current", "memory.usage_in_bytes")
    if limit is None or used is None:
        return None
    stat = _table(folder / "memory.stat")
    cache = sum(
        stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
    )
    return Ram(limit, min(limit, max(0, limit - used + cache)), is_cgroup=True)


def _number(folder: Path, *names: str) -> int | None:
    texts = (read_text(folder / name).strip() for name in names)
    return next((int(text) for text in texts if text.isdigit()), None)


def _table(path: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in read_text(path).splitlines())
    return {name: int(figure) for name, _, figure in pairs if figure.isdigit()}

"""Trace files: `a ID BYTES` allocates, `f ID` frees, and `#` starts a comment."""

from array import array
from collections.abc import Iterable
from pathlib import Path

from snugfit.pool.core import LARGEST_SIZE
from snugfit.records.errors import InputError
from snugfit.records.trace import Trace


def parse_trace(lines: Iterable[str], name: str) -> Trace:
    sizes, events = array("q"), array("q")
    live: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        match line.partition("#")[0].split():
            case ["a", key, size] if size.isdecimal() and len(size) < 19 and key not in live:
                live[key] = block = len(sizes)
                events.append(block)
                sizes.append(int(size))
            case ["f", key] if key in live:
                events.append(~live.pop(key))
            case []:
                pass
            case words:
                raise InputError(f"{name}, line {number}: {_fault(words, live)}")
    if not sizes:
        raise InputError(f"{name} has no allocations. A trace has lines such as 'a 1 4096'.")
    if sum(sizes) >= LARGEST_SIZE << 12:
        raise InputError(f"{name} allocates more than 1 EiB in all. Are its sizes in bytes?")
    return Trace(sizes, events)


def write_trace(trace: Trace, path: str | Path) -> None:
    """Writes a trace that `read_trace` and `snugfit replay` accept."""
    with Path(path).open("w", encoding="ascii") as file:
        file.writelines(
            f"a {event + 1} {trace.sizes[event]}\n" if event >= 0 else f"f {-event}\n"
            for event in trace.events
        )


def _fault(words: list[str], live: dict[str, int]) -> str:
    match words:
        case ["a", key, _] if key in live:
            return f"{key!r} is allocated again before it was freed."
        case ["a", _, size]:
            return f"{size[:40]!r} is not a whole number of bytes."
        case ["f", key]:
            return f"{key[:40]!r} is freed, but is not allocated at that point."
    return f"expected 'a ID BYTES' or 'f ID', but found {' '.join(words)[:40]!r}."

"""A checkup in the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from snugfit.records.machine import Checkup, Status
from snugfit.report.terminal import columns, plain

_COLOURS = {
    Status.PROBLEM: "red",
    Status.WARNING: "yellow",
    Status.UNKNOWN: "yellow",
    Status.OK: "green",
}


def checkup_view(checkup: Checkup) -> RenderableType:
    rows: list[Sequence[str | Text]] = [
        (
            plain(check.status, _COLOURS[check.status]),
            check.topic,
            plain(check.summary) + plain(f"\n{check.fix}" if check.fix else "", "bold"),
        )
        for check in checkup.checks
    ]
    return Group(
        plain(f"{checkup.summary}\n", f"bold {_COLOURS[checkup.status]}"),
        columns(rows, indent=0),
        plain(f"\nFrameworks are those of {checkup.python}.", "dim"),
    )

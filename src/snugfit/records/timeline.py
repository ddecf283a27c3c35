"""Figures over time, ready to draw."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Timeline:
    """A few thousand points at most: whoever makes one thins it, keeping the peaks."""

    moments: tuple[float, ...]
    series: dict[str, tuple[float | None, ...]]  # A value per moment; None is not known.
    moment_unit: Literal["event", "second"] = "event"
    value_unit: Literal["bytes", "percent"] = "bytes"
    stacked: bool = False  # Whether the series add up to a whole.
    limit: float | None = None

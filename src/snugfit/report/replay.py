"""A replay in the terminal."""

from rich.console import Group, RenderableType

from snugfit.records.trace import ReplaySummary
from snugfit.report import wording
from snugfit.report.diagnosis import diagnosis_view
from snugfit.report.terminal import columns, plain


def replay_view(replay: ReplaySummary) -> RenderableType:
    parts = [
        plain(wording.replay_verdict(replay), "bold green" if replay.fits else "bold red"),
        columns(wording.replay_figures(replay), right=[1]),
    ]
    return (
        Group(*parts, "", diagnosis_view(replay.diagnosis)) if replay.diagnosis else Group(*parts)
    )

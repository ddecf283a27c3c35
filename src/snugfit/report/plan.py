"""A Plan in the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from snugfit.records.plan import Plan
from snugfit.report import wording
from snugfit.report.diagnosis import heap_view
from snugfit.report.terminal import columns, plain


def plan_view(plan: Plan) -> RenderableType:
    return Group(*_parts(plan))


def _parts(plan: Plan) -> Iterator[RenderableType]:
    colour = "yellow" if plan.borderline else "red" if plan.fits is False else "green"
    yield plain(wording.plan_verdict(plan), f"bold {colour}")
    yield plain(f"{plan.method}\n", "dim")
    yield columns(wording.plan_figures(plan), right=[1])
    yield plain("\n" + "\n".join(wording.plan_remarks(plan)))
    if diagnosis := plan.diagnosis:
        yield plain(f"\n{diagnosis.summary}", "bold") + plain(
            f"  [{diagnosis.cause}]", "not bold dim"
        )
        yield from heap_view(diagnosis)
        if not any(what_if.fits for what_if in plan.what_ifs):
            yield from (plain(wording.fix_text(fix)) for fix in diagnosis.fixes[:1])
    if plan.what_ifs:
        yield plain("\nWhat if", "bold")
        yield columns(wording.what_if_rows(plan), right=[1])

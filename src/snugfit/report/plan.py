"""A Plan in the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from snugfit.records.plan import Plan
from snugfit.report import plan_wording, wording
from snugfit.report.diagnosis import heap_view
from snugfit.report.terminal import columns, plain


def plan_view(plan: Plan) -> RenderableType:
    return Group(*_parts(plan))


def _parts(plan: Plan) -> Iterator[RenderableType]:
    colour = "yellow" if plan.borderline else "red" if plan.fits is False else "green"
    yield plain(plan_wording.verdict(plan), f"bold {colour}")
    yield plain(f"{plan.method}\n", "dim")
    yield columns(plan_wording.figures(plan), right=[1])
    yield plain("\n" + "\n".join(plan_wording.remarks(plan)))
    if diagnosis := plan.diagnosis:
        yield plain(f"\n{diagnosis.summary}", "bold") + plain(
            f"  [{diagnosis.cause}]", "not bold dim"
        )
        yield from heap_view(diagnosis)
        # The first fixes are the what-ifs that fit, which have a table of their own.
        others = diagnosis.fixes[sum(bool(what_if.fits) for what_if in plan.what_ifs) :]
        yield from (plain(wording.fix_text(fix)) for fix in dict.fromkeys(others[:1] + others[-1:]))
    if plan.what_ifs:
        yield plain("\nWhat if", "bold")
        yield columns(plan_wording.what_if_rows(plan), right=[1])

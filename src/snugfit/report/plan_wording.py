"""A Plan's phrases, which the terminal and the page share."""

from snugfit.records.plan import Call, Plan
from snugfit.records.sizes import format_size as size


def verdict(plan: Plan) -> str:
    needs = f"it needs {size(plan.required_bytes)}"
    if plan.limit_bytes is None:
        return f"It needs a pool of {size(plan.required_bytes)}."
    room = f"{size(plan.limit_bytes)} on {plan.card}" if plan.card else size(plan.limit_bytes)
    outcome = "It fits" if plan.fits else "It does not fit"
    if plan.borderline:
        outcome = (
            "Borderline, and likely to fit" if plan.fits else "Borderline, and unlikely to fit"
        )
    return f"{outcome}: {needs}, and the pool has {room}."


def figures(plan: Plan) -> list[tuple[str, str, str]]:
    kinds = [f"{kind} {size(n)}" for kind, n in plan.by_kind.items() if n >= plan.peak_bytes / 100]
    low, high = map(size, plan.range_bytes)
    rows = [
        ("Tensors", plan.peak_bytes, ", ".join(kinds)),
        (
            "Fragmentation",
            plan.fragmentation_bytes,
            "holes, padding, and the order that threads take",
        ),
        ("Workspace", plan.workspace_bytes or None, "an allowance for libraries and for doubt"),
        ("Needed", plan.required_bytes, f"an estimate, from {low} to {high}"),
        ("Context", plan.context_bytes, "outside the pool: CUDA, and the framework's reserve"),
    ]
    return [(name, size(figure), remark) for name, figure, remark in rows if figure is not None]


def remarks(plan: Plan) -> list[str]:
    worst, most = plan.calls[0], plan.max_batch_size
    batch = f" with a batch of {worst.batch_size}" if worst.batch_size else ""
    layers = [f"{name} {size(n)}" for name, n in plan.by_layer.items()][:4]
    peaks: dict[str, int] = {}  # The highest at each place, of those in a loop.
    for call in plan.calls:
        peaks.setdefault(_call(call), call.peak_bytes)
    others = [f"{call} {size(peak)}" for call, peak in peaks.items()][1:6]
    covered = ", ".join(peaks)
    lines = [
        f"The peak is in {_call(worst)}{batch}: {', '.join(layers)}.",
        others and f"Other calls: {', '.join(others)}.",
        most == 0 and "No batch size fits.",
        most and f"The largest batch that fits is {most}.",
        plan.cards_that_fit and f"The smallest cards that fit: {', '.join(plan.cards_that_fit)}.",
        plan.limit_bytes is None
        and plan.device == "gpu"
        and not plan.cards_that_fit
        and "No single card fits.",
        *plan.caveats,
        plan.stopped and f"Planning stopped {plan.stopped}. It covered {covered}.",
    ]
    return [line for line in lines if isinstance(line, str) and line]


def what_if_rows(plan: Plan) -> list[tuple[str, str, str]]:
    rows = []
    for one in plan.what_ifs:
        tags = [
            f"{'saves' if one.saves_bytes >= 0 else 'costs'} {size(abs(one.saves_bytes))}",
            {True: "fits", False: "does not fit", None: ""}[one.fits],
            "changes results" if one.changes_results else "",
        ]
        rows.append((one.change, size(one.required_bytes), "; ".join(filter(None, tags))))
    return rows


def _call(call: Call) -> str:
    return f"{call.name} at {call.place}" if call.place else call.name

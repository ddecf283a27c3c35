"""The numbers behind the page's heap map and timeline."""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

from snugfit.records.diagnosis import Holder
from snugfit.records.heap import Heap, Kind
from snugfit.records.sizes import format_size
from snugfit.records.tensors import describe_tensor
from snugfit.records.timeline import Timeline

WIDTH, HEIGHT = 1000, 200


class Curve(NamedTuple):
    name: str
    path: str


class Chart(NamedTuple):
    curves: list[Curve]
    stacked: bool
    top: str
    end: str
    limit_y: float | None
    limit: str


def heap_map(heap: Heap, holders: tuple[Holder, ...] = ()) -> dict[str, Any]:
    """Columns of plain numbers, which keep a page of 100,000 chunks small and quick."""
    by_size = {size: holder for holder in holders for size in holder.chunk_sizes}
    labels: dict[tuple[str, str], int] = {("free", "free"): 0}
    numbers, jumps = [], []
    region_starts = {region.address for region in heap.regions}
    end = None
    for place, chunk in enumerate(heap.chunks):
        if not chunk.in_use:
            label = ("free", "free")
        elif owner := chunk.owner:
            tensor = f", {describe_tensor(owner.shape, owner.dtype)}" if owner.shape else ""
            label = (owner.kind, f"{owner.kind}: {owner.name}{tensor}")
        elif holder := by_size.get(chunk.size):
            label = (holder.kind, f"one of {holder.what}, {holder.role}")
        else:
            label = (Kind.OTHER, "in use")
        numbers.append(labels.setdefault(label, len(labels)))
        if chunk.address != end or chunk.address in region_starts:
            jumps.append((place, hex(chunk.address)))  # As text, since JavaScript has 53 bits.
        end = chunk.address + chunk.size
    sizes = [chunk.size for chunk in heap.chunks]
    return {"sizes": sizes, "labelOf": numbers, "labels": list(labels), "jumps": jumps}


def chart(timeline: Timeline) -> Chart:
    series = dict(timeline.series)
    if timeline.stacked:
        rows = [list(accumulate(v or 0 for v in row)) for row in zip(*series.values(), strict=True)]
        series = dict(reversed(list(zip(series, zip(*rows, strict=True), strict=False))))
    highest = max((v for values in series.values() for v in values if v is not None), default=0)
    limit = timeline.limit if timeline.limit and timeline.limit < 3 * highest else None
    top = 100 if timeline.value_unit == "percent" else max(highest, limit or 0, 1) * 1.04
    last = max(timeline.moments, default=0) or 1

    def path(values: tuple[float | None, ...]) -> str:
        runs = []
        for known, run in groupby(
            zip(timeline.moments, values, strict=True), lambda p: p[1] is not None
        ):
            if known:
                points = [
                    (WIDTH * at / last, HEIGHT * (1 - (value or 0) / top)) for at, value in run
                ]
                if timeline.stacked:
                    points = [(points[0][0], HEIGHT), *points, (points[-1][0], HEIGHT)]
                runs.append("M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points))
        return "".join(runs)

    return Chart(
        [Curve(name, path(values)) for name, values in series.items()],
        timeline.stacked,
        "100%" if timeline.value_unit == "percent" else format_size(top),
        f"{last:,.0f} {timeline.moment_unit}s",
        HEIGHT * (1 - limit / top) if limit else None,
        format_size(limit or 0),
    )

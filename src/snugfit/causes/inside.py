"""Causes in how the heap was used: one huge request, scattered holes, and steady growth."""

import math
import re

from snugfit.causes.attribution import STATE
from snugfit.causes.case import Case, Finding
from snugfit.causes.earlier_models import proof_of_earlier_models, release
from snugfit.causes.families import Family
from snugfit.causes.pricing import larger_card
from snugfit.causes.purpose import could_be_weight, is_copy_from_host, is_recurrent
from snugfit.causes.settings import how, setting
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import Kind
from snugfit.records.incident import Sign
from snugfit.records.sizes import GIB, KIB
from snugfit.records.sizes import format_size as size
from snugfit.records.tensors import describe_tensor

_LARGER_THAN_MOST_CARDS = 40 * GIB
_FIGURES = (Sign.REQUEST, Sign.LIMIT, Sign.IN_USE, Sign.ERROR)
_REBUILT = re.compile(r"(?:^|/)((?:sequential|model|training|functional)_(\d{1,6}))(?:_\d+)?/")


def oversized_tensor(case: Case) -> Finding | None:
    if not case.refused or (case.purpose is Kind.DATA and is_copy_from_host(case.incident)):
        return None
    if case.knows_owners and case.purpose is not Kind.OTHER:
        return None  # A plan knows what the tensor is for, which says more than its size.
    tensor, shape, dtype = case.asked, case.request.shape, case.request.dtype
    if buffers := case.incident.program.buffers:  # XLA's request is all its temporaries together.
        tensor, (_, _, shape, dtype), _ = max(buffers, key=lambda buffer: buffer.size)
    elif case.incident.program.temporary_bytes is not None:
        return None
    room = case.card_bytes if case.incident.framework == "pytorch" else None
    room = room or case.capacity
    is_blob = case.incident.compiled and not shape
    if tensor <= (room if room is not None else _LARGER_THAN_MOST_CARDS * (4 if is_blob else 1)):
        return None
    what = f"One tensor, {describe_tensor(shape, dtype)}," if shape else "One request"
    against = f"the whole {size(room)} pool" if room is not None else "most cards have"
    return Finding(
        Cause.OVERSIZED_TENSOR,
        f"{what} needs {size(tensor)}: more than {against}.",
        _FIGURES,
        [*_shrink(case, shape, tensor, room), larger_card(case, 2 * tensor, tensor)],
        notes=[
            "XLA asks for all of a step's temporaries at once, so this may be several tensors."
            if is_blob
            else None
        ],
        will_not_help=["freeing other memory", "allocator settings"],
    )


def _shrink(
    case: Case, shape: tuple[int, ...] | None, tensor: int, room: int | None
) -> list[Fix | None]:
    if case.purpose in STATE and (shape is None or could_be_weight(shape)):
        return [
            Fix(
                "It is a weight. Narrow that layer, or pool before the Flatten that feeds it.",
                None,
                True,
            )
        ]
    fixes: list[Fix | None] = []
    long_sides = [side for side in shape or () if side > 1000]
    if len(set(long_sides)) < len(long_sides):
        side = max(long_sides, key=long_sides.count)
        fixes.append(
            Fix(
                f"Look for a slip in shapes: {side} appears twice, as when [{side}, 1] meets "
                f"[{side}] and broadcasts. Reshape one to match.",
                tensor - tensor // side,
                True,
            )
        )
    else:
        fixes.append(Fix("Check that the shape is what you meant, before anything else."))
    pieces = "Otherwise compute it in slices, or with a smaller batch or input"
    if shape and room and (rows := shape[0] * room // (3 * tensor)):
        return [
            *fixes,
            Fix(
                f"{pieces}: about {rows} of its {shape[0]} rows at a time (estimate).",
                tensor - tensor * rows // shape[0],
            ),
        ]
    return [*fixes, Fix(f"{pieces}.")]


def fragmentation(case: Case) -> Finding | None:
    if not case.refused or not (Sign.FRAGMENTED in case.signs or _is_scattered(case)):
        return None
    if (case.pool.peak_bytes or 0) > (case.capacity or math.inf):
        return None  # A plan knows that the step goes on to need more than there is.
    pool = case.pool
    free = (
        case.device.free_bytes
        if pool.in_use_bytes is None
        else (case.capacity or pool.reserved_bytes or 0) - pool.in_use_bytes
    )
    hole = (
        f" The largest is {size(pool.largest_free_bytes)}."
        if pool.largest_free_bytes is not None
        else ""
    )
    wanted = f"no hole fits {size(case.asked)}" if case.asked else "only in small holes"
    grew = len(case.incident.heap.regions) > 2 and case.incident.framework != "pytorch"
    in_one_piece = Fix(
        how(
            f"Take the pool in one piece, not {len(case.incident.heap.regions)} regions that "
            "never merge",
            "one piece",
            case.incident,
        ),
        free,
    )
    can_switch = not case.on_host and setting("defragment", case.incident) and pool.name != "hbm"
    return Finding(
        Cause.FRAGMENTATION,
        f"Memory is fragmented: {size(free) if free else 'enough'} is free, but {wanted}.{hole}",
        (*_FIGURES, Sign.PEAK, Sign.FRAGMENTED),
        [
            in_one_piece if grew and not case.on_host else None,
            Fix(
                how("Use an allocator setting that copes with it", "defragment", case.incident),
                free,
            )
            if can_switch
            else None,
            Fix(
                "Make large and long-lived tensors first, and keep shapes the same from step to "
                "step by padding or bucketing."
            ),
        ],
        will_not_help=["emptying caches or collecting garbage, since live tensors part the holes"],
    )


def _is_scattered(case: Case) -> bool:
    """Free bytes above the request are not enough: a full pool always has some."""
    pool, capacity = case.pool, case.capacity
    if pool.in_use_bytes is None:
        cells = case.incident.occupancy or ""
        return cells.count("_") >= 50 and len(re.findall("_+", cells)) >= 4
    if not case.asked:
        free = (pool.reserved_bytes or 0) - pool.in_use_bytes
        return pool.largest_free_bytes is not None and free > max(
            pool.in_use_bytes, 3 * pool.largest_free_bytes
        )
    if (
        not capacity
        or case.incident.program.buffers
        or (pool.largest_free_bytes or 0) >= case.asked
    ):
        return False
    if case.incident.framework == "pytorch":
        idle = (pool.reserved_bytes or 0) - pool.in_use_bytes
        return idle >= case.asked and idle >= 0.15 * capacity
    needed = (pool.in_use_bytes + case.asked) / capacity
    was_fuller = (pool.peak_bytes or 0) >= 1.3 * pool.in_use_bytes
    return needed <= 0.65 or (needed <= 0.9 and was_fuller)


def leak(case: Case) -> Finding | None:
    if not case.refused or case.knows_owners:
        return None
    earlier_models = proof_of_earlier_models(case)
    if not (proof := earlier_models or _growth(case)):
        return None
    incident = case.incident
    piled = [family for family in case.attribution.families if family.copies >= 4]
    saves = sum(one.held - 3 * one.held // one.copies for one in piled) or None
    models = release(case, saves)
    tensors = Fix(
        how("Keep plain values in lists, logs and running sums, not tensors", "detach", incident),
        None if earlier_models else saves,
    )
    rebuilds = earlier_models or case.purpose in STATE or _REBUILT.search(case.request.op or "")
    return Finding(
        Cause.LEAK,
        f"Memory piles up as the job goes on: {proof}.",
        (Sign.PROGRESS, *_FIGURES),
        [
            *([models, tensors] if rebuilds else [tensors, models]),
            Fix("Or run each fold or trial in a process of its own."),
        ],
        will_not_help=["a smaller batch or a larger card, which only put it off"],
    )


def _growth(case: Case) -> str | None:
    families = case.attribution.families
    in_use = case.pool.in_use_bytes or sum(family.held for family in families)
    ran_before = case.incident.steps_done >= 3
    rebuilt = _REBUILT.search(case.request.op or "")
    piled = sum(family.held for family in families if family.copies >= 8)
    # Keras 3 numbers Functional models by itself, so that name alone proves nothing.
    is_telling = bool(families) or (rebuilt and not rebuilt[1].startswith("functional"))
    if (
        rebuilt
        and is_telling
        and int(rebuilt[2]) >= (3 if ran_before else 8)
        and piled >= 0.4 * in_use
    ):
        return f"this is {rebuilt[1]}, and earlier models seem to be still there"
    if not families or is_recurrent(case.incident):
        return None
    top = families[0]
    heaps = f"{top.copies} tensors of {size(top.size)} are alive at once"
    if ran_before and case.pool.allocations == sum(family.copies for family in families):
        return f"{heaps}, and nothing was ever freed"
    if (
        ran_before
        and piled >= 0.5 * in_use
        and (case.purpose in STATE or _dwarfs_layers(top, families, 2))
    ):
        return f"earlier steps ran, and now {heaps}"
    if top.held >= 0.6 * in_use and case.purpose not in STATE and top.copies >= 24:
        whole = sum(family.held for family in families) >= 0.98 * in_use
        if top.copies >= 1000 or (
            whole and _dwarfs_layers(top, families, 6) and not _in_graph(case)
        ):
            return f"{heaps}, with no layers to match them"
    return None


def _dwarfs_layers(top: Family, families: list[Family], factor: int) -> bool:
    """A deep network has many equal activations, but then it has many equal weights too."""
    weights = [family.copies for family in families if KIB <= family.size < top.size / 8]
    return top.copies >= factor * max(weights, default=1)


def _in_graph(case: Case) -> bool:
    return "/" in (case.request.op or "")

"""Logs in which memory did not run out, and logs that can't tell."""

from snugfit.causes.case import Case, Finding
from snugfit.causes.outside import library_had_room
from snugfit.causes.pricing import snugfit_plan
from snugfit.causes.settings import how, setting
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.incident import Sign
from snugfit.records.sizes import format_size as size

_WARNINGS = {
    Sign.SCRATCH_REFUSED: "a library asked for optional scratch space, and used a slower method",
    Sign.OVER_COMPILER_BUDGET: "XLA's compiler missed its own memory target",
    Sign.DRIVER_REFUSED: "the pool asked the driver for too much, and settled for less",
    Sign.LARGE_HOST_ARRAY: "a large array was made in ordinary RAM",
}


def not_a_failure(case: Case) -> Finding | None:
    if case.incident.failed or case.refused:
        return None
    if Sign.REQUEST in case.signs or Sign.ERROR in case.signs:
        summary = "A request was refused, but the job recovered and went on."
        return Finding(Cause.NOT_A_FAILURE, summary, (Sign.REQUEST, Sign.ERROR))
    warnings = [sign for sign in _WARNINGS if sign in case.signs]
    if not warnings:
        return None
    return Finding(
        Cause.NOT_A_FAILURE,
        f"Nothing failed. The memory warnings are harmless: {_WARNINGS[warnings[0]]}.",
        (*warnings, Sign.PROGRESS),
        [Fix("Nothing need change. Memory is tight, so a smaller batch may run a little faster.")]
        if warnings[0] is Sign.SCRATCH_REFUSED
        else [],
    )


def healthy(case: Case) -> Finding | None:
    if case.incident.failed is not False or Sign.CANCELLED in case.signs:
        return None
    if case.knows_owners:
        peak = max(case.pool.peak_bytes or 0, case.pool.in_use_bytes or 0)
        return Finding(
            Cause.HEALTHY, f"No request failed in this snapshot. Its peak is {size(peak)}."
        )
    if Sign.DEVICE_READY not in case.signs:
        return None
    limit = case.pool.limit_bytes
    return Finding(
        Cause.HEALTHY,
        "The GPU was found and is in use. Nothing went wrong in this log.",
        (Sign.CARD_MEMORY, Sign.DEVICE_READY, Sign.CPU_NOTICE, Sign.PROGRESS),
        [Fix("A log can't show how busy the card is. `snugfit run -- COMMAND` measures it.")],
        notes=[
            f"TensorFlow reserves its memory up front ({size(limit)} here), so the card looks "
            "full whatever the job needs."
            if limit
            else None,
            "The notice about CPU instructions is harmless."
            if Sign.CPU_NOTICE in case.signs
            else None,
        ],
    )


def unknown(case: Case) -> Finding:
    bring = [setting("more detail", case.incident) or ""]
    if case.refused:
        what = f"A request for {size(case.asked)} was refused" if case.asked else "Memory ran out"
        if case.incident.failed is None and case.incident.heap.chunks and not case.asked:
            what = "A request was refused"
        return Finding(
            Cause.UNKNOWN,
            f"{what}, but this log can't tell what filled the memory.",
            (Sign.CARD_MEMORY, Sign.REQUEST, Sign.LIMIT, Sign.IN_USE, Sign.ERROR, Sign.PROGRESS),
            [snugfit_plan(case)],
            ruled_out=_ruled_out(case),
            bring=bring,
        )
    if Sign.LIBRARY_FAILED in case.signs and library_had_room(case):
        return Finding(
            Cause.UNKNOWN,
            "A CUDA library failed to start, but not for lack of memory. Suspect its version.",
            (Sign.LIBRARY_FAILED, Sign.LIBRARY_BROKEN, Sign.MISSING_LIBRARY, Sign.CARD_MEMORY),
            [Fix(how("Install matching libraries", "gpu build", case.incident))],
            ruled_out=["running out of memory"],
            bring=["the output of `snugfit doctor`"],
        )
    if Sign.CANCELLED in case.signs:
        summary = "The scheduler stopped the job, and not for its memory."
        return Finding(
            Cause.UNKNOWN, summary, (Sign.CANCELLED,), ruled_out=["running out of memory"]
        )
    if Sign.CRASH in case.signs:
        summary = "The job hit an error, but nothing in this log says that memory ran out."
        return Finding(Cause.UNKNOWN, summary, (Sign.CRASH,), bring=bring)
    summary = "Nothing here is about running out of memory, or about finding a GPU."
    return Finding(Cause.UNKNOWN, summary, bring=bring)


def _ruled_out(case: Case) -> list[str]:
    pool, capacity, card = case.pool, case.capacity, case.card_bytes
    others = case.held_by_others
    checks = {
        "one oversized tensor": capacity and 0 < case.asked < capacity / 2,
        "fragmentation": capacity and (pool.in_use_bytes or 0) + case.asked > 0.95 * capacity,
        "another process": card
        and (
            others < 0.1 * card
            if others is not None
            else (capacity or 0) > 0.8 * card and pool.limit_bytes
        ),
        "the host's RAM": pool.name and not case.on_host and pool.name != "mps",
    }
    return [cause for cause, excluded in checks.items() if excluded]

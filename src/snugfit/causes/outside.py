"""Causes outside the heap: the host, other processes, caps and libraries."""

import re

from snugfit.causes.case import Case, Finding
from snugfit.causes.settings import how
from snugfit.devices.limits import pool_limit
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import Kind
from snugfit.records.incident import Sign
from snugfit.records.sizes import GIB, MIB
from snugfit.records.sizes import format_size as size
from snugfit.records.tensors import describe_tensor

_ABSURD = 1 << 40  # No machine grants one array of this size.


def pinned_host(case: Case) -> Finding | None:
    name = case.pool.name or ""
    pins = any("pin_memory" in frame.file + frame.function for frame in case.incident.frames)
    if not case.refused:
        if Sign.PINNED_REFUSED not in case.signs or Sign.OOM_KILL in case.signs:
            return None
    elif not pins and not re.search("host_bfc|pinned", name):
        return None
    elif case.headroom is not None and case.asked and not case.system_refused:
        return None  # It reached its own limit, so what it holds is to blame.
    what = f"{size(case.asked)} of pinned host memory" if case.asked else "pinned host memory"
    on_wsl = Sign.NO_NUMA in case.signs
    summary = f"The system refused {what}. It is neither the card nor ordinary RAM that ran out."
    if case.incident.failed is False:
        summary = f"The system refused {what}, and the job went on with less."
    runs_on_cpu = case.request.shape is not None  # Only a CPU operation's output is put there.
    hide = Fix(
        how("For a CPU run, hide the GPU so that no memory is pinned", "hide gpu", case.incident)
    )
    fixes: list[Fix | None] = [
        Fix("Set pin_memory=False in the DataLoader.") if pins else None,
        hide if runs_on_cpu else None,
        Fix("Run on native Linux, or give WSL2 more RAM with memory= in .wslconfig.")
        if on_wsl
        else None,
        Fix("Pass less between host and card at once: smaller arrays, and less prefetching."),
        None if runs_on_cpu or pins else hide,
    ]
    held = case.pool.in_use_bytes
    return Finding(
        Cause.PINNED_HOST,
        summary,
        (Sign.PINNED_REFUSED, Sign.REQUEST, Sign.IN_USE, Sign.LIMIT, Sign.NO_NUMA, Sign.ERROR),
        fixes,
        notes=[
            f"That pool was nearly empty: {size(held)} in use."
            if held is not None and held < case.asked / 10
            else None,
            "The NUMA lines suggest WSL2, which allows little page-locked memory."
            if on_wsl
            else None,
        ],
        will_not_help=[
            "a larger card",
            "the log's cuda_malloc_async hint, which is about the card's pool"
            if Sign.ASYNC_HINT in case.signs
            else None,
        ],
    )


def host_ram(case: Case) -> Finding | None:
    if case.incident.failed is False or case.asked >= _ABSURD:
        return None
    signs = case.signs
    if Sign.RAM_REFUSED in signs or (case.on_host and case.system_refused):
        tensor = (
            f" for {describe_tensor(shape, case.request.dtype)}"
            if (shape := case.request.shape)
            else ""
        )
        amount = f"{size(case.asked)} of ordinary RAM{tensor}" if case.asked else "ordinary RAM"
        summary = f"The system refused {amount}. No GPU's memory is involved."
    elif case.refused:
        return None
    elif Sign.OOM_KILL in signs:
        summary = "The job was killed for using too much ordinary RAM. The card is not the problem."
    elif Sign.SHARED_MEMORY_FULL in signs:
        fix = Fix(
            "Enlarge /dev/shm (docker run --shm-size=8g), or lower the DataLoader's num_workers."
        )
        summary = "The data loader's workers ran out of shared memory, in the host's RAM."
        return Finding(Cause.HOST_RAM, summary, (Sign.SHARED_MEMORY_FULL,), [fix])
    elif Sign.SIGKILL in signs and Sign.CANCELLED not in signs:
        summary = "The job was killed from outside, most likely by the kernel for lack of RAM."
    else:
        return None
    trains_on_host = case.refused and case.purpose in (Kind.OPTIMIZER, Kind.GRADIENTS)
    unproven = not case.refused and Sign.OOM_KILL not in signs
    return Finding(
        Cause.HOST_RAM,
        summary,
        (Sign.OOM_KILL, Sign.SIGKILL, Sign.RAM_REFUSED, Sign.REQUEST, Sign.LARGE_HOST_ARRAY),
        [
            Fix(
                f"Shrink that array or make it in pieces, and check that {size(case.asked)} is "
                "what you meant.",
                case.asked,
            )
            if case.asked > GIB
            else None,
            Fix(
                "The model itself was training in RAM. Move it to a card, or let "
                "`snugfit plan --device cpu SCRIPT` price a smaller job."
            )
            if trains_on_host
            else None,
            Fix(
                "Load the data in batches rather than whole, as float32 or uint8, with fewer "
                "workers and smaller shuffle and cache buffers."
            ),
            Fix("Get more RAM: --mem in Slurm, --memory in Docker, or the pod's memory limit."),
        ],
        will_not_help=[None if trains_on_host else "a larger card", "GPU allocator settings"],
        bring=["`dmesg -T | grep -i oom` or `sacct -o State,MaxRSS`, to confirm it"]
        if unproven
        else [],
    )


def pool_limit_reached(case: Case) -> Finding | None:
    limit, card = case.pool.limit_bytes, case.card_bytes
    if not case.refused or case.incident.is_prediction or (card and case.asked > card):
        return None
    if Sign.CAPPED in case.signs:
        free = case.device.free_bytes
        if limit and card and (limit > 0.9 * card or (free is not None and free < case.asked)):
            return None
    elif not (limit and card and _is_far_under(case, limit) and _looks_chosen(case, limit, card)):
        return None
    against = f" of a {size(card)} card" if card else ""
    cap = f"a cap of {size(limit)}{against}" if limit else "the cap set on its pool"
    return Finding(
        Cause.POOL_LIMIT,
        f"The job ran into {cap}.",
        (Sign.CAPPED, Sign.CARD_MEMORY, Sign.DEVICE_READY, Sign.LIMIT, Sign.REQUEST),
        [
            Fix(
                how("Raise or remove the cap", "cap", case.incident),
                card - limit if card and limit else None,
            )
        ],
        will_not_help=["a larger card, while the cap stays"]
        if Sign.CAPPED not in case.signs
        else [],
    )


def other_process(case: Case) -> Finding | None:
    card, limit = case.card_bytes, case.pool.limit_bytes
    troubled = case.refused or Sign.LIBRARY_FAILED in case.signs or case.incident.failed is None
    if not troubled or case.incident.is_prediction or case.on_host or (card and case.asked > card):
        return None
    others = case.held_by_others
    first, least = case.incident.driver_back_off or (0, 0)
    if others is not None and card and others > max(0.4 * card, 0.9 * GIB):
        free = case.device.free_at_start_bytes
        summary = f"Something else held {size(others)} of the card's {size(card)}."
        if free is not None:
            summary = (
                f"Something else held the card: only {size(free)} of {size(card)} was free before "
                "the job began."
            )
    elif others is None and limit and card and case.refused and _is_far_under(case, limit):
        others = card - limit
        summary = (
            f"The pool got only {size(limit)} of a {size(card)} card, so something else probably "
            "held the rest."
        )
    elif case.refused and case.system_refused and (case.headroom or 0) > 0.15 * (limit or 0):
        others = case.headroom
        summary = (
            f"The pool had {size(others or 0)} left to take, but the driver refused it: something "
            "else held that memory."
        )
    elif (
        least < 0.5 * first
        and least >= 0.5 * min(case.asked, GIB) / 4
        and not case.pool.reserved_bytes
    ):
        others = first - least
        summary = (
            f"The driver refused even {size(least)} of the {size(first)} that the pool expected, "
            "so something else held the card."
        )
    elif Sign.NO_CONTEXT in case.signs or _failed_on_first_use(case):
        summary = "The card was too full even to start on it, so something else probably held it."
    else:
        return None
    return Finding(
        Cause.OTHER_PROCESS,
        summary,
        (Sign.CARD_MEMORY, Sign.DEVICE_READY, Sign.DRIVER_REFUSED, Sign.REQUEST, Sign.ERROR),
        [
            Fix(
                "See who holds it with nvidia-smi, and stop that job or your own stale kernel.",
                others,
            ),
            Fix(
                "Or take a free card: `snugfit run --need SIZE -- COMMAND` picks or waits for "
                "one. On a cluster, ask the scheduler for it (--gres=gpu:1)."
            ),
            Fix(
                how(
                    "If the holder is TensorFlow or JAX in another process of yours, stop it "
                    "reserving the card",
                    "growth",
                    case.incident,
                )
            )
            if case.incident.framework in ("tensorflow", "jax")
            else None,
        ],
        will_not_help=["a smaller batch or model, which only hides it"],
    )


def library_workspace(case: Case) -> Finding | None:
    if Sign.LIBRARY_FAILED not in case.signs or case.refused or not case.incident.failed:
        return None
    if library_had_room(case):
        return None
    certain = Sign.LIBRARY_STARVED in case.signs
    limit, free = case.pool.limit_bytes, case.device.free_at_start_bytes
    return Finding(
        Cause.LIBRARY_WORKSPACE,
        f"cuDNN or cuBLAS could not start, {'' if certain else 'most likely '}because the pool "
        "had taken the memory that it needs.",
        (Sign.CARD_MEMORY, Sign.DEVICE_READY, Sign.LIBRARY_FAILED),
        [
            Fix(how("Leave the libraries some room", "growth", case.incident)),
            Fix(
                "Check with nvidia-smi that no other process or old notebook kernel is on the card."
            ),
            None
            if certain
            else Fix("If it persists, check the CUDA and cuDNN versions with `snugfit doctor`."),
        ],
        notes=[
            f"The pool took {size(limit)} of the {size(free)} that was free."
            if limit and free
            else None
        ],
        will_not_help=["a smaller batch, since the pool is reserved up front"]
        if case.incident.framework != "pytorch"
        else [],
    )


def library_had_room(case: Case) -> bool:
    """Whether a library failed for some reason other than memory."""
    is_about_memory = Sign.LIBRARY_STARVED in case.signs
    broken = Sign.LIBRARY_BROKEN in case.signs or Sign.MISSING_LIBRARY in case.signs
    return (case.device.free_bytes or 0) > GIB or (broken and not is_about_memory)


def _is_far_under(case: Case, limit: int) -> bool:
    """Windows keeps about a fifth of a card, on top of the framework's own reserve."""
    card = case.card_bytes or 0
    expected = (
        pool_limit(case.card, case.incident.framework, int(card * 0.8)) if case.card else card * 0.7
    )
    return limit < 0.72 * expected and expected - limit > 0.4 * GIB


def _looks_chosen(case: Case, limit: int, card: int) -> bool:
    if (free := case.device.free_at_start_bytes) is not None:
        return limit < 0.75 * free - 300 * MIB
    megabytes, percent = limit // MIB, 100 * limit / card
    is_round = megabytes % 256 == 0 or megabytes % 500 == 0
    return megabytes > 0 and (
        is_round or (percent > 9 and abs(percent - 10 * round(percent / 10)) < percent / 120)
    )


def _failed_on_first_use(case: Case) -> bool:
    """A bare driver error at the first move to the card: PyTorch could not even open it."""
    functions = {frame.function for frame in case.incident.frames[-4:]}
    opening = functions & {"_lazy_init", "set_device", "mem_get_info", "convert", "_apply", "_cuda"}
    return (
        case.refused and not case.asked and case.incident.framework == "pytorch" and bool(opening)
    )

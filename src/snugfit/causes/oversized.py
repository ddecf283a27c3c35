"""One request that could never fit: a tensor larger than the pool, or a size that is garbage."""

import math

from snugfit.causes.activations import activation_fixes
from snugfit.causes.advice import program_fixes
from snugfit.causes.case import POOL_FIGURES, Case, Finding
from snugfit.causes.pricing import larger_card
from snugfit.causes.purpose import could_be_weight, is_copy_from_host
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import STATE, Kind
from snugfit.records.incident import Sign
from snugfit.records.sizes import GIB
from snugfit.records.sizes import format_size as size
from snugfit.records.tensors import describe_tensor

_LARGER_THAN_MOST_CARDS = 40 * GIB  # Stands in for the pool where the log gives no size.
_TENSORS_IN_XLA_REQUEST = 4  # XLA asks for a whole step's temporaries at once.
_LONG_SIDE = 1000  # Two equal sides that are shorter are normal, as in an image.
_COPIES_IN_ONE_OPERATION = 3  # Its input, its output and a temporary.
_BEYOND_ADDRESSES = 1 << 46  # 64 TiB. A pointer that is misread as a size is larger than this.
_ARC_LIMIT = 4 * GIB  # The largest single allocation on Intel's Arc A-series.
_FAR_MORE, _ARRAY_FLOOR = 4, 8 * GIB  # Times all else in use, where a log gives no card's size.
_OBJECT_COLLECTIVE = r"distributed_c10d\.py \w+_object(_list)?$"


def corrupt_size(case: Case) -> Finding | None:
    if not case.refused or case.request.shape or case.knows_owners:
        return None
    # These collectives first exchange a length, and then allocate it.
    exchanged = case.passes_through(_OBJECT_COLLECTIVE)
    least = (case.card_bytes or _LARGER_THAN_MOST_CARDS) if exchanged else _BEYOND_ADDRESSES
    if case.asked < least:
        return None
    in_step = Fix(
        "Make every rank reach the same collectives in the same order: look for one that only some "
        "ranks call. TORCH_DISTRIBUTED_DEBUG=DETAIL names the first mismatch."
    )
    origin = Fix(
        "Find where that size is computed: look for an overflow, a negative or unset length, or a "
        "damaged file. Check that compiled extensions match the framework's version."
    )
    by_ranks = exchanged or case.is_one_of_many_ranks
    why = "read from a collective that the ranks entered out of step" if exchanged else "garbage"
    return Finding(
        Cause.CORRUPT_SIZE,
        f"The size asked for, {size(case.asked)}, is no real tensor's. It was most likely {why}.",
        POOL_FIGURES,
        [in_step, origin] if by_ranks else [origin],
        will_not_help=["a smaller batch", "a larger card"],
    )


def too_large_at_once(case: Case) -> Finding | None:
    """Some devices refuse one large allocation however much is free."""
    would_fit = (case.pool.in_use_bytes or 0) + case.asked < (case.card_bytes or 0)
    on_arc = case.pool.name == "xpu" and case.asked >= _ARC_LIMIT and would_fit
    if not case.refused or not (on_arc or Sign.TOO_LARGE_AT_ONCE in case.signs):
        return None
    what = f"One request of {size(case.asked)}" if case.asked else "One request"
    under = f" to under {size(_ARC_LIMIT)}" if on_arc else ""
    return Finding(
        Cause.OVERSIZED_TENSOR,
        f"{what} is more than this device allocates at once, however much is free.",
        POOL_FIGURES,
        [Fix(f"Split that tensor{under}, with attention slicing, tiling or a smaller input.")],
        will_not_help=["freeing other memory"],
    )


def oversized_tensor(case: Case) -> Finding | None:
    if not case.refused or (case.purpose is Kind.DATA and is_copy_from_host(case.incident)):
        return None
    if case.knows_owners and case.purpose is not Kind.OTHER:
        return None  # A plan knows what the tensor is for, which says more than its size.
    if case.incident.phase:
        return None  # A server asks for all its weights, or a whole step's buffers, at once.
    tensor, shape, dtype = case.asked, case.request.shape, case.request.dtype
    if buffers := case.incident.executable.buffers:  # The request is all the temporaries together.
        tensor, (_, _, shape, dtype), _ = max(buffers, key=lambda buffer: buffer.size)
    elif case.incident.executable.temporary_bytes is not None:
        return None
    limit = case.card_bytes if case.incident.framework == "pytorch" else None
    limit = limit or case.capacity
    may_be_several = case.incident.compiled and not shape
    is_a_step = case.trains or Sign.OVER_COMPILER_BUDGET in case.signs
    if may_be_several and is_a_step and limit and tensor < _TENSORS_IN_XLA_REQUEST * limit:
        return None  # A training step keeps many activations, and this is all of them together.
    assumed = _LARGER_THAN_MOST_CARDS * (_TENSORS_IN_XLA_REQUEST if may_be_several else 1)
    if limit is None and case.incident.framework == "cupy":
        assumed = min(assumed, max(_ARRAY_FLOOR, _FAR_MORE * (case.pool.in_use_bytes or 0)))
    if tensor <= (assumed if limit is None else limit):
        return None
    what = f"One tensor, {describe_tensor(shape, dtype)}," if shape else "One request"
    against = f"the whole {size(limit)} pool" if limit is not None else "most cards have"
    if limit is None and tensor < _LARGER_THAN_MOST_CARDS:
        against = "the card could give, and far more than all else in use"
    return Finding(
        Cause.OVERSIZED_TENSOR,
        f"{what} needs {size(tensor)}: more than {against}.",
        POOL_FIGURES,
        [*_shrink(case, shape, tensor, limit), larger_card(case, 2 * tensor, tensor)],
        notes=[
            "XLA asks for all of a step's temporaries at once, so this may be several tensors."
            if may_be_several
            else None
        ],
        will_not_help=["freeing other memory", "allocator settings"],
    )


def _shrink(
    case: Case, shape: tuple[int, ...] | None, tensor: int, limit: int | None
) -> list[Fix | None]:
    if case.purpose in STATE and (shape is None or could_be_weight(shape)):
        narrow = "It is a weight. Narrow that layer, or pool before the Flatten that feeds it."
        return [Fix(narrow, None, True)]
    if case.programs and case.purpose is Kind.ACTIVATIONS and not shape:
        # Inside a library's model the shapes are right, and the input is what is too large.
        return program_fixes(case, Cause.ACTIVATIONS, activation_fixes(case))
    check = Fix("Check that the shape is what you meant, before anything else.")
    long_sides = [side for side in shape or _as_a_square(tensor) if side > _LONG_SIDE]
    if len(set(long_sides)) < len(long_sides):
        side = max(long_sides, key=long_sides.count)
        check = Fix(
            f"Look for a slip in shapes: {side} appears twice, as when [{side}, 1] meets "
            f"[{side}] and broadcasts. Reshape one to match.",
            tensor - tensor // side,
            True,
        )
    slices = "Otherwise compute it in slices, or with a smaller batch or input"
    if shape and limit and (rows := shape[0] * limit // (_COPIES_IN_ONE_OPERATION * tensor)):
        estimate = f"{slices}: about {rows} of its {shape[0]} rows at a time (estimate)."
        return [check, Fix(estimate, tensor - tensor * rows // shape[0])]
    return [check, Fix(f"{slices}.")]


def _as_a_square(tensor: int) -> tuple[int, ...]:
    """The shape of a float32 matrix of just this size. Powers of two are squares by chance."""
    side = math.isqrt(tensor // 4)
    return (side, side) if 4 * side * side == tensor and side.bit_count() > 2 else ()

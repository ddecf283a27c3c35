"""What a change would save, and what would be enough."""

from snugfit.causes.case import Case
from snugfit.causes.purpose import in_backward_pass
from snugfit.causes.weights import USUAL_COPIES
from snugfit.devices.limits import smallest_card
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.incident import Phase
from snugfit.records.sizes import GIB, format_size

# What a whole step needs, against what it had reached: fragmentation alone where XLA gives the
# total, the rest of the backward pass, or the rest of both passes.
_COMPILED, _FROM_BACKWARD, _FROM_FORWARD = 1.15, 1.4, 2.5
_SAME_CARD = 1.05  # Cards of one nominal size differ by a few percent.


def larger_card(case: Case, expected: int, least: int) -> Fix | None:
    """`least` gets past this request, and `expected` is an estimate for the whole step."""
    needs = (
        f"{format_size(least)} only gets past this request; expect {_about(expected)} (estimate)"
    )
    if case.on_host:
        return Fix(f"Raise the pool's limit. {needs}.")
    if case.pool.name in ("mps", "hbm"):
        return None
    card = smallest_card(expected, case.incident.framework)
    if card is None:
        return None
    if case.card_bytes and card.total_bytes <= case.card_bytes * _SAME_CARD:
        return Fix(f"Use a larger card. {needs}.")
    return Fix(f"Use a card with {card.nominal_gib} GiB or more. {needs}.")


def largest_batch(case: Case) -> int | None:
    """An estimate. The step had not finished, so what it had allocated is only a floor."""
    if case.incident.is_prediction:
        return case.incident.largest_batch
    batch, capacity = case.batch_size, case.capacity
    scaling = case.blame[Cause.ACTIVATIONS]
    if not batch or not capacity or not case.held[Cause.ACTIVATIONS]:
        return None
    fixed = case.blame.total() - scaling
    gradients = case.held[Cause.MODEL_STATE] // (USUAL_COPIES - 1)  # Not yet made.
    available = capacity - fixed - gradients
    return max(0, min(batch - 1, int(batch * available / (scaling * unfinished_factor(case)))))


def unfinished_factor(case: Case) -> float:
    """How much more the whole step may need than was reached, with fragmentation."""
    if case.incident.executable.temporary_bytes is not None or case.incident.compiled:
        return _COMPILED
    has_run_forward = case.phase is Phase.LOSS or in_backward_pass(case.incident)
    return _FROM_BACKWARD if has_run_forward else _FROM_FORWARD


def share(case: Case, cause: Cause) -> str:
    held, capacity = case.held[cause], case.capacity
    return format_size(held) + (f" of the {format_size(capacity)} pool" if capacity else "")


def useless_settings(case: Case) -> list[str | None]:
    """The usual advice, where even a perfect allocator would have refused."""
    in_use, capacity = case.pool.in_use_bytes, case.capacity
    if in_use is None or capacity is None or in_use + case.asked <= capacity or case.on_host:
        return []
    if case.pool.name == "mps":
        return ["lifting PYTORCH_MPS_HIGH_WATERMARK_RATIO, which only makes it swap"]
    if case.incident.framework == "pytorch":
        return ["empty_cache()", "PYTORCH_CUDA_ALLOC_CONF"]
    return ["memory growth", "cuda_malloc_async"] if case.incident.framework != "cupy" else []


def _about(size: int) -> str:
    return f"about {size / GIB:.0f} GiB" if size > 10 * GIB else f"about {format_size(size)}"

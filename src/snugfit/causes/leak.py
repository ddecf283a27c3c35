"""Memory use that grows over steps, folds or trials."""

from snugfit.causes.case import POOL_FIGURES, Case, Finding
from snugfit.causes.earlier_models import is_rebuilt, proof_of_earlier_models, release
from snugfit.causes.purpose import is_recurrent
from snugfit.causes.settings import how
from snugfit.causes.tensor_groups import TensorGroup
from snugfit.causes.weights import COPIES_IN_TWO_MODELS, DOZENS, USUAL_COPIES
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import STATE
from snugfit.records.incident import Sign
from snugfit.records.sizes import KIB
from snugfit.records.sizes import format_size as size

_MOST_OF_THE_HEAP = 0.5  # Enough where earlier steps ran, since the same step then fitted.
# With no earlier step in the log, one size must dominate, with more copies than a stack of layers.
_DOMINANT_SHARE = 0.6
_BEYOND_ANY_DEPTH = 1000  # Copies. No network has as many equal layers.
_WHOLE_HEAP = 0.98  # The listed sizes add up to what is in use, so no weights are hidden.
_COPIES_PER_LAYER = 2  # Activations of one size that a layer usually keeps.
_MOST_COPIES_PER_LAYER = 6  # With normalisation, an activation function and dropout.
_WEIGHT_TO_ACTIVATION = 8  # A tensor this many times smaller is taken for a layer's weight.


def leak(case: Case) -> Finding | None:
    if not case.refused:
        return None
    earlier_models = proof_of_earlier_models(case)
    if not (proof := earlier_models or (not case.knows_owners and _growth(case))):
        return None
    repeated = [group for group in case.attribution.groups if group.copies >= USUAL_COPIES]
    needed = USUAL_COPIES - 1
    spare = sum(one.held - needed * one.held // one.copies for one in repeated)
    saves = case.incident.earlier_models_bytes or spare or None
    models = release(case, saves)
    plain_values = "Keep plain values in lists, logs and running sums, not tensors"
    tensors = Fix(how(plain_values, "detach", case.incident), None if earlier_models else saves)
    rebuilds = earlier_models or case.purpose in STATE or is_rebuilt(case)
    return Finding(
        Cause.LEAK,
        f"Memory piles up as the job goes on: {proof}.",
        (Sign.PROGRESS, *POOL_FIGURES),
        [
            *([models, tensors] if rebuilds else [tensors, models]),
            Fix("Or run each fold or trial in a process of its own."),
        ],
        will_not_help=["a smaller batch or a larger card, which only put it off"],
    )


def _growth(case: Case) -> str | None:
    groups = case.attribution.groups
    if not groups or is_recurrent(case.incident):
        return None
    listed = sum(group.held for group in groups)
    in_use, top = case.pool.in_use_bytes or listed, groups[0]
    alive = f"{top.copies} tensors of {size(top.size)} are alive at once"
    if case.ran_steps and case.pool.allocations == sum(group.copies for group in groups):
        return f"{alive}, and nothing was ever freed"
    repeated = sum(group.held for group in groups if group.copies >= COPIES_IN_TWO_MODELS)
    if (
        case.ran_steps
        and repeated >= _MOST_OF_THE_HEAP * in_use
        and (case.purpose in STATE or _outnumbers_layers(top, groups, _COPIES_PER_LAYER))
    ):
        return f"earlier steps ran, and now {alive}"
    if top.held < _DOMINANT_SHARE * in_use or case.purpose in STATE or top.copies < DOZENS:
        return None
    in_graph = "/" in (case.request.op or "")
    has_no_layers = listed >= _WHOLE_HEAP * in_use and _outnumbers_layers(
        top, groups, _MOST_COPIES_PER_LAYER
    )
    if top.copies >= _BEYOND_ANY_DEPTH or (has_no_layers and not in_graph):
        return f"{alive}, with no layers to match them"
    return None


def _outnumbers_layers(top: TensorGroup, groups: list[TensorGroup], factor: int) -> bool:
    """A deep network has many equal activations, but then it has many equal weights too."""
    weights = [one.copies for one in groups if KIB <= one.size < top.size / _WEIGHT_TO_ACTIVATION]
    return top.copies >= factor * max(weights, default=1)

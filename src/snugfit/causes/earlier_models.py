"""Whether models built earlier in the process may still hold memory.

No one clue proves it. Keras numbers its models until clear_session(), but a nested or partner model
takes a number too. Equal layers look like copies. And a job that has trained may be on its first
model still.
"""

import math
import re

from snugfit.causes.case import Case
from snugfit.causes.settings import how
from snugfit.causes.tensor_groups import TensorGroup
from snugfit.causes.weights import COPIES_IN_TWO_MODELS, DOZENS, MOST_COPIES, TALL, USUAL_COPIES
from snugfit.records.diagnosis import Fix
from snugfit.records.heap import GRANULARITY, STATE, Kind
from snugfit.records.incident import Phase, Sign
from snugfit.records.sizes import format_size as size
from snugfit.records.tensors import item_size

_OUTERMOST_MODEL = re.compile(
    r"(?:(?:gradient_tape|gradients|\w*PartitionedCall)(?:_\d+)?/)*"
    r"((?:sequential|model|functional)(?:_(\d{1,6}))?)(?:_\d+)?/"
)
_NUMBERED = re.compile(r"(?:^|/)((?:sequential|model|training|functional)_(\d{1,6}))(?:_\d+)?/")
# A model's number that nested models don't reach: after training has run, and with no such clue.
_LATER_MODEL, _MUCH_LATER_MODEL = 3, 8
_REPEATED_SHARE = 0.4  # Of the heap. The newest model's activations may take the rest.
_ONLY_WEIGHT_SHARE = 0.85  # Of the heap. In a stack of blocks, other shapes take more than 15%.
# Keras numbers its layers too. These are past what one model has of each sort.
_LAYER = re.compile(r"([a-z]\w*?)_(\d{2,6})/")
_MOST_LAYERS = (("conv|batch_norm|activation", 300), ("dense|layer_norm|attention", 100), ("", 40))
_MOST_BEFORE_A_HEAD = 20  # Dense layers before the one that follows a Flatten.
_WIDEST_LAYER = 8192  # Units. A weight with more rows follows a Flatten, or is an embedding.
_TRAINED_STEPS = 2  # One line of progress may be a heading.


def proof_of_earlier_models(case: Case) -> str | None:
    if case.knows_owners:
        return _measured(case)
    return _by_all_clues(case) or _by_high_number(case) or _by_copies(case) or _by_layer(case)


def is_rebuilt(case: Case) -> bool:
    return bool(_NUMBERED.search(case.request.op or ""))


def _measured(case: Case) -> str | None:
    held, peak, capacity = case.incident.earlier_models_bytes, case.pool.peak_bytes, case.capacity
    if held and peak and capacity and peak - held <= capacity:
        return f"earlier models still hold {size(held)}, and this one would fit alone"
    return None


def _by_high_number(case: Case) -> str | None:
    numbered, groups = _NUMBERED.search(case.request.op or ""), case.attribution.groups
    # Keras 3 numbers Functional models by itself, so that name alone proves nothing.
    if not numbered or (not groups and numbered[1].startswith("functional")):
        return None
    in_use = case.pool.in_use_bytes or sum(group.held for group in groups)
    repeated = sum(group.held for group in groups if group.copies >= COPIES_IN_TWO_MODELS)
    is_high = int(numbered[2]) >= (_LATER_MODEL if case.ran_steps else _MUCH_LATER_MODEL)
    if is_high and repeated >= _REPEATED_SHARE * in_use:
        return f"this is {numbered[1]}, and earlier models seem to be still there"
    return None


def _by_copies(case: Case) -> str | None:
    """Dozens of copies of one weight, unless they could be the equal layers of a deep stack."""
    weight = _surplus(case)
    if weight is None or weight.copies < DOZENS:
        return None
    shape = case.request.shape or ()
    if len(shape) == 2 and case.attribution.is_request_sized(weight):
        is_one_layer = max(shape) >= TALL * min(shape) or _is_one_layers(case, weight)
    else:
        item = item_size(case.request.dtype) or 4
        could_be_square = weight.size - math.isqrt(weight.size // item) ** 2 * item < GRANULARITY
        is_alone = weight.held >= _ONLY_WEIGHT_SHARE * case.held.total()
        is_weight = case.purpose in STATE or case.attribution.has_biases(weight)
        is_one_layer = is_weight and weight.exact and is_alone and not could_be_square
    alive = f"{weight.copies} copies of one {size(weight.size)} weight are alive"
    return f"{alive}, more than any optimizer keeps" if is_one_layer else None


def _by_layer(case: Case) -> str | None:
    layer = _LAYER.match(case.request.op or "")
    if not layer or case.purpose is not Kind.WEIGHTS:
        return None
    most = next(most for sort, most in _MOST_LAYERS if re.search(sort, layer[1]))
    shape = case.request.shape or ()
    if len(shape) == 2 and shape[0] >= TALL * shape[1] and shape[0] > _WIDEST_LAYER:
        most = _MOST_BEFORE_A_HEAD
    name = layer[0].rstrip("/")
    return (
        f"the layer's name, {name}, shows that it was built many times"
        if int(layer[2]) > most
        else None
    )


def _by_all_clues(case: Case) -> str | None:
    """Training ran, this is a later model, and a weight has more copies than one model needs."""
    if not (_has_trained(case) and (weight := _surplus(case))):
        return None
    copies = f"{weight.copies} copies of one weight are alive"
    name = _later_name(case)
    if name and (_in_rounds(case) or _is_one_layers(case, weight)):
        return f"an earlier model trained, this is {name}, and {copies}"
    is_nameless = not _OUTERMOST_MODEL.match(case.request.op or "")
    if is_nameless and re.search(r"(?i)\bfold", _last_report(case)):
        return f"an earlier fold trained, and {copies}"
    return None


def hint_of_earlier_models(case: Case) -> str | None:
    """A reason to think that some of the state in the pool is an earlier model's."""
    if case.knows_owners:
        return None
    name = _later_name(case)
    if name and name.startswith("functional") and not _surplus(case):
        name = None  # Keras 3 makes one inside every Sequential.
    is_building = case.purpose is Kind.WEIGHTS and case.phase in (None, Phase.LOADING)
    if case.has_script and _has_trained(case) and (name or _in_rounds(case) or is_building):
        return "training had already run"
    if name and not name.startswith("functional") and (_surplus(case) or not case.sees_heap):
        return f"Keras named this one {name}"
    optimizer = re.match(r"([a-z]+_\d+)/", case.request.op or "")
    if optimizer and case.purpose is Kind.OPTIMIZER and case.incident.dialect == "keras3":
        return f"Keras named this one's optimizer {optimizer[1]}" if _surplus(case) else None
    return None


def release(case: Case, saves: int | None = None) -> Fix:
    return Fix(how("Release each model before building the next", "release", case.incident), saves)


def _later_name(case: Case) -> str | None:
    found = _OUTERMOST_MODEL.match(case.request.op or "")
    first = 1 if case.incident.dialect == "tf1" else 0
    return found[1] if found and int(found[2] or 0) > first else None


def _last_report(case: Case) -> str:
    return case.signs[Sign.PROGRESS].text if Sign.PROGRESS in case.signs else ""


def _in_rounds(case: Case) -> bool:
    return bool(re.search(r"(?i)\b(?:fold|trial)", _last_report(case)))


def _is_one_layers(case: Case, weight: TensorGroup) -> bool:
    """A kernel that is not square can only repeat among other layers, which take memory too."""
    shape = case.request.shape or ()
    is_oblong = len(shape) == len(set(shape)) == 2 and case.attribution.is_request_sized(weight)
    return is_oblong and weight.held >= _ONLY_WEIGHT_SHARE * case.held.total()


def _has_trained(case: Case) -> bool:
    """A lone "Fold 1" may be a heading, but with a score it is a result."""
    has_score = bool(re.search(r"\d\.\d", _last_report(case)))
    return case.incident.steps_done >= _TRAINED_STEPS or has_score


def _surplus(case: Case) -> TensorGroup | None:
    """The largest holder, if it is a weight with more copies than one layer's training needs."""
    if not case.kinds:
        return None
    group, kind = case.kinds[0]
    most = MOST_COPIES if case.purpose is Kind.OPTIMIZER else USUAL_COPIES
    return group if kind in STATE and group.copies > most else None

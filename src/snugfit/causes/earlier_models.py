"""Whether models built earlier in the process may still hold memory.

No one clue proves it. Keras numbers its models until clear_session(), but a nested or partner model
takes a number too. Equal layers look like copies. And a job that has trained may be on its first
model still.
"""

import re

from snugfit.causes.attribution import STATE
from snugfit.causes.case import Case
from snugfit.causes.families import Family
from snugfit.causes.settings import how
from snugfit.records.diagnosis import Fix
from snugfit.records.heap import Kind
from snugfit.records.incident import Sign

_OUTERMOST_MODEL = re.compile(
    r"(?:(?:gradient_tape|gradients|\w*PartitionedCall)(?:_\d+)?/)*"
    r"((?:sequential|model|functional)(?:_(\d{1,6}))?)(?:_\d+)?/"
)
_COPIES_IN_ONE_MODEL = 4  # A weight, two slots, and a gradient or a third slot.
_COPIES_IN_ONE_UPDATE = 6  # With the optimizer's temporaries.


def proof_of_earlier_models(case: Case) -> str | None:
    """All three clues: training ran, this is a later model, and a weight has copies to spare."""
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
    """A reason to doubt that the state in the pool is all one model's."""
    if case.knows_owners:
        return None
    name = _later_name(case)
    if name and name.startswith("functional") and not _surplus(case):
        name = None  # Keras 3 makes one inside every Sequential.
    if _has_trained(case) and (name or _in_rounds(case) or case.purpose is Kind.WEIGHTS):
        return "training had already run"
    if name and not name.startswith("functional") and (_surplus(case) or not case.sees_heap):
        return f"Keras named this one {name}"
    optimizer = re.match(r"([a-z]+_\d+)/", case.request.op or "")
    if optimizer and case.purpose is Kind.OPTIMIZER and case.incident.dialect == "keras3":
        return f"Keras named this one's optimizer {optimizer[1]}" if _surplus(case) else None
    return None


def release(case: Case, saves: int | None = None) -> Fix:
    action = how("Release each model before building the next", "release", case.incident)
    return Fix(action.replace(",.", "."), saves)


def _later_name(case: Case) -> str | None:
    found = _OUTERMOST_MODEL.match(case.request.op or "")
    first = 1 if case.incident.dialect == "tf1" else 0
    return found[1] if found and int(found[2] or 0) > first else None


def _last_report(case: Case) -> str:
    return case.signs[Sign.PROGRESS].text if Sign.PROGRESS in case.signs else ""


def _in_rounds(case: Case) -> bool:
    return bool(re.search(r"(?i)\b(?:fold|trial)", _last_report(case)))


def _is_one_layers(case: Case, weight: Family) -> bool:
    """A kernel that is not square can only repeat among other layers, which take room too."""
    shape = case.request.shape or ()
    is_oblong = len(shape) == len(set(shape)) == 2 and case.attribution.is_request_sized(weight)
    return is_oblong and weight.held >= 0.85 * case.held.total()


def _has_trained(case: Case) -> bool:
    """A lone "Fold 1" may be a heading, but with a score it is a result."""
    return case.incident.steps_done >= 2 or bool(re.search(r"\d\.\d", _last_report(case)))


def _surplus(case: Case) -> Family | None:
    """The largest holder, if it is a weight with more copies than one layer's training needs."""
    if not case.kinds:
        return None
    family, kind = case.kinds[0]
    most = _COPIES_IN_ONE_UPDATE if case.purpose is Kind.OPTIMIZER else _COPIES_IN_ONE_MODEL
    return family if kind in STATE and family.copies > most else None

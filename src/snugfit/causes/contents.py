"""Which of the heap's contents is to blame: the model, the batch, or the data."""

import re

from snugfit.causes.activations import activations
from snugfit.causes.attribution import STATE
from snugfit.causes.case import FIGURES, Case, Finding
from snugfit.causes.model_state import model_state
from snugfit.causes.pricing import (
    share,
    useless_settings,
)
from snugfit.causes.settings import how
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import Kind
from snugfit.records.incident import Sign
from snugfit.records.sizes import GIB, MIB
from snugfit.records.sizes import format_size as size

_BYTES_PER_TRAINED_PARAMETER = 16  # A float32 weight, its gradient, and Adam's two slots.


def contents(case: Case) -> Finding | None:
    cause = (_by_heap(case) or _by_request(case)) if case.refused else None
    if cause is Cause.MODEL_STATE:
        return model_state(case)
    if cause is Cause.ACTIVATIONS:
        return activations(case)
    return _data_set(case) if cause is Cause.DATASET_ON_DEVICE else None


def _by_heap(case: Case) -> Cause | None:
    if not case.sees_heap:
        return None
    return case.blame.most_common(1)[0][0] if case.blame else None


def _by_request(case: Case) -> Cause | None:
    """With no heap to see, the request decides, but only where it is typical of a full one."""
    incident, capacity = case.incident, case.capacity
    state = (incident.parameters or 0) * _BYTES_PER_TRAINED_PARAMETER
    if case.purpose in STATE:
        return Cause.MODEL_STATE
    if case.purpose is Kind.DATA:
        is_small = bool(case.asked) and case.asked < 0.03 * (capacity or 2 * GIB)
        return None if is_small else Cause.DATASET_ON_DEVICE
    is_large = case.asked >= (0.01 * capacity if capacity else 200 * MIB)
    if case.purpose is Kind.ACTIVATIONS:
        if capacity and state > capacity and not is_large:
            return Cause.MODEL_STATE
        has_shape = len(case.request.shape or ()) > 2 and case.asked > MIB
        lean = 0 < state < 0.25 * (capacity or 0)
        convolves = any("conv" in frame.file[-12:] for frame in incident.frames[-2:])
        settled = incident.steps_done < 3 or is_large
        return (
            Cause.ACTIVATIONS if settled and (is_large or has_shape or lean or convolves) else None
        )
    if incident.framework == "onnxruntime" and case.request.op:
        return Cause.ACTIVATIONS if is_large else None
    if incident.compiled and is_large and _in_compiled_step(case):
        return Cause.ACTIVATIONS
    moves = incident.frames and re.search(r"\.(?:to|cuda)\(", incident.frames[-1].code)
    return Cause.DATASET_ON_DEVICE if moves and capacity and case.asked > 0.2 * capacity else None


def _in_compiled_step(case: Case) -> bool:
    functions = " ".join(frame.function for frame in case.incident.frames)
    return bool(re.search(r"\bfit\b|step|predict", functions))


def _data_set(case: Case) -> Finding:
    held = case.blame[Cause.DATASET_ON_DEVICE]
    shape = case.request.shape or ()
    if case.held[Cause.DATASET_ON_DEVICE]:
        summary = f"Whole data sets on the device take {share(case, Cause.DATASET_ON_DEVICE)}."
    else:
        rows = f" of {shape[0]} rows" if shape else ""
        amount = f" ({size(case.asked)})" if case.asked else ""
        summary = (
            f"A whole array{rows}{amount} was being copied to the device, most likely the data set."
        )
    return Finding(
        Cause.DATASET_ON_DEVICE,
        summary,
        (*FIGURES, Sign.HOST_COPY),
        [
            Fix(
                how(
                    "Keep the data on the host, and send a batch at a time",
                    "stream data",
                    case.incident,
                ),
                held or None,
            ),
            Fix(
                "Store images as uint8, and scale each batch inside the model.",
                held * 3 // 4 or None,
            ),
        ],
        will_not_help=[
            "a smaller batch" if case.purpose is Kind.DATA else None,
            *useless_settings(case),
        ],
    )

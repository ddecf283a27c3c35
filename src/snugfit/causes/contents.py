"""Which of the heap's contents is to blame: the model, the batch, or the data."""

import re

from snugfit.causes.activations import activations, lacks_gradients
from snugfit.causes.case import FIGURES, Case, Finding
from snugfit.causes.model_state import model_state
from snugfit.causes.pricing import share, useless_settings
from snugfit.causes.settings import how
from snugfit.causes.weights import TINY
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import STATE, Kind
from snugfit.records.incident import Phase, Sign
from snugfit.records.sizes import GIB, MIB
from snugfit.records.sizes import format_size as size
from snugfit.records.stack import is_constructing

_BYTES_PER_TRAINED_PARAMETER = 16  # A float32 weight, its gradient, and Adam's two slots.
_LEAN_MODEL = 0.25  # Of the pool. Model state under this leaves most of it to activations.
_SMALLEST_CARD = 2 * GIB  # Stands in for a pool whose size the log does not give.
_SMALL_PROGRAM = 0.2  # Of the pool. A compiled program that needs less did not fill it.
_SMALL_COPY = 0.03  # Of the pool. A smaller copy from the host may be just one batch.
_LARGE_COPY = 0.15  # Of the pool. A larger .to(device) is too much for one batch.
_JAX_COPY = r" (batched_)?device_put$"
# A step keeps some hundred activations, so a request of this share is typical of a full pool.
_LARGE_SHARE, _LARGE_BYTES = 0.01, 200 * MIB
# Inference keeps only a few at a time, so smaller ones can't be what fills the pool.
_LARGE_FOR_INFERENCE = 0.03
_LARGE_ON_A_MAC = 0.1  # There attention is not fused, so a usual request is several times larger.
_LARGER_THAN_WEIGHTS = 0.05, GIB  # Of the pool, and in bytes. Few single weights reach both.
_HUGE_ON_A_SMALL_CARD = 0.1  # Of the pool. A model with such a weight would hardly be tried on it.
_LARGER_THAN_XLA_WEIGHTS = 4 * GIB  # Even where the layers of a model are stacked in one array.


def contents(case: Case) -> Finding | None:
    if not case.refused or _is_a_small_program(case):
        return None
    cause = _by_heap(case) or _by_request(case) or _by_circumstances(case)
    if cause is Cause.MODEL_STATE:
        return model_state(case)
    if cause is Cause.ACTIVATIONS:
        return activations(case)
    return _data_set(case) if cause is Cause.DATASET_ON_DEVICE else None


def _is_a_small_program(case: Case) -> bool:
    """XLA's report covers one program, and says nothing of what else holds the pool."""
    executable = case.incident.executable
    if executable.temporary_bytes is None:
        return False
    total = (
        (executable.argument_bytes or 0)
        + (executable.output_bytes or 0)
        + executable.temporary_bytes
    )
    return total < _SMALL_PROGRAM * (case.capacity or _SMALLEST_CARD)


def _by_heap(case: Case) -> Cause | None:
    if not case.sees_heap or not case.blame:
        return None
    cause, held = case.blame.most_common(1)[0]
    # The refusal can come before the peak, and activations are what rises and falls in a step.
    is_minor = 2 * held < (case.pool.peak_bytes or 0) and case.purpose is Kind.ACTIVATIONS
    if cause is Cause.MODEL_STATE and is_minor and case.incident.largest_batch != 0:
        return Cause.ACTIVATIONS
    return cause


def _by_request(case: Case) -> Cause | None:
    """With no heap to see, the request decides, but only where it is typical of a full one."""
    incident, capacity = case.incident, case.capacity
    if case.purpose in STATE:
        is_tiny = case.purpose is Kind.WEIGHTS and 0 < case.asked < TINY
        return None if is_tiny and case.pool.in_use_bytes is None else Cause.MODEL_STATE
    if case.purpose is Kind.DATA:
        is_small = 0 < case.asked < _SMALL_COPY * (capacity or _SMALLEST_CARD)
        return None if is_small else Cause.DATASET_ON_DEVICE
    code = incident.frames[-1].code if incident.frames else ""
    moves = re.search(r"\.(?:to|cuda)\(|tensor\(.*device", code) or case.passes_through(_JAX_COPY)
    if moves and case.phase is None and capacity and case.asked > _LARGE_COPY * capacity:
        return Cause.DATASET_ON_DEVICE
    if case.purpose is Kind.ACTIVATIONS:
        return _in_a_layer(case)
    if incident.framework == "onnxruntime" and case.request.op:
        return Cause.ACTIVATIONS if _is_large(case) else None
    in_compiled_step = incident.compiled and case.passes_through(r" (fit$|\w*step|\w*predict)")
    in_compiled_step |= incident.compiled and Sign.OVER_COMPILER_BUDGET in case.signs
    # XLA asks for all of a program's temporaries at once, and for its weights one by one.
    is_temporaries = incident.compiled and case.asked >= _LARGER_THAN_XLA_WEIGHTS
    return Cause.ACTIVATIONS if is_temporaries or (in_compiled_step and _is_large(case)) else None


def _in_a_layer(case: Case) -> Cause | None:
    """The request was for an activation. What filled the pool before it may be something else."""
    incident, capacity = case.incident, case.capacity
    state = (incident.parameters or 0) * _BYTES_PER_TRAINED_PARAMETER
    if _holds_only_weights(case):
        return Cause.MODEL_STATE
    if _is_large(case):
        return Cause.ACTIVATIONS
    if case.asked and capacity and case.trains is not False and state > capacity:
        return Cause.MODEL_STATE
    if case.pass_without_gradients or case.programs:
        is_one_sample = incident.batch_size == 1 and case.asked and not case.ran_steps
        return Cause.MODEL_STATE if is_one_sample and case.trains else Cause.ACTIVATIONS
    if case.ran_steps:  # The same step fitted before, so this may be a leak.
        return None
    has_shape = len(case.request.shape or ()) > 2 and case.asked > MIB
    is_lean = 0 < state < _LEAN_MODEL * (capacity or 0)
    in_library_layer = case.passes_through(r"/(torch|paddle)/(nn|autograd)/|conv\w*\.py ")
    in_library_layer |= case.phase is Phase.BACKWARD
    return Cause.ACTIVATIONS if has_shape or is_lean or in_library_layer else None


def _by_circumstances(case: Case) -> Cause | None:
    """Where nothing says what the request was for: the program, the pass, or the sheer size."""
    if case.purpose not in (None, Kind.ACTIVATIONS):
        return None
    if _holds_only_weights(case):
        return Cause.MODEL_STATE
    if case.passes_through(r"/cupy/.* (as)?array$"):
        return Cause.DATASET_ON_DEVICE
    is_on_gpu = case.incident.framework in ("pytorch", "paddle") or case.pool.name == "GPU"
    is_arrays = any(program.role == "arrays" for program in case.programs)
    if is_on_gpu and not is_arrays and is_constructing(case.incident.frames[-1:]):
        return Cause.MODEL_STATE
    if usual := next((program.usual for program in case.programs if program.usual), None):
        return Cause(usual)
    if not is_on_gpu or (case.incident.framework is None and not case.incident.frames):
        return None
    least_share, least_bytes = _LARGER_THAN_WEIGHTS
    capacity, in_use = case.capacity or 0, case.pool.in_use_bytes
    is_own = in_use is None or 2 * (in_use + case.asked) > capacity  # Else something else is full.
    is_huge = case.asked >= max(least_share * capacity, least_bytes)
    is_huge = is_own and (is_huge or 0 < _HUGE_ON_A_SMALL_CARD * capacity <= case.asked)
    if is_huge or case.pass_without_gradients is Phase.EVALUATION:
        return Cause.ACTIVATIONS
    if case.pass_without_gradients and not case.asked:
        return Cause.ACTIVATIONS  # The model had loaded.
    return Cause.MODEL_STATE if case.spilled_bytes and not _is_large(case) else None


def _holds_only_weights(case: Case) -> bool:
    """In inference, a pool that is full when a small request comes is full of weights."""
    if case.trains or not lacks_gradients(case) or case.pool.in_use_bytes is None:
        return False
    if any(program.role == "server" for program in case.programs):
        return False  # It fills the card with its cache on purpose.
    # A VAE keeps many full-size activations at once, as training does.
    is_decoding = case.passes_through(r"(?i)vae|autoencoder|first_stage")
    most = _LARGE_SHARE if is_decoding else _LARGE_FOR_INFERENCE
    most = _LARGE_ON_A_MAC if case.pool.name == "mps" and not is_decoding else most
    return 0 < case.asked < most * case.pool.in_use_bytes


def _is_large(case: Case) -> bool:
    return case.asked >= (_LARGE_SHARE * case.capacity if case.capacity else _LARGE_BYTES)


def _data_set(case: Case) -> Finding:
    held, shape = case.blame[Cause.DATASET_ON_DEVICE], case.request.shape or ()
    rows = f" of {shape[0]} rows" if shape else ""
    amount = f" ({size(case.asked)})" if case.asked else ""
    summary = (
        f"A whole array{rows}{amount} was being copied to the device, most likely the data set."
    )
    if case.held[Cause.DATASET_ON_DEVICE]:
        summary = f"Whole data sets on the device take {share(case, Cause.DATASET_ON_DEVICE)}."
    elif case.programs and case.programs[0].role == "arrays":
        summary = (
            f"{case.programs[0].name} keeps all the data on the card, and it probably does not fit."
        )
    stream = "Keep the data on the host, and send a batch at a time"
    return Finding(
        Cause.DATASET_ON_DEVICE,
        summary,
        (*FIGURES, Sign.HOST_COPY),
        [
            Fix(how(stream, "stream data", case.incident), held or None),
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

"""The verdict and fixes where tensors that grow with the batch fill the pool."""

from snugfit.causes.case import FIGURES, Case, Finding
from snugfit.causes.commands import snugfit_fit
from snugfit.causes.pricing import larger_card, largest_batch, unfinished_factor, useless_settings
from snugfit.causes.purpose import WHOLE_DATA_SET
from snugfit.causes.settings import how, setting
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.incident import Phase
from snugfit.records.sizes import GIB
from snugfit.records.sizes import format_size as size

_PADDING_SHARE = 0.2  # Of the activations. Less is not worth changing shapes for.
_SAVED_BY_HALF_PRECISION = 1 / 3  # Not half: some stay in float32, and casts add copies.
_OUTPUT_SHARE = 1 / 3  # Of a compiled program. More means that it returns every step of a loop.
_LOGITS = GIB // 2  # Only a vocabulary makes the loss's input this large.
# Decorators and libraries that turn gradients off, so that the user need not.
_NO_GRADIENTS = r" decorate_context$|/generation/utils\.py |/pipelines/|/sentence_transformers/"


def activations(case: Case) -> Finding:
    scaling = _scaling_bytes(case)
    least = max(case.blame.total(), (case.pool.in_use_bytes or 0) + case.asked)
    expected = least + int((scaling or least) * (unfinished_factor(case) - 1))
    return Finding(
        Cause.ACTIVATIONS,
        _verdict(case, scaling),
        FIGURES,
        [
            *activation_fixes(case),
            larger_card(case, expected, least) if least > case.asked or scaling else None,
        ],
        will_not_help=[
            "a smaller training batch" if case.trains and _has_evaluation_batch(case) else None,
            *useless_settings(case),
        ],
    )


def activation_fixes(case: Case) -> list[Fix | None]:
    scaling = _scaling_bytes(case)
    padding = case.incident.executable.padding_bytes or 0
    align = f"Padding takes {size(padding)}. Make the last two dimensions multiples of 8 and 128."
    return [
        Fix(align, padding) if padding > _PADDING_SHARE * scaling else None,
        *(_for_training if _is_training_pass(case) else _for_inference)(case, scaling),
    ]


def _scaling_bytes(case: Case) -> int:
    return case.blame[Cause.ACTIVATIONS] if case.sees_heap else 0


def _is_training_pass(case: Case) -> bool:
    return case.trains is not False and case.pass_without_gradients is None


def lacks_gradients(case: Case) -> bool:
    """Whether the stack shows that no graph was being kept for a backward pass."""
    return case.passes_through(_NO_GRADIENTS) or any(one.only_infers for one in case.programs)


def _verdict(case: Case, scaling: int) -> str:
    batch = case.batch_size
    grow_with = f"the batch of {batch}" if batch else "the batch"
    if case.trains is False and not batch:
        grow_with = "the input"
    if scaling:
        pool = f", in a pool of {size(case.capacity)}" if case.capacity else ""
        return f"Tensors that grow with {grow_with} need at least {size(scaling)}{pool}."
    if case.programs and case.programs[0].role == "arrays":
        return "Intermediate arrays probably fill the card's memory."
    if not case.purpose and not case.request.op:
        return f"Tensors that grow with {grow_with} probably fill the memory."
    return f"Tensors that grow with {grow_with} probably fill the memory: the request was for one."


def _for_training(case: Case, scaling: int) -> list[Fix | None]:
    incident = case.incident
    checkpoints = case.passes_through(r"/checkpoint(ing|_wrapper)?\.py |radient_checkpointing")
    # On TensorFlow, keras.remat can raise the peak, and it redraws dropout masks for the gradient.
    on_keras_3 = incident.framework == "tensorflow" and incident.dialect == "keras3"
    can_recompute = incident.language == "python" and not on_keras_3 and not checkpoints
    recompute = (
        _if_settable(case, "Use activation checkpointing", "recompute") if can_recompute else None
    )
    fused = (
        setting("fused loss", incident)
        if case.phase is Phase.LOSS and case.asked > _LOGITS
        else None
    )
    avoid_logits = (
        Fix(f"Compute the loss without storing all the logits: {fused}.") if fused else None
    )
    precision = (
        None
        if case.uses_half_precision
        else _if_settable(case, "Use mixed precision", "half precision")
    )
    batch = _smaller_batch(case, scaling)
    is_one_sample = case.batch_size == 1 and not case.knows_owners
    return [
        *([avoid_logits or recompute, batch] if is_one_sample else [batch, avoid_logits]),
        snugfit_fit(case),
        precision and Fix(precision.action, int(scaling * _SAVED_BY_HALF_PRECISION) or None, True),
        None if is_one_sample and not avoid_logits else recompute,
    ]


def _for_inference(case: Case, scaling: int) -> list[Fix | None]:
    executable, incident = case.incident.executable, case.incident
    outputs = (executable.output_bytes or 0) - (executable.argument_bytes or 0)
    chunks = (
        f"Its outputs alone take {size(max(0, outputs))}. Run the loop in chunks, and move each "
        "chunk's outputs to the host with jax.device_get."
    )
    has_trainer = any(program.role == "trainer" for program in case.programs)
    may_record = incident.framework == "pytorch" and not lacks_gradients(case) and not has_trainer
    no_grad = (
        "Run this pass under torch.no_grad(), or it keeps every activation for a backward pass."
    )
    smaller = Fix(
        "Run fewer or smaller inputs at once: a smaller batch, shorter prompts, or tiles."
    )
    if _has_evaluation_batch(case):
        name = (setting("evaluation batch", incident) or "").rstrip("=: ")
        smaller = Fix(f"It failed while evaluating. Lower {name}, down to 1 if need be.")
    elif (case.batch_size or 0) > 1:
        smaller = _smaller_batch(case, scaling)
    half = None if case.uses_half_precision or case.trains else setting("half weights", incident)
    return [
        Fix(chunks, outputs) if executable.has_loop and outputs > _OUTPUT_SHARE * scaling else None,
        Fix(no_grad) if may_record else None,
        smaller,
        snugfit_fit(case) if incident.framework == "pytorch" else None,
        Fix(f"Run the model in half precision, if it is not: {half}.", None, True)
        if half
        else None,
    ]


def _has_evaluation_batch(case: Case) -> bool:
    is_evaluating = case.pass_without_gradients is Phase.EVALUATION
    return is_evaluating and setting("evaluation batch", case.incident) is not None


def _if_settable(case: Case, action: str, topic: str) -> Fix | None:
    """A trainer with no script and no such flag can't do it."""
    if case.has_script or setting(topic, case.incident):
        return Fix(how(action, topic, case.incident))
    return None


def _smaller_batch(case: Case, scaling: int) -> Fix:
    batch, fits = case.batch_size, largest_batch(case) if scaling else None
    shorter = setting("shorter input", case.incident)
    if batch == 1 or fits == 0:
        way = f"lower {shorter}" if shorter else "crop, tile or shorten it"
        return Fix(f"Shrink the input: even one sample is too much, so {way}.", None, True)
    saves = scaling - scaling * fits // batch if batch and fits else scaling // 2 or None
    if batch and batch >= WHOLE_DATA_SET:
        size_hint = f"at most {fits}" if fits else "a few hundred"
        at_once = f"{batch} rows went through at once"
        return Fix(f"{at_once}. Run them in batches of {size_hint} (estimate).", saves)
    name = setting("batch", case.incident)
    if fits:
        action = f"Lower the batch to {fits} (estimate)."
    elif name and batch:
        action = f"Halve the batch: {name}{batch // 2}."
    elif name:
        action = (
            f"Halve {name.rstrip('=: ')}, or at a batch of 1 lower {shorter or 'the input size'}."
        )
    else:
        action = f"Halve the batch{f', to {batch // 2}' if batch else ''}, or shorten the input."
    keep = setting("accumulate", case.incident) if _is_training_pass(case) else None
    gradient = "Gradient" if case.trains or case.programs else "In training, gradient"
    accumulation = f" {gradient} accumulation keeps its effect: {keep}." if keep else ""
    return Fix(action + accumulation, saves, _is_training_pass(case))

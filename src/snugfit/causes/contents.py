"""Causes in what the heap holds: the model, the batch, or the data."""

import re

from snugfit.causes.attribution import STATE
from snugfit.causes.case import Case, Finding
from snugfit.causes.families import Family
from snugfit.causes.pricing import larger_card, largest_batch, snugfit_fit, unfinished_factor
from snugfit.causes.purpose import WHOLE_DATA_SET, could_be_weight, optimizer_of
from snugfit.causes.settings import how, setting
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import Kind
from snugfit.records.incident import Sign
from snugfit.records.sizes import GIB, MIB
from snugfit.records.sizes import format_size as size
from snugfit.records.tensors import describe_tensor

_FIGURES = (Sign.CARD_MEMORY, Sign.REQUEST, Sign.PROGRAM, Sign.LIMIT, Sign.IN_USE, Sign.ERROR)
_BYTES_PER_TRAINED_PARAMETER = 16  # A float32 weight, its gradient, and Adam's two slots.


def contents(case: Case) -> Finding | None:
    cause = (_by_heap(case) or _by_request(case)) if case.refused else None
    if cause is Cause.MODEL_STATE:
        return _model_state(case)
    if cause is Cause.ACTIVATIONS:
        return _activations(case)
    return _data_set(case) if cause is Cause.DATASET_ON_DEVICE else None


def _by_heap(case: Case) -> Cause | None:
    if not _sees_heap(case):
        return None
    return case.blame.most_common(1)[0][0] if case.blame else None


def _sees_heap(case: Case) -> bool:
    """Whether the holders account for enough of what is in use to go by."""
    known = case.blame.total() - case.blame[Cause.UNKNOWN]
    whole = max(case.blame.total(), (case.pool.in_use_bytes or 0) + case.asked)
    has_program = case.incident.program.temporary_bytes is not None
    return has_program or (bool(case.held) and known >= 0.5 * whole)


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


def _share(case: Case, cause: Cause) -> str:
    held, capacity = case.held[cause], case.capacity
    return f"{size(held)} of the {size(capacity)} pool" if capacity else size(held)


def _model_state(case: Case) -> Finding:
    state, capacity = case.held[Cause.MODEL_STATE], case.capacity
    weights = (
        [family for family, kind in case.kinds if kind in STATE]
        if _sees_heap(case) and not case.knows_owners
        else []
    )
    top = (
        weights[0]
        if weights and weights[0].held >= 0.6 * state and weights[0].copies <= 6
        else None
    )
    wants_state = case.purpose in STATE
    floor = state + (case.asked if wants_state else top.size if top else 0)
    hopeless = (floor > capacity * 0.97) if capacity and state else wants_state and not case.held
    if case.incident.is_prediction:
        hopeless = case.incident.largest_batch == 0
    if case.knows_owners and (layer := _largest_layer(case)):
        summary = layer
    elif case.purpose is None and not case.knows_owners and not case.incident.compiled:
        summary = f"Weights and optimizer state probably take {_share(case, Cause.MODEL_STATE)}."
        hopeless = False
    elif not _sees_heap(case):
        summary = (
            "The model's weights and optimizer state probably don't fit: the request was for one "
            "of them."
        )
        hopeless = hopeless and case.purpose is Kind.WEIGHTS
    elif top and hopeless:
        summary = f"One layer is too large for this {'pool' if case.on_host else 'card'}."
    elif top:
        share = f"{top.held / capacity:.0%} of the pool" if capacity else size(top.held)
        summary = (
            f"One layer is too large: {top.copies} copies of its {size(top.size)} weight take "
            f"{share}."
        )
    else:
        summary = f"Weights, gradients and optimizer state take {_share(case, Cause.MODEL_STATE)}."
    batch = case.batch_size
    last_straw = f"The batch{f' of {batch}' if batch else ''} is only the last straw."
    least = (case.pool.in_use_bytes or state) + case.asked
    expected = max(
        least + (case.asked if wants_state else 0),
        state + (5 - top.copies) * top.size if top else 0,
    )
    return Finding(
        Cause.MODEL_STATE,
        f"{summary} No batch size will fit." if hopeless else summary,
        _FIGURES,
        [
            _narrow(case, top),
            _drop_slots(case, weights),
            larger_card(case, max(expected, int(least * 1.2)), least)
            if least > case.asked
            else None,
            snugfit_fit(case),
        ],
        notes=[last_straw if case.purpose is Kind.ACTIVATIONS and not hopeless and state else None],
        will_not_help=["a smaller batch" if hopeless else None, *_allocator_settings(case)],
    )


def _largest_layer(case: Case) -> str | None:
    """Names the layer that holds most of the model's state, if one does."""
    owned = [(c.owner, c.requested or c.size) for c in case.incident.heap.chunks if c.owner]
    owned += [(case.request.owner, case.asked)] if case.request.owner else []
    state = [(owner, held) for owner, held in owned if owner.kind in STATE and owner.shape]
    owner, one = max(state, key=lambda pair: pair[1], default=(None, 0))
    copies = sum(held == one and other.name == owner.name for other, held in state) if owner else 0
    if owner is None or copies * one < 0.6 * sum(held for _, held in state):
        return None
    weight = describe_tensor(owner.shape or (), owner.dtype)
    return f"One layer is too large: {owner.name}, whose {weight} weight takes {size(one)} a copy."


def _narrow(case: Case, top: Family | None) -> Fix:
    shape = case.request.shape or ()
    is_it = case.purpose in STATE and (top is None or case.attribution.is_request_sized(top))
    if not (is_it and len(shape) == 2 and could_be_weight(shape) and all(shape)):
        if top is None:
            return Fix(
                "Use a smaller model, freeze part of it, or shard it over several cards.",
                None,
                True,
            )
        advice = (
            "Shrink that layer. It is usually the Dense after a Flatten: pool once more before it"
        )
        return Fix(f"{advice}, and its copies take {size(top.held // 4)}.", top.held * 3 // 4, True)
    rows, units = shape
    copies = (top.copies if top else 0) + 1
    held = copies * case.asked
    if rows >= 16 * units:
        advice = f"Shrink that layer's {rows} rows: pool before the Flatten, or cut the vocabulary."
        return Fix(
            f"{advice} With a quarter of them its copies take {size(held // 4)}.",
            held * 3 // 4,
            True,
        )
    narrower = 1 << max(0, (units // (8 if rows == units else 2)).bit_length() - 1)
    why = ": it has as many units as inputs" if rows == units else f" of {units} units"
    after = held * narrower // units
    return Fix(
        f"Narrow that layer{why}. At {narrower} units its copies take {size(after)}.",
        held - after,
        True,
    )


def _drop_slots(case: Case, weights: list[Family]) -> Fix | None:
    optimizer = optimizer_of(case.incident)
    action = how("Use an optimizer without slots", "plain optimizer", case.incident)
    if case.knows_owners:
        saves = sum(holder.bytes for holder in case.holders if holder.kind is Kind.OPTIMIZER)
    elif optimizer:
        saves = sum(f.size * min(optimizer[1], f.copies - 1) for f in weights)
    elif case.purpose is Kind.WEIGHTS:
        return None  # It died before any optimizer was made.
    else:
        saves = sum(family.size for family in weights if family.copies > 2)
        action = action.replace("Use", "If it has momentum or other slots, use", 1)
    return Fix(f"{action} That frees {size(saves)}." if saves else action, saves or None, True)


def _activations(case: Case) -> Finding:
    incident, batch = case.incident, case.batch_size
    scaling = case.blame[Cause.ACTIVATIONS] if _sees_heap(case) else 0
    of_batch = f"the batch of {batch}" if batch else "the batch"
    if scaling:
        pool = f", in a pool of {size(case.capacity)}" if case.capacity else ""
        summary = f"Tensors that grow with {of_batch} need at least {size(scaling)}{pool}."
    else:
        summary = (
            f"Tensors that grow with {of_batch} probably fill the memory: the request was for one "
            "of them."
        )
    least = max(case.blame.total(), (case.pool.in_use_bytes or 0) + case.asked)
    expected = least + int((scaling or least) * (unfinished_factor(case) - 1))
    evaluates = any(
        re.search("eval|valid|predict|test|infer", f.function)
        for f in incident.frames
        if f.is_users
    )
    padding = incident.program.padding_bytes
    trains = incident.framework != "onnxruntime"
    return Finding(
        Cause.ACTIVATIONS,
        summary,
        _FIGURES,
        [
            Fix("It failed while evaluating: check that this runs under torch.no_grad().")
            if evaluates and incident.framework == "pytorch"
            else None,
            Fix(
                f"Padding takes {size(padding)}. Make the last two dimensions multiples of 8 and "
                "128.",
                padding,
            )
            if padding and padding > 0.2 * scaling
            else None,
            _smaller_batch(case, scaling),
            snugfit_fit(case),
            Fix(how("Use mixed precision", "half precision", incident), scaling // 2 or None, True)
            if trains and case.request.dtype not in ("float16", "bfloat16")
            else None,
            Fix(how("Recompute activations in the backward pass", "recompute", incident))
            if trains and incident.language == "python"
            else None,
            larger_card(case, expected, least) if least > case.asked or scaling else None,
        ],
        will_not_help=_allocator_settings(case),
    )


def _smaller_batch(case: Case, scaling: int) -> Fix:
    batch, fits = case.batch_size, largest_batch(case) if scaling else None
    if batch == 1 or fits == 0:
        return Fix(
            "Shrink the input: even one sample is too much, so crop, tile or shorten it.",
            None,
            True,
        )
    saves = scaling - scaling * fits // batch if batch and fits else scaling // 2 or None
    if batch and batch >= WHOLE_DATA_SET:
        size_hint = f"at most {fits}" if fits else "a few hundred"
        return Fix(
            f"{batch} rows went through at once. Run them in batches of {size_hint} (estimate).",
            saves,
        )
    action = (
        f"Lower the batch to {fits} (estimate)."
        if fits
        else f"Halve the batch{f', to {batch // 2}' if batch else ''}, or shorten the input."
    )
    keep = setting("accumulate", case.incident)
    return Fix(f"{action} To keep its effect, use {keep}." if keep else action, saves, True)


def _data_set(case: Case) -> Finding:
    held = case.blame[Cause.DATASET_ON_DEVICE]
    shape = case.request.shape or ()
    if case.held[Cause.DATASET_ON_DEVICE]:
        summary = f"Whole data sets on the device take {_share(case, Cause.DATASET_ON_DEVICE)}."
    else:
        rows = f" of {shape[0]} rows" if shape else ""
        amount = f" ({size(case.asked)})" if case.asked else ""
        summary = (
            f"A whole array{rows}{amount} was being copied to the device, most likely the data set."
        )
    return Finding(
        Cause.DATASET_ON_DEVICE,
        summary,
        (*_FIGURES, Sign.HOST_COPY),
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
            *_allocator_settings(case),
        ],
    )


def _allocator_settings(case: Case) -> list[str | None]:
    """The usual advice, where even a perfect allocator would have refused."""
    in_use, capacity = case.pool.in_use_bytes, case.capacity
    if in_use is None or capacity is None or in_use + case.asked <= capacity or case.on_host:
        return []
    if case.incident.framework == "pytorch":
        return ["empty_cache()", "PYTORCH_CUDA_ALLOC_CONF"]
    return ["memory growth", "cuda_malloc_async"]

"""The verdict and fixes where weights, gradients and optimizer slots fill the pool."""

from snugfit.causes.case import FIGURES, Case, Finding
from snugfit.causes.commands import snugfit_fit
from snugfit.causes.earlier_models import hint_of_earlier_models, release
from snugfit.causes.pricing import larger_card, share, useless_settings
from snugfit.causes.purpose import could_be_weight, in_backward_pass, optimizer_of
from snugfit.causes.settings import how, setting
from snugfit.causes.tensor_groups import TensorGroup
from snugfit.causes.weights import MOST_COPIES, TALL
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.heap import STATE, Kind
from snugfit.records.incident import Phase, Sign
from snugfit.records.sizes import format_size as size
from snugfit.records.tensors import describe_tensor

_ONE_LAYERS_SHARE = 0.6  # Of the model's state, for one layer to be named.
_COPIES_IN_A_STEP = 5  # Of a weight: the usual four, and one temporary of the update.
_NO_SPACE_LEFT = 0.97  # Of the pool. Even the smallest batch needs the rest.
_MOSTLY_STATE = 2 / 3  # Of the peak. With less, a smaller batch frees enough to be worth trying.
_SAFETY_MARGIN = 1.2  # For the rest of the step, and for fragmentation.


def model_state(case: Case) -> Finding:
    state = case.held[Cause.MODEL_STATE]
    is_inferred = case.sees_heap and not case.knows_owners
    weights = [group for group, kind in case.kinds if kind in STATE] if is_inferred else []
    largest = (one for one in weights[:1] if one.copies <= MOST_COPIES)
    top = next((one for one in largest if one.held >= _ONE_LAYERS_SHARE * state), None)
    hint = hint_of_earlier_models(case)
    no_batch_fits = not hint and _no_batch_fits(case, top)
    summary = _verdict(case, top, hint, no_batch_fits)
    least = (case.pool.in_use_bytes or state) + case.asked
    expected = max(
        least + (case.asked if case.purpose in STATE else 0),
        state + (_COPIES_IN_A_STEP - top.copies) * top.size if top else 0,
        int(least * _SAFETY_MARGIN),
    )
    is_mostly_state = state > _MOSTLY_STATE * max(least, case.pool.peak_bytes or 0)
    batch = f"The batch of {case.batch_size}" if case.batch_size else "The batch"
    by_traceback = (
        not case.sees_heap and not case.request.shape and case.incident.framework != "tensorflow"
    )
    by_heap = [_narrow(case, top), _drop_slots(case, weights)]
    if top is None and case.purpose is Kind.OPTIMIZER and not case.request.shape:
        by_heap.reverse()  # No layer stands out, and the weights alone did fit.
    return Finding(
        Cause.MODEL_STATE,
        f"{summary} No batch size will fit."
        if no_batch_fits and case.trains is not False
        else summary,
        (*FIGURES, Sign.PROGRESS) if hint else FIGURES,
        [
            release(case) if hint else None,
            *(_by_phase(case) if by_traceback else by_heap),
            larger_card(case, expected, least) if least > case.asked else None,
            snugfit_fit(case),
        ],
        notes=[
            f"{batch} takes only a small part of the memory."
            if case.purpose is Kind.ACTIVATIONS and is_mostly_state and not no_batch_fits
            else None
        ],
        will_not_help=["a smaller batch" if no_batch_fits else None, *useless_settings(case)],
    )


def _no_batch_fits(case: Case, top: TensorGroup | None) -> bool:
    if case.incident.is_prediction:
        return case.incident.largest_batch == 0
    if _is_a_guess(case):
        return False
    if not case.sees_heap:
        return case.purpose is Kind.WEIGHTS and case.phase is not Phase.GATHERING
    state, wants_state = case.held[Cause.MODEL_STATE], case.purpose in STATE
    floor = state + (case.asked if wants_state else top.size if top else 0)
    return bool(case.capacity and state) and floor > _NO_SPACE_LEFT * (case.capacity or 0)


def _is_a_guess(case: Case) -> bool:
    return case.purpose is None and not case.knows_owners and not case.incident.compiled


def _verdict(case: Case, top: TensorGroup | None, hint: str | None, no_batch_fits: bool) -> str:
    held, capacity = share(case, Cause.MODEL_STATE), case.capacity
    if hint:
        takes = f"take {held}" if case.held[Cause.MODEL_STATE] else "probably fill the memory"
        return f"Weights and optimizer state {takes}. Some may be an earlier model's: {hint}."
    if case.knows_owners and (layer := _largest_layer(case)):
        return layer
    if not case.sees_heap:
        return _verdict_without_heap(case)
    if _is_a_guess(case):
        return f"Weights and optimizer state probably take {held}."
    if top is None:
        return f"Weights, gradients and optimizer state take {held}."
    if no_batch_fits:
        return f"One layer is too large for this {'pool' if case.on_host else 'card'}."
    portion = f"{top.held / capacity:.0%} of the pool" if capacity else size(top.held)
    copies = f"{top.copies} copies of its {size(top.size)} weight"
    return f"One layer is too large: {copies} take {portion}."


def _verdict_without_heap(case: Case) -> str:
    if case.phase is Phase.LOADING and not case.request.shape:
        return "The model's weights don't fit: it failed while loading them."
    what = "weights" if case.trains is False else "weights and optimizer state"
    if case.purpose in STATE:
        return f"The model's {what} probably don't fit: the request was for one of them."
    reason = f": it was full before a request of only {size(case.asked)}" if case.asked else ""
    return f"The model's {what} probably fill the memory{reason}."


def _by_phase(case: Case) -> list[Fix | None]:
    """With only a traceback, nothing says which layer is large."""
    incident = case.incident

    def fix(action: str, topic: str, changes_results: bool = True) -> Fix | None:
        line = setting(topic, incident)
        return Fix(f"{action}: {line}.", None, changes_results) if line else None

    if not case.trains:
        half = (
            None if case.uses_half_precision or case.programs else setting("half weights", incident)
        )
        smaller = "Use a smaller or a quantised model, or keep part of it in RAM"
        halve = f", or load it in half precision: {half}" if half else ""
        return [Fix(f"{smaller}{halve}.", None, True)]
    lighter = fix("Use an optimizer with less state", "light optimizer") or _drop_slots(case, [])
    adapters = fix("Train adapters on quantised weights", "adapters")
    return [
        *([lighter, adapters] if case.purpose is Kind.OPTIMIZER else [adapters]),
        fix("With several cards, shard the model over them", "shard", changes_results=False),
        Fix("Use a smaller model, or freeze part of it.", None, True),
        lighter if case.purpose not in (Kind.OPTIMIZER, Kind.WEIGHTS) else None,
    ]


def _largest_layer(case: Case) -> str | None:
    """Names the layer that holds most of the model's state, if one does."""
    owned = [(c.owner, c.requested or c.size) for c in case.incident.heap.chunks if c.owner]
    owned += [(case.request.owner, case.asked)] if case.request.owner else []
    state = [(owner, held) for owner, held in owned if owner.kind in STATE and owner.shape]
    owner, one = max(state, key=lambda pair: pair[1], default=(None, 0))
    copies = sum(held == one and other.name == owner.name for other, held in state) if owner else 0
    if owner is None or copies * one < _ONE_LAYERS_SHARE * sum(held for _, held in state):
        return None
    weight = describe_tensor(owner.shape or (), owner.dtype)
    return f"One layer is too large: {owner.name}, whose {weight} weight takes {size(one)} a copy."


def _narrow(case: Case, top: TensorGroup | None) -> Fix:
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
    owners = [chunk.owner for chunk in case.incident.heap.chunks] if case.knows_owners else []
    known = sum(bool(one and (one.name, one.shape) == (case.request.op, shape)) for one in owners)
    copies = (top.copies if top else known) + 1
    held = copies * case.asked
    if rows >= TALL * units:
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


def _drop_slots(case: Case, weights: list[TensorGroup]) -> Fix | None:
    optimizer = optimizer_of(case.incident)
    action = "Use an optimizer without slots"
    if case.knows_owners:
        saves = sum(holder.bytes for holder in case.holders if holder.kind is Kind.OPTIMIZER)
    elif optimizer:
        saves = sum(_slot_bytes(case, group, optimizer[1]) for group in weights)
    elif case.purpose is Kind.WEIGHTS or case.trains is False:
        return None  # No optimizer had been made.
    else:
        saves = sum(_slot_bytes(case, f, _likely_slots(case, f)) for f in weights)
        action = "If the optimizer has momentum or other slots, use one without"
    return Fix(how(action, "plain optimizer", case.incident), saves or None, True)


def _likely_slots(case: Case, group: TensorGroup) -> int:
    """The copies that are neither the weight nor its gradient, up to the usual two."""
    is_being_made = case.purpose is Kind.GRADIENTS and case.attribution.is_request_sized(group)
    in_forward_pass = case.purpose is Kind.ACTIVATIONS and not in_backward_pass(case.incident)
    gradients = 0 if is_being_made or in_forward_pass else 1
    return max(0, min(2, group.copies - 1 - gradients))


def _slot_bytes(case: Case, group: TensorGroup, slots: int) -> int:
    """Equal layers share a group, and each has its own slots."""
    layers = group.copies // max(slots + 1, case.attribution.copies_per_weight or slots + 2)
    return group.size * min(slots * max(1, layers), group.copies - 1)

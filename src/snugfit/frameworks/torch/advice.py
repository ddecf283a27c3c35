"""Which remedies are worth trying on a PyTorch job, each with what its user would write."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from snugfit.devices.estimates import FIRST_WITH_BFLOAT16
from snugfit.frameworks.torch import remedies
from snugfit.frameworks.torch.follower import EVALUATION, TRAINING, Seen
from snugfit.frameworks.torch.ranks import sharding
from snugfit.frameworks.torch.structure import Structure
from snugfit.frameworks.torch.trainers.lightning import PRECISIONS
from snugfit.records.heap import Kind
from snugfit.records.job import JobTrace, Remedy
from snugfit.records.plan import Call
from snugfit.sizing.target import Target

_LEAST_SHARE = 0.08  # Of the peak. A remedy for less than this is not worth a run.
_SHORTEST_TO_HALVE = 512
_SURELY_FITS = 0.7  # Of the limit, whatever the fragmentation.
_ACCUMULATION = {
    "trainer": "per_device_train_batch_size={size}, gradient_accumulation_steps={steps}",
    "lightning": "DataLoader(..., batch_size={size})\nTrainer(accumulate_grad_batches={steps})",
    "accelerate": "DataLoader(..., batch_size={size})\n"
    "Accelerator(gradient_accumulation_steps={steps})",
    None: "batch_size={size}\n(loss / {times}).backward()\n"
    "if (step + 1) % {times} == 0: optimizer.step(); optimizer.zero_grad()",
}
_PRECISION = {
    "trainer": "{short}=True",
    "lightning": 'Trainer(precision="{lightning}")',
    "fabric": 'Fabric(precision="{lightning}")',
    "accelerate": 'Accelerator(mixed_precision="{short}")',
    None: 'with torch.autocast("{device}", torch.{dtype}):  # Around model and loss{scaler}.',
}
# A name, whether it changes results, the Trainer's flag, and the line for any other loop.
_OPTIMIZERS = {
    "fused": (
        "a fused optimizer",
        False,
        "adamw_torch_fused",
        "torch.optim.{kind}(..., fused=True)",
    ),
    "8-bit": (
        "an 8-bit optimizer",
        True,
        "adamw_bnb_8bit",
        "bitsandbytes.optim.{kind}8bit({model}.parameters(), ...)",
    ),
    "sgd": ("SGD with no momentum", True, "sgd", "torch.optim.SGD({model}.parameters(), lr)"),
}


def worth_trying(
    seen: Seen, trace: JobTrace, worst: Call, at_peak: Counter[Kind], target: Target
) -> Iterator[Remedy]:
    def matters(*kinds: Kind) -> bool:
        return sum(at_peak[kind] for kind in kinds) >= _LEAST_SHARE * sum(at_peak.values())

    if trace.simulated and "expandable_segments:True" not in trace.allocator.settings.replace(
        " ", ""
    ):
        yield remedies.EXPANDABLE
    yield from _fit(trace, target)
    if worst.name == EVALUATION:
        yield from _for_evaluation(seen)
    trains = [call for call, _ in trace.calls if call.name == TRAINING]
    training = worst if worst.name == TRAINING else _unless_it_fits(trains, trace, target)
    # Activations may set the peak once the state is smaller, so these are tried in any case.
    if training:
        yield from _micro_batches(seen, training)
        yield from _checkpointing(seen)
    if seen.model.is_float32 and not trains:
        yield _half_weights(seen, target)
    elif seen.model.is_float32 and not seen.autocasts:
        yield _mixed_precision(seen, target)
    if training and seen.sequence_length >= _SHORTEST_TO_HALVE and matters(Kind.ACTIVATIONS):
        length = seen.sequence_length // 2
        in_settings = seen.trainer_settings.get("max_length")
        code = (
            f"max_length={length}"
            if in_settings
            else f"tokenizer(..., truncation=True, max_length={length})"
        )
        turn_on = partial(remedies.shorter_sequences, length=length)
        yield Remedy(f"sequences of {length} tokens", code, True, turn_on, slowdown=0.5)
    yield from sharding.worth_trying(seen, trace, at_peak, target.limit("pytorch"))
    if matters(Kind.OPTIMIZER, Kind.GRADIENTS):
        yield from _optimizers(seen, trace.simulated, matters(Kind.OPTIMIZER))
        if seen.model.is_from_transformers and seen.model.is_all_trained and find_spec("peft"):
            settings = f'peft.LoraConfig(r={remedies.LORA_RANK}, target_modules="all-linear")'
            code = f"{seen.model.name} = peft.get_peft_model({seen.model.name}, {settings})"
            yield Remedy("LoRA", code, True, remedies.lora, slowdown=0.4)


def _fit(trace: JobTrace, target: Target) -> Iterator[Remedy]:
    """It is priced from the steps that ran, so not where the memory grows beyond them."""
    limit = target.limit_of(trace)
    if limit and not trace.growing:  # An estimate's margin is for the stock job's whole peak.
        turn_on = partial(remedies.fit, pool=limit - trace.margin_bytes * trace.simulated)
        yield Remedy("snugfit fit, with no edit", "snugfit fit", False, turn_on, is_automatic=True)


def _unless_it_fits(trains: list[Call], trace: JobTrace, target: Target) -> Call | None:
    """Where another phase sets the peak, training is worth changing only if it is too large too."""
    if not trains:
        return None
    first_end = next(end for call, end in trace.calls if call is trains[0])
    peak = max(trace.orders[0].levels()[:first_end], default=0)
    return trains[0] if peak > _SURELY_FITS * (target.limit("pytorch") or 0) else None


def batch_of(seen: Seen, trace: JobTrace, worst: Call, size: int) -> Remedy:
    """It applies to each phase whose batch is larger, and so names them all."""
    larger = (call.name for call, _ in trace.calls if (call.batch_size or 0) > size)
    phases = dict.fromkeys([worst.name, *larger])
    flags = ["batch_size"]
    if seen.trainer == "trainer":
        kinds = dict.fromkeys("train" if name == TRAINING else "eval" for name in phases)
        flags = [f"per_device_{kind}_batch_size" for kind in kinds]
    where = "" if list(phases) == [TRAINING] else f" in {' and '.join(phases)}"
    code = ", ".join(f"{flag}={size}" for flag in flags)
    turn_on = partial(
        remedies.scaled_batch, before=worst.batch_size or 1, after=size, accumulates=False
    )
    name = f"a batch of {size}{where}"
    return Remedy(name, code, TRAINING in phases, turn_on, slowdown=0.1, setting="batch")


def _micro_batches(seen: Seen, call: Call) -> Iterator[Remedy]:
    batch = call.batch_size or 1
    accumulated = seen.trainer_settings.get("gradient_accumulation_steps", 1)
    loaders = [one for one in seen.training_loaders if one.batch_size == batch]
    for size in (size for size in range(1, batch // 2 + 1) if batch % size == 0):
        how = partial(remedies.micro_batches, loaders=loaders, size=size)
        if not loaders:
            how = partial(remedies.scaled_batch, before=batch, after=size, accumulates=True)
        code = _ACCUMULATION.get(seen.trainer, _ACCUMULATION[None])
        yield Remedy(
            f"gradient accumulation, with micro-batches of {size}",
            code.format(size=size, times=batch // size, steps=batch // size * accumulated),
            seen.model.has_batch_norm or seen.compares_samples,
            how,
            slowdown=0.1,
            setting="batch",
            micro_batch=size,
        )


def _checkpointing(seen: Seen) -> Iterator[Remedy]:
    trained = [model for model in seen.models if model.learns and not model.is_checkpointed]
    lines = dict.fromkeys(line for model in trained for line in _checkpointing_code(seen, model))
    if lines:
        # BatchNorm's running statistics are then updated twice.
        changes_results = any(model.has_batch_norm for model in trained)
        code, turn_on = "\n".join(lines), remedies.checkpointing
        yield Remedy("activation checkpointing", code, changes_results, turn_on, slowdown=0.3)


def _checkpointing_code(seen: Seen, model: Structure) -> Iterator[str]:
    if call := model.checkpointing_call:
        is_flag = seen.trainer == "trainer" and model.is_from_transformers
        yield f"{call.removesuffix('_enable')}=True" if is_flag else f"{model.name}.{call}()"
        return
    if model.stacks:
        yield "from functools import partial; from torch.utils import checkpoint as cp"
    for path, segments in model.stacks:
        if segments:
            arguments = f"cp.checkpoint_sequential, list({path}), {segments}, use_reentrant=False"
            yield f"{path}.forward = partial({arguments})"
    if lists := [f"*{path}" for path, segments in model.stacks if not segments]:
        yield (
            f"for block in [{', '.join(lists)}]:\n"
            "    block.forward = partial(cp.checkpoint, block.forward, use_reentrant=False)"
        )


def _half_type(target: Target) -> str:
    """Older cards only emulate bfloat16, and then lack its memory-efficient attention."""
    return "fp16" if target.card and target.card.capability < FIRST_WITH_BFLOAT16 else "bf16"


def _half_weights(seen: Seen, target: Target) -> Remedy:
    dtype = remedies.DTYPES[short := _half_type(target)]
    code = f"{seen.model.name}.to(torch.{dtype})  # Before it goes to the card, and its inputs too."
    if seen.model.is_from_transformers:
        code = f"from_pretrained(..., dtype=torch.{dtype})"
    turn_on = partial(remedies.half_weights, precision=short)
    return Remedy(f"weights in {dtype}", code, True, turn_on)


def _mixed_precision(seen: Seen, target: Target) -> Remedy:
    short = _half_type(target)
    code = _PRECISION[seen.trainer].format(
        short=short,
        lightning=PRECISIONS[short],
        dtype=remedies.DTYPES[short],
        device="cuda" if target.device == "gpu" else "cpu",
        scaler=", with a GradScaler" * (short == "fp16"),
    )
    turn_on = remedies.trainer_options if seen.trainer else remedies.autocast
    return Remedy("mixed precision", code, True, partial(turn_on, precision=short))


def _optimizers(seen: Seen, is_simulated: bool, has_state: bool) -> Iterator[Remedy]:
    kind = seen.optimizer.get("kind")
    is_adam = kind in ("Adam", "AdamW") and is_simulated
    applies = {
        "fused": is_adam and not seen.optimizer["fused"],
        "8-bit": is_adam and find_spec("bitsandbytes"),
        "sgd": kind,
    }
    for key, (name, changes_results, flag, line) in _OPTIMIZERS.items():
        if has_state and applies[key]:
            code = (
                f'optim="{flag}"'
                if seen.trainer == "trainer"
                else line.format(kind=kind, model=seen.model.name)
            )
            turn_on = partial(remedies.other_optimizer, kind=key)
            # Plain SGD is last, as few models train well with it.
            yield Remedy(
                name,
                code,
                changes_results,
                turn_on,
                slowdown={"fused": 0, "8-bit": 0.05, "sgd": 1}[key],
                setting="optimizer",
            )


def _for_evaluation(seen: Seen) -> Iterator[Remedy]:
    if seen.evaluates_with_gradients:
        yield Remedy(
            "evaluating without gradients",
            "with torch.no_grad():  # Around the evaluation.",
            False,
            remedies.no_grad_evaluation,
        )
    if seen.gathers_predictions and not seen.trainer_settings.get("eval_accumulation_steps"):
        turn_on = partial(remedies.trainer_options, eval_accumulation_steps=1)
        yield Remedy(
            "moving each batch's predictions to the host",
            "eval_accumulation_steps=1  # preprocess_logits_for_metrics spares the host's RAM too.",
            False,
            turn_on,
            slowdown=0.05,
        )

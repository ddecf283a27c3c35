"""How each remedy is turned on in a running PyTorch job. `advice` says when, and what to write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from snugfit.frameworks.torch import private, structure
from snugfit.frameworks.torch.card_recorder import CardRecorder
from snugfit.frameworks.torch.follower import Follower
from snugfit.frameworks.torch.loaders import Source
from snugfit.records.heap import Kind
from snugfit.records.job import Remedy

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
LORA_RANK = 16
_TOKENS = ("input_ids", "attention_mask", "labels", "position_ids", "token_type_ids")


def no_change(follower: Follower) -> Any:
    return nullcontext()


# It changes only where blocks are placed, so the same trace is replayed under it.
EXPANDABLE = Remedy(
    "expandable segments",
    "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    False,
    no_change,
)


def scaling(remedies: Sequence[Remedy]) -> tuple[int, int] | None:
    """The batch size before and after, where one of these is to be had by scaling the trace."""
    found = (one.turn_on for one in remedies if isinstance(one.turn_on, partial))
    return next(
        (
            (how.keywords["before"], how.keywords["after"])
            for how in found
            if how.func is scaled_batch
        ),
        None,
    )


def needing_a_run(remedies: Sequence[Remedy], has_shapes: bool) -> set[str]:
    """What a run must have had on to answer for these. One with shapes serves every batch size."""
    needs = set()
    for remedy in remedies:
        if not scaling([remedy]):
            needs |= {remedy.name} - {EXPANDABLE.name}
        else:
            needs |= {"shapes"} if not has_shapes else set()
            needs |= {"accumulation"} if remedy.micro_batch else set()
    return needs


@contextmanager
def scaled_batch(follower: Follower, before: int, after: int, accumulates: bool) -> Iterator[None]:
    """The job runs at its own batch, and the shapes of its tensors tell which grow with it."""
    recorder = follower.recorder
    shapes = recorder.with_shapes() if isinstance(recorder, CardRecorder) else nullcontext()
    with shapes, _keeping_gradients() if accumulates else nullcontext():
        yield


SHAPES = Remedy("", "", False, partial(scaled_batch, before=1, after=1, accumulates=False))


@contextmanager
def micro_batches(follower: Follower, loaders: list[Source], size: int) -> Iterator[None]:
    follower.loaders.resized.update(dict.fromkeys(loaders, size))
    with _keeping_gradients():
        yield


@contextmanager
def _keeping_gradients() -> Iterator[None]:
    """Every micro-batch but the first finds the gradients there, so each step is run as one."""
    with (
        patch.object(torch.optim.Optimizer, "zero_grad"),
        patch.object(torch.nn.Module, "zero_grad"),
    ):
        yield


def fit(follower: Follower, pool: int) -> Any:
    from snugfit.frameworks.torch.fitting.what_if import forecast

    return forecast(follower, pool)


def trainer_options(follower: Follower, **options: Any) -> Any:
    return patch.dict(follower.trainer_options, options)


@contextmanager
def autocast(follower: Follower, precision: str) -> Iterator[None]:
    """From a step's first call of a model to its backward pass, which takes in the loss."""
    device = "cuda" if follower.is_simulated else "cpu"
    with ExitStack() as stack:

        def enter(*_: Any) -> None:
            if not torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, getattr(torch, DTYPES[precision])))

        follower.before_call.append(enter)
        follower.before_backward.append(stack.close)
        yield


def half_weights(follower: Follower, precision: str) -> Any:
    dtype = getattr(torch, DTYPES[precision])

    def convert(model: Any) -> None:
        log = follower.log
        before = {block for block in log.live if log.owners[block].kind is Kind.WEIGHTS}
        model.to(dtype)
        for block in before - follower.log.live:  # The user would never have loaded these.
            log.enlarge(block, -log.sizes[block])

    def cast(module: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        follower.note_model(module)
        args[:], changed = private.tree_map_only(
            torch.Tensor,
            lambda one: one.to(dtype) if one.dtype is torch.float32 else one,
            (args, kwargs),
        )
        kwargs.update(changed)

    unchanged = _once_for_each_model(follower, convert)
    follower.before_call.insert(0, cast)
    return unchanged


def _once_for_each_model(follower: Follower, change: Callable[[Any], None]) -> Any:
    done: WeakKeyDictionary[Any, None] = WeakKeyDictionary()

    def prepare(module: Any, *_: Any) -> None:
        if (model := structure.unwrapped(module)) not in done:
            done[model] = None
            change(model)

    follower.before_call.insert(0, prepare)
    return nullcontext()


def checkpointing(follower: Follower) -> Any:
    def change(model: Any) -> None:
        if not any(weight.requires_grad for weight in model.parameters()):
            return
        if call := structure.checkpointing_call(model):
            getattr(model, call)()
        else:
            for _, part, segments in structure.stacks(model):
                if segments:
                    part.forward = partial(
                        checkpoint_sequential, list(part), segments, use_reentrant=False
                    )
                for block in () if segments else part:
                    block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    return _once_for_each_model(follower, change)


def lora(follower: Follower) -> Any:
    def change(model: Any) -> None:
        import peft

        if hasattr(model, "save_pretrained") and model.training:
            settings = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
            peft.get_peft_model(model, settings)  # It changes the model in place.
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            for optimizer in follower.optimizers:
                for place, group in enumerate(optimizer.param_groups):
                    group["params"] = [] if place else trained

    return _once_for_each_model(follower, change)


def shorter_sequences(follower: Follower, length: int) -> Any:
    def cut(module: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        whole = getattr(kwargs.get("input_ids"), "shape", None)
        for name in _TOKENS if whole else ():
            if getattr(kwargs.get(name), "shape", None) == whole:
                kwargs[name] = kwargs[name][..., :length].contiguous()

    follower.before_call.insert(0, cut)
    return nullcontext()


def no_grad_evaluation(follower: Follower) -> Any:
    def call(run: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if module.training or follower.is_busy else torch.no_grad():
            return run(module, *args, **kwargs)

    follower.wrap(torch.nn.Module, "__call__", call)
    return nullcontext()


def other_optimizer(follower: Follower, kind: str) -> Any:
    """Each optimizer hands its steps to one of this kind, over the same weights."""
    makers = {
        "fused": partial(torch.optim.AdamW, fused=True),
        "sgd": torch.optim.SGD,
        "8-bit": _adam_in_8_bits,
    }
    others: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def step(optimizer: Any, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        if optimizer not in others:
            others[optimizer] = makers[kind](
                [w for group in optimizer.param_groups for w in group["params"]], lr=1e-3
            )
            follower.optimizers.discard(optimizer)
            vars(others[optimizer]).pop("step")
        others[optimizer].step()
        return loss

    follower.after_optimizer.append(lambda made: vars(made).update(step=MethodType(step, made)))
    return nullcontext()


def _adam_in_8_bits(weights: list[Any], lr: float) -> Any:
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(weights, lr)

"""Trainer, `generate` and Accelerate. Tested with Transformers 5.27 and Accelerate 1.16.

`_get_stopping_criteria` is private.
"""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from snugfit.frameworks.loops.items import length_of
from snugfit.frameworks.loops.pace import Pace
from snugfit.frameworks.script import is_users, users_line
from snugfit.frameworks.torch import private
from snugfit.frameworks.torch.follower import Follower
from snugfit.frameworks.torch.ranks import sharding
from snugfit.frameworks.torch.trainers import MOST_ACCUMULATED, note_trainer

_LARGEST_ON_HOST = 1 << 27
_NOTED = ("gradient_accumulation_steps", "eval_accumulation_steps", "max_length")


def follow_trainer(follower: Follower, module: Any) -> None:
    def make(init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        note_trainer(follower, "trainer")
        follower.seen.trainer = "trainer"
        given = inspect.signature(init).bind(trainer, *args, **kwargs).arguments
        if settings := given.get("args"):
            follower.seen.trainer_settings = {
                name: getattr(settings, name, None) for name in _NOTED
            }
            _change(settings, follower.trainer_options)
            sharding.change_trainer(follower, settings)
        init(trainer, *args, **kwargs)
        if trainer.compute_metrics:
            trainer.compute_metrics = partial(_on_common_rows, trainer.compute_metrics)
        follower.seen.autocasts |= trainer.args.bf16 or trainer.args.fp16
        # The first sees each step before the others, and the last has the last word on saving.
        callbacks = trainer.callback_handler.callbacks
        acts_between_epochs = trainer.args.eval_strategy != "no" or any(
            map(_is_users_own, callbacks)
        )
        callbacks[:] = [
            type("Pacing", (_Pacing, module.TrainerCallback), {})(follower, acts_between_epochs),
            *(one for one in callbacks if type(one).__name__ != "EarlyStoppingCallback"),
            *[type("NoCheckpoints", (_NoCheckpoints, module.TrainerCallback), {})()]
            * (not follower.session.in_full),
        ]

    follower.wrap(module.Trainer, "__init__", make)
    follower.wrap(module.Trainer, "push_to_hub", lambda *args, **kwargs: None)
    follower.wrap(module.Trainer, "init_hf_repo", lambda *args, **kwargs: None)
    _follow_evaluation(follower, module.Trainer)


def _is_users_own(callback: Any) -> bool:
    methods = (one for kind in type(callback).__mro__ for one in vars(kind).values())
    return any(is_users(one.__code__.co_filename) for one in filter(inspect.isfunction, methods))


def _follow_evaluation(follower: Follower, trainer_class: Any) -> None:
    rows = [0]  # Of the data set that is being evaluated.

    def evaluate(run: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        loader = args[0] if args else kwargs["dataloader"]
        rows[0] = length_of(getattr(loader, "dataset", ())) or 0
        return run(trainer, *args, **kwargs)

    def gather(join: Callable[..., Any], earlier: Any, new: Any, *args: Any, **kwargs: Any) -> Any:
        follower.seen.gathers_predictions |= getattr(new, "ndim", 0) > 1  # Losses have one.
        return join(earlier, new, *args, **kwargs)

    def arrays(get: Callable[[Any], Any], container: Any) -> Any:
        leaves, nest = private.tree_flatten(get(container))
        return private.tree_unflatten([_repeated(one, rows[0]) for one in leaves], nest)

    helpers = import_module("transformers.trainer_pt_utils")
    follower.wrap(trainer_class, "evaluation_loop", evaluate)
    follower.wrap(helpers, "nested_concat", gather)
    follower.wrap(helpers.EvalLoopContainer, "get_arrays", arrays)
    if not follower.session.in_full:
        follower.wrap(helpers, "nested_numpify", _to_host)


def _to_host(convert: Callable[[Any], Any], tensors: Any) -> Any:
    """A language model's gathered logits would fill this machine's RAM, so one row stands in."""
    is_huge = isinstance(tensors, torch.Tensor) and tensors.nbytes > _LARGEST_ON_HOST
    return convert(tensors[:1] if is_huge else tensors)


def _repeated(array: Any, rows: int) -> Any:
    """The batches that were run stand for the skipped ones, unless that takes too much RAM."""
    is_short = getattr(array, "ndim", 0) and 0 < len(array) < rows
    if is_short and array[:1].nbytes * rows <= _LARGEST_ON_HOST:
        return array[[row % len(array) for row in range(rows)]]
    return array


def _on_common_rows(compute_metrics: Callable[..., Any], results: Any, **kwargs: Any) -> Any:
    leaves, nest = private.tree_flatten(vars(results))
    rows = min((len(one) for one in leaves if getattr(one, "ndim", 0)), default=0)
    cut = [one[:rows] if getattr(one, "ndim", 0) else one for one in leaves]
    vars(results).update(private.tree_unflatten(cut, nest))
    return compute_metrics(results, **kwargs)


def _change(settings: Any, options: dict[str, Any]) -> None:
    options = dict(options)
    if precision := options.pop("precision", None):
        options.update({precision: True, "mixed_precision": precision})
        os.environ["ACCELERATE_MIXED_PRECISION"] = precision  # Transformers 4 passes it so.
    vars(settings).update(options)
    accumulated = settings.gradient_accumulation_steps
    if not settings.deepspeed:  # Its own configuration must agree.
        settings.gradient_accumulation_steps = min(accumulated, MOST_ACCUMULATED)


class _Pacing:
    """Moves the Trainer's own counters past the steps and epochs that are skipped."""

    def __init__(self, follower: Follower, acts_between_epochs: bool) -> None:
        self.follower, self._acts_between_epochs = follower, acts_between_epochs
        self._evaluated_at = -1  # The follower's count of news.

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.follower.note_model(model)
        self._per_epoch = math.ceil(state.max_steps / state.num_train_epochs)
        epochs = math.ceil((state.max_steps - state.global_step) / self._per_epoch)
        self._place = users_line() or "Trainer"
        self._epochs = Pace(self.follower.cutter, self._place, epochs, runs_last=False)
        self._skipped_epochs = 0

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        left = min(
            self._per_epoch - state.global_step % self._per_epoch,
            state.max_steps - state.global_step,
        )
        self._steps = Pace(self.follower.cutter, self._place, left, runs_last=False)
        self._steps.is_fetching = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steps.is_fetching = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        steps, following = self._steps, self._steps.iteration + 1
        control.should_epoch_stop |= steps.advance() is None
        state.global_step += steps.iteration - following
        state.epoch += self._skipped_epochs
        is_due = args.eval_strategy == "steps" and state.eval_steps <= state.max_steps
        if is_due and steps.iteration > following and self._evaluated_at != self.follower.news:
            control.should_evaluate, self._evaluated_at = True, self.follower.news

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steps.close()
        epochs, following = self._epochs, self._epochs.iteration + 1
        # Unless something else happens, a second epoch is only more of the same steps.
        is_more_of_the_same = self._steps.was_steady and not (
            self._acts_between_epochs or epochs.sightings
        )
        control.should_training_stop |= epochs.advance(is_more_of_the_same) is None
        skipped = epochs.iteration - following
        self._skipped_epochs += skipped
        state.epoch = math.ceil(state.epoch) + skipped
        state.global_step = min(state.max_steps, state.global_step + skipped * self._per_epoch)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._epochs.close()


class _NoCheckpoints:
    """They take no memory on the card, and a long time for a large model."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = False

    on_epoch_end = on_step_end


def follow_accelerator(follower: Follower, module: Any) -> None:
    def make(init: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        note_trainer(follower, "accelerate")
        if follower.seen.trainer == "accelerate" and "precision" in follower.trainer_options:
            kwargs["mixed_precision"] = follower.trainer_options["precision"]
        if follower.seen.trainer == "accelerate":
            sharding.change_accelerator(follower, kwargs)
        init(accelerator, *args, **kwargs)
        follower.seen.autocasts |= accelerator.mixed_precision != "no"
        accumulated = accelerator.gradient_accumulation_steps
        follower.seen.trainer_settings.setdefault("gradient_accumulation_steps", accumulated)

    follower.wrap(module.Accelerator, "__init__", make)


def follow_generation(follower: Follower, module: Any) -> None:
    """Stand-in tokens say nothing of when a reply ends, so each runs to its greatest length."""
    stopping = import_module("transformers.generation.stopping_criteria")
    running: list[_Length] = []

    def criteria(choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chosen = choose(*args, **kwargs)
        longest = [one for one in chosen if isinstance(one, stopping.MaxLengthCriteria)]
        if not longest:
            return chosen
        running.append(_Length(follower, longest[0].max_length))
        return stopping.StoppingCriteriaList([*longest, running[-1]])

    def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        follower.begin()
        follower.note_model(model)
        follower.is_generating, depth = True, len(running)
        try:
            result = original(model, *args, **kwargs)
        finally:
            follower.is_generating = bool(depth)
            skipped = sum(running.pop().close() for _ in running[depth:])
        if isinstance(result, torch.Tensor):
            return _lengthened(result, skipped)
        result.sequences = _lengthened(result.sequences, skipped)
        return result

    follower.wrap(module.GenerationMixin, "_get_stopping_criteria", criteria)
    follower.wrap(module.GenerationMixin, "generate", generate)


class _Length:
    """A stopping criterion that ends generation once its growth is known."""

    def __init__(self, follower: Follower, longest: int) -> None:
        self.follower, self.longest = follower, longest
        self._pace: Pace | None = None
        self._skipped = 0

    def __call__(self, tokens: Any, scores: Any, **_: Any) -> Any:
        is_done = False
        if pace := self._pace:
            following = pace.iteration + 1
            is_done = (pace.advance() or self.longest) >= (pace.length or 0)
            self._skipped += pace.iteration - following
        elif not self.follower.is_busy:
            place = users_line() or "generate"
            self._pace = Pace(self.follower.cutter, place, self.longest - tokens.shape[-1])
        return torch.full(tokens.shape[:1], is_done, dtype=torch.bool, device=tokens.device)

    def close(self) -> int:
        if self._pace:
            self._pace.close()
        return self._skipped


def _lengthened(tokens: Any, skipped: int) -> Any:
    return torch.cat([tokens, tokens[:, -1:].expand(-1, skipped)], 1) if skipped else tokens

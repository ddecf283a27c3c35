"""Watches a PyTorch job's modules, backward passes and optimizers as it runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from snugfit.frameworks.allocations import Allocations
from snugfit.frameworks.loops.cutting import Cutter
from snugfit.frameworks.script import users_line
from snugfit.frameworks.session import Session
from snugfit.frameworks.torch import kernels, private
from snugfit.frameworks.torch.attribution import BATCH, INPUT
from snugfit.frameworks.torch.card_recorder import CardRecorder
from snugfit.frameworks.torch.contrastive import compares_samples
from snugfit.frameworks.torch.loaders import Loaders, Source
from snugfit.frameworks.torch.recorder import Recorder
from snugfit.frameworks.torch.structure import Structure, structure_of, unwrapped
from snugfit.records.heap import Kind
from snugfit.records.job import JobTrace, Remedy
from snugfit.records.plan import Call

TRAINING, EVALUATION, GENERATION = "training", "evaluation", "generation"
_MOST_COST = 3_000_000
_COST_OF_A_CALL = 20
_HUB_KERNELS = "Kernels from the Hugging Face Hub were left out. They may save a little."


@dataclass
class Seen:
    """What the job is like, for choosing remedies. It holds no tensor, which would stay alive."""

    trainer: str | None = None  # "trainer", "lightning" or "accelerate".
    trainer_settings: dict[str, Any] = field(default_factory=dict)
    models: dict[Structure, None] = field(default_factory=dict)  # Those that are run.
    optimizer: dict[str, Any] = field(default_factory=dict)
    autocasts: bool = False
    evaluates_with_gradients: bool = False
    gathers_predictions: bool = False  # As Trainer does, for its metrics.
    compares_samples: bool = False  # As a contrastive loss does.
    sequence_length: int = 0
    training_loaders: set[Source] = field(default_factory=set)
    caveats: dict[str, None] = field(default_factory=dict)
    unfaithful: str | None = None
    needs_cuda: bool = False  # Whether it made a call that a CPU-only build refuses.
    memory_fraction: float | None = None
    uses_ddp: bool = False
    zero_stage: int | None = None  # Of a job that uses DeepSpeed.
    replicas: int = 1  # Among which DataParallel splits each batch.
    margin_bytes: int = 0  # What libraries take outside PyTorch's allocator.

    @property
    def model(self) -> Structure:
        return max(self.models, key=lambda one: (one.weights, one.learns), default=Structure())


class Follower:
    """It is the `Meter` by which the job's loops are cut."""

    def __init__(self, session: Session, recorder: Recorder) -> None:
        self.session, self.recorder, self.where = session, recorder, recorder.attribution
        self.seen = Seen()
        self.hooks = ExitStack()
        self.cutter = Cutter(self, session.in_full)
        self.loaders = Loaders(self.cutter, self.begin, self.hooks)
        self.calls: list[tuple[Call, int]] = []  # Each with the event at which it starts.
        self.work = self.news = self.steps = self.last_model = 0
        self.is_generating = False
        self.is_following = True
        self.is_simulated = isinstance(recorder, CardRecorder)
        self.optimizers: WeakSet[Any] = WeakSet()
        # Remedies add to these. The first may replace a call's arguments in place.
        self.before_call: list[Callable[[Any, list[Any], dict[str, Any]], None]] = []
        self.before_backward: list[Callable[[], None]] = []
        self.after_optimizer: list[Callable[[Any], None]] = []
        self.before_begin: list[Callable[[], None]] = []
        self.before_remedies: list[Callable[[], None]] = []
        self.for_any_batch: Remedy | None = None
        self.trainer_options: dict[str, Any] = {}
        self.rank_options: dict[str, Any] = {}  # See `ranks.sharding`.
        self.revise: Callable[[JobTrace], JobTrace | None] | None = None  # Gives its own trace.
        self._has_begun = self._has_gradients = self._is_mid_step = False
        self._calls_made = 0
        self._models: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # A number for each.
        self._labelled: WeakKeyDictionary[Any, Hashable] = WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._phases: set[Hashable] = set()
        self._stepped: WeakSet[Any] = WeakSet()
        self._described: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # Whether it learnt.
        self.hooks.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        self.hooks.callback(register_optimizer_step_post_hook(self._after_update).remove)
        self.wrap(torch.nn.Module, "__call__", self._call)
        self.wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        self.wrap(*private.BACKWARD_ENGINE, self._backward)

    @property
    def log(self) -> Allocations:
        return self.recorder.log

    @property
    def cost(self) -> int:
        return len(self.log.events) + self.loaders.cost + _COST_OF_A_CALL * self._calls_made

    @property
    def is_busy(self) -> bool:
        return self.where.is_in_a_step or self.loaders.is_loading

    @property
    def awaits_step(self) -> bool:
        return self._has_gradients and any(one not in self._stepped for one in self.optimizers)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` takes the original function, and then its arguments."""
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        wrapper.__wrapped__, wrapper.__name__ = original, name  # type: ignore[attr-defined]
        self.hooks.enter_context(patch.object(owner, name, wrapper))

    def begin(self) -> None:
        """The job is about to do something that a remedy may change."""
        if not self._has_begun:
            self._has_begun = True
            for prepare in self.before_begin:
                prepare()
            self.session.fork_point(self.for_any_batch if self.session.ranks == 1 else None)
            for prepare in self.before_remedies if self.session.remedies else ():
                prepare()
            for remedy in self.session.remedies:
                self.hooks.enter_context(remedy.turn_on(self))

    def note_model(self, model: Any) -> bool:
        """Whether it has weights, as a loss or a transform of the data has not."""
        if model not in self._models:
            self.where.name_modules(unwrapped(model))
            self._models[model] = next(self._numbers) * any(True for _ in model.parameters())
        if self._models[model] and not is_lazy(next(model.parameters())):
            first = private.local_part(next(model.parameters()))
            state = (
                self.news,
                first.device,
                first.dtype,
                self.recorder.owner_of(first) if kernels.is_tensor(first) else None,
            )
            if self._labelled.get(model) != state:
                self._labelled[model] = state
                self.recorder.name_parameters(self._named_tensors(model))
        return bool(self._models[model])

    def _call(self, call: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        where = self.where
        if not self.is_busy and any(True for _ in module.parameters()):
            self.begin()
            arguments = list(args)
            for prepare in self.before_call:
                prepare(module, arguments, kwargs)
            self._note_call(module, args := tuple(arguments), kwargs)
            del arguments
        where.enter(module)
        try:
            return call(module, *args, **kwargs)
        finally:
            where.leave()

    def _note_call(self, module: Any, args: Any, kwargs: Any) -> None:
        self.note_model(module)
        self._calls_made += 1
        self.last_model = self._models[module]
        has_graph = torch.is_grad_enabled() and any(
            one.requires_grad for one in module.parameters()
        )
        learns = has_graph and module.training
        if module not in self._described or self._described[module] < learns:
            self._describe(module, learns)
        # A forward pass that awaits its backward pass is only a part of a step.
        self.work += not learns
        seen = self.seen
        seen.evaluates_with_gradients |= has_graph and not learns
        seen.autocasts |= torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        inputs = [
            one
            for one in private.tree_flatten((args, kwargs))[0]
            if kernels.is_tensor(one) and one.ndim
        ]
        batch = self._batch_size(inputs)
        if not (self.loaders.lengths_vary or self.is_generating):  # Those get their longest.
            self.cutter.note_input((users_line(), learns), sum(one.numel() for one in inputs))
        if learns and self.loaders.latest and batch == self.loaders.batch_size:
            seen.training_loaders.add(self.loaders.latest)
            if pace := self.loaders.pace:
                pace.trains = pace.is_users
        for tensor in inputs:
            owner = self.recorder.owner_of(tensor)
            if owner and owner.name == INPUT and tensor.nbytes == tensor.untyped_storage().nbytes():
                self.recorder.label(tensor, Kind.ACTIVATIONS, BATCH)
        if learns and kernels.is_tensor(tokens := kwargs.get("input_ids")):
            seen.sequence_length = max(seen.sequence_length, tokens.shape[-1])
        # A frozen part, such as a teacher, is run within the training step.
        may_learn = module.training and torch.is_grad_enabled() and bool(self.optimizers)
        was_mid_step = self._is_mid_step
        self._is_mid_step |= learns or may_learn
        name = GENERATION if self.is_generating else TRAINING if self._is_mid_step else EVALUATION
        last = self.calls[-1][0] if self.calls else Call("", None, None)
        if last.name == name == TRAINING and was_mid_step:
            # A step has one batch, though its parts may take other rows, or several for each.
            rows, known = batch or 0, last.batch_size
            if not known or (rows > known and rows % known):
                self.calls[-1] = replace(last, batch_size=batch), self.calls[-1][1]
        elif (last.name, last.batch_size) != (name, batch):
            self.calls.append((Call(name, users_line(), batch), self._start_of_inputs()))
        if self._calls_made % 16 == 0 and self.cost > _MOST_COST:
            self.session.stop(
                f"the model had run {self._calls_made:,} times, in a loop that can't be cut short"
            )

    def _describe(self, module: Any, learns: bool) -> None:
        if any(map(is_lazy, module.parameters())):  # This call gives them their shapes.
            return
        self._described[module] = learns
        self.seen.models[structure_of(model := unwrapped(module), learns)] = None
        if hasattr(model, "set_use_kernels") and find_spec("kernels"):
            self.seen.caveats[_HUB_KERNELS] = None

    def _start_of_inputs(self) -> int:
        """The event from which the script has only been making the inputs of this call."""
        log = self.log
        start = len(log.events)
        earliest = self.calls[-1][1] if self.calls else start
        while start > earliest and (
            (event := log.events[start - 1]) < 0 or log.owners[event].name in (INPUT, BATCH)
        ):
            start -= 1
        # What has come and gone since then is the end of the call before.
        return next(
            (n for n in range(start, len(log.events)) if log.events[n] in log.live), len(log.events)
        )

    def _batch_size(self, inputs: list[Any]) -> int | None:
        loaded = self.loaders.batch_size
        # A sample may give several rows, such as a chosen and a rejected reply, or two views.
        if loaded and any(loaded in one.shape[:2] or one.shape[0] % loaded == 0 for one in inputs):
            return loaded
        if (
            self.calls
            and loaded == self.calls[-1][0].batch_size is not None
            and not self.is_generating
        ):
            return loaded  # A pass's last batch, or the input of a later part of the model.
        return inputs[0].shape[0] if inputs else None

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if private.in_backward_pass() or self.where.layers:
            return backward(*args, **kwargs)
        self.begin()
        for prepare in self.before_backward:
            prepare()
        self.where.backward_line = users_line()
        if self.calls and not self.steps:
            self.seen.compares_samples |= compares_samples(
                args[0], self.calls[-1][0].batch_size or 1
            )
        try:
            return backward(*args, **kwargs)
        finally:
            self.work += 1
            self._has_gradients, self._is_mid_step = True, private.makes_a_graph(args)
            if self.calls and self.calls[-1][0].name == EVALUATION:  # It trains in eval mode.
                self.seen.evaluates_with_gradients = False
                call, start = self.calls.pop()
                if (
                    not self.calls
                    or self.calls[-1][0].batch_size != call.batch_size
                    or self.calls[-1][0].name != TRAINING
                ):
                    self.calls.append((Call(TRAINING, call.place, call.batch_size), start))
            self._note_gradients()

    def _note_gradients(self) -> None:
        count = 0
        for model in self._models:
            for weight, layer in self._named_tensors(model):
                if weight.is_leaf and weight.grad is not None:
                    self.recorder.label(weight.grad, Kind.GRADIENTS, layer)
                    count += 1
        self._note_phase(("gradients", count))

    def _make_optimizer(
        self, make: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        private.import_for_optimizers()
        self.begin()
        make(optimizer, *args, **kwargs)
        self.optimizers.add(optimizer)
        for change in self.after_optimizer:
            change(optimizer)

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A closure, as Lightning passes, holds the forward and backward passes."""
        self.where.is_updating = True
        outside = self.where.updating(False)
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": outside(kwargs["closure"])}
        return tuple(outside(one) if callable(one) else one for one in args), kwargs

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self.where.is_updating = self._has_gradients = self._is_mid_step = False
        self.steps += 1
        self.work += 1
        self._stepped.add(optimizer)
        for weight, state in optimizer.state.items():
            owner = (
                self.recorder.owner_of(local)
                if kernels.is_tensor(local := private.local_part(weight))
                else None
            )
            for slot in state.values() if isinstance(state, dict) else ():
                self.recorder.label(slot, Kind.OPTIMIZER, owner.name if owner else "the optimizer")
        group = optimizer.param_groups[0]
        self.seen.optimizer = {"kind": type(optimizer).__name__, "fused": group.get("fused")}
        self._note_phase((type(optimizer).__name__, len(optimizer.state)))

    def _note_phase(self, phase: Hashable) -> None:
        self.news += phase not in self._phases
        self._phases.add(phase)

    def _named_tensors(self, model: Any) -> Iterator[tuple[Any, str]]:
        for part in model.modules():
            for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                if not is_lazy(tensor):
                    yield tensor, self.where.names.get(id(part), "")

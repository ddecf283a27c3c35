"""Turns the fitter on for all of the process's work in PyTorch."""

from __future__ import annotations

import atexit
import gc
import inspect
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import calls, lists, messages, private, signals
from snugfit.frameworks.torch.fitting.budget import Budget, CardBudget
from snugfit.frameworks.torch.fitting.buffers import tensors_in
from snugfit.frameworks.torch.fitting.first_step import check_first_step
from snugfit.frameworks.torch.fitting.fitter import Fitter, run_as_it_is
from snugfit.frameworks.torch.fitting.guards import Guards
from snugfit.frameworks.torch.fitting.hidden import module_of
from snugfit.frameworks.torch.fitting.memory import Memory
from snugfit.frameworks.torch.fitting.messages import Outcome, Reporter
from snugfit.frameworks.torch.fitting.operators import OPERATORS, Operator, Route, operator_of
from snugfit.frameworks.torch.fitting.patches import Patches
from snugfit.frameworks.torch.fitting.steps import Steps
from snugfit.records.errors import InputError
from snugfit.records.fit_request import Request
from snugfit.startup.imports import when_imported

Function = Callable[..., Any]
_NO_LIMIT = 1 << 60
_RARER = 30
_installed: list[Installation] = []


def install(request: Request) -> None:
    """For the rest of the process. A later call with a budget or a device replaces this one."""
    if threading.current_thread() is not threading.main_thread():
        request.say(messages.NOT_MAIN_THREAD)
        return
    if _installed and (request.memory or request.device):
        old = _installed[0].request
        if (old.memory, old.device) != (request.memory, request.device):
            _installed[0].close()
    if not _installed:
        atexit.register(Installation(request).finish)


def install_late(request: Request) -> None:
    """In a process that has made tensors already."""
    install(request)
    if _installed:
        _installed[0].adopt_all()


@contextmanager
def turn_on(
    budget: int | None = None, device: Any = None, host_bytes: int | None = None
) -> Iterator[Outcome]:
    """Fits whatever runs inside, in silence. The outcome is complete once the block ends.

    Every tensor then comes back to the device, so there must be space for that.
    """
    installation = Installation(Request(budget, device, (), host_bytes, say=lambda _: None))
    try:
        yield installation.reporter.outcome
    finally:
        installation.close()


def _ranks_here() -> int:
    """Some launchers, such as Lightning's, give only the number on all machines."""
    most = min(int(os.environ.get("WORLD_SIZE") or 1), max(torch.cuda.device_count(), 1))
    return int(os.environ.get("LOCAL_WORLD_SIZE") or most)


class _Watcher(private.Mode):
    def __init__(self, start: Callable[[Operator, Any, Any], Any]) -> None:
        super().__init__()
        self.routes = dict.fromkeys(Route, start)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operator = OPERATORS.get(id(function)) or operator_of(function)
        if types and (wrappers := list(filter(private.has_own_dispatch, types))):
            if all(map(private.has_real_memory, wrappers)):
                return NotImplemented  # Such as a DTensor. We see its inner tensors' operations.
            return function(*args, **(kwargs or {}))
        return self.routes[operator.route](operator, args, kwargs or {})


class Installation:
    def __init__(
        self,
        request: Request,
        make_budget: Callable[[Any], Budget] | None = None,
        on_step_end: Callable[[Steps], None] | None = None,
    ) -> None:
        if _installed:
            raise InputError("PyTorch is being fitted already.")
        # This asks NVML. To start CUDA now would fix the visible cards before the job sets them.
        has_card = request.device != "cpu" and torch.cuda.device_count() > 0
        if request.device == "gpu" and not has_card:
            raise InputError(messages.NO_GPU)
        self.request, self._make_budget, self._on_step_end = request, make_budget, on_step_end
        self.reporter = Reporter(request.say)
        self.fitter: Fitter | None = None
        self._has_worked_on_host = False
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._process = os.getpid()
        self._starting = threading.Lock()
        self._mode = _Watcher(self._await_card)
        self._patches = patches = Patches()
        Guards(patches, lambda: self.fitter)
        patches.wrap(threading.Thread, "start", self._start_thread)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        patches.wrap(torch.cuda, "set_per_process_memory_fraction", self._cap_pool)
        patches.wrap(torch, "compile", self._compile)
        for name in ("svdvals", "eigvalsh"):
            patches.wrap(torch.linalg, name, partial(self._find_spectrum, name))
        self._regroup_optimizers()
        # A step's records would set off a full collection every few steps, as nothing else does.
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, _RARER * old)
        patches.callback(gc.set_threshold, young, middle, old)
        patches.callback(private.mend_ctc_loss())
        patches.callback(private.fuse_torchscript, private.fuse_torchscript(False))
        patches.enter_context(self._watching())
        signals.hold_back(patches)
        _installed.append(self)
        when_imported("torch._dynamo", self._stop_compiling)
        os.register_at_fork(after_in_child=self._forked)
        if not has_card:
            self._start(torch.device("cpu"))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        private.push_mode(self._mode)
        private.build_literals_on_host(True)
        try:
            yield
        finally:
            private.build_literals_on_host(False)
            private.pop_mode()

    def _await_card(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """The first card that the job uses is the one to fit."""
        devices = [kwargs.get("device"), *(one.device for one in tensors_in(args[:2]))]
        card = next((one for one in devices if getattr(one, "type", None) == "cuda"), None)
        if card is None:
            self._has_worked_on_host |= operator.is_product
            return operator.run(*args, **kwargs)
        self._start(card)
        return self._mode.routes[operator.route](operator, args, kwargs)

    def _start(self, device: Any) -> None:
        with self._starting, private.beneath_the_fitter():
            if self.fitter:
                return
            request = self.request
            ram = (request.host_bytes or _NO_LIMIT) // _ranks_here()
            if device.type == "cuda":
                index = torch.cuda.current_device() if device.index is None else device.index
                device = torch.device("cuda", index)
            if self._make_budget:
                budget = self._make_budget(device)
            elif device.type == "cuda":
                budget = CardBudget(device, request.memory)
            else:
                budget = Budget(request.memory or ram)
            self.fitter = Fitter(self._mode, Memory(device, ram), budget, self.reporter)
            self.reporter.steps = self.fitter.steps
            self.fitter.steps.on_end = self._on_step_end
            self._mode.routes = self.fitter.routes

    def adopt_all(self) -> None:
        """The tensors that were made before we looked, as by a notebook's earlier cells."""
        error = getattr(sys, "last_value", None)
        if isinstance(error, torch.OutOfMemoryError):  # Its frames hold a whole step's activations.
            traceback.clear_frames(error.__traceback__)
        gc.collect()
        for tensor in [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]:
            with private.beneath_the_fitter():
                storages = map(calls.storage_of, (tensor, tensor.grad if tensor.is_leaf else None))
                for storage in (one for one in storages if one is not None):
                    if storage.device.type == "cuda":
                        self._start(storage.device)
                    if self.fitter:
                        self.fitter.buffer_of(storage)

    def _start_thread(self, original: Function, thread: Any) -> Any:
        run = thread.run

        def run_watched() -> None:
            with self._watching():
                run()

        if private.is_watching():  # One that a kernel starts is part of that kernel.
            thread.run = run_watched
        return original(thread)

    def _forked(self) -> None:
        """A data loader's worker has no card, and no budget of its own."""
        if self in _installed and self.fitter:
            self.fitter.lock = self.fitter.hidden.lock = threading.RLock()
            self.fitter.hidden.collectives.clear()
            self.fitter.steps.stop()

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        fitter = self.fitter
        is_outermost = private.is_watching() and private.graph_task() == -1
        if fitter and is_outermost and not fitter.executor.is_capturing:
            with fitter.working():
                fitter.executor.after_backward()
                if fitter.steps.backward_passes == 1:
                    check_first_step(fitter.steps, self._optimizers)
        return result

    def _make_optimizer(
        self, original: Function, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def _regroup_optimizers(self) -> None:
        original = getattr(torch.optim.Optimizer, private.OPTIMIZER_GROUPING)

        def regroup(*args: Any, **kwargs: Any) -> Any:
            groups = original(*args, **kwargs)
            if self.fitter and not self.fitter.budget.is_idle:
                groups = lists.SmallerGroups(groups)
                groups.most_bytes = lists.GROUP_SHARE * self.fitter.budget.pool
            return groups

        self._patches.set(torch.optim.Optimizer, private.OPTIMIZER_GROUPING, staticmethod(regroup))

    def _cap_pool(self, original: Function, fraction: float, *args: Any, **kwargs: Any) -> None:
        original(fraction, *args, **kwargs)
        if self.fitter and isinstance(self.fitter.budget, CardBudget):
            self.fitter.budget.follow_jobs_cap()

    def _compile(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Libraries compile helpers as they load, so nothing is said until one is called."""
        compiled = original(*args, **kwargs)
        is_needed = module_of(sys._getframe(2)).startswith(private.TRACES_FUNCTIONS)
        if isinstance(compiled, torch.nn.Module):
            self.reporter.may_round(messages.COMPILE)
        if not (inspect.isfunction(compiled) and (args or "model" in kwargs)):
            return compiled

        @wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_needed:
                self.reporter.may_round(messages.COMPILE)
                return compiled(*args, **kwargs)
            private.compile_eagerly(False)
            try:
                return compiled(*args, **kwargs)
            finally:
                private.compile_eagerly(self in _installed)

        return call

    def _find_spectrum(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Under a dispatch mode PyTorch finds the vectors too, as it does for a gradient."""
        self.reporter.has_another_formula(name)
        return original(*args, **kwargs)

    def _stop_compiling(self) -> None:
        if self in _installed:
            private.compile_eagerly(True)
            self._patches.callback(private.compile_eagerly, False)

    def finish(self) -> None:
        if os.getpid() != self._process or self not in _installed:
            return
        if self.fitter and self.fitter.steps.is_refused:
            return  # The refusal is the last word.
        if self.fitter:
            with self.fitter.working(), self.fitter.executor.housekeeping():
                self.fitter.steps.end_step(is_last=True)
        elif self._has_worked_on_host:
            self.reporter.say(messages.NEVER_ON_CARD)
        self.reporter.finish()

    def close(self) -> None:
        self.finish()
        if fitter := self.fitter:
            with fitter.working():
                fitter.budget.close()
                fitter.executor.restore_all()
                fitter.memory.forget_all()
        self.fitter, self._mode.routes = None, dict.fromkeys(Route, run_as_it_is)
        _installed.remove(self)
        self._patches.close()

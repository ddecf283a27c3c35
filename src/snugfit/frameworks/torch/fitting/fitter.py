"""Sends each operation on the chosen device down the route that its kind needs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from snugfit.frameworks.torch.fitting import calls, lists, private
from snugfit.frameworks.torch.fitting.budget import Budget
from snugfit.frameworks.torch.fitting.buffers import Buffer, Call, tensors_in
from snugfit.frameworks.torch.fitting.executor import Executor, nothing
from snugfit.frameworks.torch.fitting.hidden import HiddenUses, Use
from snugfit.frameworks.torch.fitting.memory import Memory
from snugfit.frameworks.torch.fitting.messages import Reporter
from snugfit.frameworks.torch.fitting.on_demand import OnDemand
from snugfit.frameworks.torch.fitting.operators import Operator, Route
from snugfit.frameworks.torch.fitting.steps import Steps

_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")


class Fitter:
    def __init__(self, mode: Any, memory: Memory, budget: Budget, reporter: Reporter) -> None:
        self.mode, self.memory, self.budget = mode, memory, budget
        self.lock = threading.RLock()
        self.on_demand = OnDemand(memory, budget)
        self.steps = Steps(self.on_demand, reporter.scheduled)
        self.executor = Executor(self.steps, reporter)
        self.hidden = HiddenUses(self.executor, self.lock)
        self._reporter = reporter
        self._kernel_key = memory.device.type.upper()
        self.routes: dict[Route, Callable[[Operator, Any, Any], Any]] = {
            Route.NONE: run_as_it_is,
            Route.VIEW: self._view,
            Route.KERNEL: self._kernel,
            Route.REFORMULATED: self._reformulated,
            Route.LISTS: self._lists,
            Route.COMPOSITE: self._composite,
            Route.CUSTOM: self._custom,
            Route.COLLECTIVE: self._collective,
            Route.HIGHER_ORDER: self._higher_order,
            Route.REBIND: self._rebind,
        }

    def _view(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        source = args[0]
        if private.swap_storages and type(source) is Tensor and source.layout is torch.strided:
            return operator.run(*args, **kwargs)
        with self.lock:
            if source.layout is not torch.strided:
                result = operator.run(*args, **kwargs)
                self.executor.keep_all(result)
                return result
            self._note_weight(source, operator)
            if not private.swap_storages and operator.name != "detach":
                self.executor.restore(source.untyped_storage().snugfit_buffer)  # For its size.
            return operator.run(*args, **kwargs)

    def _note_weight(self, tensor: Any, operator: Operator) -> None:
        if self.budget.is_idle or self.executor.is_capturing or not isinstance(tensor, Parameter):
            return
        if tensor.device == self.memory.device and self.steps.starts_step(tensor, operator):
            with self.executor.housekeeping():
                self.steps.end_step()

    def _kernel(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        hidden, log_level = self.hidden, private.log_level
        with self.lock:
            log_level.value = private.QUIET
            try:
                if hidden.collectives:
                    hidden.reap_collectives()
                use = hidden.enclosing() if hidden.by_thread else None
                if self.budget.is_idle and operator.is_simple and not use:
                    result = self.executor.run_idly(operator, args, kwargs)
                    if result is not NotImplemented:
                        return result
                    if operator.route is Route.LISTS and not self.budget.is_idle:
                        return self._lists(operator, args, kwargs)
                for value in args[:2]:
                    if type(value) is Parameter:
                        self._note_weight(value, operator)
                if not use and self.steps.brief.get(len(self.steps.trace)) is operator:
                    result = self.executor.run_briefly(operator, args, kwargs)
                    if result is not NotImplemented:
                        return result
                call = self._describe(operator, args, kwargs)
                if call and (call.operands or self._makes_here(kwargs)):
                    result = self.executor.execute(call, operator.run, args, kwargs)
                    if use and not use.launcher:
                        self._join(use, call, result)
                    return result
            finally:
                log_level.value = private.USUAL_LEVEL
        return operator.run(*args, **kwargs)  # Work on the host need not hold up other threads.

    def _describe(self, operator: Operator, args: Any, kwargs: Any) -> Call | None:
        try:
            return calls.describe(self.memory, operator, args, kwargs)
        except calls.Irregular:
            self.executor.keep_all((args, kwargs))
            return None

    def _makes_here(self, kwargs: Any) -> bool:
        device, own = kwargs.get("device"), self.memory.device
        if device is None or device.type != own.type:
            return device is None and own.type == "cpu"
        if own.type == "cuda" and device.index not in (None, own.index):
            self._reporter.saw_another_card(own)
        return True

    def _join(self, use: Use, call: Call, result: Any) -> None:
        made = [
            one.untyped_storage().snugfit_buffer for one in tensors_in(result) if calls.regular(one)
        ]
        for buffer in (*(operand[1] for operand in call.operands), *made):
            if buffer and buffer not in use.buffers:
                if buffer.away or buffer.copy or buffer.dependents:
                    self.hidden.add(use, buffer)
                self.hidden.hold(use, [buffer], is_written=True)

    def _reformulated(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        source = args[0 if "prod" in operator.name else -1]  # Or else the value to fill in.
        if torch.is_grad_enabled() and getattr(source, "requires_grad", False):
            self._reporter.has_another_formula(f"the gradient of {operator.name}")
        return self._kernel(operator, args, kwargs)

    def _lists(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if self.budget.is_idle:
            return self._kernel(operator, args, kwargs)
        most = lists.GROUP_SHARE * self.budget.pool
        return lists.run_in_groups(self._kernel, operator, args, kwargs, most)

    def _composite(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if not all(map(calls.regular, tensors_in((args, kwargs)))):
            return self._kernel(operator, args, kwargs)
        return self._watched(private.run_kernel, operator.function, private.COMPOSITE, args, kwargs)

    def _watched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        private.push_mode(self.mode)
        try:
            return function(*args, **kwargs)
        finally:
            private.pop_mode()

    def _higher_order(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """It refuses to run under a mode, so the mode is on only inside the functions it calls."""
        watched = private.tree_map_only(callable, lambda one: partial(self._watched, one), args)
        with self.using(tensors_in((args, kwargs))):
            return self.allocate(partial(operator.run, *watched, **kwargs))

    def _custom(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """It is never tried again as a whole: each allocation inside it is, by itself."""
        with self.lock:
            call = self._describe(operator, args, kwargs)
            use = self._expose(call) if call and call.operands else None
        if use is None:
            return operator.run(*args, **kwargs)
        with self.hidden.during(use):
            key = self._kernel_key
            return self._watched(private.run_kernel, operator.function, key, args, kwargs)

    def _expose(self, call: Call) -> Use:
        use = Use()
        self.executor.execute(call, nothing, (), {})
        self.hidden.hold(use, call.writes, is_written=True)
        self.hidden.hold(use, [operand[1] for operand in call.operands], is_written=False)
        return use

    def _collective(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """A second try would put the ranks out of step, so there is space made for it first."""
        use = Use()
        with self.lock:
            for tensor in filter(calls.regular, tensors_in((args, kwargs))):
                if operator.name in _POINT_TO_POINT:  # Nothing tells when these are over.
                    self.executor.keep(tensor.untyped_storage(), "a send or a receive")
                elif buffer := self.buffer_of(tensor.untyped_storage()):
                    self.hidden.add(use, buffer)
            if not self.executor.is_capturing:
                with self.executor.housekeeping():
                    self.on_demand.free_up(sum(buffer.size for buffer in use.buffers))
        result = None
        try:
            result = operator.run(*args, **kwargs)
        finally:
            with self.lock:
                self.hidden.start_collective(use, result if use.buffers else None)
        return result

    def _rebind(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if operator.name == "record_stream":
            with self.lock:
                self.executor.share_with(args[0].untyped_storage().snugfit_buffer, args[1])
            return operator.run(*args, **kwargs)
        source = operator.argument("source", args, kwargs)
        storage = source.untyped_storage() if isinstance(source, Tensor) else source
        with self.lock:
            buffer = self.buffer_of(storage)
            if buffer is None:
                return operator.run(*args, **kwargs)
            self.executor.restore(buffer)
            result = operator.run(*args, **kwargs)
            if private.storage_bytes(storage) != buffer.size:
                self.executor.bring(buffer, is_written=True)
            return result

    @contextmanager
    def working(self) -> Iterator[None]:
        with self.lock, private.beneath_the_fitter():
            yield

    @contextmanager
    def using(self, holders: Iterable[Any], is_written: bool = True) -> Iterator[None]:
        """These tensors or storages stay in place, with whatever operations touch meanwhile."""
        use = Use()
        with self.hidden.during(use):
            with self.working():
                for buffer in filter(None, map(self.buffer_of, map(calls.storage_of, holders))):
                    self.hidden.add(use, buffer, is_written)
            yield

    def allocate(self, attempt: Callable[[], Any]) -> Any:
        """For what takes memory with no operation, on the job's current stream."""
        rounds = count()
        while True:
            try:
                with private.quietly():
                    return attempt()
            except RuntimeError as error:
                refusal = self.on_demand.text_of_refusal(error)
            with self.working(), self.executor.housekeeping():
                self.on_demand.after_refusal(refusal, 0, next(rounds))

    def buffer_of(self, storage: Any) -> Buffer | None:
        if storage is None:
            return None
        buffer: Buffer | None = storage.snugfit_buffer
        if buffer is None and storage.device == self.memory.device:
            return self.memory.adopt(storage)
        return buffer


def run_as_it_is(operator: Operator, args: Any, kwargs: Any) -> Any:
    return operator.run(*args, **kwargs)

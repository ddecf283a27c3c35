"""Runs one operation: follows the plan, brings the operands, tries until it fits, and records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import calls, messages, private, workspaces
from snugfit.frameworks.torch.fitting.buffers import Buffer, Call, tensors_in
from snugfit.frameworks.torch.fitting.on_demand import NoRoom
from snugfit.frameworks.torch.fitting.on_host import leave_largest
from snugfit.frameworks.torch.fitting.operators import HIDDEN_USE, Operator, operator_of
from snugfit.frameworks.torch.fitting.rows import Rows
from snugfit.frameworks.torch.fitting.steps import LONGEST_STEP, Steps

_LONGEST_RECIPE = 8
GRAPH = "a CUDA graph"


class Executor:
    def __init__(self, steps: Steps, reporter: messages.Reporter) -> None:
        self.steps, self.on_demand, self._reporter = steps, steps.on_demand, reporter
        self.rows = Rows(self.on_demand, reporter.ran_by_rows)
        self.memory, self.budget = steps.memory, steps.budget
        self.is_capturing = False
        transfers = self.memory.transfers
        self._home = transfers.home.cuda_stream if transfers else None
        self._index = self.memory.device.index

    def is_at_home(self) -> bool:
        return self._home is None or private.raw_stream(self._index) == self._home

    def at_home(self) -> AbstractContextManager[None]:
        transfers = self.memory.transfers
        return transfers.at_home() if transfers and not self.is_at_home() else nullcontext()

    def execute(self, call: Call, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_at_home():
            return self._execute(call, run, args, kwargs, None)
        if self.is_capturing:
            return self._capture(call, run, args, kwargs)
        stream, call.args = torch.cuda.current_stream(self._index), None
        with self.at_home():
            return self._execute(call, run, args, kwargs, stream)

    def _execute(self, call: Call, run: Any, args: Any, kwargs: Any, stream: Any) -> Any:
        memory, steps = self.memory, self.steps
        if memory.dead:
            memory.bury()
        locked = memory.locked
        depth = len(locked)
        try:
            if steps.plan or steps.is_starting:
                steps.follow_plan(call.operator)
            recipe = call.writes[0].recipe if call.writes else ()
            try:
                result = self._attempt(call, run, args, kwargs, stream)
            except NoRoom as no_room:
                del locked[depth:]
                result = self._last_resort(call, run, args, kwargs, stream, str(no_room))
            makes = self._record(call, result, recipe, args, kwargs)
            if stream:
                for buffer in makes:
                    buffer.streams = {stream}
            if memory.used > self.budget.ceiling:
                locked += makes
                self.on_demand.free_up(0)
            return result
        except NoRoom as no_room:
            raise messages.no_room(call.operator.name, str(no_room), steps) from None
        finally:
            del locked[depth:]

    def _attempt(self, call: Call, run: Any, args: Any, kwargs: Any, stream: Any) -> Any:
        memory, operator = self.memory, call.operator
        if self.rows.needed and self.rows.is_needed(call):
            raise NoRoom("")
        tick, lock, is_ready = memory.tick, memory.locked.append, True
        for operand in call.operands:
            buffer = operand[1]
            buffer.used = tick
            lock(buffer)
            if buffer.away:
                is_ready = False
        if not is_ready:
            memory.bring([operand[1] for operand in call.operands])
        for buffer in call.writes:
            memory.before_write(buffer)
        if operator.is_random or operator.statistics:
            run = self._undoing(call, run, args, kwargs)
        if stream:
            run = partial(self._run_on, stream, call, run)
        try:
            return run(*args, **kwargs)
        except RuntimeError as error:
            refusal = self.on_demand.text_of_refusal(error)
        self.on_demand.after_refusal(refusal, 0, 0)
        return self.on_demand.insist(0, partial(run, *args, **kwargs))

    def _undoing(self, call: Call, run: Any, args: Any, kwargs: Any) -> Any:
        """A kernel may draw numbers or update statistics first, and be refused memory later."""
        operator = call.operator
        if operator.is_random:
            calls.note_random_state(call, args, kwargs, self.memory.device)
        if not self.memory.transfers:
            return run
        places = operator.statistics if call.writes else ()
        statistics = [args[place] for place in places if args[place] is not None]
        copies: list[Any] = []

        def run_or_undo(*args: Any, **kwargs: Any) -> Any:
            copies[:] = copies or [tensor.clone() for tensor in statistics]
            try:
                return run(*args, **kwargs)
            except RuntimeError:
                if call.random:
                    call.random[0].set_state(call.random[1])
                for index, tensor in enumerate(statistics):
                    tensor.copy_(copies[index])
                raise

        return run_or_undo

    def _run_on(self, stream: Any, call: Call, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        transfers = self.memory.transfers
        assert transfers
        for operand in call.operands:
            transfers.add_user(operand[1], stream, operand[1] in call.writes)
        with torch.cuda.stream(stream):
            return run(*args, **kwargs)

    def _last_resort(
        self, call: Call, run: Any, args: Any, kwargs: Any, stream: Any, refusal: str
    ) -> Any:
        """The operands may be scattered over the pool, so they leave and come back together."""
        memory = self.memory
        depth = len(memory.locked)
        call.args = None
        if not self.rows.is_needed(call):
            self.on_demand.evict(memory.used, 1)
            torch.cuda.empty_cache()
            try:
                return self._attempt(call, run, args, kwargs, stream)
            except NoRoom as no_room:
                refusal = str(no_room)
                del memory.locked[depth:]
        with suppress(NoRoom):
            if call.operator.name in workspaces.OPERATORS:
                with workspaces.falling_back():
                    result = self._attempt(call, run, args, kwargs, stream)
                self._reporter.may_round(messages.OTHER_ALGORITHM)
                return result
        if not stream and run is call.operator.run and self.rows.can_run(call, args, kwargs):
            return self.rows.run(call, args, kwargs, refusal)
        del memory.locked[depth:]
        size, run = leave_largest(self.rows, call, run, args, kwargs, refusal)
        self._reporter.left_on_host(call.operator.name, size)
        return self._last_resort(call, run, args, kwargs, stream, refusal)

    def _record(
        self, call: Call, result: Any, recipe: tuple[Call, ...], args: Any, kwargs: Any
    ) -> Sequence[Buffer]:
        memory, steps, budget = self.memory, self.steps, self.budget
        call.tick, before = memory.tick, memory.used + memory.absent_bytes
        try:
            makes = calls.track_results(memory, result)
        except calls.Irregular:
            self.keep_all((args, kwargs))
            makes = []
        for buffer in call.writes:
            memory.note_size(buffer)
        memory.tick += 1
        alive = memory.used + memory.absent_bytes
        if memory.used > budget.peak:
            budget.peak = memory.used
        if budget.is_idle:
            return makes
        if alive > steps.alive_peak:
            steps.alive_peak = alive
        if makes:
            call.made_bytes = alive - before
            if call.made_bytes > budget.largest:
                budget.largest, budget.is_scheduled = call.made_bytes, False
                budget.reset_ceiling()
        if call.args is not None:
            _note_recipes(call, makes, recipe)
        steps.trace.append((call, makes))
        if call.tick - steps.trace[0][0].tick > LONGEST_STEP:
            steps.end_step()
        return makes

    def _capture(self, call: Call, run: Any, args: Any, kwargs: Any) -> Any:
        """A graph keeps the addresses that it saw. Everything came back before the capture."""
        result = run(*args, **kwargs)
        for buffer in (
            *(one[1] for one in call.operands),
            *calls.track_results(self.memory, result),
        ):
            buffer.kept_by, buffer.recipe = GRAPH, ()
        return result

    def keep(self, storage: Any, reason: str) -> None:
        """It stays where it is for life, since it may now be used out of our sight."""
        memory = self.memory
        if storage.device != memory.device:
            return
        buffer = storage.snugfit_buffer or memory.adopt(storage)
        if not buffer.kept_by:
            self.bring(buffer, is_written=True)
            buffer.kept_by = reason

    def keep_all(self, values: Any, reason: str = "a sparse or nested tensor") -> None:
        for tensor in tensors_in(values):
            if tensor.layout is torch.strided:
                self.keep(tensor.untyped_storage(), reason)

    def bring(self, buffer: Buffer, is_written: bool) -> None:
        """For a use that is no operation."""
        call = Call()
        call.operator = operator_of(HIDDEN_USE)
        call.operands = [(0, buffer, buffer.version, torch.uint8, (buffer.size,), (1,), 0)]
        call.writes = [buffer] if is_written else ()
        self.execute(call, nothing, (), {})

    def restore(self, buffer: Buffer | None) -> None:
        """As `bring`, but no part of the step's record, which would then depend on the plan."""
        if buffer and buffer.away:
            with self.housekeeping():
                self.memory.bring([buffer])

    def restore_all(self) -> None:
        memory = self.memory
        limit = self.budget.limit
        with self.housekeeping():
            self.steps.stop()
            memory.bury()
            memory.locked += memory.present
            for buffer in memory.absent:
                buffer.stays_on_host = False
            try:
                memory.bring(list(memory.absent))
            finally:
                self.budget.limit = limit
            memory.settle_all()
            for buffer in list(memory.present):
                memory.forget_copy(buffer)
        if memory.transfers:
            torch.cuda.synchronize(memory.device)

    def share_with(self, buffer: Buffer | None, stream: Any) -> None:
        """The job says that a stream uses it, perhaps in a kernel that we don't see."""
        transfers = self.memory.transfers
        if buffer and transfers and not self.is_capturing:
            self.restore(buffer)
            side = private.cuda_stream(stream)
            if side != transfers.home:
                transfers.add_user(buffer, side, writes=False)

    def run_idly(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """While the job fits, only its results are noted. NotImplemented if that won't do."""
        memory = self.memory
        if not self.is_at_home():
            return NotImplemented
        if memory.dead:
            memory.bury()
        try:
            result = operator.run(*args, **kwargs)
        except RuntimeError as error:
            self.on_demand.text_of_refusal(error)
            self.budget.refused(memory.used)
            return NotImplemented
        try:
            calls.track_results(memory, result)
        except calls.Irregular:
            self.keep_all((args, kwargs))
        memory.tick += 1
        if memory.used > self.budget.peak:
            self.budget.peak = memory.used
        return result

    def run_briefly(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """As `run_idly`, for a call that the plan expects and will not replay."""
        memory, steps = self.memory, self.steps
        if not self.is_at_home():
            return NotImplemented
        if memory.dead:
            memory.bury()
        if steps.plan and len(steps.trace) in steps.plan.before:
            with self.housekeeping():
                steps.follow_plan(operator)
        try:
            for value in args:
                if isinstance(value, torch.Tensor):
                    buffer = value.untyped_storage().snugfit_buffer
                    if buffer is None or buffer.away:
                        return NotImplemented
                    buffer.used = memory.tick
            result = operator.run(*args, **kwargs)
        except RuntimeError:  # It has changed nothing, and the usual way will meet this again.
            return NotImplemented
        call = Call()
        call.operator, steps.has_gaps = operator, True
        makes = self._record(call, result, (), args, kwargs)
        if memory.used > self.budget.ceiling:
            with self.housekeeping():
                memory.locked += makes
                self.on_demand.free_up(0)
        return result

    def after_backward(self) -> None:
        """A weight that is shared may now be updated out of our sight."""
        self.steps.after_backward()
        with self.housekeeping():
            for buffer in [one for one in self.memory.present if one.kept_by and one.dependents]:
                self.memory.recompute_dependents(buffer)

    @contextmanager
    def housekeeping(self) -> Iterator[None]:
        """For moving tensors at any time other than before an operation."""
        depth = len(self.memory.locked)
        try:
            with self.at_home():
                yield
        except NoRoom as no_room:
            raise messages.no_room(None, str(no_room), self.steps) from None
        finally:
            del self.memory.locked[depth:]


def _note_recipes(call: Call, makes: Sequence[Buffer], recipe: tuple[Call, ...]) -> None:
    if makes:
        for buffer in makes:
            buffer.recipe = (call,)
    elif len(call.writes) == 1 and 0 < len(recipe) < _LONGEST_RECIPE:
        call.writes[0].recipe = (*recipe, call)


def nothing(*args: Any, **kwargs: Any) -> None:
    pass

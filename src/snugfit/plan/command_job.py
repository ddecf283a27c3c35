"""A `Job` that is a process of a command, asked from outside the sandbox."""

import os
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any

from snugfit.frameworks.channel import Ended, Forkable, Request, Restart
from snugfit.plan.launch import Launch
from snugfit.records.errors import NeedsNewRun, SnugfitError
from snugfit.records.job import JobTrace, Remedy

NEVER_TRAINS = (
    "The script ended without training anything that can be planned. That takes a PyTorch, "
    "TensorFlow, Keras or JAX model being run."
)
_MOST_RESTARTS = 3


class _Restarting(Exception):
    def __init__(self, changes: dict[str, Any]) -> None:
        self.changes = changes


class _Process:
    """One that is waiting for the planner."""

    def __init__(self, connection: Connection, launch: Launch) -> None:
        self.connection, self.launch = connection, launch
        self._lock = threading.Lock()
        self.said: Ended | Forkable | Restart = self._receive()
        if isinstance(self.said, Restart):
            raise _Restarting(self.said.changes)

    @property
    def error(self) -> str | None:
        return self.said.error if isinstance(self.said, Ended) else None

    def call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            self.connection.send((method, arguments))
            answer = self._receive()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def fork(self, remedies: Sequence[Remedy]) -> Connection:
        ours, theirs = Pipe()
        with self._lock, theirs:
            self.connection.send(tuple(remedies))
            reduction.send_handle(self.connection, theirs.fileno(), 0)
        return ours

    def run_on(self, remedies: Sequence[Remedy], fork: Connection | None = None) -> "_Process":
        """A process that has ended with a job: this one, or a fork of it under these remedies."""
        ended = self
        if isinstance(self.said, Forkable):
            ended = _Process(fork or self.fork(remedies), self.launch)
        if ended.error:
            raise SnugfitError(ended.error + _last_words(self.launch, ended.error))
        return ended

    def of_rank(self, rank: int) -> "_Process":
        return _Process(self.launch.start_rank(rank), self.launch)

    def close(self) -> None:
        self.connection.close()

    def _receive(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            raise SnugfitError(f"The script's process died.{_last_words(self.launch)}") from None


class CommandJob(ExitStack):
    def __init__(
        self, command: Sequence[str], request: Request, process: _Process, place: int, rank: int = 0
    ):
        """`place` counts the command's jobs from 0, to find this one again in another start."""
        super().__init__()
        self._command, self._request, self._first, self._place = command, request, process, place
        # The search for the largest batch is the longest wait, so its run starts with the job's.
        self._started: Connection | None = None
        remedy = process.said.for_any_batch if isinstance(process.said, Forkable) else None
        if remedy and len(os.sched_getaffinity(0)) > 1:
            self._started = self.enter_context(process.fork([remedy]))
        self._runs = [self.enter_context(closing(process.run_on(())))]
        self._resizing: list[Remedy] = []
        self._rank = rank

    def of_rank(self, rank: int) -> "CommandJob":
        with ExitStack() as stack:
            try:
                process = stack.enter_context(closing(self._first.of_rank(rank)))
                job = CommandJob(self._command, self._request, process, self._place, rank)
            except _Restarting:
                raise SnugfitError("it asked to be started again") from None
            job.push(stack.pop_all())
        return job

    def batch_size(self) -> int | None:
        size: int | None = self._runs[0].call("batch_size")
        return size

    def remedies(self) -> Sequence[Remedy]:
        return list(self._runs[0].call("remedies"))

    def with_batch(self, size: int) -> Remedy:
        self._resizing.append(remedy := self._runs[0].call("with_batch", size))
        return remedy  # type: ignore[no-any-return]

    def trace(self, remedies: Sequence[Remedy] = ()) -> JobTrace | None:
        try:
            for run in self._runs:
                try:
                    return run.call("trace", remedies)  # type: ignore[no-any-return]
                except NeedsNewRun:
                    continue
            return self._trace_a_new_run(remedies)
        except (SnugfitError, _Restarting):
            if not remedies or os.environ.get("SNUGFIT_DEBUG"):
                raise
            return None

    def _trace_a_new_run(self, remedies: Sequence[Remedy]) -> JobTrace | None:
        with ExitStack() as stack:
            first = self._first
            if not isinstance(first.said, Forkable):
                request = self._request._replace(remedies=tuple(remedies))
                found = _processes(stack.enter_context(Launch(self._command, request)))
                for _ in range(self._place):
                    next(found).close()
                first = next(found)
                if self._rank:
                    stack.enter_context(closing(first))
                    first = first.of_rank(self._rank)
            only_resizes, fork = all(remedy in self._resizing for remedy in remedies), None
            if only_resizes:
                fork, self._started = self._started, None
            run = stack.enter_context(closing(first.run_on(remedies, fork)))
            trace: JobTrace | None = run.call("trace", remedies)
            # A run at one batch size may be able to answer for others.
            if len(self._runs) == 1 and only_resizes:
                self._runs.append(run)
                self.push(stack.pop_all())
            return trace


def jobs_of(command: Sequence[str], request: Request) -> Generator[CommandJob | str]:
    """Each of the command's processes that runs a model, and last why it was stopped, if it was."""
    for _ in range(_MOST_RESTARTS):
        try:
            yield from _jobs_of_one_start(command, request)
            return
        except _Restarting as restart:
            request = request._replace(**restart.changes)
    raise SnugfitError("The job asked for other cards each time that it was started.")


def _jobs_of_one_start(command: Sequence[str], request: Request) -> Iterator[CommandJob | str]:
    with Launch(command, request) as launch:
        found, place = _processes(launch), 0
        try:
            while True:
                with closing(next(found)) as process:
                    with CommandJob(command, request, process, place) as job:
                        yield job
                    if process.said.is_last:  # type: ignore[union-attr]
                        return
                place += 1
        except SnugfitError as error:
            if not place:
                raise
            if launch.status != 0:
                yield f"where a later part of the command failed ({str(error).splitlines()[-1]})"


def _processes(launch: Launch) -> Iterator[_Process]:
    """Those with a job, and then an error. A helper may fail without failing the command."""
    error = None
    while connection := launch.accept():
        process = _Process(connection, launch)
        if not process.error:
            yield process
            continue
        process.close()
        # A launcher's own error says only that its child failed.
        error = error or process.error + _last_words(launch, process.error)
        if process.said.is_last:  # type: ignore[union-attr]
            raise SnugfitError(error)
    if launch.status:
        ended = f"The script's process ended with status {launch.status}.{_last_words(launch)}"
        raise SnugfitError(error or ended)
    raise SnugfitError(NEVER_TRAINS)


def _last_words(launch: Launch, error: str = "") -> str:
    """An error of one line, such as an exit code, leaves the reason to what was printed."""
    printed = "" if "\n" in error else launch.last_output()
    return f" It last printed:\n{printed}" if printed else ""

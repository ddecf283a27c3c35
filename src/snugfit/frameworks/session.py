"""One process of a command that is being planned: what the frameworks' followers share."""

from __future__ import annotations

import gc
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from snugfit.frameworks import channel, other_ranks
from snugfit.frameworks.channel import Ended, Forkable, Request, Restart, sealed, unsealed
from snugfit.frameworks.script import describe_error, last_line, users_line
from snugfit.records.errors import NeedsNewRun, SnugfitError
from snugfit.records.job import Job, JobTrace, Remedy

_CHILDS_MARK = "SNUGFIT_PLAN_MARK"
_CHILD_TRAINED = "short of a child process that runs a model too, whose memory is not counted"


class Session:
    def __init__(self) -> None:
        self._folder = Path(os.environ[channel.FOLDER])
        request: Request = pickle.loads((self._folder / channel.REQUEST).read_bytes())
        self.target, self.simulated, self.cards, self._remedies, self.in_full, *_ = request
        self.recorded_pool = request.recorded_pool
        self.on_take_over: list[Callable[[], None]] = []
        self.before_copies: list[Callable[[], object]] = []  # What each would otherwise repeat.
        self._finishers: list[Callable[[str | None], Job | None]] = []
        self._is_last = os.environ.get(channel.FIRST_PROCESS) == str(os.getpid())
        self._pid = os.getpid()
        self._parents_mark = os.environ.get(_CHILDS_MARK)
        self._connection: Connection | None = None
        self._may_fork = not self._parents_mark
        self._is_over = self.is_another_rank = False
        self.rank, self.ranks, self.process_groups = 0, 1, 0
        self.error: BaseException | None = None  # With which the script ended.

    @property
    def remedies(self) -> list[Any]:
        """Those to have on from the start, or from the `fork_point`."""
        return list(map(unsealed, self._remedies))

    def offer(self, finish: Callable[[str | None], Job | None]) -> None:
        """It is told why the script was stopped, if it was. The last offered is asked first."""
        self._finishers.insert(0, finish)

    def take_over(self) -> None:
        """The model is a higher framework's, so the followers of those below it stand down."""
        while self.on_take_over:
            self.on_take_over.pop()()

    def fork_point(self, for_any_batch: Remedy | None = None) -> None:
        """Lets each what-if start from here, rather than import and load everything again.

        It returns once for each run, in a copy of the process, with `remedies` set.
        """
        from snugfit.sandbox import branch

        may_fork, self._may_fork = self._may_fork, False
        if may_fork and os.getpid() == self._pid and _has_one_thread():
            gc.freeze()  # A collection would copy every page.
            self._serve_forks(branch.fork, for_any_batch and sealed(for_any_batch))
        os.environ[_CHILDS_MARK] = self._parents_mark or str(self._folder / os.urandom(8).hex())

    def choose_rank(self, count: int) -> int:
        """It returns 0, and returns again in a copy of the process for each other rank to run."""
        may_copy = self._may_fork and os.getpid() == self._pid and not self.is_another_rank
        if count > 1 and may_copy and _has_one_thread():
            for prepare in self.before_copies:
                prepare()
            gc.freeze()
            if asked := other_ranks.keep_a_copy(self._folder):
                self.rank, self._connection = asked
                self._pid, self._is_last, self.is_another_rank = os.getpid(), True, True
        return self.rank

    def restart(self, **changes: Any) -> NoReturn:
        """With these fields of the `Request` changed."""
        self._say(Restart(changes))
        self._exit()

    def stop(self, why: str) -> NoReturn:
        line = users_line()
        self._finish(f"at {line}, where {why}" if line else f"where {why}", None)
        self._exit()

    def fail(self, error: BaseException) -> NoReturn:
        """Our own failure, which the script must get no chance to catch."""
        self._say(Ended(True, describe_error(error, is_ours=True)))
        self._exit()

    def leave_exit_status_to_host(self) -> None:
        """Python is embedded in a program whose errors it can't see, so that must end by itself."""
        self._is_last = False

    def end(self, error: BaseException | None) -> None:
        """The script has ended. This returns where the rest of the command is still to run."""
        if not self._is_over:
            failure = (
                error
                and f"where the script failed, perhaps for its stand-in values ({last_line(error)})"
            )
            self._finish(failure or None, error)

    def _finish(self, stopped: str | None, error: BaseException | None) -> None:
        self._is_over, self.error = True, error
        gc.disable()  # Collecting would only slow what is left.
        try:
            job = next(filter(None, (finish(stopped) for finish in self._finishers)), None)
        except Exception as failure:
            self.fail(failure)
        if self._parents_mark or os.getpid() != self._pid:
            if job and (mark := os.environ.get(_CHILDS_MARK)):
                Path(mark).touch()
            return
        if job:
            self._serve(job, self._say(Ended(self._is_last)))
        elif error:
            self._say(Ended(self._is_last, describe_error(error, is_ours=False)))
        elif stopped:
            self._say(Ended(True, f"The script was stopped before it trained, {stopped}."))
        elif self.is_another_rank:
            self._say(Ended(True, "it runs no model"))
        if self._is_last and (job or error):
            self._exit()

    def _say(self, message: object) -> Connection:
        connection = self._connection or channel.connect(self._folder)
        with suppress(OSError):
            connection.send(message)
        return connection

    def _serve_forks(self, fork: Callable[[], int], for_any_batch: Remedy | None) -> None:
        connection = self._say(Forkable(self._is_last, for_any_batch))
        while True:
            try:
                remedies, descriptor = connection.recv(), reduction.recv_handle(connection)
            except EOFError:  # The rest of the command may need what this process writes.
                if self.is_another_rank:
                    self._exit()
                self._parents_mark = os.devnull
                return
            if not fork():
                connection.close()
                self._remedies, self._connection = remedies, Connection(descriptor)
                self._pid, self._is_last = os.getpid(), True
                return
            os.close(descriptor)

    def _serve(self, job: Job, connection: Connection) -> None:
        methods: dict[str, Callable[..., Any]] = {
            "batch_size": job.batch_size,
            "remedies": lambda: list(map(sealed, job.remedies())),
            "with_batch": lambda size: sealed(job.with_batch(size)),
            "trace": lambda remedies: self._with_children(job.trace(list(map(unsealed, remedies)))),
        }
        with suppress(EOFError, OSError), connection:
            while True:
                name, arguments = connection.recv()
                try:
                    answer = methods[name](*arguments)
                except NeedsNewRun as error:
                    answer = error
                except Exception as error:
                    answer = SnugfitError(describe_error(error, is_ours=True))
                connection.send(answer)

    def _with_children(self, trace: JobTrace | None) -> JobTrace | None:
        mark = os.environ.get(_CHILDS_MARK)
        if trace and not trace.stopped and mark and Path(mark).exists():
            return replace(trace, stopped=_CHILD_TRAINED)
        return trace

    def _exit(self) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(0)


def _has_one_thread() -> bool:
    """A fork has only the thread that made it. It can do without a progress bar's."""
    return sum(type(thread).__name__ != "TMonitor" for thread in threading.enumerate()) == 1

"""Starts following a PyTorch job, on the simulated GPU where the build has CUDA."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit.frameworks.loops.rewrite import Hooks, route_through
from snugfit.frameworks.session import Session
from snugfit.frameworks.torch import private, remedies, trainers
from snugfit.frameworks.torch.attribution import Attribution
from snugfit.frameworks.torch.card_recorder import CardRecorder
from snugfit.frameworks.torch.follower import Follower
from snugfit.frameworks.torch.host_recorder import HostRecorder
from snugfit.frameworks.torch.job import finish
from snugfit.frameworks.torch.pretend_gpu import PretendGpu, answer_for_cuda
from snugfit.frameworks.torch.ranks import groups
from snugfit.frameworks.torch.weights import checkpoints
from snugfit.records.errors import SnugfitError

_EAGER = "torch.compile was left out. Compiled code usually needs somewhat less."
_ASYNC = (
    "The job uses cudaMallocAsync, whose pool is inside the driver and can't be planned. Plan it "
    "with expandable_segments:True in place of backend:cudaMallocAsync, which needs about as much."
)


def install(session: Session) -> None:
    is_simulated = session.simulated and torch.version.cuda is not None
    follower = _on_the_card(session) if is_simulated else _on_the_host(session)
    _leave_uncompiled(follower)
    torch.default_generator.manual_seed(0)  # A script with no seed gets the same plan each time.
    trainers.install(follower)
    groups.install(follower)
    session.before_copies.append(private.import_for_optimizers)
    checkpoints.install()
    follower.before_begin.append(lambda: route_through(follower.cutter))
    route_through(follower.cutter)
    session.offer(partial(finish, follower))
    session.on_take_over.append(partial(_stand_down, follower))


def _on_the_card(session: Session) -> Follower:
    if torch.cuda.get_allocator_backend() != "native":
        raise SnugfitError(_ASYNC)
    recorder = CardRecorder(Attribution())
    follower = Follower(session, recorder)

    def cap(_: Any, fraction: float, device: Any = None) -> None:
        follower.seen.memory_fraction = fraction  # The job must go on past it, to show its need.

    def check_that_it_uses_the_card() -> None:
        if not recorder.log.sizes:
            session.restart(simulated=False)
        follower.before_backward.remove(check_that_it_uses_the_card)

    for owner in (torch.cuda, torch.cuda.memory):
        follower.wrap(owner, "set_per_process_memory_fraction", cap)
    _take_shortcuts(follower)
    if session.target.limit("pytorch"):  # With none, there is no largest batch to search for.
        follower.for_any_batch = remedies.SHAPES
    follower.before_begin.append(private.allow_forks)
    # Only the job as it stands is broken down by owner.
    follower.before_remedies.append(partial(setattr, recorder, "wants_owners", False))
    follower.before_backward.append(check_that_it_uses_the_card)
    return follower


def _take_shortcuts(follower: Follower) -> None:
    from snugfit.frameworks.torch.simulated.shortcuts import Shortcuts  # It needs the simulator.

    def backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return shortcuts.run(("backward", follower.last_model), run, *args, **kwargs)

    shortcuts = Shortcuts()
    follower.wrap(torch.nn.Module, "__call__", shortcuts.call)
    follower.wrap(*private.BACKWARD_ENGINE, backward)


def _on_the_host(session: Session) -> Follower:
    recorder = HostRecorder(session.target, Attribution())
    follower, gpu = Follower(session, recorder), PretendGpu(recorder)
    torch.backends.mkldnn.enabled = False
    torch.nn.DataParallel.forward = lambda self, *args, **kwargs: self.module(*args, **kwargs)
    answer_for_cuda(gpu)

    def backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with gpu:  # What a checkpoint runs again must take the kernels that it did the first time.
            return run(*args, **kwargs)

    def start_cuda(start: Callable[[], None]) -> None:
        follower.seen.needs_cuda = True
        start()

    gpu.on_unfaithful = partial(setattr, follower.seen, "unfaithful")
    follower.wrap(*private.BACKWARD_ENGINE, backward)
    follower.wrap(*private.START_CUDA, start_cuda)
    follower.hooks.enter_context(recorder)
    follower.hooks.enter_context(gpu)
    return follower


def _leave_uncompiled(follower: Follower) -> None:
    def compile_(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, torch.nn.Module):
            follower.seen.caveats[_EAGER] = None
            vars(model).setdefault("_orig_mod", model)  # Scripts unwrap it to save it.
        return (lambda function: function) if model is None else model

    torch.compile = torch.nn.Module.compile = compile_


def _stand_down(follower: Follower) -> None:
    follower.hooks.close()
    follower.calls.clear()
    follower.is_following = False
    route_through(Hooks())

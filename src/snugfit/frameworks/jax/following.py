"""Tells a Recording of a JAX script's steps and state, as it runs on the simulated GPU."""

from __future__ import annotations

import functools
import os
import re
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from snugfit.frameworks.jax import private
from snugfit.frameworks.loops.rewrite import route_through
from snugfit.frameworks.session import Session
from snugfit.frameworks.wrapping import wrap
from snugfit.frameworks.xla import buffers, job
from snugfit.frameworks.xla.recording import Pool, Recording
from snugfit.frameworks.xla.unlimited import most_recorded
from snugfit.records.heap import Kind, Owner
from snugfit.records.trace import Allocator
from snugfit.simulator import inside

_OTHER_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR={} was left out: this is the usual pool's figure."
_RECOMPUTES = "XLA recomputes tensors to get closer to this limit, which slows each step."
_SLOT = re.compile(r"(^|/)(opt\w*|mu|nu|trace|momentum)(/|$)")


def follow(session: Session) -> Recording:
    recording = Recording(session, Pool(Allocator()))
    wrap(*private.OPEN_BACKENDS, functools.partial(_open_card, recording, []))
    for name in ("jit", "pmap", "grad", "value_and_grad"):
        wrap(jax, name, functools.partial(_transform, recording))
    job.offer(recording, "jax", f"JAX {jax.__version__}")
    return recording


def _open_card(recording: Recording, begun: list[bool], open_backends: Callable[[], Any]) -> Any:
    """Notes how the script has set the pool up, and gives it a far larger one instead."""
    if begun:
        return open_backends()
    begun.append(True)
    pool, take = recording.pool, os.environ.pop
    growth = take("XLA_PYTHON_CLIENT_PREALLOCATE", "") in ("false", "False", "0")
    fractions = [take(f"XLA_{old}CLIENT_MEM_FRACTION", "") for old in ("", "PYTHON_")]
    pool.allocator = replace(pool.allocator, growth=growth)
    pool.fraction = float(max(fractions) or 0) or None
    if (other := take("XLA_PYTHON_CLIENT_ALLOCATOR", "bfc").lower()) not in ("default", "bfc"):
        pool.caveats[_OTHER_ALLOCATOR.format(other)] = None
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    session = recording.session
    memory = session.recorded_pool or most_recorded(session.target, bool(session.remedies))
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(inside.report_free(memory))
    if limit := session.target.capped_limit("jax", pool.fraction, None):
        private.compile_for(limit, memory, functools.partial(_note_recomputing, recording))
    buffers.start_dumping()
    backends = open_backends()
    recording.profiler = private.Profiler()
    route_through(recording.cutter)
    return backends


def _note_recomputing(recording: Recording, exact_pool: int) -> None:
    """How far XLA gets depends on its exact limit, and a lower one can make it do worse."""
    session = recording.session
    if not (session.recorded_pool or session.remedies):
        session.restart(recorded_pool=exact_pool)
    recording.pool.caveats[_RECOMPUTES] = None


def _transform(
    recording: Recording, transform: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    function = args[0] if args else kwargs.get("fun")
    if function is None:  # It is a decorator with options.
        return functools.partial(_transform, recording, transform, **kwargs)
    transformed = transform(*args, **kwargs)
    module = getattr(function, "__module__", None) or ""
    is_a_helper = module.startswith(("jax.", "optax.", "keras.src.backend.jax.ops"))
    return transformed if is_a_helper else _Followed(recording, transformed)


class _Followed:
    """A transformed function, each call of which from outside any other is a step."""

    def __init__(self, recording: Recording, function: Any) -> None:
        functools.update_wrapper(self, function)
        self._recording, self._function, self._has_run = recording, function, False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return self._function.__reduce__()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording = self._recording
        leaves = [] if recording.is_busy else jax.tree_util.tree_leaves((args, kwargs))
        if recording.is_busy or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._function(*args, **kwargs)
        jax.devices()
        with recording.step(getattr(self, "__name__", "a compiled function")):
            results = self._function(*args, **kwargs)
            returned = {(a.shape, a.dtype) for a in _arrays(results)}
            recording.note_inputs(_batch_in([*args, *kwargs.values()], returned))
            if not self._has_run:
                self._has_run = True
                _note_state(recording, results, {(a.shape, a.dtype) for a in _arrays(leaves)})
        return results


def _batch_in(arguments: list[Any], returned: set[Any]) -> list[Any]:
    """The arrays of the arguments that have rows in common throughout, and don't come back."""
    found = []
    for argument in arguments:
        arrays = [one for one in _arrays(argument) if one.shape and one.dtype != "uint32"]
        comes_back = len(arrays) > 1 and all((one.shape, one.dtype) in returned for one in arrays)
        if len({one.shape[0] for one in arrays}) == 1 and not comes_back:
            found += arrays
    return found


def _note_state(recording: Recording, results: Any, given: set[Any]) -> None:
    """What a step takes and gives back in a tree of its own is the model's state."""
    known = {variable.owner.name for variable in recording.variables}
    for keys, array in jax.tree_util.tree_flatten_with_path(results)[0]:
        if _arrays(array) and array.shape and len(keys) > 1 and (array.shape, array.dtype) in given:
            path = "/".join(re.findall(r"[A-Za-z_]\w*", jax.tree_util.keystr(keys))) or "weights"
            if path not in known:
                kind = Kind.OPTIMIZER if _SLOT.search(path) else Kind.WEIGHTS
                owner = Owner(kind, path.removesuffix("/value"), array.shape, array.dtype.name)
                recording.note_variable(None, owner, array.size * array.dtype.itemsize)


def _arrays(tree: Any) -> list[Any]:
    """Keys for random numbers are left out."""
    leaves = jax.tree_util.tree_leaves(tree)
    return [
        one
        for one in leaves
        if hasattr(getattr(one, "dtype", None), "kind") and hasattr(one, "shape")
    ]

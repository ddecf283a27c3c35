"""Moving variables to host memory, and bringing them back when a function needs them."""

from __future__ import annotations

import ctypes
import gc
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from snugfit.frameworks.fitting.budget import Budget
from snugfit.frameworks.tensorflow.fitting import private
from snugfit.frameworks.untouched import untouched_memory

HOST = "CPU:0"
WORTH_MOVING = 1 << 16  # Bytes.


@dataclass
class _Record:
    """Of a variable that has been away from the device."""

    variable: Callable[[], Any]  # A weak reference.
    home: Any = None  # Its handle on the device. Functions that were traced before still have it.
    is_away: bool = False
    stays: bool = False  # Optimizer state stays on the host. Anything else returns when it is used.
    make: Callable[[], Any] | None = None  # For a placeholder, which has no value yet.


@dataclass
class _Trained:
    variables: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )
    # By the identity of each one's handle: weak references to it and its variable, and its type.
    handles: dict[int, tuple[Any, Any, Any]] = field(default_factory=dict)
    needed: int = 0  # By the last training step on its own.
    budget: Budget | None = None
    is_collected: bool = False  # Whether garbage has been collected since that step was planned.


trained = _Trained()


def size_of(variable: Any) -> int:
    return math.prod(side or 1 for side in variable.shape) * int(variable.dtype.size)


def bytes_in_use(device: str) -> int | None:
    try:
        return int(tf.config.experimental.get_memory_info(f"{device.upper()}:0")["current"])
    except ValueError:  # Its allocator keeps no figures.
        return None


def _record_of(handle: Any) -> _Record | None:
    return getattr(handle, "_snugfit_record", None)


def tracked(variable: Any) -> _Record:
    record = _record_of(variable.handle) or _Record(weakref.ref(variable))
    variable.handle._snugfit_record = record
    private.translate_arguments(_all_ready)
    return record


def is_away(handle: Any) -> bool:
    return bool((record := _record_of(handle)) and record.is_away)


def stays_on_host(handle: Any) -> bool:
    return bool((record := _record_of(handle)) and record.stays)


def _all_ready(arguments: Sequence[Any]) -> list[Any]:
    """Where an offloaded model returns and space is short, the others are offloaded first."""
    records = list(filter(None, map(_record_of, arguments)))
    returning = [one.variable() for one in records if one.is_away and not (one.stays or one.make)]
    if returning and (budget := trained.budget):
        free = budget.limit - (bytes_in_use(budget.target.device) or 0)
        if free < max(trained.needed, sum(size_of(one) for one in returning if one is not None)):
            used = {id(one) for one in arguments} | {id(one.variable()) for one in records}
            for variable in idle(used):
                if id(variable.handle) not in used:
                    move_to_host(variable, stays=False)
    return list(map(_ready, arguments))


def _ready(argument: Any) -> Any:
    """Brings back a variable that a function is about to use, and gives its present handle."""
    record = _record_of(argument)
    if record is None or (variable := record.variable()) is None:
        return argument
    if record.is_away and not record.stays:
        value = record.make() if record.make else variable.read_value()
        if record.home is variable.handle:
            value = tf.raw_ops.DeepCopy(x=value)
        _store(variable, record, record.home, value)
        record.is_away, record.make = False, None
    return variable.handle


def _store(variable: Any, record: _Record, handle: Any, value: Any) -> None:
    """With no `handle`, in a new one on the current device."""
    if handle is None:
        handle = tf.raw_ops.VarHandleOp(
            dtype=variable.dtype, shape=variable.shape, shared_name=private.ANONYMOUS
        )
        private.copy_variable_spec(variable.handle, handle)
        handle._snugfit_record = record
    if handle is not variable.handle:
        empty(variable)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    private.swap_handle(variable, handle)


def empty(variable: Any) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype))


def outside_the_pool(shape: Any, dtype: Any = tf.float32, value: Any = None) -> Any:
    """Zeros, which take no memory until they are written, or a copy of `value`."""
    shape, dtype = tuple(shape), tf.as_dtype(dtype)
    raw = np.frombuffer(untouched_memory(math.prod(shape) * dtype.size), np.uint8)
    if value is not None:
        raw.view(dtype.as_numpy_dtype)[:] = np.ravel(value)
    with tf.device(HOST):
        tensor = tf.experimental.dlpack.from_dlpack(raw.reshape(*shape, dtype.size).__dlpack__())
        return tf.reshape(tf.bitcast(tensor, dtype), shape)


def move_to_host(variable: Any, stays: bool) -> None:
    record = tracked(variable)
    if not record.is_away:
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
        record.home, is_on_gpu = variable.handle, "GPU" in variable.device
        with tf.device(HOST):
            value = variable.numpy()
            # On the CPU the host's memory is whatever lies outside the capped pool.
            value = (
                tf.constant(value)
                if is_on_gpu
                else outside_the_pool(value.shape, variable.dtype, value)
            )
            _store(variable, record, None if is_on_gpu else record.home, value)
    record.is_away, record.stays = True, stays or record.stays


def value_of(variable: Any) -> Any:
    """A copy in host memory. Reading it must not copy it on the device."""
    record = _record_of(variable.handle)
    handle = _ready(variable.handle) if record and record.make else variable.handle
    tf.raw_ops.DisableCopyOnRead(resource=handle)
    return np.array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype))


def abandon_buffer(variable: Any) -> None:
    """A call that fails under XLA frees the buffers of the variables that it would have updated.

    They still point there. A reference that is never dropped keeps each from being written or
    freed again, so the next assignment takes a new buffer.
    """
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    alias = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(alias))


def note_trained(variables: Collection[Any], needed: int, budget: Budget) -> None:
    trained.variables.update((id(v), v) for v in variables if size_of(v) >= WORTH_MOVING)
    for one in trained.variables.values():
        trained.handles[id(one.handle)] = weakref.ref(one.handle), weakref.ref(one), one.dtype
    trained.needed, trained.budget, trained.is_collected = needed, budget, False


def collect_garbage() -> None:
    """A traced graph can outlive its model, as in TensorFlow 2.15, and keep the variables' memory.

    TensorFlow does not support calling it then, and once they are empty such a call fails.
    """
    gc.collect()
    trained.is_collected = True
    for key, (handle, variable, dtype) in list(trained.handles.items()):
        if variable() is None:
            del trained.handles[key]
            if (resource := handle()) is not None:
                tf.raw_ops.AssignVariableOp(resource=resource, value=tf.zeros([0], dtype))


def idle(used: Collection[int]) -> list[Any]:
    """The variables of earlier training steps that are on the device, but for these ids."""
    return [v for key, v in trained.variables.items() if key not in used and not is_away(v.handle)]

"""The private API by which TensorFlow is followed on the simulated GPU.

Tested with 2.10, 2.15 and 2.22.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import tensorflow as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.eager.context import Context
from tensorflow.python.ops.resource_variable_ops import ResourceVariable, UninitializedVariable
from tensorflow.python.profiler import trace
from tensorflow.python.profiler.internal import _pywrap_profiler, _pywrap_traceme
from tensorflow.python.util import tf_stack

from snugfit.frameworks.xla.recording import ALLOCATION, DEALLOCATION, MARK, Event

__all__ = ["BaseSession", "Context", "OwnedIterator", "ResourceVariable", "UninitializedVariable"]
GPU_OPTIONS = "_compute_gpu_options"  # The method of a Context that gives them.
SessionCallable = BaseSession._Callable  # How Keras 2 runs a step with eager execution off.
Function = type(tf.function(lambda: None))
# The allocator's events are of level 2. The GPU's own tracer would need CUPTI.
_OPTIONS = {"host_tracer_level": 2, "python_tracer_level": 0, "device_tracer_level": 0}
_DETAILS = ("allocator_name", "addr", "requested_bytes", "tf_op", "shape", "data_type", "number")


def leave_out_stack_traces() -> None:
    """Each operation of a graph would note where it was made, which slows tracing."""
    if tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 15):
        here = tf_stack.extract_stack()
        tf_stack.extract_stack = lambda *_, **__: here


class Profiler:
    def __init__(self) -> None:
        # There can be only one, so the script's own does nothing.
        self._new, _pywrap_profiler.ProfilerSession = _pywrap_profiler.ProfilerSession, Mock
        if callable(trace.enabled):  # Python would add an event for each conversion to a tensor.
            trace.enabled = lambda: False
        self._start()

    def mark(self, number: int) -> None:
        _pywrap_traceme.TraceMe(MARK, number=number).Stop()

    def take_events(self) -> Iterator[Event]:
        folder = self._folder
        self._session.export_to_tb()
        self._start()
        with folder:
            for path in Path(folder.name).rglob("*.xplane.pb"):
                for plane in _xspace().FromString(path.read_bytes()).planes:
                    yield from _events(plane)

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="snugfit-profile-")
        self._session = self._new()
        self._session.start(self._folder.name, _OPTIONS)


def _events(plane: Any) -> Iterator[Event]:
    wanted = ALLOCATION, DEALLOCATION, MARK
    names = {key: one.name for key, one in plane.event_metadata.items() if one.name in wanted}
    texts = {key: one.name for key, one in plane.stat_metadata.items()}
    keys = {key: text for key, text in texts.items() if text in _DETAILS}
    for line in plane.lines if names else ():
        start = line.timestamp_ns * 1000
        for event in line.events:
            if name := names.get(event.metadata_id):
                details = {
                    key: stat.int64_value
                    or stat.uint64_value
                    or texts.get(stat.ref_value)
                    or stat.str_value
                    for stat in event.stats
                    if (key := keys.get(stat.metadata_id))
                }
                details["dtype"] = _dtype_name(details.get("data_type"))
                yield Event(start + event.offset_ps, name, details)


@cache
def _dtype_name(number: Any) -> str | None:
    return tf.as_dtype(int(number)).name if number else None


@cache
def _xspace() -> Any:
    try:
        return import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2").XSpace
    except ModuleNotFoundError:
        return import_module("tensorflow.core.profiler.protobuf.xplane_pb2").XSpace

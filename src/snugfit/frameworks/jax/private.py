"""Every use of JAX's private API on the simulated GPU. Tested with 0.10."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import jax
from jax._src import compiler, xla_bridge
from jax._src.lib import _profiler

from snugfit.frameworks.wrapping import wrap
from snugfit.frameworks.xla.recording import ALLOCATION, DEALLOCATION, MARK, Event

OPEN_BACKENDS = xla_bridge, "backends"
_WANTED = ALLOCATION, DEALLOCATION, MARK
_SLOP, _USUAL_SLOP = "xla_gpu_memory_limit_slop_factor", 95  # Percent of the pool.


def compile_for(limit: int, pool: int, on_recompute: Callable[[int], None]) -> None:
    """XLA recomputes tensors to stay within a share of its `pool`, which stands for `limit`.

    The share is in whole percents, so `on_recompute` is told the pool that would make it exact.
    """

    def compile_(run: Callable[..., Any], *args: Any) -> Any:
        executable = run(*args)
        sizes, (*_, options, _) = executable.get_compiled_memory_stats(), args
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        allowed = (limit - held) * _USUAL_SLOP
        if not 0 < allowed < 100 * sizes.temp_size_in_bytes:
            return executable
        share = max(1, round(allowed / (pool - held)))
        on_recompute(held + allowed // share)
        options.env_option_overrides = [*options.env_option_overrides, (_SLOP, share)]
        return run(*args)

    wrap(compiler, "backend_compile_and_load", compile_)


class Profiler:
    def __init__(self) -> None:
        # Without CUPTI the plugin's profiler would not start, and the allocator is in the plugin.
        os.environ["TF_GPU_CUPTI_USE_STUB_INTERFACE"] = "1"
        self._options = jax.profiler.ProfileOptions()
        self._options.host_tracer_level, self._options.python_tracer_level = 2, 0
        self._options.enable_hlo_proto = False
        self._session = _profiler.ProfilerSession(self._options)
        for module in (jax.profiler, jax._src.profiler):  # There can be only one.
            for name in ("start_trace", "stop_trace"):
                patch.object(module, name).start()

    def mark(self, number: int) -> None:
        with jax.profiler.TraceAnnotation(MARK, number=number):
            pass

    def take_events(self) -> Iterator[Event]:
        jax.block_until_ready(jax.live_arrays())
        recorded = self._session.stop()
        self._session = _profiler.ProfilerSession(self._options)
        for plane in jax.profiler.ProfileData.from_serialized_xspace(recorded).planes:
            for line in plane.lines:
                for event in line.events:
                    if event.name in _WANTED:
                        yield Event(event.start_ns, event.name, dict(event.stats))

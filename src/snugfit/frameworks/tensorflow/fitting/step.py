"""A traced function as a `Step`: its traces under each remedy, and running it under them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from snugfit.frameworks.fitting import what_if
from snugfit.frameworks.fitting.budget import Budget, free_ram
from snugfit.frameworks.fitting.choose import Offer, Remedies
from snugfit.frameworks.fitting.messages import gist
from snugfit.frameworks.tensorflow import private as tf_private
from snugfit.frameworks.tensorflow.fitting import memory, remedies, shapes, variables
from snugfit.frameworks.tensorflow.fitting.fitted import FittedGraph
from snugfit.frameworks.tensorflow.fitting.folding import folded_bytes
from snugfit.frameworks.tensorflow.fitting.micro_batches import batch_size, is_mostly_split
from snugfit.frameworks.tensorflow.fitting.placement import (
    WALL_BYTES,
    set_gap_aside,
    take_pool_whole,
)
from snugfit.frameworks.tensorflow.fitting.rates import rates_of
from snugfit.frameworks.tensorflow.fitting.recorder import Recorder
from snugfit.frameworks.tensorflow.fitting.remedies import Options
from snugfit.frameworks.tensorflow.fitting.rewrite import (
    Program,
    Rewriter,
    Stages,
    traced,
)
from snugfit.records.heap import Kind, Owner
from snugfit.records.job import JobTrace, Remedy
from snugfit.records.sizes import GIB, MIB

_BLOCKED_SHARE = 0.04  # Of the limit. A smaller weight's temporaries are not worth a loop.
_UNORDERED_MARGIN = 0.3  # Of the temporaries. The executor's own order varies by about this much.
_WAITING_BATCHES = 2  # On the CPU, tf.data prepares them in the same pool.
_GAP_BYTES = 8 * MIB  # For small tensors, beside XLA's buffer.
_LIBRARY_MARGIN = 0.01  # Of the limit on a card, for cuBLAS and cuDNN.
# Shares of the free memory to schedule for, since fragmentation takes an unknown part of it.
_SHARES, _SHARES_UNDER_XLA = (0.92, 0.84, 0.75, 0.66, 0.55, 0.0), (0.7, 0.5, 0.0)
# A replay only comes near the real pool's layout, so this share is first where it costs little.
_SAFE_SHARE, _CHEAP = 0.75, 0.25
# Each micro-batch has its own nodes, and a large graph is slow to prepare.
_MOST_MICRO_BATCHES, _FEW_MICRO_BATCHES, _MOST_NODES = 16, 4, 40_000
_WORTHWHILE = 0.85  # Of the peak, before the batch was split further.
# Compiling is slow, and XLA's figure is within these factors of the graph's own.
_XLA_LEAST, _XLA_LEAST_REWRITTEN, _XLA_USUAL, _XLA_MOST = 0.5, 0.75, 1.3, 3
_GUARDED_STEPS, _MOST_SNAPSHOT_BYTES = 2, 2 * GIB
_SECONDS_TO_READ_A_VARIABLE, _NEGLIGIBLE_SHARE = 1e-4, 0.03


class GraphStep:
    def __init__(self, budget: Budget, name: str, concrete: Any, arguments: list[Any]) -> None:
        self.budget, self.name, self.arguments = budget, name, arguments
        self.trains, self.obstacles = traced(concrete).trains, list[str]()
        self.concrete, self.device = concrete, budget.target.device
        self.rewriter = Rewriter(traced(concrete), arguments, rates_of(self.device))
        self._used = set(map(id, self.rewriter.variables.values()))
        self.is_prefetched = True  # Whether its batches may come from tf.data.
        self._programs: dict[int, Program] = {}
        self._footprints: dict[int, tuple[int, int]] = {}
        self._in_use = variables.bytes_in_use(self.device)

    def trace(self, chosen: Sequence[Remedy] = ()) -> JobTrace | None:
        options = remedies.options_of(chosen)
        try:
            return self.trace_under(options)
        except Exception as error:
            self._note_failure(chosen, error)
            return None

    def trace_under(self, options: Options) -> JobTrace:
        stages, recorder = self.rewriter.stages(options), Recorder()
        lasting = self._lasting(stages, options.offloads_idle)
        for kind, size in lasting.items():
            recorder.hold(size, Owner(kind, kind.value))
        margin = int(_LIBRARY_MARGIN * self.budget.limit) if self.device == "gpu" else 0
        if self.device == "cpu" and self.is_prefetched and self._in_use is not None:
            margin += max(0, _WAITING_BATCHES * self._batch_bytes - lasting[Kind.OTHER])
        for function in stages.functions:
            if function.is_compiled:
                if self.rewriter.rates.link_bytes_per_second:
                    recorder.play(memory.autotuning(function), ())
                temporaries, results = self._footprint(
                    stages, self.budget.limit - sum(lasting.values())
                )
                recorder.hold(results, Owner(Kind.GRADIENTS, "XLA's results"), is_lasting=False)
                # State that leaves the card leaves holes, which XLA's few large buffers can't use.
                leaving = stages.on_host - self.rewriter.already_on_host
                margin += sum(self.rewriter.values[place].size for place in leaving)
                recorder.play([(made, (temporaries, None, None)) for made in (True, False)], ())
            else:
                blocks = memory.allocations(function, self.rewriter.cards[1:])
                recorder.play(blocks, function.weight_shapes)
                margin += folded_bytes(function)
        if not options.rewrites and not stages.on_host and not stages.functions[0].is_compiled:
            margin += int(_UNORDERED_MARGIN * memory.peak_of(stages.functions[0]))
        if stages.on_host and not options.state_on_host:
            margin += self.budget.limit  # It is there already, and the user must be told so.
        allocator = self.budget.target.allocator("tensorflow")
        return JobTrace(
            [recorder.finish()], [], "tensorflow", "its graph", allocator, margin_bytes=margin
        )

    def candidates(self, limit: int) -> Iterator[Remedies]:
        for base in self.bases(limit):
            yield from self.without_recomputing(base)
            yield from self.on_activations(base, limit)
        if self.rewriter.function.is_compiled:
            base = (*base, remedies.without_xla(self.rewriter.function.draws))
            yield base
            yield from self.on_activations(base, limit)

    def bases(self, limit: int) -> Iterator[Remedies]:
        """What to do about variables: first what costs next to nothing, and then offloading."""
        idle = (remedies.OFFLOAD_IDLE,) if self._idle_bytes else ()
        smallest = int(_BLOCKED_SHARE * limit)
        blocks = (remedies.blocked_updates(smallest),)
        if not (
            self.trace(blocks) and self.rewriter.stages(Options(blocked_from=smallest)).blocked
        ):
            blocks = ()  # type: ignore[assignment]
        can_offload = self.rewriter.rates.link_bytes_per_second and self.rewriter.optimizer_state
        if not self.rewriter.already_on_host:
            yield *idle, *blocks
        for share in (1e-9,) * bool(self.rewriter.already_on_host) + (0.5, 1.0) * bool(can_offload):
            yield *idle, *blocks, remedies.state_on_host(share)

    def without_recomputing(self, base: Remedies) -> Iterator[Remedies]:
        yield from (base[:count] for count in range(1, len(base) + 1))
        if not self.rewriter.function.is_compiled:
            yield *base[:1], remedies.FIXED_ORDER

    def on_activations(self, base: Remedies, limit: int) -> Iterator[Remedies]:
        """Recomputing keeps every bit, so it is first where it is cheap and leaves memory spare.

        Micro-batches round their sums differently, which batch statistics then amplify. Such a step
        gains from them only with recomputing, and that pair comes last.
        """
        if (stages := self._stages((*base, remedies.FIXED_ORDER))) is None:
            return  # Tracing the base has noted why.
        free = limit - sum(self._lasting(stages, remedies.OFFLOAD_IDLE in base).values())
        function = stages.functions[0]
        peak = memory.peak_of(function)
        shares = _SHARES_UNDER_XLA if function.is_compiled else _SHARES
        safe = [share for share in shares if share <= _SAFE_SHARE]
        for chosen, found in self._recomputing(base, safe[:1], min(free, peak)):
            if not found.is_leanest and found.slowdown < _CHEAP:
                yield chosen
        split: Remedies = ()
        for split in self._splits(base, peak, free) if free > 0 else ():
            if self._peak(split) <= _SAFE_SHARE * free:
                yield split
        if split and self._peak(split) <= free:
            yield split
        yield from (chosen for chosen, _ in self._recomputing(base, shares, min(free, peak)))
        if split:
            yield from (chosen for chosen, _ in self._recomputing(split, safe, min(free, peak)))

    def _recomputing(
        self, base: Remedies, shares: Sequence[float], free: int
    ) -> Iterator[tuple[Remedies, Stages]]:
        """It ends at a share that can't be met, with the leanest schedule."""
        for budget in (max(0, int(share * free)) for share in shares):
            if (found := self._stages((*base, remedies.checkpointing(budget)))) is None:
                return
            is_compiled = found.functions[0].is_compiled
            offloads = bool(self.rewriter.rates.link_bytes_per_second) and not is_compiled
            yield (*base, remedies.checkpointing(budget, found.slowdown, offloads)), found
            if found.is_leanest:
                return

    def _splits(self, base: Remedies, peak: int, free: int) -> Iterator[Remedies]:
        """Ever more micro-batches, while that helps. Where it never does, a few."""
        function = self.rewriter.function
        rows = batch_size(function)
        most = min(rows, _MOST_MICRO_BATCHES, max(2, _MOST_NODES // len(function.nodes)))
        first = max(2, math.ceil(peak / (_SAFE_SHARE * free)))
        for count in dict.fromkeys(
            min(most, first << doublings) for doublings in range(4) if most > 1
        ):
            split = (*base, remedies.micro_batches(count, rows, self.trains))
            if (stages := self._stages(split)) is None or not is_mostly_split(stages.functions[0]):
                return
            before, peak = peak, self._peak(split)
            if peak > _WORTHWHILE * before:
                if count <= first:
                    yield (
                        *base,
                        remedies.micro_batches(min(count, _FEW_MICRO_BATCHES), rows, self.trains),
                    )
                return
            yield split

    def _peak(self, chosen: Remedies) -> int:
        stages = self._stages(chosen)
        assert stages
        return memory.peak_of(stages.functions[0])

    def _stages(self, chosen: Sequence[Remedy]) -> Stages | None:
        try:
            return self.rewriter.stages(remedies.options_of(chosen))
        except Exception as error:
            self._note_failure(chosen, error)
            return None

    def _note_failure(self, chosen: Sequence[Remedy], error: Exception) -> None:
        """Of whatever in the graph a rewrite can't follow."""
        if not remedies.options_of(chosen).rewrites or os.environ.get("SNUGFIT_DEBUG"):
            raise error
        self.obstacles.append(f"A remedy could not be used ({chosen[-1].name}): {gist(error)}.")

    def offers(self, leanest: Remedies, limit: int) -> Iterable[Offer]:
        return ()

    def build(self, chosen: Remedies, needed: int) -> FittedGraph:
        options = remedies.options_of(chosen)
        fitted = FittedGraph(options, self.rewriter)
        stages = self.rewriter.stages(options)
        if options.rewrites:
            take_pool_whole(self.budget)
            self.budget.is_tight = True
        fitted.adopt(self.concrete, self.rewriter, self._programs.get(id(stages)))
        if on_host := sum(self.rewriter.values[place].size for place in stages.on_host):
            copying = 2 * on_host / (self.rewriter.rates.link_bytes_per_second or math.inf)
            what_if.note_cost((), copying / self.rewriter.seconds, on_host)
        fitted.guarded_steps = self._guarded_steps(options)
        gap = min(
            _WAITING_BATCHES * self._batch_bytes + _GAP_BYTES, (self.budget.limit - needed) // 2
        )
        has_one_buffer = options.rewrites and stages.functions[0].is_compiled
        if has_one_buffer and self.budget.is_the_whole_pool and gap > WALL_BYTES:
            fitted.wall = set_gap_aside(self.budget, gap)
        if self.trains:
            own = needed - self._lasting(stages, options.offloads_idle)[Kind.OTHER]
            variables.note_trained(list(self.rewriter.variables.values()), own, self.budget)
        return fitted

    @cached_property
    def _written_bytes(self) -> int:
        return sum(self.rewriter.values[place].size for place in self.rewriter.written)

    @cached_property
    def _can_undo(self) -> bool:
        most = min(_MOST_SNAPSHOT_BYTES, free_ram() // 4)
        return not self.budget.is_dry_run and self._written_bytes <= most

    def _guarded_steps(self, options: Options) -> float:
        """How many steps can be undone. The first are the likeliest to fail."""
        if not self._can_undo:
            return 0
        rates = self.rewriter.rates
        copying = self._written_bytes / (rates.link_bytes_per_second or rates.bytes_per_second)
        copying += len(self.rewriter.written) * _SECONDS_TO_READ_A_VARIABLE
        is_worthwhile = options.rewrites and copying < _NEGLIGIBLE_SHARE * self.rewriter.seconds
        return math.inf if is_worthwhile else _GUARDED_STEPS

    @cached_property
    def _batch_bytes(self) -> int:
        return sum(value.size for value in self.rewriter.values if value.variable is None)

    @cached_property
    def _idle_bytes(self) -> int:
        return (
            0 if self._in_use is None else sum(map(variables.size_of, variables.idle(self._used)))
        )

    def _lasting(self, stages: Stages, offloads_idle: bool) -> dict[Kind, int]:
        """What the pool holds between steps."""
        held = dict.fromkeys((Kind.WEIGHTS, Kind.OPTIMIZER), 0)
        state, present = set(self.rewriter.optimizer_state), 0
        for place, value in enumerate(self.rewriter.values):
            if re.search("GPU:[1-9]", where := self.rewriter.devices[place]):
                continue
            if self.device.upper() in where and not variables.is_away(self.arguments[place]):
                present += value.size
            if value.variable is not None and place not in stages.on_host:
                held[Kind.OPTIMIZER if place in state else Kind.WEIGHTS] += value.size
        others = (self._in_use or 0) - present - self._idle_bytes * offloads_idle
        return {**held, Kind.OTHER: max(0, others), Kind.ACTIVATIONS: self._batch_bytes}

    def _footprint(self, stages: Stages, free: int) -> tuple[int, int]:
        """XLA's temporaries and results, by compiling where the graph's own figure leaves doubt."""
        function = stages.functions[0]
        results = sum(shapes.storage_of(port).size for port in function.results)
        estimate = max(0, memory.peak_of(function) - results)
        is_stock = stages is self.rewriter.stages(Options())
        least = estimate * (_XLA_LEAST if is_stock else _XLA_LEAST_REWRITTEN)
        if least + results > free or _XLA_MOST * (estimate + results) < free:
            return estimate, results
        # Where the pool itself is the limit, a step that overruns it is undone and planned again.
        is_checked = self.rewriter.rates.link_bytes_per_second and self.budget.is_the_whole_pool
        is_trusted = is_checked and self._can_undo and not self.budget.has_run_out
        if is_trusted and _XLA_USUAL * (estimate + results) < free:
            return int(_XLA_USUAL * estimate), results
        if id(stages) not in self._footprints:
            self._programs[id(stages)] = program = Program(stages.functions)
            device = "GPU:0" if self.rewriter.rates.link_bytes_per_second else variables.HOST
            self._footprints[id(stages)] = _fresh_bytes(
                program.compiled_hlo(self.arguments, device)
            )
        return self._footprints[id(stages)]


def _fresh_bytes(hlo: bytes) -> tuple[int, int]:
    fresh = [
        one
        for one in tf_private.buffer_assignment(hlo).buffer_allocations
        if not (one.is_entry_computation_parameter or one.is_constant or one.is_thread_local)
    ]
    results = sum(one.size for one in fresh if one.maybe_live_out)
    return sum(one.size for one in fresh) - results, results

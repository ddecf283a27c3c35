"""Running a traced function under the options that were chosen for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from snugfit.frameworks.fitting.runner import Shapes
from snugfit.frameworks.tensorflow.fitting import variables
from snugfit.frameworks.tensorflow.fitting.graph import Function, written_by
from snugfit.frameworks.tensorflow.fitting.remedies import Options
from snugfit.frameworks.tensorflow.fitting.rewrite import Program, Rewriter, data_shapes, traced


class FittedGraph:
    """Runs a step under its options, as a handler of concrete functions.

    Keras traces a step again for a last, smaller batch. That is rewritten for the planned shapes,
    unless it is split into micro-batches, which is right only for one set of shapes.
    """

    def __init__(self, options: Options, planned: Rewriter) -> None:
        self.options, self._rates = options, planned.rates
        self._values = [] if options.micro_batches else planned.values
        self._programs: weakref.WeakKeyDictionary[Any, dict[Any, Program | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._used: set[int] = set()
        self._written: list[Any] = []
        self._donated: dict[int, Any] = {}  # Those of them that XLA updates in place.
        self._runs = 0
        self.guarded_steps = 0.0
        self.wall: Any = None  # A tensor that shapes the pool for as long as this lives.

    def adopt(self, concrete: Any, rewriter: Rewriter, program: Program | None = None) -> None:
        stages = rewriter.stages(self.options)
        for place in stages.on_host - rewriter.already_on_host:
            variables.move_to_host(rewriter.variables[place], stays=True)
        is_changed = self.options.rewrites or stages.on_host
        program = (program or Program(stages.functions)) if is_changed else None
        self._programs.setdefault(concrete, {})[self._key(rewriter.shapes)] = program
        self._used |= set(map(id, rewriter.variables.values()))
        if not self._runs:
            self._written = [rewriter.variables.get(place) for place in rewriter.written]
            places = set().union(*map(_written_under_xla, stages.functions))
            self._donated = {id(v): v for place, v in rewriter.variables.items() if place in places}

    def __call__(self, concrete: Any, arguments: list[Any]) -> Any:
        step, key = traced(concrete), self._key(data_shapes(arguments))
        if key not in self._programs.get(concrete, ()) and self.options.rewrites:
            self.adopt(concrete, Rewriter(step, arguments, self._rates, self._values))
        for variable in variables.idle(self._used) if self.options.offloads_idle else ():
            variables.move_to_host(variable, stays=False)
        self._runs += 1
        if program := self._programs.get(concrete, {}).get(key):
            return step.pack(program(arguments))
        return step.call_unchanged(concrete, arguments)

    def _key(self, shapes: Shapes) -> Shapes:
        return shapes if self.options.micro_batches else ()

    def snapshot(self, *_: Any) -> Callable[[], bool]:
        """A copy on the host of the variables that the step changes."""
        written, donated = self._written, self._donated
        can_undo = self._runs < self.guarded_steps and all(one is not None for one in written)
        before = list(map(variables.value_of, written)) if can_undo else []

        def undo() -> bool:
            for variable in donated.values():
                variables.abandon_buffer(variable)
            for variable, value in zip(written, before):
                if id(variable) in donated or not np.array_equal(
                    variables.value_of(variable), value
                ):
                    variable.assign(value)
            return can_undo

        return undo


def _written_under_xla(function: Function) -> set[Any]:
    if function.is_compiled:
        return {port.value.variable for node in function.nodes for port in written_by(node)}
    bodies = (body for node in function.nodes for body in node.bodies.values())
    return set().union(*map(_written_under_xla, bodies))

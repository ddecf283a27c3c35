"""Puts the fitter under every `tf.function` that trains, whatever model or loop it belongs to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from snugfit.frameworks.fitting.budget import Budget, cpu_cap
from snugfit.frameworks.fitting.messages import gist
from snugfit.frameworks.fitting.runner import Runner
from snugfit.frameworks.tensorflow import private as tf_private
from snugfit.frameworks.tensorflow.fitting import block_loop, private
from snugfit.frameworks.tensorflow.fitting.placement import Placement, take_pool_whole
from snugfit.frameworks.tensorflow.fitting.rewrite import data_shapes, traced
from snugfit.frameworks.tensorflow.fitting.step import GraphStep
from snugfit.frameworks.wrapping import wrap
from snugfit.records.fit_request import Request

EAGER = (
    "A training step runs eagerly, so it runs unchanged: TensorFlow makes each operation only as "
    "the script reaches it, which leaves no graph to plan or rewrite. To have it fitted, put the "
    "step in a @tf.function, or compile the model without run_eagerly."
)
_SESSION = (
    "What runs in a TensorFlow 1 session runs unchanged, since `fit` rewrites only a tf.function. "
    "To have a Keras model fitted, remove disable_eager_execution() or disable_v2_behavior()."
)
_installed: list[Placement] = []
_patches = ExitStack()  # They stay for the life of the process.


def placement_for(request: Request) -> Placement:
    """The one that is installed for this request, or else a new one."""
    if _installed and _installed[0].budget.request is request:
        return _installed[0]
    return Placement(Budget(request, _gpu_pool, has_cpu_pool=True))


def _gpu_pool() -> int | None:
    return tf_private.gpu_limit() if tf.config.list_logical_devices("GPU") else None


def install(request: Request) -> None:
    if _installed:
        return
    _installed.append(placement := placement_for(request))
    budget = placement.budget
    block_loop.touches_all_rows = budget.keeps_state
    _patches.enter_context(placement.active())
    if cpu_cap():  # There, memory that is never touched costs nothing.
        private.after_start(
            lambda: take_pool_whole(budget) if budget.target.device == "cpu" else None
        )
    private.intercept_all(partial(call, placement))
    _notice_other_steps(budget)


def call(placement: Placement, concrete: Any, arguments: list[Any]) -> Any:
    if "_snugfit_runner" not in vars(concrete):
        concrete._snugfit_runner = _runner(placement, concrete)
    if concrete._snugfit_runner is None:
        return private.call_unchanged(concrete, arguments)
    arguments = traced(concrete).with_batch(arguments)
    return concrete._snugfit_runner(data_shapes(arguments), concrete, arguments)


def _runner(placement: Placement, concrete: Any) -> Runner | None:
    """Where training needed remedies, a function that evaluates the model may need them too."""
    budget = placement.budget
    try:
        step = traced(concrete)
    except Exception as error:
        if os.environ.get("SNUGFIT_DEBUG"):
            raise
        budget.say_once(
            f"The function {concrete.graph.name} can't be read, so it runs unchanged: {gist(error)}"
        )
        return None
    if not (step.trains or (step.uses_weights and budget.is_tight)):
        return None
    name = f"{'A training step' if step.trains else 'A function'} ({concrete.graph.name})"

    @contextmanager
    def planning(concrete: Any, arguments: list[Any]) -> Iterator[GraphStep]:
        yield GraphStep(budget, name, concrete, arguments)

    return Runner(budget, name, planning, step.call_unchanged)


def _notice_other_steps(budget: Budget) -> None:
    def gradient(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            budget.say_once(EAGER)
        return stock(*args, **kwargs)

    def session(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        budget.say_once(_SESSION)
        return stock(*args, **kwargs)

    wrap(tf.GradientTape, "gradient", gradient)
    wrap(tf.compat.v1.Session, "__init__", session)

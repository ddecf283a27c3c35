"""Tells a job in plain JAX why `fit` leaves it as it is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from snugfit.frameworks.wrapping import wrap
from snugfit.records.fit_request import Request

_UNCHANGED = (
    "A training step in plain JAX runs unchanged: XLA owns all of a compiled step's memory, so "
    "only the script can trade it for time. Wrap the model's blocks in jax.checkpoint, accumulate "
    "gradients with optax.MultiSteps, and pass donate_argnums to jax.jit for the weights."
)


def install(request: Request) -> None:
    """TensorFlow imports JAX too, so this waits for a gradient."""
    say_once = cache(partial(request.say, _UNCHANGED))

    def noticing(differentiate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        keras = sys.modules.get("keras")
        if not (keras and keras.backend.backend() == "jax"):
            say_once()
        return differentiate(*args, **kwargs)

    for name in ("grad", "value_and_grad"):
        wrap(sys.modules["jax"], name, noticing)

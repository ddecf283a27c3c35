"""In a deep model, small weights' updates are much of a step's graph and little of its memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MANY_WEIGHTS = 100
_LARGEST_SMALL = 4096  # Elements.


@contextmanager
def simplified(optimizer: Any, largest_small: int = _LARGEST_SMALL) -> Iterator[None]:
    """Of Keras 3. Each gradient is still used, and the slots stay."""
    update = optimizer.update_step

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> Any:
        if math.prod(variable.shape) > largest_small:
            return update(gradient, variable, learning_rate)
        return optimizer.assign_sub(variable, gradient)

    vars(optimizer)["update_step"] = update_step
    try:
        yield
    finally:
        del vars(optimizer)["update_step"]


def apply(run: Callable[..., Any], optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    if len(grads) <= MANY_WEIGHTS:
        return run(optimizer, grads, *args, **kwargs)
    with simplified(optimizer):
        return run(optimizer, grads, *args, **kwargs)

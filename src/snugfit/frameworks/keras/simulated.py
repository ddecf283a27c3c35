"""Gives Keras's predictions on the simulated GPU values that a script can go on with.

Skipped kernels leave zeros, which can't be sampled from, normalized or given to a logarithm. This
module itself does not import Keras.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from snugfit.frameworks.keras.sources import arrays_in
from snugfit.frameworks.wrapping import wrap
from snugfit.startup.imports import when_imported

_MOST_FILLED = 1 << 24  # Elements. Zeros take no RAM until they are written.


def install() -> None:
    for package in ("keras", "tf_keras"):
        when_imported(package, partial(_adjust, package))


def as_probabilities(predictions: Any) -> Any:
    """Changes each array of zeros in place, so that every class is as likely as the next."""
    for array in arrays_in(predictions):
        is_writable = hasattr(array, "flags") and array.flags.writeable
        if (
            is_writable
            and array.dtype.kind == "f"
            and array.size <= _MOST_FILLED
            and not array.any()
        ):
            array.fill(1 / max((2, *array.shape[1:][-1:])))
    return predictions


def _adjust(package: str) -> None:
    for name in ("predict", "predict_on_batch"):
        wrap(sys.modules[package].Model, name, _predict)


def _predict(predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return as_probabilities(predict(*args, **kwargs))

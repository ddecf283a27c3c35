"""The data that a Keras call is given: its batch size, and its largest batch."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from itertools import chain, cycle, islice
from typing import Any

_DEFAULT_BATCH = 32
_ROWS = "_snugfit_rows"
_FIRST_LOOK, _MOST_SEARCHED = 4, 128  # Batches. More are loaded only where the first ones differ.


def prepare(call: str, x: Any, batch_size: int | None) -> tuple[Any, int | None]:
    """What to give Keras in place of `x`, and the size of its batches.

    Only a few steps of an epoch are run, so where batches differ the largest goes first.
    """
    if call.endswith("_on_batch"):
        return x, _rows(x)
    if call != "predict" and _is_tf_data(x):
        from snugfit.frameworks.tensorflow.batches import largest_first

        x = largest_first(x)
    elif _is_a_sequence(x) and call != "predict":
        x = _largest_of_sequence_first(x)
    elif isinstance(x, Iterator) and not _is_a_sequence(x) and not hasattr(x, "element_spec"):
        seen = _search(x) if call != "predict" else list(islice(x, 1))
        batches = cycle(_extremes_first(seen)) if _differ(seen) else chain(seen, x)
        return (batch for batch in batches), _rows(seen[:1])
    return x, batch_size_of(x, batch_size)


def batch_size_of(x: Any, given: int | None) -> int | None:
    if _is_tf_data(x):
        if _ROWS not in vars(x):  # Taking a batch may fill a shuffle buffer.
            vars(x)[_ROWS] = _rows(list(x.take(1)))
        return vars(x)[_ROWS]  # type: ignore[no-any-return]
    if _is_a_sequence(x):
        return _rows(x[0]) if len(x) else None
    if rows := _rows(x):
        return min(rows, given or _DEFAULT_BATCH)
    return getattr(x, "batch_size", given)


def concrete_arrays(nest: Any) -> list[Any]:
    """Those that hold values, unlike the symbols with which a model is built or compiled."""
    kinds = ("ndarray", "EagerTensor", "ArrayImpl", "Tensor")
    return [leaf for leaf in arrays_in(nest) if type(leaf).__name__ in kinds and _has_values(leaf)]


def _has_values(array: Any) -> bool:
    """Older TensorFlow calls its symbols `Tensor` too. PyTorch's are on the meta device."""
    return not getattr(array, "is_meta", type(array).__name__ == "Tensor")


def _largest_of_sequence_first(sequence: Any) -> Any:
    seen = _search(sequence[index] for index in range(len(sequence)))
    return (batch for batch in cycle(_extremes_first(seen))) if _differ(seen) else sequence


def _search(batches: Iterator[Any]) -> list[Any]:
    seen = list(islice(batches, _FIRST_LOOK))
    if _differ(seen):
        # Only the extremes and a few more are kept, since each may be large.
        for batch in islice(batches, _MOST_SEARCHED):
            seen = _extremes_first([*seen, batch])[:_FIRST_LOOK]
    return seen


def _extremes_first(batches: list[Any]) -> list[Any]:
    """Keras tells from the first two which of the sides vary."""
    by_size = sorted(batches, key=lambda batch: -sum(math.prod(a.shape) for a in arrays_in(batch)))
    return [by_size[0], by_size[-1], *by_size[1:-1]]


def _differ(batches: list[Any]) -> bool:
    return len({tuple(tuple(array.shape[1:]) for array in arrays_in(one)) for one in batches}) > 1


def _rows(nest: Any) -> int | None:
    return next((int(array.shape[0]) for array in arrays_in(nest) if len(array.shape)), None)


def arrays_in(nest: Any) -> list[Any]:
    if hasattr(nest, "shape"):
        return [nest]
    members = (
        nest.values()
        if isinstance(nest, Mapping)
        else nest
        if isinstance(nest, (list, tuple))
        else ()
    )
    return [array for member in members for array in arrays_in(member)]


def _is_tf_data(x: Any) -> bool:
    return "tensorflow" in sys.modules and isinstance(x, sys.modules["tensorflow"].data.Dataset)


def _is_a_sequence(x: Any) -> bool:
    """Keras 2's `Sequence`, or Keras 3's `PyDataset`."""
    return hasattr(x, "on_epoch_end") and hasattr(x, "__len__")

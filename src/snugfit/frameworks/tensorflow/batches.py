"""Finds a data set's largest and last batches, so that a loop that is cut short meets them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import tensorflow as tf

_FIRST_LOOK, _MOST_SEARCHED = 8, 256  # Batches. More are loaded only where the first ones differ.
_MOST_SKIPPED = 16
_CHANGED = "_snugfit_largest_first"


def largest_first(dataset: Any, iterate: Callable[[Any], Iterator[Any]] = iter) -> Any:
    """In place of its first, so that it keeps its length."""
    if _CHANGED not in vars(dataset):
        with tf.device("CPU"):
            largest, changed = _largest(dataset, iterate), None
            if largest is not None:
                changed = tf.data.Dataset.from_tensors(largest).concatenate(dataset.skip(1))
                vars(changed)[_CHANGED] = None
        vars(dataset)[_CHANGED] = changed
    return dataset if (changed := vars(dataset)[_CHANGED]) is None else changed


def last_of(batches: Any, length: int | None) -> Any:
    """Or, rather than load many, half of the next. None where no smaller batch can come."""
    is_long = length is not None and length > _MOST_SKIPPED
    last = deque(islice(batches, 0 if is_long else _MOST_SKIPPED), maxlen=1)
    if (later := next(batches, None)) is None:
        return next(iter(last), None)
    specs = tf.nest.flatten(batches.element_spec)
    if not all(isinstance(s, tf.TensorSpec) and s.shape.rank and s.shape[0] is None for s in specs):
        return None
    rows, *others = set(map(len, tf.nest.flatten(later)))
    with tf.device("CPU"):
        return None if others else tf.nest.map_structure(lambda one: one[: -(-rows // 2)], later)


def _largest(dataset: Any, iterate: Callable[[Any], Iterator[Any]]) -> Any:
    """None where the batches are alike."""
    specs = tf.nest.flatten(dataset.element_spec)
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        return None
    if all(spec.shape.rank is not None and None not in spec.shape[1:] for spec in specs):
        return None
    batches = iterate(dataset)
    first = list(islice(batches, _FIRST_LOOK))
    if len(set(map(_elements, first))) < 2:
        return None
    return max(chain(first, islice(batches, _MOST_SEARCHED - _FIRST_LOOK)), key=_elements)


def _elements(batch: Any) -> int:
    return sum(tensor.shape.num_elements() for tensor in tf.nest.flatten(batch))

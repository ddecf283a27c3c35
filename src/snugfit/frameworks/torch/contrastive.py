"""Tells a loss that compares a batch's samples with each other, which micro-batches change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from snugfit.frameworks.torch import private

_DEPTH_OF_A_LOSS = 24  # In nodes of autograd's graph.
_DEPTH_OF_A_WEIGHT = 8  # It may be cast, transposed and normalised before it is multiplied.


def compares_samples(losses: Iterable[Any], batch: int) -> bool:
    """Whether it has a matrix of products of activations, with rows and columns for each sample."""
    roots = (getattr(loss, "grad_fn", None) for loss in losses)
    return batch > 1 and any(
        node.name() == "MmBackward0"
        and all(size % batch == 0 for size in private.shape_made_by(node))
        and not any(_is_a_weight(operand) for operand, _ in node.next_functions)
        for level in _levels(roots, _DEPTH_OF_A_LOSS)
        for node in level
    )


def _is_a_weight(node: Any) -> bool:
    """Or a constant. Unlike an activation's, its whole history is short."""
    *_, deepest = _levels([node], _DEPTH_OF_A_WEIGHT)
    return not deepest


def _levels(roots: Iterable[Any], depth: int) -> Iterator[set[Any]]:
    level = set(filter(None, roots))
    for _ in range(depth):
        yield level
        level = {earlier for node in level for earlier, _ in node.next_functions if earlier}

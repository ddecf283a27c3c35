"""Where in a step the job is, so that each allocation gets a layer, a kind and a source line."""

from __future__ import annotations

import inspect
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from snugfit.frameworks.script import is_users, users_line
from snugfit.frameworks.torch import private
from snugfit.records.heap import STATE, Kind, Owner

INPUT = "input"  # The name of what is made outside any module.
BATCH = "the batch"  # Likewise, once a model has been given it.
_MATRIX_PRODUCTS = ("mm", "addmm")


class Attribution:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # By the identity of each module.
        self.layers: list[str] = []  # The modules being run, outermost first.
        self._lines: list[str | None] = []  # The user's line that led to each that is a library's.
        self.is_updating = False
        self.overhead: Owner | None = None  # Of what is being allocated for other ranks' sake.
        self.weight_shapes: set[tuple[int, ...]] = set()
        self.backward_line: str | None = None  # Autograd's thread has none of the user's frames.
        self._first_nodes, self._node_layers = [0], [""]  # Of each stretch of nodes in one layer.

    def name_modules(self, model: Any) -> None:
        """A place in a Sequential says little without the kind of layer."""
        for path, module in model.named_modules():
            kind = type(module).__name__
            self.names.setdefault(id(module), f"{kind} {path}" if path.isdigit() else path or kind)

    def enter(self, module: Any) -> None:
        self.layers.append(self.names.get(id(module)) or self.layer or type(module).__name__)
        self._lines.append(None if _is_users(type(module).forward) else self.line())
        self._note_nodes()

    def leave(self) -> None:
        del self.layers[-1:], self._lines[-1:]
        self._note_nodes()

    @contextmanager
    def updating(self, is_updating: bool = True) -> Iterator[None]:
        before, self.is_updating = self.is_updating, is_updating
        try:
            yield
        finally:
            self.is_updating = before

    @property
    def layer(self) -> str:
        return self.layers[-1] if self.layers else ""

    @property
    def is_in_a_step(self) -> bool:
        return bool(self.layers) or self.is_updating or private.in_backward_pass()

    def owner(self) -> Owner:
        """Of what is allocated now, as far as that is known without seeing the operation."""
        if self.overhead:
            return self.overhead
        if self.layers:
            return Owner(Kind.ACTIVATIONS, self.layers[-1])
        if self.is_updating:
            return Owner(Kind.OPTIMIZER, "the optimizer")
        if (node := private.running_node_number()) is not None:
            layer = self._node_layers[bisect_right(self._first_nodes, node) - 1]
            return Owner(Kind.ACTIVATIONS, layer or "the loss")
        return Owner(Kind.ACTIVATIONS, INPUT)

    def line(self) -> str | None:
        known = self._lines and self._lines[-1]  # A deep stack is slow to walk.
        return known or users_line() or self.backward_line

    def describe(self, operation: str, sources: list[Owner], tensor: Any) -> Owner:
        """The owner of an operation's output, given those of its inputs."""
        kind, name, *_ = self.owner()
        shape, sources = tuple(tensor.shape), [one for one in sources if one.shape != ()]
        from_state = [one for one in sources if one.kind in STATE]
        is_weight_sized = shape in self.weight_shapes
        if kind is Kind.OPTIMIZER or name == INPUT:
            name = next((one.name for one in from_state or sources), name)
        if kind is Kind.ACTIVATIONS and sources and len(from_state) == len(sources):
            kind = from_state[0].kind
        elif is_weight_sized and not (self.layers or self.overhead) and private.in_backward_pass():
            # A product with a weight, or an output of its input's shape, holds the batch.
            keeps_shape = any(one.shape == shape and one not in from_state for one in sources)
            if not (from_state if operation in _MATRIX_PRODUCTS else keeps_shape):
                kind = Kind.GRADIENTS
        return Owner(kind, name, shape, dtype_name(tensor))

    def _note_nodes(self) -> None:
        if not private.in_backward_pass():  # Its thread numbers nodes apart.
            self._first_nodes.append(private.next_node_number())
            self._node_layers.append(self.layer)


@cache
def _is_users(forward: Any) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is None or is_users(code.co_filename)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")

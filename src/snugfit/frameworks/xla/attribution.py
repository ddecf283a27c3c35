"""What each recorded block holds, and how it would change with the batch size."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from snugfit.frameworks.allocations import Allocations
from snugfit.frameworks.xla.buffers import Buffer, Temporaries
from snugfit.frameworks.xla.recording import COPY_TO_THE_CARD, Step, Variable
from snugfit.frameworks.xla.unlimited import REFUSED
from snugfit.records.heap import Kind, Owner

_COPY_FROM_THE_HOST = (COPY_TO_THE_CARD, "SameWorkerRecvDone", "")  # JAX names no operation.
_LONGEST_STAY = 4  # In steps, for a batch or what is made of it. Later ones are fetched ahead.
_LEAST_DATA = 1 << 20
# A scope, or an operation such as ResourceApplyAdam. Not a rewrite, such as "-LayoutOptimizer".
_UPDATE = re.compile(r"(?i)(^|/|Apply)(n?adam|sgd|rmsprop|ada(grad|delta|factor)|ftrl|lion|lamb\b)")
_BACKWARD = re.compile(r"(?i)(?<!ada)grad|backprop|transpose\(")
_CELL = re.compile(r"_cell(_\d+)?$")  # It goes by the name of its recurrent layer.
_LAYERS_NAMED = 2


class Attribution:
    def __init__(
        self,
        log: Allocations,
        steps: Sequence[Step],
        variables: Sequence[Variable],
        layer_names: set[str],
        compiled: dict[int, Temporaries],
        cards: int = 1,
    ) -> None:
        self.cards = cards  # That share each batch.
        self.log, self.steps, self.variables, self.compiled = log, steps, variables, compiled
        weights = [one for one in variables if one.owner.kind is Kind.WEIGHTS]
        self._layers = {name for name in layer_names if not _CELL.search(name)}
        self._layers |= {layer_of_path(one.owner.name) for one in weights}
        self._weight_sizes = {one.size for one in weights}
        self._first_made = {one.size: one.made for one in reversed(weights)}
        self._weight_shapes = {_sides(one.owner.shape or ()) for one in weights}
        self._starts = [step.start for step in steps]
        self._ends = [step.end for step in steps]
        self.born, self.died = [0] * len(log.sizes), [len(log.events)] * len(log.sizes)
        for position, event in enumerate(log.events):
            (self.born if event >= 0 else self.died)[max(event, ~event)] = position
        self._layer_of = cache(self._layer_in)

    @cached_property
    def variable_in(self) -> dict[int, Variable]:
        """By block. An update may give a variable a new block, and then free the old one."""
        sizes = self.log.sizes
        found: dict[int, Variable] = {}
        unclaimed: dict[int, dict[int, None]] = {one.size: {} for one in self.variables}
        made = defaultdict(list)
        for variable in self.variables:
            made[variable.made].append(variable)
        for position, event in enumerate(self.log.events, 1):
            block = max(event, ~event)
            if (alike := unclaimed.get(sizes[block])) is None:
                pass
            elif event >= 0:
                alike[block] = None
            elif block not in found:
                del alike[block]
            elif alike:
                heir = max(alike, key=lambda other: (self.died[other], other))
                if self.died[heir] >= self._end_of_step_after(position):
                    found[heir] = found[block]
                    del alike[heir]
            for variable in made.get(position, ()):
                if alike := unclaimed[variable.size]:
                    found[alike.popitem()[0]] = variable
        return found

    @cached_property
    def owners(self) -> list[Owner]:
        named = {id(one): self._owner_of_variable(one) for one in self.variables}
        return [
            named[id(self.variable_in[block])] if block in self.variable_in else self._owner(block)
            for block in range(len(self.log.sizes))
        ]

    def resized(self, batch: int, size: int) -> list[int]:
        """The blocks' sizes where steps on `batch` samples take `size` instead."""
        sizes = list(self.log.sizes)
        compiled = {n: self._resize_compiled(n, batch, size) for n in self.compiled.keys() & sizes}
        for block, step in self._short_lived.items():
            if step.call.batch_size == batch:
                if sizes[block] in compiled:
                    sizes[block] = compiled[sizes[block]]
                elif self._holds_batch(block, step, batch):
                    sizes[block] = -(-sizes[block] * size // batch)
        return sizes

    @cached_property
    def _short_lived(self) -> dict[int, Step]:
        """The blocks that come and go with a step. Between two steps of a call, the next loads."""
        found = {}
        for block, born in enumerate(self.born):
            number = bisect_right(self._starts, born) - 1
            if number < 0 or block in self.variable_in:
                continue
            step, after = self.steps[number], self.steps[number + 1 : number + 2]
            is_between = any(one.call.batch_size == step.call.batch_size for one in after)
            stay = bisect_right(self._starts, self.died[block]) - 1 - number
            is_input = self.log.sizes[block] in step.input_sizes
            is_copied = self.log.owners[block].name == COPY_TO_THE_CARD and not is_input
            if stay <= _LONGEST_STAY and not is_copied and (born < step.end or is_between):
                found[block] = step
        return found

    def _holds_batch(self, block: int, step: Step, batch: int) -> bool:
        size, owner = self.log.sizes[block], self.log.owners[block]
        if size in step.input_sizes:
            return True
        if owner.shape and len(owner.shape) > 1:
            is_forward = self.owners[block].kind is Kind.ACTIVATIONS and owner.shape[0] == batch
            return is_forward or self._has_batch(owner.shape, batch // self._replicas(batch))
        return size not in self._weight_sizes and self.born[block] < step.end

    def _replicas(self, batch: int) -> int:
        return self.cards if batch % self.cards == 0 else 1

    def _has_batch(self, shape: tuple[int, ...], batch: int) -> bool:
        return _sides(shape) not in self._weight_shapes and any(n % batch == 0 for n in shape)

    def _resize_compiled(self, block_size: int, batch: int, size: int) -> int:
        def resized(buffer: Buffer) -> float:
            grows = self._grows(buffer, batch)
            return buffer.size * size / batch if grows else buffer.size

        temporaries = self.compiled[block_size]
        before, _ = temporaries.at_peak(lambda buffer: buffer.size)
        return int(block_size * temporaries.at_peak(resized)[0] / before)

    def _grows(self, buffer: Buffer, batch: int) -> bool:
        if len(buffer.shape) == 1 and buffer.shape[0] == buffer.size:  # A library's workspace.
            return "cudnn" in buffer.instruction
        return self._has_batch(buffer.shape, batch)

    def _owner(self, block: int) -> Owner:
        size, owner = self.log.sizes[block], self.log.owners[block]
        if size in self.compiled:
            return self._compiled_owners[size]
        if owner.name == REFUSED:
            return owner
        operation, layer = owner.name, self._layer_of(owner.name)
        if operation in _COPY_FROM_THE_HOST and size not in self._weight_sizes:
            is_data = size >= _LEAST_DATA and block not in self._short_lived
            is_data &= not any(size in step.input_sizes for step in self.steps[:_LONGEST_STAY])
            return owner._replace(
                kind=Kind.DATA if is_data else Kind.ACTIVATIONS,
                name="the data" if is_data else "input" if operation else "JAX's arrays",
            )
        is_weight_sized = size in self._weight_sizes and (
            not owner.shape or _sides(owner.shape) in self._weight_shapes
        )
        if _UPDATE.search(operation) and not _BACKWARD.search(operation):
            kind, layer = Kind.OPTIMIZER, "the optimizer"
        elif is_weight_sized and not layer and not self._may_be_a_gradient(block):
            kind, layer = Kind.WEIGHTS, "copies of weights"
        elif is_weight_sized and (_BACKWARD.search(operation) or not layer):
            kind = Kind.GRADIENTS
        elif owner.dtype == "uint8" and len(owner.shape or ()) == 1 and operation:
            kind = Kind.WORKSPACE
        else:
            kind = Kind.ACTIVATIONS
        return owner._replace(kind=kind, name=layer or _plain(operation))

    @cached_property
    def _compiled_owners(self) -> dict[int, Owner]:
        """Each is named for the layers that take the most of it."""
        owners = {}
        for size in self.compiled.keys() & self.log.sizes:
            temporaries = self.compiled[size]
            peak, alive = temporaries.at_peak(lambda buffer: buffer.size)
            operations = temporaries.operations()
            by_layer: Counter[str] = Counter()
            for buffer in alive:
                by_layer[self._layer_of(operations.get(buffer.instruction, ""))] += buffer.size
            most = [layer for layer, _ in by_layer.most_common() if layer][:_LAYERS_NAMED]
            like_weights = sum(b.size for b in alive if _sides(b.shape) in self._weight_shapes)
            kind = Kind.GRADIENTS if like_weights > peak / 2 else Kind.ACTIVATIONS
            owners[size] = Owner(
                kind, "XLA's temporaries" + f" (most for {', '.join(most)})" * bool(most)
            )
        return owners

    def _owner_of_variable(self, variable: Variable) -> Owner:
        owner = variable.owner
        if owner.kind is Kind.WEIGHTS:
            return owner._replace(name=layer_of_path(owner.name))
        # A slot's name has its weight's path in it, with other separators.
        name = _flattened(owner.name)
        for weight in self._weights_by_shape.get(owner.shape, ()):
            if weight.made <= variable.made and _flattened(weight.owner.name) in name:
                return owner._replace(name=layer_of_path(weight.owner.name))
        return owner._replace(name="the optimizer")

    @cached_property
    def _weights_by_shape(self) -> dict[tuple[int, ...] | None, list[Variable]]:
        found = defaultdict(list)
        for variable in sorted(self.variables, key=lambda one: -len(one.owner.name)):
            if variable.owner.kind is Kind.WEIGHTS:
                found[variable.owner.shape].append(variable)
        return found

    def _layer_in(self, operation: str) -> str:
        """Some versions of Keras open each scope twice, and TensorFlow then numbers it."""
        scopes = re.split(r"[/;]", operation)[-2::-1]
        unnumbered = [re.sub(r"_\d+$", "", scope) for scope in scopes]
        pairs = zip(scopes, unnumbered)
        return next((name for pair in pairs for name in pair if name in self._layers), "")

    def _may_be_a_gradient(self, block: int) -> bool:
        """A model that is built in its first step initializes its weights there too."""
        if self.born[block] < self._first_made[self.log.sizes[block]]:
            return False
        number = bisect_right(self._starts, self.born[block]) - 1
        return number >= 0 and self.born[block] < self._ends[number]

    def _end_of_step_after(self, position: int) -> int:
        number = bisect_right(self._ends, position)
        return self._ends[number] if number < len(self._ends) else len(self.log.events)


def layer_of_path(path: str) -> str:
    scopes = [name for name in path.split("/")[:-1] if not _CELL.search(name)]
    return scopes[-1] if scopes else path


def _flattened(path: str) -> str:
    return re.sub(r"\W", "_", path.removeprefix("params/"))


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The same for a weight and for any transposed copy of it."""
    return tuple(sorted(side for side in shape if side > 1))


def _plain(operation: str) -> str:
    """Without the numbers that tell one trace of a function from another."""
    return re.sub(r"^__inference_|_\d+$", "", operation) or "JAX's arrays"

"""What every backend's tracer is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal, Protocol

import keras

from snugfit.frameworks.keras import versions
from snugfit.frameworks.xla.attribution import layer_of_path
from snugfit.records.errors import SnugfitError
from snugfit.records.heap import Kind, Owner
from snugfit.records.tensors import item_size
from snugfit.sizing.batch import Batching, prime_batch
from snugfit.sizing.stages import Stage, Tensor
from snugfit.sizing.target import Target

Verb = Literal["train", "test", "predict"]
_BACKENDS = ("tensorflow", "jax", "torch")


@dataclass(frozen=True)
class Spec:
    """One array of a batch."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (item_size(self.dtype) or 0)


@dataclass
class Step:
    """One step of training, evaluation or prediction, as it was traced."""

    stage: Stage
    method: str
    unknowns: list[str] = field(default_factory=list)  # What could not be followed.
    is_rough: bool = False  # Whether XLA would compile it for a GPU, and there was none.
    hidden_share: float = 0.0  # What a library may take for itself, as a share of the temporaries.


class Tracer(Protocol):
    FRAMEWORK: str
    COPIES_TO_INITIALIZE: int

    def wrap(self, array: Any) -> Any:
        """A NumPy array as the backend's tensor, with no copy."""

    def is_abstract(self, tensor: Any) -> bool:
        """Whether the backend is compiling or differentiating what is done with this tensor."""

    def gpu_pool(self) -> int | None:
        """The limit of this process's pool, or None where the backend has no GPU."""

    def checkpoint(self, function: Callable[..., list[Any]], tensors: list[Any]) -> list[Any]:
        """`function(*tensors)`, keeping only `tensors` for the backward pass."""

    def trace(self, model: Any, verb: Verb, batch: Any, target: Target, any_batch: bool) -> Step:
        """One step on a nest of Specs. With `any_batch`, one that can be resized."""


def backend(package: str | None = __package__) -> Any:
    """The module of that package that is written for Keras's backend."""
    name = keras.config.backend()
    if name not in _BACKENDS:
        raise SnugfitError(f"Keras's {name} backend can't train, so there is nothing to plan.")
    return import_module(f"{package}.on_{name}")


def tracer() -> Tracer:
    found: Tracer = backend()
    return found


def specs(batch: Any) -> list[Spec]:
    return [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]


def map_specs(change: Callable[[Any], Any], batch: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else change(leaf), batch)


def describe(batch: Any) -> Any:
    """The Specs of a real batch."""

    def spec(array: Any) -> Spec:
        if None in tuple(array.shape) or "Sparse" in type(array).__name__:
            raise SnugfitError(
                "Ragged and sparse inputs can't be planned. Pad them to dense arrays."
            )
        kind = getattr(array.dtype, "kind", "")
        dtype = (
            "string" if kind in ("U", "S", "O") else keras.backend.standardize_dtype(array.dtype)
        )
        return Spec(tuple(map(int, array.shape)), dtype)

    return map_specs(spec, batch)


def batch_size(batch: Any) -> int:
    return next((spec.shape[0] for spec in specs(batch) if spec.shape), 1)


def resized(batch: Any, size: int) -> Any:
    before = batch_size(batch)
    return map_specs(
        lambda s: Spec((size, *s.shape[1:]), s.dtype) if s.shape[:1] == (before,) else s, batch
    )


def at_prime_batch(
    model: Any, batch: Any, attempt: Callable[[Any, Batching], Step], any_batch: bool
) -> Step:
    real = batch_size(batch)
    if any_batch:
        sides = [side for spec in specs(batch) for side in spec.shape[1:]]
        sides += [side for weight in model.weights for side in weight.shape]
        for layer in layers_of(model):
            outputs = keras.tree.flatten(getattr(layer, "output", None))
            sides += [side or 0 for out in outputs if out is not None for side in out.shape[1:]]
        prime = prime_batch(sides)
        try:
            return attempt(resized(batch, prime), Batching(prime, real))
        except Exception:
            pass  # The model takes only its own batch size. If it takes none, that is raised next.
    return attempt(batch, Batching(real, real))


def layers_of(model: Any) -> list[Any]:
    return versions.layers_of(model)


def variable_tensor(variable: Any, kind: Kind, layer: str | None = None) -> Tensor:
    spec = Spec(tuple(variable.shape), variable.dtype)
    return Tensor(spec.size, Owner(kind, layer or layer_name(variable), spec.shape, spec.dtype))


def layer_name(variable: Any) -> str:
    return layer_of_path(variable.path)

"""What a model's structure says about the remedies that it can take."""

from __future__ import annotations

import inspect
import itertools
import math
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from snugfit.frameworks.script import is_users

_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
_CHECKPOINTING_CALLS = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "enable_gradient_checkpointing",
    "set_grad_checkpointing",
)


@dataclass(frozen=True)
class Structure:
    """It holds no tensor or module, which would stay alive."""

    name: str = "model"  # The script's variable.
    weights: int = 0
    is_float32: bool = False
    is_all_trained: bool = False
    learns: bool = False  # Whether it was run in training mode, with gradients.
    has_batch_norm: bool = False
    is_from_transformers: bool = False
    is_checkpointed: bool = False
    checkpointing_call: str | None = None
    stacks: tuple[tuple[str, int], ...] = ()  # The path and the segments of each of `stacks`.


def structure_of(model: Any, learns: bool) -> Structure:
    """Of the model that the script has a name for, where a library's loss holds that one."""
    weights = list(model.parameters())
    holders = [one for one in model.children() if len(list(one.parameters())) == len(weights)]
    names = ((one, _variable_for(one)) for one in (model, *holders))
    model, name = next(((one, name) for one, name in names if name), (model, "model"))
    parts = list(model.modules())
    return Structure(
        name=name,
        weights=sum(weight.numel() for weight in weights),
        is_float32=all(weight.dtype is torch.float32 for weight in weights),
        is_all_trained=all(weight.requires_grad for weight in weights),
        learns=learns,
        has_batch_norm=any("BatchNorm" in type(part).__name__ and part.training for part in parts),
        is_from_transformers=hasattr(model, "get_input_embeddings"),
        is_checkpointed=any(
            vars(part).get(flag) is True for part in parts for flag in _CHECKPOINTING_FLAGS
        ),
        checkpointing_call=checkpointing_call(model),
        stacks=tuple((path, segments) for path, _, segments in stacks(model, name)),
    )


def unwrapped(module: Any) -> Any:
    """DistributedDataParallel and Fabric keep the user's model there."""
    inner = getattr(module, "module", None)
    is_wrapper = isinstance(inner, torch.nn.Module) and inner is not module
    return unwrapped(inner) if is_wrapper else module


def checkpointing_call(model: Any) -> str | None:
    """The method that Transformers, Diffusers or timm has for it."""
    if not getattr(model, "supports_gradient_checkpointing", True):
        return None
    return next((name for name in _CHECKPOINTING_CALLS if hasattr(model, name)), None)


def stacks(module: Any, path: str = "") -> Iterator[tuple[str, Any, int]]:
    """The outermost lists of blocks, and plain sequences with the segments to cut each into."""
    children = list(module.children())
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential)) and len(children) > 1
    if is_list and all(list(child.children()) for child in children):
        yield path, module, 0
        return
    inner = [
        found
        for name, child in module.named_children()
        for found in stacks(child, f"{path}[{name}]" if name.isdigit() else f"{path}.{name}")
    ]
    is_mostly_inner = 2 * sum(_size(part) for _, part, _ in inner) > _size(module)
    if is_list and isinstance(module, torch.nn.Sequential) and not is_mostly_inner:
        # A segment's input must survive for the second run, which an in-place layer would spoil.
        for segments in range(math.ceil(math.sqrt(len(children))), 1, -1):
            firsts = children[:: len(children) // segments][:segments]
            if not any(getattr(layer, "inplace", False) for layer in firsts):
                yield path, module, segments
                return
    yield from inner


def _size(module: Any) -> int:
    return sum(1 for _ in module.modules())


def _variable_for(model: Any) -> str | None:
    """Its name in the outermost of the user's functions that has one, or as an attribute."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    scopes = [_variables(frame) for frame in frames if is_users(frame.f_code.co_filename)]
    variables = [pair for scope in reversed(scopes) for pair in scope.items()]
    attributes = (
        (f"{name}.{attribute}", part)
        for name, owner in variables
        if issubclass(type(owner), torch.nn.Module) or name == "self"
        for attribute, part in (*getattr(owner, "__dict__", {}).items(), *_children(owner))
    )
    found = (name for name, one in itertools.chain(variables, attributes) if _is(one, model))
    return next((name for name in found if name != "self"), None)


def _is(value: Any, model: Any) -> bool:
    return issubclass(type(value), torch.nn.Module) and unwrapped(value) is model


def _variables(frame: FrameType) -> dict[str, Any]:
    variables = dict(snapshot := frame.f_locals)
    # Before Python 3.13 a function keeps this copy, and with it tensors that it has let go of.
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()
    return {**frame.f_globals, **variables}


def _children(owner: Any) -> Iterable[tuple[str, Any]]:
    return owner.named_children() if isinstance(owner, torch.nn.Module) else ()

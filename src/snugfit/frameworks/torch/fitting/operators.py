"""What the fitter needs to know of each of PyTorch's operators, worked out once from its schema."""

from __future__ import annotations

from enum import IntEnum, auto
from functools import partial
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import private, workspaces


class Route(IntEnum):
    __hash__ = int.__hash__

    NONE = auto()  # It has nothing to do with memory.
    VIEW = auto()  # It looks at no values.
    KERNEL = auto()
    REFORMULATED = auto()  # A kernel whose gradient has another formula under any dispatch mode.
    LISTS = auto()  # The same work on each tensor of some lists.
    COMPOSITE = auto()  # Made of other operators. Only seen whole where autograd is off.
    CUSTOM = auto()  # Another library's, which may do anything with what it touches.
    COLLECTIVE = auto()  # It goes on after it returns.
    HIGHER_ORDER = auto()  # It takes functions, as `cond` and `flex_attention` do.
    REBIND = auto()  # It changes which memory a tensor looks into, or who may use that.


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _names("mm addmm bmm baddbmm convolution")
BLANK = ("empty", "new_empty")  # These allocate, and run no kernel.
ATTENTION = "_scaled_dot_product_"
# With the pointwise ones, these give the same bits on every run. Kernels that add with atomics
# don't, and random initialisers are left out since no weight is worth making again.
_REPEATABLE = PRODUCTS | _names(
    """_to_copy clone copy_ cat stack constant_pad_nd reflection_pad2d replication_pad2d repeat flip
    roll tril triu embedding index_select gather where masked_fill masked_fill_ fill_ zero_ glu gelu
    gelu_ silu silu_ mish elu elu_ hardswish hardswish_ hardtanh hardtanh_ leaky_relu leaky_relu_
    relu_ softplus _prelu_kernel sum mean amax var_mean linalg_vector_norm _softmax _safe_softmax
    _log_softmax native_layer_norm native_group_norm _fused_rms_norm native_batch_norm
    cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training avg_pool2d
    avg_pool3d _adaptive_avg_pool2d max_pool2d_with_indices max_pool3d_with_indices pixel_shuffle
    upsample_nearest2d upsample_nearest3d upsample_bilinear2d native_dropout bernoulli_ rand_like
    randn_like zeros_like ones_like full_like empty_like new_zeros new_ones zeros ones full
    leaky_relu_backward elu_backward hardtanh_backward hardswish_backward mish_backward
    softplus_backward _softmax_backward_data _log_softmax_backward_data"""
)
# Kernels change these arguments although no schema says so.
_STATISTICS = _names("running_mean running_var running_min running_max")
_CHANGED_IN_SECRET = _STATISTICS | _names("dropout_state reserve noise")
_LIST_PREFIXES = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_BACK_ENDS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class Operator:
    def __init__(self, function: Any) -> None:
        if private.is_higher_order(function):
            self.run, self.route = function, Route.HIGHER_ORDER
            self.is_product = False
            return
        schema = private.schema(function)
        self.function, self.run = function, private.direct(function)
        library, _, name = schema.name.partition("::")
        self.name: str = name
        if name in workspaces.OPERATORS:
            self.run = partial(workspaces.convolve, self.run)
        self.names: list[str] = [argument.name for argument in schema.arguments]
        self.places = tuple(
            place for place, one in enumerate(schema.arguments) if "Tensor" in str(one.type)
        )
        self.route = _route(function, library, name, bool(self.places))
        self.is_pointwise = torch.Tag.pointwise in function.tags
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self.is_product = name in PRODUCTS
        secret = _CHANGED_IN_SECRET
        if name.endswith(("backward", "_no_training", "_no_update", "_functional")):
            secret -= _STATISTICS
        # A schema that was inferred from a C++ function says nothing of what it changes.
        is_vague = self.route is Route.CUSTOM and (not schema.returns or "_0" in self.names)
        self.written = frozenset(
            key
            for place, one in enumerate(schema.arguments)
            if (one.alias_info and one.alias_info.is_write) or one.name in secret or is_vague
            for key in (place, one.name)
        )
        self.statistics = frozenset(
            place for place in self.places if self.names[place] in _STATISTICS & secret
        )
        is_attention = name.startswith(ATTENTION) and not name.endswith("backward")
        self.can_replay = (
            library == "aten"
            and (self.is_pointwise or name in _REPEATABLE or is_attention)
            and self.written - self.statistics - _STATISTICS <= {0, "self"}
        )
        # One that a refusal leaves with nothing to undo.
        self.is_simple = self.route in (Route.KERNEL, Route.LISTS) and not (
            self.is_random or self.statistics
        )
        # One that changes nothing, and whose tensors are all positional and in no list.
        self.is_plain = bool(self.is_simple and self.places and not self.written) and not any(
            one.kwarg_only or "List" in str(one.type)
            for one in (schema.arguments[place] for place in self.places)
        )

    def argument(self, name: str, args: Any, kwargs: Any) -> Any:
        if name not in self.names:
            return None
        place = self.names.index(name)
        return args[place] if place < len(args) else kwargs.get(name)


def _route(function: Any, library: str, name: str, takes_tensors: bool) -> Route:
    if not takes_tensors:  # Autograd's efficient zeros have a size, but no memory.
        return Route.KERNEL if library == "aten" and "efficientzero" not in name else Route.NONE
    if library == "c10d":
        return Route.COLLECTIVE
    if private.has_kernel(function, private.COMPOSITE) and not any(
        private.has_kernel(function, key) for key in _BACK_ENDS
    ):
        return Route.COMPOSITE
    if library != "aten":
        return Route.NONE if library in ("prim", "profiler") else Route.CUSTOM
    if name in ("set_", "record_stream"):
        return Route.REBIND
    if name in private.OTHER_GRADIENTS or (
        name.startswith("masked_fill") and "Tensor" in function.name()
    ):
        return Route.REFORMULATED
    if name.startswith(_LIST_PREFIXES):
        return Route.LISTS
    reshapes = torch.Tag.inplace_view in function.tags and not name.startswith("resize")
    return Route.VIEW if function.is_view or reshapes or name == "_unsafe_view" else Route.KERNEL


def operator_of(function: Any) -> Operator:
    return OPERATORS.get(id(function)) or OPERATORS.setdefault(id(function), Operator(function))


OPERATORS: dict[int, Operator] = {}  # By id, since a function's own hash is computed in Python.
# In a step's record, this stands for any use of memory that is no operation.
HIDDEN_USE = torch.ops.aten.record_stream.default

"""TensorFlow's private API, as far as only `fit` uses it. Tested with 2.15 and 2.22."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from unittest.mock import patch

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import op_def_library, op_def_registry
from tensorflow.python.ops import resource_variable_ops

Handler = Callable[[Any, "list[Any]"], Any]  # Of a concrete function and all its flat arguments.
ANONYMOUS = context.anonymous_name()
_MUST_COMPILE = "_XlaMustCompile"
_CALL_FLAT = concrete_function.ConcreteFunction._call_flat
_numbers = itertools.count()
_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)
_default_handlers: list[Handler] = []
_translators: list[Callable[[Sequence[Any]], list[Any]]] = []


def _call_flat(function: Any, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
    if not context.executing_eagerly():
        return _CALL_FLAT(function, tensor_inputs, captured_inputs)
    handler = _handler.get() or next(iter(_default_handlers), call_unchanged)
    if record.could_possibly_record():  # A tape outside will differentiate this call.
        handler = call_unchanged
    with intercepting(call_unchanged):
        return handler(function, [*tensor_inputs, *captured_inputs])


def call_unchanged(function: Any, arguments: list[Any]) -> Any:
    return _CALL_FLAT(function, _translated(arguments), [])


def _translated(arguments: Sequence[Any]) -> list[Any]:
    return _translators[0](arguments) if _translators else list(arguments)


def translate_arguments(translate: Callable[[Sequence[Any]], list[Any]]) -> None:
    """From now on, each function's arguments go through it just before the call."""
    concrete_function.ConcreteFunction._call_flat = _call_flat
    _translators[:] = [translate]


def intercept_all(handler: Handler) -> None:
    """It runs each `tf.function` that is called from eager code, in any thread."""
    concrete_function.ConcreteFunction._call_flat = _call_flat
    _default_handlers[:] = [handler]


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    concrete_function.ConcreteFunction._call_flat = _call_flat
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@cache
def op_def(op: str) -> Any:
    if (definition := op_def_registry.get(op)) is None:
        raise ValueError(f"TensorFlow does not describe the operation {op}.")
    return definition


def attribute(op: str, name: str, value: Any) -> Any:
    kind = next(attr.type for attr in op_def(op).attr if attr.name == name)
    return op_def_library.value_to_attr_value(value, kind, name)


def function_def(name: str) -> Any:
    return context.context().get_function_def(name)


def is_compiled(definition: Any) -> bool:
    return _MUST_COMPILE in definition.attr and bool(definition.attr[_MUST_COMPILE].b)


def has_alternatives(definition: Any) -> bool:
    """Keras 2's LSTM is such a function. The runtime may swap it for another."""
    return definition is not None and "api_implements" in definition.attr


def new_function_def(compiled: bool) -> Any:
    definition = function_pb2.FunctionDef()
    definition.signature.name = f"snugfit_step_{next(_numbers)}"
    definition.attr["_construction_context"].s = b"kEagerRuntime"
    if compiled:
        definition.attr[_MUST_COMPILE].b = definition.attr["_noinline"].b = True
    return definition


class Registered:
    """A function that the runtime knows by name for as long as this lives."""

    def __init__(self, definition: Any) -> None:
        self.name: str = definition.signature.name
        self._count, self._context = len(definition.signature.output_arg), context.context()
        self._context.add_function_def(definition)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return (
            self._context.call_function(self.name.encode(), _translated(arguments), self._count)
            or []
        )

    def __del__(self) -> None:
        if self._context._context_handle is not None:
            self._context.remove_function(self.name)


@contextmanager
def keeping_layout() -> Iterator[None]:
    """Grappler would otherwise add transposed copies and swaps that the schedule does not count."""
    eager = context.context()
    before = eager.function_call_options
    eager.function_call_options = _with_fixed_layout(before.config_proto_serialized)
    try:
        yield
    finally:
        eager.function_call_options = before


@cache
def _with_fixed_layout(serialized: bytes) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    rewriting = config.graph_options.rewrite_options
    rewriting.layout_optimizer = rewriting.OFF
    rewriting.memory_optimization = rewriting.NO_MEM_OPT
    return context.FunctionCallOptions(config_proto=config)


def optimized_hlo(name: str, arguments: list[Any], device: str) -> bytes:
    """As an HloProto, with XLA's buffer assignment."""
    get = context.context().get_compiler_ir
    platform = {"platform_name": None} if "platform_name" in get.__code__.co_varnames else {}
    stage, where = (
        "optimized_hlo_proto_serialized",
        f"/job:localhost/replica:0/task:0/device:{device}",
    )
    return bytes(
        get(
            where,
            function_name=name,
            flat_args=[],
            captured_inputs=_translated(arguments),
            stage=stage,
            **platform,
        )
    )


def variable_spec(handle: Any) -> tuple[Any, Any] | None:
    """None for a resource that is no variable, such as an iterator."""
    data = getattr(handle, "_handle_data", None)
    if not data or len(data.shape_and_type) != 1:
        return None
    spec = data.shape_and_type[0]
    return tf.TensorShape(spec.shape), tf.as_dtype(spec.dtype)


def copy_variable_spec(source: Any, target: Any) -> None:
    target._handle_data = source._handle_data


def swap_handle(variable: Any, handle: Any) -> None:
    variable._handle = handle


def around_variable_creation(create: Callable[..., None], in_a_trace: bool = False) -> Any:
    """A patch under which `create(variable, stock, **options)` makes each variable.

    While a `tf.function` is first traced they are of another class, as for a layer that is built
    on its first call.
    """
    kind, name = resource_variable_ops.ResourceVariable, "_init_from_args"
    if in_a_trace:
        kind, name = polymorphic_function.UnliftedInitializerVariable, "__init__"
    stock = getattr(kind, name)
    return patch.object(kind, name, lambda self, **options: create(self, stock, **options))


def around_slot_creation(scope: Callable[..., AbstractContextManager[None]]) -> Any:
    """Every Keras optimizer makes its slots in `scope(weight, stock_scope)` under this patch."""
    kind = distribute_lib._DefaultDistributionExtended
    stock = kind.colocate_vars_with
    return patch.object(
        kind, "colocate_vars_with", lambda self, weight: scope(weight, stock(self, weight))
    )


def making_plain_variables() -> Any:
    """While a `tf.function` is first traced, it would otherwise put off initializing them."""

    def create(put_off: Callable[..., Any], **options: Any) -> Any:
        if tf.is_symbolic_tensor(options.get("initial_value")):
            return put_off(**options)
        variable = resource_variable_ops.default_variable_creator_v2(**options)
        # A function that makes a variable is traced twice, which draws Keras 2's seeds twice.
        if tf.inside_function():
            with tf.init_scope(), tf.device("CPU:0"):
                variable._snugfit_witness = put_off(initial_value=0.0, trainable=False)
        return variable

    return tf.variable_creator_scope(create)


def after_start(act: Callable[[], object]) -> None:
    """Calls it once, when TensorFlow has set up its devices."""
    stock = context.Context.ensure_initialized

    def ensure_initialized(self: Any) -> None:
        context.Context.ensure_initialized = stock
        stock(self)
        act()

    context.Context.ensure_initialized = ensure_initialized

"""A Keras step on TensorFlow: as a graph, or compiled by XLA."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from snugfit.frameworks.keras import private, small_updates, steps
from snugfit.frameworks.keras.compiled import CompiledStep, Footprint
from snugfit.frameworks.keras.steps import Step, Verb
from snugfit.frameworks.keras.weight_files import untouched_array
from snugfit.frameworks.tensorflow import private as tf_private
from snugfit.frameworks.tensorflow.dataflow import Dataflow
from snugfit.frameworks.tensorflow.interpret import Interpreter
from snugfit.frameworks.tensorflow.unroll import Unroller
from snugfit.sizing.batch import Batching
from snugfit.sizing.target import Target

FRAMEWORK = "tensorflow"
COPIES_TO_INITIALIZE = 3  # Random numbers, then scaled, then shifted.
_UPDATES_FOLLOWED = 10


def wrap(array: Any) -> Any:
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def is_abstract(tensor: Any) -> bool:
    return not tf.executing_eagerly() or bool(tf_private.is_recording_gradients())


def gpu_pool() -> int | None:
    return tf_private.gpu_limit() if tf.config.list_logical_devices("GPU") else None


def checkpoint(function: Callable[..., list[Any]], tensors: list[Any]) -> list[Any]:
    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def forward(*inputs: Any) -> Any:
        def backward(*gradients: Any) -> Any:
            flowing = [n for n, out in enumerate(outputs) if out.dtype.is_floating]
            again, upstream = after(inputs, [tf.convert_to_tensor(gradients[n]) for n in flowing])
            with tf.GradientTape() as tape:
                tape.watch(watched := [tensor for tensor in again if tensor.dtype.is_floating])
                results = function(*again)
            found = iter(together(tape.gradient([results[n] for n in flowing], watched, upstream)))
            return [next(found) if tensor.dtype.is_floating else None for tensor in again]

        with tf_private.no_gradients():
            outputs = function(*inputs)
        return outputs, backward

    return list(forward(*tensors))


def after(tensors: Sequence[Any], earlier: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Both again, such that no compiler can use `tensors` until `earlier` are computed."""
    if tf_private.is_compiling():
        both = tf_private.optimization_barrier([*tensors, *earlier])
        return list(both[: len(tensors)]), list(both[len(tensors) :])
    with tf.control_dependencies(list(earlier)):
        return list(tf.identity_n(list(tensors))), list(earlier)


def together(gradients: list[Any]) -> list[Any]:
    """Ties them, so that no weight's gradient is delayed and keeps this segment's activations."""
    dense = [n for n, gradient in enumerate(gradients) if isinstance(gradient, tf.Tensor)]
    if not dense:
        return gradients
    tied = dict(zip(dense, after([gradients[n] for n in dense], [])[0], strict=True))
    return [tied.get(n, gradient) for n, gradient in enumerate(gradients)]


def trace(model: Any, verb: Verb, batch: Any, target: Target, any_batch: bool) -> Step:
    step = getattr(model, f"{verb}_step")
    compiled = uses_xla(model, target)
    if compiled and (target.device == "cpu" or tf.config.list_logical_devices("GPU")):
        stage = CompiledStep(model, partial(_compile, verb, batch, target), steps.batch_size(batch))
        return Step(stage, f"Keras on TensorFlow, compiled by XLA for the {target.device.upper()}")

    def attempt(batch: Any, batching: Batching) -> Step:
        with _without_small_updates(model), tf_private.without_stack_traces():
            function = _function(model, step).get_concrete_function(_tensor_specs(batch))
        return _interpret(model, function, batch, batching, target)

    traced = steps.at_prime_batch(model, batch, attempt, any_batch)
    if compiled:
        traced.method = "Keras on TensorFlow, from the graph that XLA would compile"
        traced.is_rough = True
    elif model.run_eagerly:
        traced.unknowns.append("eager execution, which holds tensors for longer than a graph")
    return traced


def build_by_tracing(model: Any, verb: Verb, batch: Any) -> Any:
    """Makes the variables of a step that the user wrote, and gives what the step returns.

    Such a model may have several optimizers, and no `call`.
    """
    step = _function(model, getattr(model, f"{verb}_step"))
    with private.initializing_within(tf.init_scope):
        return step.get_concrete_function(_tensor_specs(batch)).structured_outputs


def uses_xla(model: Any, target: Target) -> bool:
    """What Keras would choose on the target, which may not be this machine."""
    if private.jit_compile_as_given(model) != "auto" or model.run_eagerly:
        return bool(model.jit_compile)
    layers = steps.layers_of(model)
    supported = all(layer.supports_jit and not _takes_cudnn(layer) for layer in layers)
    return target.device == "gpu" and supported and private.strategy_of(model) is None


def _takes_cudnn(layer: Any) -> bool:
    if not isinstance(layer, keras.layers.LSTM | keras.layers.GRU) or not layer.use_cudnn:
        return False
    return layer.cell.activation is keras.activations.tanh and not layer.unroll


def _function(model: Any, step: Callable[[Any], Any], **options: Any) -> Any:
    strategy = private.strategy_of(model)
    run = (lambda data: strategy.run(step, args=(data,))) if strategy else lambda data: step(data)
    return tf.function(run, autograph=False, **options)


def _placeholders(batch: Any) -> Any:
    """For what wants real arguments, but never reads them."""

    def tensor(spec: steps.Spec) -> Any:
        if spec.dtype in ("string", "bool"):
            return tf.zeros(spec.shape, spec.dtype)
        return wrap(untouched_array(spec.shape, spec.dtype))

    return steps.map_specs(tensor, batch)


def _tensor_specs(batch: Any) -> Any:
    return steps.map_specs(lambda spec: tf.TensorSpec(spec.shape, spec.dtype), batch)


def _is_deep(model: Any) -> bool:
    """Then no one tensor's place in the order matters much, and tracing is slow."""
    return len(model.trainable_variables) > small_updates.MANY_WEIGHTS


def _without_small_updates(model: Any) -> AbstractContextManager[None]:
    optimizer = private.updating_optimizer(model)
    if optimizer is None or not _is_deep(model):
        return nullcontext()
    sizes = sorted(math.prod(weight.shape) for weight in model.trainable_variables)
    return small_updates.simplified(optimizer, min(sizes[-_UPDATES_FOLLOWED], sizes[-1] - 1))


def _interpret(model: Any, function: Any, batch: Any, batching: Batching, target: Target) -> Step:
    graph = function.graph
    keys = private.variable_keys(model)
    variables = {id(variable.handle): variable for variable in graph.variables}
    arguments: list[tuple[tuple[int, ...], Any, Hashable]] = [
        (tuple(out.shape) if out.shape.rank else (), out.dtype, None) for out in graph.inputs
    ]
    for place, outside in enumerate(
        function.captured_inputs, len(arguments) - len(function.captured_inputs)
    ):
        if (variable := variables.get(id(outside))) is not None:
            key = keys.get(id(outside), ("elsewhere", id(outside)))
            arguments[place] = (tuple(variable.shape), variable.dtype, key)
    optimizer = private.updating_optimizer(model)
    strategy = private.strategy_of(model)
    interpreter = Interpreter(
        arguments,
        {operation.name: operation for operation in graph.get_operations()},
        _layers_by_scope(model, graph),
        optimizer.name if optimizer else None,
        batching,
        target.device == "gpu",
        strategy.extended.worker_devices[1:] if strategy and target.device == "gpu" else (),
    )
    optimized = tf_private.optimized_graph(function, _placeholders(batch), _is_deep(model))
    unroller = Unroller(optimized, interpreter)
    unroller.run()
    flow = Dataflow(
        interpreter.operations,
        interpreter.value_count,
        interpreter.given,
        unroller.edges_as_made(),
        in_order_of_readiness=target.device == "gpu",
    )
    unknowns = list(interpreter.unknowns)
    if target.device == "gpu":
        cudnn = [layer.name for layer in steps.layers_of(model) if _takes_cudnn(layer)]
        unknowns += [f"cuDNN's own buffers in {name}" for name in cudnn]
    return Step(flow, "Keras on TensorFlow, as a graph", unknowns)


def _layers_by_scope(model: Any, graph: Any) -> dict[str, str]:
    names = {layer.name for layer in steps.layers_of(model)[1:] if not layer.name.endswith("_cell")}
    scopes = {scope for node in graph.get_operations() for scope in node.name.split("/")[:-1]}
    if model.name in scopes or f"{model.name}_1" not in scopes:
        return {name: name for name in names}
    # Some versions of Keras open each scope twice, so that TensorFlow adds a number to it.
    return {f"{name}_{number}": name for name in names for number in range(1, 10)}


def _compile(verb: Verb, batch: Any, target: Target, model: Any, size: int) -> Footprint:
    step, batch = getattr(model, f"{verb}_step"), steps.resized(batch, size)
    function = tf.function(lambda data: step(data), autograph=False, jit_compile=True)
    compiler_ir = function.experimental_get_compiler_ir(_placeholders(batch))
    inputs = sum(spec.size for spec in steps.specs(batch))
    device = f"/device:{target.device.upper()}:0"
    compiled = compiler_ir(stage="optimized_hlo_proto_serialized", device_name=device)
    assignment = tf_private.buffer_assignment(compiled)
    fresh = [
        allocation
        for allocation in assignment.buffer_allocations
        if not (
            allocation.is_entry_computation_parameter
            or allocation.is_constant
            or allocation.is_thread_local
        )
    ]
    outputs = sum(allocation.size for allocation in fresh if allocation.maybe_live_out)
    return Footprint(inputs, sum(allocation.size for allocation in fresh) - outputs, outputs)

"""Proving from a model's structure that its batch may be split into micro-batches.

The model and its loss are called on symbolic tensors whose first axis, the batch, is the only one
of unknown size. Every operation on the way must be one that is known to treat each sample on its
own. No values are looked at, so the answer holds for every batch.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import keras

from snugfit.frameworks.keras import steps
from snugfit.frameworks.keras.fitting import private, sample_rules
from snugfit.frameworks.keras.fitting.backends import backend
from snugfit.frameworks.keras.fitting.sample_rules import MixesSamples
from snugfit.records.errors import SnugfitError

_MEANS = ("sum_over_batch_size", "mean")
_sample_tables: weakref.WeakSet[Any] = weakref.WeakSet()


class NotSplittable(SnugfitError):
    """Keras may raise it again with a longer message, so it takes a whole one."""


def not_splittable(reason: str) -> NotSplittable:
    return NotSplittable(f"The model can't be called on micro-batches: {reason}.")


def require_independent(model: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns the symbolic outputs of `call`, or raises NotSplittable."""
    args, kwargs = _symbolic((args, kwargs))
    if any(layer.activity_regularizer for layer in steps.layers_of(model)):
        raise not_splittable("a layer has an activity regularizer")
    outputs = _run_checked(lambda: call(*args, **kwargs))
    if not all(isinstance(output, keras.KerasTensor) for output in steps.specs(outputs)):
        raise not_splittable("an output does not come from the samples")
    return outputs


def loss_is_a_mean(model: Any, batch: Any, has_batch_statistics: bool = False) -> bool:
    """Whether the stock step's loss is a mean over samples, so that micro-batches' losses add up.

    Raises NotSplittable if the model itself mixes samples, unless `has_batch_statistics` says that
    the user accepts that.
    """
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    y, sample_weight = _symbolic((x, y, sample_weight))[1:]
    if has_batch_statistics:
        with private.without_graph_nodes():
            y_pred = private.call_for_training(model, _symbolic(x))
    else:
        y_pred = require_independent(model, partial(private.call_for_training, model), x)
    losses = private.compiled_losses(model)
    if not losses or not all(map(_takes_a_mean, losses)) or not has_one_denominator(model, y_pred):
        return False
    try:
        with patch.object(keras.Loss, "__call__", _check_loss), _without_loss_metrics(model):
            _run_checked(lambda: private.call_compiled_loss(model, y, y_pred, sample_weight))
    except NotSplittable:
        return False
    return True


def sample_tables(model: Any) -> list[Any]:
    """The Embedding layers that a check has seen look up the samples, with sparse gradients."""
    layers = steps.layers_of(model) if backend().HAS_SPARSE_GRADIENTS else ()
    return [layer for layer in layers if layer in _sample_tables and layer.trainable_weights]


def _symbolic(nest: Any) -> Any:
    def is_array(leaf: Any) -> bool:
        return hasattr(leaf, "shape") and hasattr(leaf, "dtype")

    def symbolic(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        dtype = keras.backend.standardize_dtype(leaf.dtype)
        tensor = keras.KerasTensor((None, *leaf.shape[1:]), dtype)
        if (mask := private.get_keras_mask(leaf)) is not None:
            private.set_keras_mask(tensor, symbolic(mask))
        return tensor

    lengths = {tuple(leaf.shape[:1]) for leaf in keras.tree.flatten(nest) if is_array(leaf)}
    if len(lengths) != 1 or () in lengths:
        raise not_splittable("its arrays differ in length")
    return keras.tree.map_structure(symbolic, nest)


def _run_checked(function: Callable[[], Any]) -> Any:
    """What does not depend on the samples runs on the backend, where it must change nothing."""
    results = []

    def run() -> None:
        with private.calling_symbolically(_check_call), private.inner_scope([], []) as scope:
            before = dict(scope.state_mapping)
            results.append(function())
        if scope.losses:
            raise MixesSamples("a layer adds a loss of its own")
        if any(value is not before.get(key) for key, value in scope.state_mapping.items()):
            raise MixesSamples("a layer draws random numbers or changes a variable")

    try:
        is_repeatable = backend().is_repeatable(run, _sample_tables)
    except MixesSamples as error:
        raise not_splittable(str(error)) from None
    except Exception as error:  # Code that needs real tensors can't be followed.
        raise not_splittable("a layer uses more than Keras's own operations") from error
    if not is_repeatable:
        raise not_splittable("a layer draws random numbers, changes a variable or gathers from one")
    return results[0]


def _check_call(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """A known operation is checked by its rule. Any other layer is judged by what it calls."""
    if isinstance(operation, keras.layers.TimeDistributed):
        sequence = args[0]
        one_step = keras.KerasTensor((None, *sequence.shape[2:]), sequence.dtype)
        operation.layer(one_step, training=kwargs.get("training"))
    elif isinstance(operation, keras.Layer) and not sample_rules.is_known(operation):
        return operation.call(*args, **kwargs)
    else:
        sample_rules.check(operation, args, kwargs)
        if isinstance(operation, keras.layers.Embedding):
            _sample_tables.add(operation)
    with private.calling_symbolically(_output_spec):
        outputs = _output_spec(operation, *args, **kwargs)
    sample_rules.check_outputs(operation, args, outputs)
    return outputs


def _output_spec(operation: Any, *args: Any, **kwargs: Any) -> Any:
    return operation.compute_output_spec(*args, **kwargs)


def _takes_a_mean(loss: Any) -> bool:
    return type(loss).__call__ is keras.Loss.__call__ and loss.reduction in _MEANS


def has_one_denominator(model: Any, y_pred: Any) -> bool:
    """Under a mask the mean is over what the mask keeps, so the loss can have no other term."""
    outputs = steps.specs(y_pred)
    masks = [mask for output in outputs if (mask := private.get_keras_mask(output)) is not None]
    return not masks or (
        len(outputs) == 1
        and tuple(masks[0].shape) == tuple(outputs[0].shape[:-1])
        and not any(weight.regularizer for weight in model.trainable_weights)
    )


def _check_loss(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    mask = private.get_keras_mask(y_pred)
    values = loss.call(*(keras.ops.cast(tensor, loss.dtype) for tensor in (y_true, y_pred)))
    if not isinstance(values, keras.KerasTensor) or private.get_keras_mask(values) is not None:
        raise MixesSamples("the loss leaves some samples out")
    if mask is not None and mask.shape != values.shape:
        raise MixesSamples("the mask is not of the loss's shape")
    if sample_weight is not None and not _lines_up(sample_weight.shape, values.shape):
        raise MixesSamples("the sample weights are not of the loss's shape")
    return keras.ops.zeros(())


def _lines_up(weights: tuple[int, ...], values: tuple[int, ...]) -> bool:
    """Otherwise broadcasting would set the weights' batch axis against another one."""
    is_squeezed = abs(len(weights) - len(values)) == 1 and max(weights, values, key=len)[-1] == 1
    return (len(weights) == len(values) or is_squeezed) and math.prod(weights[1:]) <= math.prod(
        values[1:]
    )


@contextmanager
def _without_loss_metrics(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for metric in private.loss_metrics(model):
            stack.enter_context(patch.dict(vars(metric), update_state=lambda *_, **__: None))
        yield

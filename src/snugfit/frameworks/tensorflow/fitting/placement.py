"""Where each variable is made: on the device, on the host, or nowhere until it is needed."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

import tensorflow as tf

from snugfit.frameworks.fitting.budget import Budget, free_ram
from snugfit.frameworks.tensorflow.fitting import private
from snugfit.frameworks.tensorflow.fitting.variables import (
    HOST,
    WORTH_MOVING,
    bytes_in_use,
    collect_garbage,
    empty,
    idle,
    is_away,
    move_to_host,
    outside_the_pool,
    size_of,
    tracked,
    trained,
)
from snugfit.records.sizes import GIB, MIB

WALL_BYTES = 2 * MIB  # Too large for the gaps between small tensors.
_LARGE_SHARE = 0.05  # Of the limit.
_MOST_OF_FREE_RAM = 0.9
_KEPT_FREE_SHARE, _MOST_KEPT_FREE = 0.25, GIB  # For a step's own tensors, when slots are made.
_GENERATORS = ("stateless_uniform", "stateless_normal", "stateless_truncated_normal")


def take_pool_whole(budget: Budget) -> None:
    """A growing pool's regions never merge. One large request makes the rest a single one.

    A region is the next power of two above the request, or all that is left under the limit.
    """
    device, limit = budget.target.device, budget.limit
    in_use = None if budget.is_pool_taken or not budget.is_the_whole_pool else bytes_in_use(device)
    budget.is_pool_taken = True
    if in_use is not None and in_use < limit / 10:
        with tf.init_scope(), tf.device(device.upper()):
            _uninitialized((1 << ((int(limit * 0.97) - 4 * in_use).bit_length() - 1)) + 1024)


def set_gap_aside(budget: Budget, size: int) -> Any:
    """Returns a tensor that keeps a gap of this size apart from the pool's largest free chunk.

    XLA's one large buffer may be handed that whole chunk, which would leave small tensors nothing.
    """
    with tf.init_scope(), tf.device(budget.target.device.upper()):
        gap, wall = _uninitialized(size), _uninitialized(WALL_BYTES)
    del gap
    return wall


class Placement:
    """Watches variables being made, so that none of them overfills the pool before training."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._is_active = False
        self._slots_of: Any = None  # The weight whose slot is being made.
        self._zeros_to_come: Any = False
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._expected: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._is_active:
                stack.enter_context(patch.object(self, "_is_active", True))
                stack.enter_context(private.around_variable_creation(self._create))
                stack.enter_context(private.around_variable_creation(self._create_in_trace, True))
                stack.enter_context(private.around_slot_creation(self._slot_scope))
            yield

    def _free_bytes(self) -> int:
        in_use = bytes_in_use(self.budget.target.device)
        if in_use is None:
            in_use = sum(size_of(v) for v in self._made.values() if not is_away(v.handle))
        for key, variable in list(self._expected.items()):
            if variable.is_initialized():
                del self._expected[key]
        return self.budget.limit - in_use - sum(map(size_of, self._expected.values()))

    def _create_in_trace(self, variable: Any, stock: Callable[..., None], **options: Any) -> None:
        """Its value may come only after the trace. Slots that are made first must leave space."""
        size, is_put_off = (
            _size(options.get("shape"), options.get("dtype")),
            not tf.executing_eagerly(),
        )
        with tf.init_scope():
            if is_watched := tf.executing_eagerly() and size >= WORTH_MOVING:
                self._make_space(max(size, trained.needed))
        with self._sparing_the_pool(0 if is_put_off else size, options.get("name"), False):
            stock(variable, **options)
        if is_watched:
            self._expected[id(variable)] = variable

    def _make_space(self, size: int) -> None:
        """Earlier models that the script still refers to, as through a `History`, step aside."""
        if not trained.budget or bytes_in_use(self.budget.target.device) is None:
            return
        if self._free_bytes() < size and (idle(()) or not trained.is_collected):
            collect_garbage()
        if self._free_bytes() < size and (earlier := idle(())):
            for variable in earlier:
                move_to_host(variable, stays=False)
            self.budget.say_once("Earlier models are offloaded to host memory until they are used.")

    def _create(self, variable: Any, stock: Callable[..., None], **options: Any) -> None:
        weight, make = self._slots_of, options.get("initial_value")
        shape: Any = options.get("shape")
        if shape is None and weight is not None:
            shape = getattr(make, "shape", weight.shape)
        dtype = options.get("dtype") or getattr(weight, "dtype", None)
        if make is self._zeros_to_come:
            make = options["initial_value"] = partial(tf.zeros, shape, dtype)
        with tf.init_scope():
            is_eager = tf.executing_eagerly()
        if not (is_eager and callable(make) and (size := _size(shape, dtype))):
            return stock(variable, **options)
        with tf.init_scope(), patch.multiple(self, _slots_of=None, _zeros_to_come=False):
            place = self._place(size, weight is not None, bool(options.get("trainable")))
            if place == "device":
                with self._sparing_the_pool(size, options.get("name"), weight is not None):
                    stock(variable, **options)
            elif place == "host":
                if not self.budget.keeps_state:  # Memory that is never written takes no RAM.
                    options["initial_value"] = partial(tf.raw_ops.Empty, shape=shape, dtype=dtype)
                with tf.device(HOST):
                    stock(variable, **options)
            else:
                with tf.device(HOST):
                    stock(variable, **{**options, "initial_value": outside_the_pool(shape, dtype)})
                    empty(variable)  # So that no use of it can give a wrong answer.
        if place != "device":
            record = tracked(variable)
            record.is_away, record.stays = True, place == "host"
            record.make = None if record.stays else make
        if size >= WORTH_MOVING:
            self._made[id(variable)] = variable
        return None

    def _place(
        self, size: int, is_slot: bool, is_trainable: bool
    ) -> Literal["device", "host", "nowhere"]:
        """A slot that would leave a step no space goes to the host, if the device is a GPU.

        What fits nowhere is left as a placeholder, so that the plan can say what it would take.
        """
        limit = self.budget.limit
        has_card = self.budget.target.device == "gpu" and bool(
            tf.config.list_logical_devices("GPU")
        )
        kept_free = (
            min(int(_KEPT_FREE_SHARE * limit), _MOST_KEPT_FREE) if is_slot and has_card else 0
        )
        self._make_space(max(size + kept_free, trained.needed if is_trainable else 0))
        if size > _LARGE_SHARE * limit:
            take_pool_whole(self.budget)
        if (
            size < (WORTH_MOVING if is_slot else _LARGE_SHARE * limit)
            or size + kept_free <= self._free_bytes()
        ):
            return "device"
        has_ram = not self.budget.keeps_state or size < _MOST_OF_FREE_RAM * free_ram()
        if is_slot and has_card and not has_ram:
            self.budget.say_once("There is not enough free RAM to offload the optimizer's state.")
        return "host" if is_slot and has_card and has_ram else "nowhere"

    def _sparing_the_pool(self, size: int, name: str | None, is_slot: bool) -> Any:
        if size <= _LARGE_SHARE * self.budget.limit:
            return nullcontext()
        return (
            self._leaving_the_remainder(size) if is_slot else self._generating_in_place(size, name)
        )

    @contextmanager
    def _generating_in_place(self, size: int, name: str | None) -> Iterator[None]:
        """In a graph, random numbers are scaled and shifted in place. Eagerly they are copied."""

        def in_a_graph(generate: Callable[..., Any]) -> Callable[..., Any]:
            def run(shape: Any, seed: Any, *args: Any, **kwargs: Any) -> Any:
                note = f"{name or 'a weight'} was made with no copies"
                self.budget.notes.append((2 * size, note))
                # With a constant seed, the optimizer would work it all out in host memory first.
                function = tf.function(
                    lambda seed: generate(shape, seed, *args, **kwargs), autograph=False
                )
                seed = tf.convert_to_tensor(seed)
                with private.intercepting(private.call_unchanged):
                    return function.get_concrete_function(seed)(seed)

            return run

        with ExitStack() as stack:
            for module in {tf.random, tf.compat.v2.random}:
                for key in _GENERATORS:
                    stack.enter_context(patch.object(module, key, in_a_graph(getattr(module, key))))
            yield

    @contextmanager
    def _slot_scope(self, weight: Any, beside_weight: Any) -> Iterator[None]:
        """Keras 2 makes a slot's zeros before its variable, so they are put off until then."""
        stock = tf.compat.v2.zeros

        def zeros(shape: Any, dtype: Any = tf.float32, **options: Any) -> Any:
            if self._slots_of is None or not tf.executing_eagerly() or not math.prod(shape):
                return stock(shape, dtype, **options)
            self._zeros_to_come = outside_the_pool(shape, dtype)
            return self._zeros_to_come

        with (
            beside_weight,
            private.making_plain_variables(),
            patch.multiple(self, _slots_of=weight, _zeros_to_come=False),
            patch.object(tf.compat.v2, "zeros", zeros),
        ):
            yield

    @contextmanager
    def _leaving_the_remainder(self, size: int) -> Iterator[None]:
        """The pool hands over a whole free chunk rather than leave a remainder under the request.

        So the last large slot would swallow the space that a step needs. Holding that much while
        the slot is made keeps it free.
        """
        device, remainder = self.budget.target.device, None
        if self.budget.is_the_whole_pool and (before := bytes_in_use(device)) is not None:
            trial = _uninitialized(size)
            swallowed = (bytes_in_use(device) or 0) - before - size
            del trial
            remainder = _uninitialized(swallowed - 1024) if swallowed > MIB else None
        yield
        del remainder


def _size(shape: Any, dtype: Any) -> int:
    """0 where it is not known."""
    return (
        int((tf.TensorShape(shape).num_elements() or 0) * tf.as_dtype(dtype).size) if dtype else 0
    )


def _uninitialized(size: int) -> Any:
    return tf.raw_ops.Empty(shape=[size // 1024, 256], dtype=tf.float32)

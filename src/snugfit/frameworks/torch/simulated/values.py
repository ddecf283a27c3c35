"""Gives tensors on the simulated card their values.

Each CUDA kernel's host code runs first, so allocations and refusals are the real ones. Then, if
the tensors are small, the same operation runs on the CPU, on the same memory. Otherwise its
outputs stay as the allocator hands them out, which on the simulated card is zeros.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from snugfit.frameworks.torch.simulated import cpu_kernels, harmless, private
from snugfit.frameworks.torch.simulated.small import (
    SMALL_FLOATS,
    SMALL_INTEGERS,
    are_costly,
    are_small,
    tensors,
)
from snugfit.simulator import library

# These turn floats into masks or indices, so their inputs count as integers do.
_DECIDING = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "argmax", "argmin", "topk"}
# Their host code reads back how many results the kernel found.
_COUNTING = ("nonzero", "_unique", "unique_", "nms")
# These compute nothing, or do it all by calling other operations.
_NOT_KERNELS = (
    *("empty", "resize", "set_", "record_stream", "is_", "_local_scalar", "_efficientzero"),
    *("_fused_sdp_choice", "_use_", "_cudnn_init", "_cudnn_rnn_flatten", "_resize", "_assert"),
    *("_sparse", "_to_sparse", "_nested"),
)

_INDEX_BYTES, _VALUE_BYTES = 8, 8  # For each element that they find: a float32 and its gradient.

uncounted: set[int] = set()  # The most bytes that each of those on a large tensor could have given.

# Past this many skipped kernels, the model's activations and gradients mean nothing.
_SKIPPED_IN_A_LARGE_MODEL = 500

_has_real_values = library.settings().real_values
_card = library.functions()


class _Thread(threading.local):
    depth = 0  # Of kernels that call others.
    is_frozen = False  # A kernel that updates its inputs is under way, so nothing else may.


class _Counts:
    skipped = 0  # Kernels that had a large tensor.
    common_on_integers = 0  # Calls of the common kernels that had a tensor of integers or a mask.


_thread, counts = _Thread(), _Counts()


def install(namespace: str) -> None:
    for operation in private.cuda_operations(namespace):
        is_kernel = not (operation.is_view or private.name_of(operation).startswith(_NOT_KERNELS))
        if is_kernel and (_has_real_values or cpu_kernels.exists(operation)):
            private.wrap(operation, "CUDA", partial(_Kernel, operation))


class _Kernel:
    def __init__(self, operation: private.Operation, original: private.Kernel) -> None:
        self.operation, self.original = operation, original
        self.name = name = private.name_of(operation)
        self.is_counting = name.startswith(_COUNTING) and "static" not in name
        self.is_mutating = private.is_mutating(operation)
        self.is_common = name in private.COMMON
        self.makes_results = private.makes_results(operation)
        self.takes_lists = name.startswith(("_foreach", "_fused_ad", "_fused_sgd", "_amp_foreach"))
        self.float_limit = SMALL_INTEGERS if name in _DECIDING or self.is_counting else SMALL_FLOATS
        self.correct = None if _has_real_values else harmless.CORRECTIONS.get(name)

    def __call__(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_small = self._are_small(args)
        if self.is_common and not all(one.is_floating_point() for one in tensors(args)):
            counts.common_on_integers += 1
        if self.name == "equal":
            return self._compare(keys, args, is_small)
        if is_small and self.is_counting:
            return self._count_and_compute(keys, args, kwargs)
        if self.is_counting:
            uncounted.add(args[0].numel() * (_INDEX_BYTES * args[0].dim() + _VALUE_BYTES))
        if is_small and not _thread.is_frozen:
            seed = cpu_kernels.seed_for(self.operation, args, kwargs)
            result = self._allocate(keys, args, kwargs)
            if is_small := self._are_small((result, *kwargs.values())):
                self._compute(result, args, kwargs, seed)
        else:
            result = self.original(keys, args, kwargs)
        if self.correct and not _thread.is_frozen:
            with private.on_the_cpu_alone():
                self.correct(result, args, is_small)
        return result

    def _are_small(self, values: Any) -> bool:
        if _has_real_values:
            return True
        if self.takes_lists:  # An optimizer's many tensors count as one.
            return sum(tensor.numel() for tensor in tensors(values[:1])) <= SMALL_FLOATS
        if not are_small(values, self.float_limit):
            counts.skipped += 1
            return False
        if counts.skipped < _SKIPPED_IN_A_LARGE_MODEL or self.float_limit > SMALL_FLOATS:
            return True
        return not are_costly(values, self._zeroes(values) or private.is_computing_gradients())

    def _zeroes(self, values: Any) -> bool:
        """As for an optimizer's state, whose pages would then take RAM."""
        return self.name == "zero_" or (
            self.name == "fill_" and isinstance(values[-1], (int, float)) and not values[-1]
        )

    def _allocate(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the kernel's host code, and keeps it from spoiling what the CPU will update."""
        _thread.depth += 1
        if self.is_mutating:
            _thread.is_frozen = True
            _card.snugfit_freeze(True)
        try:
            return self.original(keys, args, kwargs)
        finally:
            _thread.depth -= 1
            if self.is_mutating:
                _thread.is_frozen = False
                _card.snugfit_freeze(False)

    def _compute(self, result: Any, args: Any, kwargs: dict[str, Any], seed: int | None) -> None:
        # A skipped kernel's zeros can be out of range, and so can a kernel's own temporaries.
        is_strict = _has_real_values and not _thread.depth
        with private.on_the_cpu_alone():
            try:
                values = cpu_kernels.run(self.operation, args, kwargs, seed)
                if self.makes_results:
                    cpu_kernels.store(result, values)
            except (RuntimeError, IndexError, ValueError, TypeError):
                if is_strict and not cpu_kernels.exists(self.operation):
                    library.refuse(f"real values for {self.operation}")
                if is_strict:
                    raise

    def _compare(self, keys: Any, args: Any, is_small: bool) -> bool:
        """Its result is no tensor. Large tensors hold only zeros, so they are equal."""
        self.original(keys, args, {})
        if not is_small:
            return bool(args[0].shape == args[1].shape)
        with private.on_the_cpu_alone():
            return bool(cpu_kernels.run(self.operation, args, {}, None))

    def _count_and_compute(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The CPU goes first, so that the kernel's host code can be told the count."""
        with private.on_the_cpu_alone():
            values = cpu_kernels.run(self.operation.overloadpacket.default, args, {}, None)
        found = next(tensors([values]))
        along = args[1] if "_dim" in self.name else 0
        if self.name == "unique_consecutive" and len(args) == 4:
            along = args[3] or 0
        was_frozen, _thread.is_frozen = _thread.is_frozen, True
        _card.snugfit_answer_counts(found.shape[along] if found.dim() else 1)
        try:
            result = self.original(keys, args, kwargs)
        finally:
            _thread.is_frozen = was_frozen
            _card.snugfit_answer_counts(-1)
        with private.on_the_cpu_alone():
            if (first := next(tensors([result]))).shape != found.shape:
                first.resize_(found.shape)  # The host code counted in some other way.
            cpu_kernels.store(result, values)
        return result

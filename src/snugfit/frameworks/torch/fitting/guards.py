"""Guards the ways to a tensor's memory that go round the dispatcher."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import calls, messages, private
from snugfit.frameworks.torch.fitting.buffers import OFFLOADED, tensors_in
from snugfit.frameworks.torch.fitting.executor import GRAPH
from snugfit.frameworks.torch.fitting.fitter import Fitter
from snugfit.frameworks.torch.fitting.hidden import module_of
from snugfit.frameworks.torch.fitting.patches import Patches
from snugfit.records.errors import DoesNotFit

Function = Callable[..., Any]
_OWN_CALLERS = ("snugfit.", private.SANITIZER_MODULE)


class Guards:
    def __init__(self, patches: Patches, current: Callable[[], Fitter | None]) -> None:
        self._patches, self._current = patches, current
        tensor, storage = torch.Tensor, torch.UntypedStorage
        patches.set(storage, "snugfit_buffer", None)
        by_address = ("data_ptr", "const_data_ptr")
        as_number = ("__float__", "__int__", "__index__", "__bool__", "__complex__")
        guards: list[tuple[Any, Iterable[str], Function]] = [
            (tensor, by_address, self._address),
            (storage, by_address, self._address),
            (storage, () if private.swap_storages else ("nbytes", "__len__"), _size),
            (tensor, ("__repr__", "tolist"), self._read),
            (torch.jit.RecursiveScriptModule, ("save", "save_to_buffer"), self._read),
            (tensor, as_number, self._read_number),
            (storage, private.STORAGE_ACCESS, self._write),
            (tensor, ("__dlpack__", "numpy"), self._share),
            (storage, ("__getitem__", *private.STORAGE_SHARING), self._share),
            (torch, ["to_dlpack"], self._share),
            (torch.utils.dlpack, ["to_dlpack"], self._share),
            (storage, ("to", "cuda", "clone"), self._allocate),
            (torch.cuda.CUDAGraph, ["capture_begin"], self._begin_capture),
            (torch.cuda.CUDAGraph, ["capture_end"], self._end_capture),
            (private.BINDINGS, private.BETWEEN_CARDS, self._call_extension),
            (ExtensionFileLoader, ["exec_module"], self._load_extension),
        ]
        for owner, names, guard in guards:
            for name in names:
                patches.wrap(owner, name, guard)
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and isinstance(module.__loader__, ExtensionFileLoader):
                self._guard_extension(module)

    def _fitter(self) -> Fitter | None:
        """None inside an operation, whose operands are in place, and in our own work."""
        return self._current() if private.is_watching() else None

    def _address(self, original: Function, holder: Any) -> Any:
        fitter = self._fitter()
        if fitter is None:
            return original(holder)
        frame = sys._getframe(2)
        while frame.f_back and module_of(frame) in private.PASSES_ADDRESSES:
            frame = frame.f_back
        caller = module_of(frame)
        is_interface = frame.f_code.co_name == "__cuda_array_interface__"
        with fitter.working():
            buffer = fitter.buffer_of(storage := calls.storage_of(holder))
            if buffer is None or not buffer.size or caller.startswith(_OWN_CALLERS):
                return original(holder)
            if caller.startswith(private.COMPARES_ADDRESSES) and not is_interface:
                if fitter.memory.transfers:
                    offset = 0 if holder is storage else holder.storage_offset() * holder.itemsize
                    return fitter.memory.identity(buffer) + offset
                fitter.executor.restore(buffer)  # In RAM, these go on to read it where it is.
                buffer.recipe = ()
            elif fitter.executor.is_capturing:
                buffer.kept_by = GRAPH
            elif caller.startswith(private.LAUNCHES_KERNELS) or _is_in_a_call(fitter):
                fitter.hidden.add(fitter.hidden.launch(), buffer)
            else:
                fitter.executor.keep(storage, f"{caller}, which took data_ptr()")
            return original(holder)

    def _read(self, original: Function, holder: Any, *args: Any, **kwargs: Any) -> Any:
        """A scripted module is saved by C++ code, which reads all of its tensors."""
        fitter = self._fitter()
        if fitter is None:
            return original(holder, *args, **kwargs)
        is_module = isinstance(holder, torch.nn.Module)
        with fitter.using(holder.state_dict().values() if is_module else [holder], False):
            return original(holder, *args, **kwargs)

    def _read_number(self, original: Function, tensor: Any) -> Any:
        """`torch.tensor` reads each tensor in a list this way, with every dispatch mode off."""
        buffer = getattr(calls.storage_of(tensor), "snugfit_buffer", None)
        if buffer and buffer.away and (fitter := self._fitter()):
            with fitter.working():
                fitter.executor.restore(buffer)
        return original(tensor)

    def _write(self, original: Function, storage: Any, *args: Any, **kwargs: Any) -> Any:
        fitter = self._fitter()
        if fitter is None:
            return original(storage, *args, **kwargs)
        with fitter.using([storage]), fitter.using(args, is_written=False):
            if original.__name__ != "resize_":
                return original(storage, *args, **kwargs)
            return fitter.allocate(partial(original, storage, *args, **kwargs))

    def _share(self, original: Function, holder: Any, *args: Any, **kwargs: Any) -> Any:
        fitter, name = self._fitter(), original.__name__
        if fitter and not (name == "numpy" and fitter.memory.transfers):
            with fitter.working():
                if (storage := calls.storage_of(holder)) is not None:
                    fitter.executor.keep(storage, f"{name}(), which shares memory")
        return original(holder, *args, **kwargs)

    def _allocate(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """These make a storage with no operation, as `torch.load` and `deepcopy` do."""
        fitter, attempt = self._fitter(), partial(original, *args, **kwargs)
        return fitter.allocate(attempt) if fitter else attempt()

    def _begin_capture(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if fitter := self._fitter():
            with fitter.working():
                try:
                    fitter.executor.restore_all()
                except DoesNotFit:
                    raise DoesNotFit(messages.GRAPH) from None
            fitter.executor.is_capturing = True
        return original(*args, **kwargs)

    def _end_capture(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if fitter := self._current():
            fitter.executor.is_capturing = False
        return original(*args, **kwargs)

    def _load_extension(self, original: Function, loader: Any, module: ModuleType) -> None:
        original(loader, module)
        self._guard_extension(module)

    def _guard_extension(self, module: ModuleType) -> None:
        """A compiled extension's functions take tensors, and their addresses in C++."""
        file = getattr(module, "__file__", None)
        if file and not module.__name__.startswith(("torch.", "functorch.")):
            functions = list(_compiled_functions(module))
            if functions and private.takes_tensors(file):
                for owner, name in functions:
                    guard = self._construct if name == "__init__" else self._call_extension
                    self._patches.wrap(owner, name, guard)

    def _construct(self, original: Function, made: Any, /, *args: Any, **kwargs: Any) -> None:
        """An object may go on to use the addresses that it was made with."""
        if fitter := self._fitter():
            with fitter.working():
                fitter.executor.keep_all((args, kwargs), f"a {type(made).__name__} of C++ code")
        self._call_extension(original, made, *args, **kwargs)

    def _call_extension(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        fitter = self._fitter()
        if fitter is None:
            return original(*args, **kwargs)
        with fitter.using(tensors_in((args, kwargs))):
            return original(*args, **kwargs)


def _compiled_functions(module: ModuleType) -> Iterator[tuple[Any, str]]:
    """With those of its submodules, and the methods of its pybind11 classes."""
    for name, value in list(vars(module).items()):
        kind = type(value)
        if kind is BuiltinFunctionType:
            yield module, name
        elif kind is ModuleType and value.__name__.startswith(f"{module.__name__}."):
            yield from _compiled_functions(value)
        elif kind.__name__ == "pybind11_type":
            for method, function in vars(value).items():
                is_public = method == "__init__" or not method.startswith("_")
                if type(function).__name__ == "instancemethod" and is_public:
                    yield value, method


def _is_in_a_call(fitter: Fitter) -> bool:
    use = fitter.hidden.enclosing()
    return use is not None and not use.launcher


def _size(original: Function, storage: Any) -> Any:
    buffer = storage.snugfit_buffer
    is_away = buffer and buffer.away >= OFFLOADED and private.is_watching()
    return buffer.size if is_away else original(storage)

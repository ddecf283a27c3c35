"""Saves leave out the large tensors that a plan has no values for, and loads don't read them.

PyTorch's own code still does the rest, so what either allocates on the card is counted.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from snugfit.frameworks.torch.weights import private
from snugfit.frameworks.torch.weights.stand_ins import BLANKS, HEADER_LENGTH
from snugfit.frameworks.untouched import untouched_memory
from snugfit.frameworks.wrapping import wrap
from snugfit.startup.imports import when_imported

_LARGE_TENSOR, _LARGE_FILE = 1 << 20, 32 << 20
_PAGE, _PAGES_TO_LOOK_AT = bytes(4096), 32
_NARROW = (torch.float16, torch.bfloat16)


def install() -> None:
    wrap(*private.WRITE_RECORDS, _save)
    wrap(*private.READ_RECORDS, _read_records)
    wrap(*private.RESTORE_LOCATION, _restoring)
    wrap(torch.serialization, "load", _load)
    torch.load = torch.serialization.load
    when_imported(
        "safetensors.torch",
        lambda: wrap(sys.modules["safetensors.torch"], "save_file", _save_safetensors),
    )


def _is_blank(address: int, size: int) -> bool:
    """Going by pages from all over it, since reading them all would take seconds."""
    last = size - len(_PAGE)
    starts = (last * page // (_PAGES_TO_LOOK_AT - 1) for page in range(_PAGES_TO_LOOK_AT))
    return size > _LARGE_TENSOR and all(
        ctypes.string_at(address + start, len(_PAGE)) == _PAGE for start in starts
    )


class _Records:
    """A checkpoint's zip file, in which the blank records are empty."""

    def __init__(self, file: Any, blanks: set[str]) -> None:
        self._file, self.blanks = file, blanks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and _is_blank(data.data_ptr(), size):
            self.blanks.add(name)
            data, size = "", 0
        self._file.write_record(name, data, size)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        if name not in self.blanks or not size:
            return self._file.get_storage_from_record(name, size, kind)
        if size < _LARGE_TENSOR:
            return torch.zeros(size, dtype=torch.uint8, device="cpu")
        return torch.frombuffer(untouched_memory(size), dtype=torch.uint8)


def _save(save: Callable[..., None], saved: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    save(saved, records := _Records(file, set()), *args, **kwargs)
    if records.blanks:
        listing = json.dumps(sorted(records.blanks))
        file.write_record(BLANKS, listing, len(listing))


def _read_records(read: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    if file.has_record(BLANKS):
        file = _Records(file, set(json.loads(file.get_record(BLANKS))))
        kwargs["overall_storage"] = None  # The file's mapping lacks the blank records.
    return read(file, *args, **kwargs)


def _load(load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    """A real checkpoint is mapped, so that only what the job looks at is read."""
    path = f if isinstance(f, (str, os.PathLike)) else _whole_file(f)
    is_large = path and Path(path).is_file() and Path(path).stat().st_size > _LARGE_FILE
    if is_large and zipfile.is_zipfile(str(path)) and not str(path).endswith(".safetensors"):
        f, kwargs["mmap"] = str(path), True
    return load(f, *args, **kwargs)


def _whole_file(file: Any) -> str | None:
    """The path of a plain file that is open at its start. A compressed one is no zip file."""
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and file.seekable() and not file.tell() else None


def _restoring(choose: Callable[..., Any], map_location: Any) -> Callable[..., Any]:
    """Small tensors leave the mapping, since the job may overwrite the file and go on with them."""
    restore = choose(map_location)

    def restore_a_copy(storage: Any, location: str) -> Any:
        is_small = storage.device.type == "cpu" and storage.nbytes() <= _LARGE_TENSOR
        return restore(storage.clone() if is_small else storage, location)

    return restore_a_copy


def _save_safetensors(
    save: Callable[..., None], tensors: dict[str, Any], filename: Any, metadata: Any = None
) -> None:
    """The file has its real size, with holes. The library's own header gives the types' names."""
    plain = {n: t for n, t in tensors.items() if type(t) in (torch.Tensor, torch.nn.Parameter)}
    holes = {name for name, tensor in plain.items() if _is_weight(tensor)}
    on_card = {name: one for name, one in plain.items() if one.is_cuda and one.is_floating_point()}
    if sum(one.nbytes for one in on_card.values()) > _LARGE_FILE:  # As a large model's adapters.
        holes |= {name for name, one in on_card.items() if one.is_contiguous()}
    if not holes:
        return save(tensors, filename, metadata)
    empty = {name: torch.empty(0, dtype=one.dtype, device="cpu") for name, one in tensors.items()}
    header = json.loads(
        sys.modules["safetensors.torch"].save(empty, metadata)[HEADER_LENGTH.size :]
    )
    names, end = [name for name in header if name in tensors], 0
    for name in names:
        start, end = end, end + tensors[name].nbytes
        header[name].update(shape=list(tensors[name].shape), data_offsets=[start, end])
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % HEADER_LENGTH.size)
    draft = Path(f"{filename}.{os.urandom(8).hex()}")  # The tensors may be mapped from that file.
    with draft.open("wb") as file:
        file.write(HEADER_LENGTH.pack(len(text)) + text)
        for name in names:
            tensor = tensors[name]
            if name in holes:
                file.seek(tensor.nbytes, os.SEEK_CUR)
            else:
                on_host = tensor.cpu().contiguous()
                file.write(ctypes.string_at(on_host.data_ptr(), on_host.nbytes))
        file.truncate()
    draft.replace(filename)
    return None


def _is_weight(tensor: Any) -> bool:
    """Data may steer the job, and keeps its values. It is on the host, and seldom narrow."""
    if tensor.nbytes <= _LARGE_TENSOR or not tensor.is_contiguous() or tensor.is_meta:
        return False
    return bool(
        tensor.is_cuda or tensor.dtype in _NARROW or _is_blank(tensor.data_ptr(), tensor.nbytes)
    )

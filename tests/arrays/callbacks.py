"""The installed handler's own C functions, which ctypes calls without the GIL."""

import ctypes
from ctypes import CFUNCTYPE, c_size_t, c_void_p
from functools import partial
from types import SimpleNamespace

from numpy._core._multiarray_umath import _ARRAY_API

_GET_HANDLER = 305


class _Table(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", c_void_p),
        ("malloc", CFUNCTYPE(c_void_p, c_void_p, c_size_t)),
        ("calloc", CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)),
        ("realloc", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)),
        ("free", CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)),
    )


def callbacks():
    signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    unwrap = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    api = ctypes.cast(unwrap(_ARRAY_API, None), ctypes.POINTER(c_void_p))
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object)(api[_GET_HANDLER])()
    table = _Table.from_address(unwrap(capsule, b"mem_handler"))
    names = ("malloc", "calloc", "realloc", "free")
    functions = {name: partial(getattr(table, name), table.context) for name in names}
    return SimpleNamespace(capsule=capsule, **functions)

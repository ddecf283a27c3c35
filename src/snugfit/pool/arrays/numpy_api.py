"""The one use of NumPy's C API, which Python can't otherwise reach. Tested on 1.26, 2.4 and 2.6."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module

from snugfit.records.errors import SnugfitError

_SET_HANDLER = 304  # PyDataMem_SetHandler's place in the table, fixed for a major version.


@cache
def handler_setter() -> Callable[[object], object]:
    """A function that installs a handler's capsule in this context, and returns the last one."""
    try:
        import numpy
    except ImportError as error:
        raise SnugfitError("numpy_pool needs NumPy. Install it with: pip install numpy") from error
    version = tuple(map(int, numpy.__version__.split(".")[:2]))
    if not (1, 22) <= version < (3, 0):
        raise SnugfitError(
            f"numpy_pool can't work with NumPy {numpy.__version__}. "
            "Install one that it knows with: pip install 'numpy>=1.22,<3'"
        )
    module = import_module(f"numpy.{'_core' if version >= (2, 0) else 'core'}._multiarray_umath")
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(module._ARRAY_API, None)
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[_SET_HANDLER])

    def install(capsule: object) -> object:
        # This changes no setting. Every ufunc looks up the error state, which is slower for a
        # variable that was never set, as soon as the context holds any other.
        numpy.seterr()
        return set_handler(capsule)

    return install

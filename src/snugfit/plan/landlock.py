"""Linux's Landlock, which also binds compiled code and child processes. It needs no privilege."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_ASK_VERSION = _PATH_BENEATH = 1
_REMOVE_FOLDER, _REMOVE_FILE, _MOVE, _TRUNCATE = 1 << 4, 1 << 5, 1 << 13, 1 << 14
_NO_NEW_PRIVILEGES = 38


def forbid_destroying(outside: Iterable[Path]) -> None:
    """From now on nothing can be deleted, replaced or truncated but under these folders.

    It does nothing before Linux 6.2, or elsewhere.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION) < 3:
        return
    rights = _REMOVE_FOLDER | _REMOVE_FILE | _MOVE | _TRUNCATE
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    for folder in filter(Path.is_dir, outside):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)

"""Holds back the job's signal handlers while the fitter is at work.

Python runs a handler between any two of our statements. There, a KeyboardInterrupt could leave a
tensor half moved, and a handler that saves a checkpoint would find the offloaded tensors empty.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import signal
import time
from collections.abc import Callable
from typing import Any

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.patches import Patches

_RETRY_SECONDS = 0.001


class _Patient:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> Any:
        if private.is_watching():
            return self.handler(number, frame)
        return _thread.start_new_thread(_send_again, (_thread.get_ident(), number))


def _send_again(thread: int, number: int) -> None:
    time.sleep(_RETRY_SECONDS)
    if hasattr(signal, "pthread_kill"):  # This one also ends a wait in a system call.
        signal.pthread_kill(thread, number)
    else:
        signal.raise_signal(number)


def _patient(handler: Any) -> Any:
    return _Patient(handler) if callable(handler) else handler


def _original(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Patient) else handler


def hold_back(patches: Patches) -> None:
    put, get = _signal.signal, _signal.getsignal

    def change_all(change: Callable[[Any], Any]) -> None:
        for number in signal.valid_signals():
            if callable(handler := get(number)):
                put(number, change(handler))

    change_all(_patient)
    patches.callback(change_all, _original)
    # Beneath `signal`'s own functions, which a notebook's kernel has imported by name already.
    patches.set(_signal, "signal", lambda number, new: _original(put(number, _patient(new))))
    patches.set(_signal, "getsignal", lambda number: _original(get(number)))

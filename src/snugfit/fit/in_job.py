"""Runs at the start of each Python of the job, which may have nothing of ours installed."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import TracebackType

from snugfit.records.errors import SnugfitError
from snugfit.records.fit_request import Request, say
from snugfit.startup.imports import when_imported

SETTINGS = "SNUGFIT_FIT"
# Each of these modules has an `install(request)`.
FITTERS = {
    "torch": "snugfit.frameworks.torch.fitting.install",
    "tensorflow": "snugfit.frameworks.tensorflow.fitting.install",
    "tf_keras": "snugfit.frameworks.tensorflow.fitting.keras2",
    "keras": "snugfit.frameworks.keras.fitting.install",
    "jax": "snugfit.frameworks.jax.fitting",
}
# The job's processes tell the command what happened by leaving files with these names.
STARTED, INSTALLED, SPOKE, EXIT_CODE = "started", "installed", "spoke", "exit-code"


def start() -> None:
    settings = json.loads(os.environ[SETTINGS])
    folder = Path(settings.pop("folder"))

    def note(name: str, text: str = "") -> None:
        with suppress(OSError):  # A process may outlive the command, or run on another machine.
            (folder / name).write_text(text)

    def say_and_note(message: str) -> None:
        say(message)
        note(SPOKE)

    def install(fitter: str) -> None:
        import_module(fitter).install(request)
        note(INSTALLED)

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, SnugfitError):
            say_and_note(str(error))
            note(EXIT_CODE, str(error.exit_code))
        else:
            usual(kind, error, trace)

    request = Request(**{**settings, "allowed": tuple(settings["allowed"])}, say=say_and_note)
    usual, sys.excepthook = sys.excepthook, show
    for framework, fitter in FITTERS.items():
        when_imported(framework, partial(install, fitter))
    note(STARTED)

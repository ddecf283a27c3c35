"""`snugfit.explain`."""

import os
import sys
from pathlib import Path

from snugfit.api.shown import Explanation
from snugfit.causes.diagnose import diagnose
from snugfit.logs.read import read_file, read_text


def explain(text: str | bytes | os.PathLike[str] | BaseException) -> Explanation:
    """Says why a job ran out of memory.

    Give it the log's text or bytes, a `Path` to a log or snapshot, or the exception itself.
    """
    if isinstance(text, BaseException):
        import traceback

        if budget := sys.modules.get("snugfit.pool.arrays.budget"):
            budget.annotate(text)  # NumPy's own error does not say that a pool refused it.
        text = getattr(text, "dump", None) or "".join(traceback.format_exception(text))
    incidents = read_file(Path(text)) if isinstance(text, os.PathLike) else read_text(text)
    return Explanation(**vars(diagnose(incidents)))

"""What every terminal view shares: consoles on which a user's text stays text."""

import re
import sys

from rich.console import Console
from rich.text import Text

# Control characters, the marks that reorder text, and the halves of broken characters.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def plain(words: str, style: str = "") -> Text:
    """Text in which no markup or terminal escape acts."""
    return Text(_ACTIVE.sub("?", words), style)


def print_error(error: Exception) -> None:
    named = isinstance(error, OSError) and error.filename
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and named else error
    print(plain(f"snugfit: {message}"), file=sys.stderr)

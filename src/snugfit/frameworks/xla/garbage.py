"""Keeps dropped models alive for at least as long as a real run would.

A model is full of reference cycles, so it holds its memory until Python's next full collection.
That comes once the old objects have grown by a quarter, which differs from run to run.
"""

from __future__ import annotations

import gc
from functools import cache

_NEVER = 2**30
_OVERDUE = 0.5  # Twice Python's own share.
_CALLS_BETWEEN_COUNTS = 64  # Counting takes some milliseconds.


def stop_full_collections() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], _NEVER)


class LateCollector:
    def __init__(self) -> None:
        stop_full_collections()
        self._survivors = self._calls = 0
        self._frozen = cache(gc.get_freeze_count)  # It walks them all.

    def collect_if_overdue(self) -> None:
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_COUNTS == 0:
            young = len(gc.get_objects()) - self._survivors
            if young > _OVERDUE * (self._frozen() + self._survivors):
                gc.collect()
                self._survivors = len(gc.get_objects())

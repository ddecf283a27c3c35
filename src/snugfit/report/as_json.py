"""Any record as one line of JSON."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

from snugfit.records.heap import Heap
from snugfit.records.timeline import Timeline


def json_line(record: object, **extra: object) -> str:
    return json.dumps(_plain(record) | _plain(extra), allow_nan=False)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        # What is only for drawing stays out: a heap may have a million chunks.
        drawn = (Heap, Timeline, Heap | None, Timeline | None)
        return {
            f.name: _plain(getattr(value, f.name)) for f in fields(value) if f.type not in drawn
        }
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value

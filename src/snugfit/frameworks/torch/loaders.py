"""Makes a DataLoader give its largest batches, and cuts a library's passes over it short."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from snugfit.frameworks.loops.cutting import Cutter
from snugfit.frameworks.loops.items import elements, length_of
from snugfit.frameworks.loops.pace import Pace
from snugfit.frameworks.script import is_users, users_line
from snugfit.frameworks.torch import private

_TO_SEE_VARIETY = 16  # Samples. Where all these have one size, the rest are taken to.
_MOST_SAMPLES, _MOST_ELEMENTS = 20_000, 1 << 28  # In the search for the longest.
_DECODED, _LARGE_SAMPLE = 8, 1 << 15
_ELEMENTS_PER_COST = 20_000
_GOLDEN = 0.618  # Its multiples fill an interval the most evenly.


class Source(NamedTuple):
    """What tells one loader from another, in any run of the job."""

    batch_size: int | None
    batches: int | None
    sampler: str


class Loaders:
    def __init__(self, cutter: Cutter, before_first: Callable[[], None], hooks: ExitStack) -> None:
        self.latest: Source | None = None  # Of the batch that was loaded last.
        self.pace: Pace | None = None  # Of the loop that takes it.
        self.row_counts: set[int | None] = set()  # Of the data sets.
        self.gives_last_batch = False  # Whether a library's own pass needs it.
        self.is_loading = False
        self.cost = 0
        self.resized: dict[Source, int] = {}  # The batch size to give instead.
        self.caveats: dict[str, None] = {}
        self._most_rows: int | None = None
        self._cutter, self._before_first = cutter, before_first
        self._longest: dict[int, tuple[Any, int | None]] = {}  # By data set, which it keeps alive.
        iterate, fetch = torch.utils.data.DataLoader.__iter__, getattr(*private.FETCH_BATCH)

        def __iter__(self: Any) -> Iterator[Any]:  # `length_of` knows it by these names.
            yield from loaders._batches(self, iterate)

        loaders = self
        hooks.enter_context(patch.object(torch.utils.data.DataLoader, "__iter__", __iter__))
        hooks.enter_context(
            patch.object(*private.FETCH_BATCH, lambda *args: self._fetch(fetch, *args))
        )

    @property
    def batch_size(self) -> int | None:
        """Of the batch that was loaded last."""
        return self.resized.get(self.latest, self.latest.batch_size) if self.latest else None

    @property
    def lengths_vary(self) -> bool:
        return any(longest is not None for _, longest in self._longest.values())

    def _batches(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        self._before_first()
        # Workers would only load the batches that are skipped.
        vars(loader).update(num_workers=0, pin_memory=False, persistent_workers=False, timeout=0)
        batches = iterate(loader)
        source = Source(_batch_size(loader), length_of(loader), type(loader.sampler).__name__)
        self.row_counts.add(length_of(loader.dataset))
        pace = next((one for one in reversed(self._cutter.paces) if one.is_fetching), None)
        own = None
        if not pace and not _is_taken_by_user():
            place = users_line() or "a library"
            pace = own = Pace(self._cutter, place, source.batches, self.gives_last_batch)
        repeats = 1
        if pace:
            pace.is_over_data = True
            if source in self.resized and pace.is_users and pace.length:
                repeats = (source.batch_size or 1) // self.resized[source]
                pace.length *= repeats
        try:
            while taken := self._load(batches, source, self._rows(loader, source, pace)):
                self.pace = pace
                for _ in range(repeats - 1):
                    yield taken[0]
                yield taken.pop()
                if own and own.advance() is None:
                    return
        finally:
            if own:
                own.close()

    def _rows(self, loader: Any, source: Source, pace: Pace | None) -> int | None:
        """How many the next batch has, where that is not what the loader would give."""
        is_wanted = pace and (pace.is_users or self.gives_last_batch)
        if pace and is_wanted and pace.is_at_its_true_end and pace.length == source.batches:
            size, samples = source.batch_size or 1, length_of(loader.sampler) or 0
            if not loader.drop_last and samples % size:
                return samples % size
        return self.resized.get(source)

    def _load(self, batches: Iterator[Any], source: Source, rows: int | None) -> list[Any]:
        self.is_loading, self.latest, self._most_rows = True, source, rows
        try:
            for batch in batches:
                self.cost += elements(batch) // _ELEMENTS_PER_COST
                return [batch]
            return []
        finally:
            self.is_loading = False

    def _fetch(self, fetch: Callable[[Any, Any], Any], fetcher: Any, rows: Any) -> Any:
        # A sampler with no batch size makes batches of like lengths, which must stay as they are.
        if not (fetcher.auto_collation and self.batch_size and isinstance(rows, list) and rows):
            return fetch(fetcher, rows)
        dataset, rows = fetcher.dataset, rows[: self._most_rows]
        is_for_a_model = self._cutter.meter.work and not self._cutter.cuts_nothing
        if is_for_a_model and self.latest and self.latest.sampler == "SequentialSampler":
            rows = _scattered(rows, len(dataset))
        if fetcher.collate_fn is not torch.utils.data.default_collate or len(rows) == 1:
            # A batch is padded to its longest sample, so later batches get the longest of all.
            if id(dataset) not in self._longest and type(rows[0]) is int:
                self._longest[id(dataset)] = dataset, self._find_longest(dataset)
                if not self._cutter.meter.work:
                    # Fragmentation follows from where the first step leaves the optimizer's state.
                    return fetch(fetcher, rows)
            longest = self._longest.get(id(dataset), (None, None))[1]
            return fetch(fetcher, rows if longest is None else [longest, *rows[1:]])
        # All samples have one shape, so a few decoded images can stand for the rest.
        if is_for_a_model and len(rows) > _DECODED and elements(dataset[rows[0]]) > _LARGE_SAMPLE:
            samples = [dataset[row] for row in rows[:_DECODED]]
            return fetcher.collate_fn([samples[place % _DECODED] for place in range(len(rows))])
        return fetch(fetcher, rows)

    def _find_longest(self, dataset: Any) -> int | None:
        count = length_of(dataset) or 0
        sizes = {row: elements(dataset[row]) for row in _spread(count, _TO_SEE_VARIETY)}
        if len(set(sizes.values())) < 2:
            return None
        affordable = min(_MOST_SAMPLES, _MOST_ELEMENTS // max(sizes.values()))
        sizes.update((row, elements(dataset[row])) for row in _spread(count, affordable))
        if len(sizes) < count:
            self.caveats[
                f"Samples differ in length, and {len(sizes):,} of the {count:,} were measured."
            ] = None
        return max(sizes, key=sizes.__getitem__)


def _scattered(rows: list[Any], count: int) -> list[Any]:
    """A permutation, so that the few batches of a sorted data set still hold every class."""
    stride = next(n for n in itertools.count(int(count * _GOLDEN)) if math.gcd(n, count) == 1)
    return [row * stride % count if type(row) is int else row for row in rows]


def _spread(count: int, most: int) -> list[int]:
    return (
        sorted({row * (count - 1) // max(1, most - 1) for row in range(most)})
        if count > most
        else list(range(count))
    )


def _batch_size(loader: Any) -> int | None:
    """Accelerate wraps the batch sampler, and leaves the loader's own size empty."""
    holder = loader
    while holder is not None and not getattr(holder, "batch_size", None):
        holder = getattr(holder, "batch_sampler", None)
    return None if holder is None else int(holder.batch_size)


def _is_taken_by_user() -> bool:
    """As by `next(batches)`, which an early end would break."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name in ("__iter__", "__next__"):
        frame = frame.f_back
    return bool(frame and is_users(frame.f_code.co_filename))

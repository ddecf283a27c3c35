"""Explaining many files at once."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from snugfit.causes.diagnose import diagnose
from snugfit.logs.read import read_file
from snugfit.records.diagnosis import Reading
from snugfit.records.errors import InputError
from snugfit.records.heap import Heap


def files_in(folder: Path) -> list[str]:
    """Every ordinary file at any depth, less the hidden ones."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    if not (files := sorted(str(path) for path in found if path.is_file())):
        raise InputError(f"There are no files in {folder}.")
    return files


def read_one(file: str) -> Reading:
    try:
        return Reading(file, diagnose(read_file(file)))
    except InputError as error:
        return Reading(file, None, str(error))
    except OSError as error:
        return Reading(file, None, f"Can't read {file}: {error.strerror}.")


def read_many(files: Sequence[str]) -> Iterator[Reading]:
    """In order, on every core that this process may use."""
    from concurrent.futures import ProcessPoolExecutor

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, len(files), 61)  # Windows allows no more.
    with ProcessPoolExecutor(workers) as pool:
        yield from pool.map(
            _read_lightly, files, chunksize=max(1, min(8, len(files) // (8 * workers)))
        )


def _read_lightly(file: str) -> Reading:
    try:
        reading = read_one(file)
    except Exception as error:  # Whatever one file does, the rest still get their answers.
        return Reading(file, None, f"Can't read {file}: {error!r}.")
    return replace(reading, diagnosis=reading.diagnosis and replace(reading.diagnosis, heap=Heap()))

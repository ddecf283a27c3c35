"""The one door to NVML. With no driver there are no cards, and a withheld figure is None."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import pynvml

from snugfit.records.machine import CardProcess, CardReading, Driver, Gpus

_ATTEMPTS = 3  # The process list can outgrow its buffer between NVML's two calls.
_CUDA_SECONDS = 20
_LARGEST_PID = (1 << 31) - 1
# A process that has started CUDA can't safely fork, so another one asks.
_LIST_CUDA_UUIDS = """\
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)))
for number in range(count.value):
    assert not cuda.cuDeviceGet(ctypes.byref(device), number)
    assert not cuda.cuDeviceGetUuid(name, device)
    print(f"GPU-{uuid.UUID(bytes=name.raw)}")
"""


def visible_cards() -> list[CardReading]:
    """The cards that this process may use, in CUDA's order."""
    return list(read_gpus().visible)


def read_gpus() -> Gpus:
    driver, handles = _start()
    cards = tuple(_with_state(card, handle) for card, handle in handles)
    chosen = select(_in_cuda_order(cards), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return Gpus(driver, cards, tuple(chosen))


def select(cards: Sequence[CardReading], variable: str | None) -> list[CardReading]:
    """CUDA_VISIBLE_DEVICES names cards by number or UUID prefix, and ends at its first bad name.

    CUDA ignores what follows a number, and gives no card at all where one is named twice.
    """
    if variable is None:
        return list(cards)
    indices = list(dict.fromkeys(card.index for card in cards))
    chosen: list[CardReading] = []
    for word in map(str.strip, variable.split(",")):
        if number := re.match(r"\+?([0-9]{1,9})", word):
            wanted = indices[int(number[1]) :][:1]
            named = [card for card in cards if card.index in wanted][:1]
        else:
            named = [card for card in cards if len(word) > 4 and (card.uuid or "").startswith(word)]
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


@cache
def _start() -> tuple[Driver, list[tuple[CardReading, Any]]]:
    """The driver, and each card's fixed facts with its handle."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        missing = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return Driver(absent=True) if error.value in missing else Driver(fault=str(error)), []
    cuda = _ask("nvmlSystemGetCudaDriverVersion")
    version = _ask("nvmlSystemGetDriverVersion")
    return Driver(version, (cuda // 1000, cuda % 1000 // 10) if cuda else None), list(_cards())


def _cards() -> Iterator[tuple[CardReading, Any]]:
    for index in range(_ask("nvmlDeviceGetCount") or 0):
        whole = _ask("nvmlDeviceGetHandleByIndex", index)
        if whole is None:  # The scheduler gave it to another job.
            continue
        numbers = _ask("nvmlDeviceGetCudaComputeCapability", whole)
        capability = float("{}.{}".format(*numbers)) if numbers else None
        for handle in _instances(whole) or [whole]:
            uuid, name = _ask("nvmlDeviceGetUUID", handle), _ask("nvmlDeviceGetName", handle)
            yield CardReading(index, uuid, name, capability), handle


def _instances(whole: Any) -> list[Any]:
    """Under MIG, only the instances answer an ordinary user."""
    mode = _ask("nvmlDeviceGetMigMode", whole)
    slots = (_ask("nvmlDeviceGetMaxMigDeviceCount", whole) or 0) if mode and mode[0] else 0
    handles = (_ask("nvmlDeviceGetMigDeviceHandleByIndex", whole, slot) for slot in range(slots))
    return [handle for handle in handles if handle is not None]


def _with_state(card: CardReading, handle: Any) -> CardReading:
    memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    rates = _ask("nvmlDeviceGetUtilizationRates", handle)
    return replace(
        card,
        total_bytes=memory.total if memory else None,
        free_bytes=memory.free if memory else None,
        load_percent=rates.gpu if rates else None,
        processes=_processes(handle),
    )


def _processes(handle: Any) -> tuple[CardProcess, ...] | None:
    running = _ask("nvmlDeviceGetComputeRunningProcesses", handle)
    if running is None:  # That is version 3, which drivers before 510 lack.
        running = _ask("nvmlDeviceGetComputeRunningProcesses_v2", handle)
    # Early 535 drivers lengthened the entries, so that the binding misreads all but the first.
    if running is None or any(one.pid > _LARGEST_PID for one in running):
        return None
    # A context always takes memory, so a zero is one more way of withholding the figure.
    return tuple(CardProcess(one.pid, one.usedGpuMemory or None) for one in running)


def _ask(function: str, *arguments: Any) -> Any:
    """None where the card, the driver or the binding has no answer."""
    call = getattr(pynvml, function, None)
    for _ in range(_ATTEMPTS if call else 0):
        try:
            return call and call(*arguments)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                break
        except pynvml.NVMLLibraryMismatchError:
            break
    return None


def _in_cuda_order(cards: Sequence[CardReading]) -> Sequence[CardReading]:
    """NVML goes by bus address. So does CUDA, except that it puts the fastest model first."""
    models = {card.name for card in cards if not (card.uuid or "").startswith("MIG")}
    if len(models) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return cards
    places = {uuid: place for place, uuid in enumerate(_cuda_uuids())}
    return sorted(
        cards, key=lambda card: (places.get(card.uuid or "", len(places)), -(card.capability or 0))
    )


@cache
def _cuda_uuids() -> list[str]:
    unmasked = {name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-c", _LIST_CUDA_UUIDS]
    try:
        return subprocess.run(
            command, env=unmasked, capture_output=True, text=True, timeout=_CUDA_SECONDS, check=True
        ).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []

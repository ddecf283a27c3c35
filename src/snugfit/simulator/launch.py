"""The variables that put every process of a command on the simulated GPU."""

import json
import struct
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from snugfit import startup
from snugfit.devices import attributes
from snugfit.devices.cards import Card, match_card
from snugfit.devices.limits import context_bytes
from snugfit.records.errors import InputError, SnugfitError
from snugfit.records.sizes import MIB
from snugfit.simulator import xla
from snugfit.simulator.library import MOST_CARDS, SETTING
from snugfit.simulator.properties import cudnn_card, device_properties

_LIBRARY = "snugfit.simulator.libsimulator"
_LARGEST_COPY = MIB  # A longer one leaves zeros, unless real values are asked for.
_NO_LIMIT = 1 << 62
_ENTRY_POINTS = (
    "snugfit.simulator.answers:install",
    "snugfit.frameworks.torch.simulated:install",
    "snugfit.frameworks.tensorflow.simulated:install",
    "snugfit.frameworks.jax.simulated:install",
    "snugfit.frameworks.keras.simulated:install",
)
_NOT_BUILT = (
    "This copy of snugfit has no simulated GPU, which needs Linux with the GNU C library. "
    "There, install a wheel, or install a C compiler and then reinstall snugfit."
)


def environment(
    card: Card,
    base: Mapping[str, str],
    folder: Path,
    *,
    cards: int = 1,
    memory: int | None = None,
    real_values: bool = False,
    unlimited: bool = False,
) -> dict[str, str]:
    """`base`, changed so that a command runs on a machine with that many such cards.

    `folder` gets links, and must outlast the command. `memory` is what each card can hand out, by
    default its total less the context. With `unlimited` it hands out more, but still reports that.
    The total stays the card's own, unless `memory` is larger.
    """
    if not 1 <= cards <= MOST_CARDS:
        raise InputError(f"A simulated machine has 1 to {MOST_CARDS} cards, not {cards}.")
    links = _link_library(folder)
    xla.write_toolkit(links)
    memory = max(0, card.total_bytes - context_bytes(card)) if memory is None else memory
    total = card.total_bytes if memory <= card.total_bytes else memory + context_bytes(card)
    name = reported_name(card)
    known = attributes.attributes(card)
    state = (  # The leading fields of `State`.
        cards,
        total,
        memory,
        _NO_LIMIT if unlimited else memory,
        _NO_LIMIT if real_values else _LARGEST_COPY,
        attributes.DRIVER_VERSION,
        attributes.DRIVER_RELEASE,
        attributes.link_generation(card),
        attributes.CUDA_12_VERSION,
        attributes.CUDNN_VERSION,
    )
    settings = {
        "capability": card.capability,
        "real_values": real_values,
        "toolkit": str(links),
        "cudnn_card": cudnn_card(name, total, known),
    }
    variables = {
        **base,
        SETTING: json.dumps(settings),
        f"{SETTING}_STATE": " ".join(map(str, state)),
        f"{SETTING}_ATTRIBUTES": _table(dict(known.values())),
        "LD_PRELOAD": _in_front(links / "libcuda.so.1", base.get("LD_PRELOAD")),
        "LD_LIBRARY_PATH": _in_front(links, base.get("LD_LIBRARY_PATH")),
        "TRITON_LIBCUDA_PATH": str(links),
    }
    for version in (12, 13):
        record = device_properties(version, name, known)
        words = dict(enumerate(word for (word,) in struct.iter_unpack("=i", record)))
        variables[f"{SETTING}_PROPERTIES_{version}"] = _table(words)
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # The caller's names real cards.
    for entry_point in _ENTRY_POINTS:
        variables = startup.environment(entry_point, variables)
    return variables


def is_built() -> bool:
    return find_spec(_LIBRARY) is not None


def _link_library(folder: Path) -> Path:
    spec = find_spec(_LIBRARY)
    if not (spec and spec.origin):
        raise SnugfitError(_NOT_BUILT)
    links = folder.absolute() / "simulator"
    if set(str(links)) & set(" :;"):  # The loader would skip it, and the job would get a real card.
        raise InputError(
            f"The simulated GPU can't be loaded from {links}, which has a space, colon or "
            "semicolon in it. Set TMPDIR to a folder with none."
        )
    links.mkdir(parents=True, exist_ok=True)
    for name in ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"):
        if not (links / name).is_symlink():
            (links / name).symlink_to(spec.origin)
    return links


def reported_name(card: Card) -> str:
    """A name that leads back to the same card, where a model comes in several sizes."""
    name = card.name if card.name.startswith(("Tesla", "NVIDIA")) else f"NVIDIA {card.name}"
    return name if match_card(name) in (card, None) else f"{name} {card.nominal_gib}GB"


def _table(values: Mapping[int, int]) -> str:
    return " ".join(f"{index}={value}" for index, value in values.items() if value)


def _in_front(path: Path, others: str | None) -> str:
    return f"{path}:{others}" if others else str(path)

"""`snugfit.fit_model`."""

from collections.abc import Collection
from typing import Any

from snugfit.records.errors import InputError, require_linux
from snugfit.records.fit_request import Request
from snugfit.records.sizes import parse_size
from snugfit.sizing.target import Device
from snugfit.watch.machine.limits import Limits


def fit_model(
    model: Any,
    memory: int | str | None = None,
    *,
    device: Device | None = None,
    allow: Collection[str] = (),
) -> Any:
    """Makes a PyTorch module, or a compiled Keras model, keep within `memory`. Returns the model.

    By default that is the memory there is. For PyTorch the budget covers all tensors of the process
    from now on, so call this before moving a large module to the card. `allow` names remedies for
    Keras that change results: "mixed-precision", "batch-statistics" and "leaner-optimizer".
    """
    request = make_request(memory, device, [allow] if isinstance(allow, str) else allow)
    if getattr(model, "compiled", False) is True:
        from snugfit.frameworks.keras.fitting.install import fit_one

        fit_one(model, request)
    elif hasattr(model, "named_parameters") and not hasattr(model, "compiled"):
        from snugfit.frameworks.torch.fitting.install import install_late

        install_late(request)
    else:
        raise InputError("Give a PyTorch module, or a Keras 3 model that has been compiled.")
    return model


def make_request(
    memory: int | str | None, device: Device | None, allowed: Collection[str]
) -> Request:
    require_linux("`fit`")
    if device not in (None, "gpu", "cpu"):
        raise InputError(f"There is no device {device!r}. Choose 'gpu' or 'cpu'.")
    budget = None if memory is None else parse_size(memory)
    if budget == 0:
        raise InputError("The budget can't be 0. Write it like 8GiB.")
    return Request(budget, device, tuple(allowed), Limits().ram().free_bytes)

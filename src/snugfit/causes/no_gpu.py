"""Why a job got no GPU. `run` and `doctor` give the same reasons in the same words."""

from typing import NamedTuple

from snugfit.causes.case import Case, Finding
from snugfit.causes.settings import how
from snugfit.records.diagnosis import Cause, Fix
from snugfit.records.incident import Evidence, Incident, Sign

_HAD_GPU = (Sign.DEVICE_READY, Sign.SCRATCH_REFUSED, Sign.LIBRARY_FAILED)
_REASONS = {  # The most telling first. A fix of None is to install the GPU build.
    Sign.CARD_UNSUPPORTED: (
        "this build does not support the card",
        "Use a release that supports the card's compute capability, or another card.",
    ),
    Sign.OLD_DRIVER: (
        "the driver does not match the CUDA libraries",
        "Update the NVIDIA driver and reboot, or install a build for an older CUDA.",
    ),
    Sign.CPU_BUILD: ("the installed build has no GPU support", None),
    Sign.NO_DRIVER: (
        "no NVIDIA driver was found",
        "Run where nvidia-smi works: on a GPU node, or in Docker with --gpus all.",
    ),
    Sign.MISSING_LIBRARY: ("a CUDA library could not be loaded", None),
    Sign.NO_RUNTIME: ("CUDA's runtime library could not be loaded", None),
    Sign.NO_CARD: (
        "no card was visible",
        "Check CUDA_VISIBLE_DEVICES, and that the scheduler gave the job a GPU (--gres=gpu:1).",
    ),
}
_NOT_THE_DRIVER = (
    'TensorFlow says "cuda drivers" for the runtime library, libcudart. nvidia-smi shows whether '
    "the driver is missing too."
)


class Reason(NamedTuple):
    why: str  # A clause, to follow a colon.
    fix: str
    line: Evidence | None = None


def no_gpu(case: Case) -> Finding | None:
    reason = from_log(case.incident)
    if reason is None or case.refused:
        return None
    is_misleading = Sign.NO_RUNTIME in case.signs and Sign.NO_DRIVER not in case.signs
    return Finding(
        Cause.NO_GPU,
        f"The job did not get a GPU: {reason.why}.",
        tuple(_REASONS),
        [Fix(reason.fix), Fix("`snugfit doctor` on that machine checks each step.")],
        notes=[_NOT_THE_DRIVER if is_misleading else None],
    )


def from_log(incident: Incident) -> Reason | None:
    if any(sign in incident.signs for sign in _HAD_GPU):
        return None
    return next((from_sign(sign, incident) for sign in _REASONS if sign in incident.signs), None)


def from_sign(sign: Sign, incident: Incident | None = None) -> Reason:
    incident = incident or Incident()
    why, fix = _REASONS[sign]
    install = how("Install the GPU build with its libraries", "gpu build", incident)
    return Reason(why, fix or install, incident.signs.get(sign))

"""Why a process gets no GPU."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from snugfit.causes.calm import no_gpu
from snugfit.causes.case import Case
from snugfit.records.incident import Evidence, Incident, Sign
from snugfit.records.machine import Gpus


class Reason(NamedTuple):
    why: str  # A clause, to follow a colon.
    fix: str
    line: Evidence | None = None


def from_machine(gpus: Gpus) -> Reason | None:
    """What keeps every framework off the cards."""
    if gpus.driver.fault:
        return Reason(
            f"the NVIDIA driver is not working ({gpus.driver.fault})",
            "Run nvidia-smi to see its error. After a driver update, reboot.",
        )
    if not gpus.cards:
        return from_sign(Sign.NO_DRIVER if gpus.driver.absent else Sign.NO_CARD)
    if not gpus.visible:
        return Reason(
            f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r} hides every card",
            "Unset CUDA_VISIBLE_DEVICES, or set it to a card's number, counted from 0. On a "
            "cluster, ask the scheduler for a card (--gres=gpu:1).",
        )
    return None


def from_log(incident: Incident) -> Reason | None:
    """In the words of `explain`."""
    finding = no_gpu(Case(replace(incident, failed=False)))
    if finding is None or finding.fixes[0] is None:
        return None
    why = finding.summary.partition(": ")[2].rstrip(".")
    return Reason(why, finding.fixes[0].action, incident.signs[finding.signs[0]])


def from_sign(sign: Sign, framework: str | None = None) -> Reason:
    reason = from_log(Incident(framework, signs={sign: Evidence(None, "")}))
    assert reason is not None
    return reason._replace(line=None)


def beside_driver(incident: Incident) -> Incident:
    """TensorFlow says that it found no drivers when what it lacks is CUDA's runtime library."""
    signs = dict(incident.signs)
    if said := signs.pop(Sign.NO_DRIVER, None):
        signs.setdefault(Sign.MISSING_LIBRARY, said)
    return replace(incident, signs=signs)


def may_have_other_gpu() -> bool:
    """Apple's or AMD's, of which NVML knows nothing."""
    return sys.platform == "darwin" or Path("/dev/kfd").exists()

"""What the machine itself shows of why a process gets no GPU."""

import os
import sys
from pathlib import Path

from snugfit.causes.no_gpu import Reason, from_sign
from snugfit.records.incident import Sign
from snugfit.records.machine import Gpus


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


def may_have_other_gpu() -> bool:
    """Apple's or AMD's, of which NVML knows nothing."""
    return sys.platform == "darwin" or Path("/dev/kfd").exists()

"""What XLA, in TensorFlow and in JAX, needs of a CUDA toolkit and of its own flags.

It plans its buffers before it assembles any kernel, and the kernels are skipped. So an assembler
that does nothing and an empty libdevice will do, and save most of a compilation's time.
"""

from __future__ import annotations

import os
from pathlib import Path

from snugfit.simulator import library

NO_CUDA_GRAPHS = "--xla_gpu_enable_command_buffer="
# No kernel is timed, and LLVM need not optimize them.
_FLAGS = "--xla_gpu_autotune_level=0", "--xla_backend_optimization_level=0"
_ASSEMBLER = """\
#!/bin/sh
for argument; do
    case "$previous $argument" in
    *" --version") echo "Cuda compilation tools, release 12.9, V12.9.86" ;;
    "-o "* | "--output-file "*) echo skipped > "$argument" ;;
    esac
    previous=$argument
done
"""
_LIBDEVICE = 'target triple = "nvptx64-nvidia-cuda"\n'  # LLVM reads text as readily as bitcode.


def write_toolkit(folder: Path) -> None:
    files = {
        "bin/ptxas": _ASSEMBLER,
        "bin/nvlink": _ASSEMBLER,
        "nvvm/libdevice/libdevice.10.bc": _LIBDEVICE,
    }
    for name, text in files.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)


def use_toolkit(*extra_flags: str) -> None:
    """Call it just before XLA reads its flags. The job's own stay, but for the ones set here."""
    folder = library.settings().toolkit
    flags = [f"--xla_gpu_cuda_data_dir={folder}", *_FLAGS, *extra_flags]
    ours = tuple(flag[: flag.index("=") + 1] for flag in flags)
    others = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if not flag.startswith(ours)]
    os.environ["XLA_FLAGS"] = " ".join([*others, *flags])
    path = [f"{folder}/bin", *os.environ.get("PATH", os.defpath).split(os.pathsep)]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(path))

"""Run as a script: asks one framework about itself, and appends each answer to a file as JSON.

It may run under the user's own, older Python, so it imports nothing of ours. The framework may
crash or hang at any point, so each fact is written as soon as it is known.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path


def tell(**facts: object) -> None:
    with Path(sys.argv[2]).open("a") as file:
        file.write(json.dumps(facts) + "\n")


def ask_tensorflow() -> None:
    import tensorflow as tf

    tell(version=tf.__version__)
    tell(
        gpu_build=bool(getattr(tf.test, "is_built_with_gpu_support", tf.test.is_built_with_cuda)())
    )
    if hasattr(tf.sysconfig, "get_build_info"):
        tell(cuda=tf.sysconfig.get_build_info().get("cuda_version"))
    tell(gpus=len(tf.config.experimental.list_physical_devices("GPU")))


def ask_pytorch() -> None:
    import torch

    tell(version=str(torch.__version__), cuda=torch.version.cuda)
    metal = getattr(torch.backends, "mps", None)
    on_metal = bool(metal and metal.is_available())
    tell(gpu_build=bool(torch.version.cuda or getattr(torch.version, "hip", None) or on_metal))
    if hasattr(getattr(torch.backends, "cpu", None), "get_cpu_capability"):
        tell(instructions=torch.backends.cpu.get_cpu_capability())
    if torch.cuda.is_available():
        tell(gpus=torch.cuda.device_count(), architectures=torch.cuda.get_arch_list())
    else:
        tell(gpus=int(on_metal))


def ask_jax() -> None:
    import pkgutil

    import jax

    # GPU support comes as a plug-in, and formerly came as a build of jaxlib.
    home = find_spec("jax_plugins")
    plugins = pkgutil.iter_modules(list(home.submodule_search_locations or [])) if home else []
    names = " ".join(plugin.name for plugin in plugins)
    built_in = find_spec("jaxlib.cuda") is not None
    tell(version=jax.__version__, gpu_build=bool(names) or built_in)
    tell(cuda=names.partition("cuda")[2][:2] or None)
    tell(gpus=sum(device.platform != "cpu" for device in jax.devices()))


def ask_cupy() -> None:
    import cupy

    tell(version=cupy.__version__, gpu_build=True)
    tell(gpus=cupy.cuda.runtime.getDeviceCount())


FRAMEWORKS = {
    "tensorflow": ("tensorflow", ask_tensorflow),
    "pytorch": ("torch", ask_pytorch),
    "jax": ("jax", ask_jax),
    "cupy": ("cupy", ask_cupy),
}

if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).resolve().parent]
    module, ask = FRAMEWORKS[sys.argv[1]]
    spec = find_spec(module)
    if spec is None or spec.origin in (None, "namespace"):  # An uninstall can leave a bare folder.
        tell(absent=True)
    else:
        try:
            ask()
        except Exception as error:
            tell(error=f"{type(error).__name__}: {str(error).strip()[:2000]}")
            raise

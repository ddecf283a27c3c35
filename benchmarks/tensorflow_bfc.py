"""TensorFlow's own C++ allocator, built against the installed wheel. Needs g++."""

import ctypes
import os
import subprocess
from array import array
from importlib.util import find_spec
from pathlib import Path


class Settings(ctypes.Structure):
    _fields_ = [
        ("limit", ctypes.c_int64),
        ("capacity", ctypes.c_int64),
        ("growth", ctypes.c_int64),
        ("collect_garbage", ctypes.c_int64),
        ("coalesces", ctypes.c_int64),
        ("fragmentation_fraction", ctypes.c_double),
    ]


class TensorFlowAllocator:
    def __init__(self, build_folder):
        wheel = Path(find_spec("tensorflow").origin).parent
        library = Path(build_folder, "tensorflow_bfc.so")
        flags = ["-O2", "-DNDEBUG", "-std=c++17", "-shared", "-fPIC", "-w", f"-I{wheel}/include"]
        link = [f"-L{wheel}", "-l:libtensorflow_framework.so.2", f"-Wl,-rpath,{wheel}"]
        source = Path(__file__).with_suffix(".cc")
        subprocess.run(["g++", *flags, source, "-o", library, *link], check=True)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        self._play = ctypes.CDLL(str(library)).play
        self._play.restype = ctypes.c_double

    def play(self, trace, limit, capacity=1 << 60, **options):
        """The offsets, and the seconds that placing them took."""
        events, sizes = array("q", trace.events), array("q", trace.sizes)
        offsets = array("q", sizes)
        seconds = self._play(
            ctypes.byref(Settings(limit, capacity, **options)),
            _pointer(events),
            ctypes.c_int64(len(events)),
            _pointer(sizes),
            _pointer(offsets),
        )
        return offsets.tolist(), seconds


def _pointer(numbers):
    return ctypes.c_void_p(numbers.buffer_info()[0])

"""NumPy's own core tests on the pool: python -m benchmarks.numpy_suite [PYTEST ARGUMENT]..."""

import os
import sys
import tempfile

import pytest

import snugfit
from snugfit.records.sizes import format_size

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, snugfit.numpy_pool("4GiB") as pool:
        os.chdir(folder)  # Away from this project's pytest settings.
        code = pytest.main(["--pyargs", "numpy._core", "-q", "-m", "not slow", *sys.argv[1:]])
    stats = pool.stats
    print(f"The pool served {stats.allocations:,} blocks, {format_size(stats.peak_bytes)} at most.")
    sys.exit(code)

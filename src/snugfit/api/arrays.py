"""`snugfit.numpy_pool` and `snugfit.cupy_pool`."""

from snugfit.api.shown import Explanation
from snugfit.pool.arrays.budget import ArrayPool
from snugfit.pool.arrays.cupy_pool import CupyPool
from snugfit.pool.arrays.numpy_pool import NumpyPool


class _Shown(ArrayPool):
    @property
    def diagnosis(self) -> Explanation | None:
        """Why the latest refused request failed."""
        return Explanation(**vars(self.refusal.diagnosis)) if self.refusal else None


class ShownNumpyPool(NumpyPool, _Shown):
    pass


class ShownCupyPool(CupyPool, _Shown):
    pass


def numpy_pool(
    limit: int | str, growth: bool = False, *, pinned: bool = False, record: bool = False
) -> ShownNumpyPool:
    """A pool for the NumPy arrays that this thread makes inside a `with` block.

    Over `limit`, NumPy raises MemoryError and `pool.diagnosis` says why.

    growth: map doubling regions, rather than all of `limit` at once.
    pinned: use page-locked memory from the CUDA driver.
    record: keep every allocation and free, for `pool.trace()`.
    """
    return ShownNumpyPool(limit, growth, pinned, record)


def cupy_pool(
    limit: int | str, growth: bool = False, *, device: int | None = None, record: bool = False
) -> ShownCupyPool:
    """A pool for the CuPy arrays that any thread makes on one device inside a `with` block.

    Over `limit`, CuPy's OutOfMemoryError is raised and `pool.diagnosis` says why.

    growth: take doubling regions, rather than all of `limit` at the first request.
    device: the GPU's number. The default is CuPy's current device.
    record: keep every allocation and free, for `pool.trace()`.
    """
    return ShownCupyPool(limit, growth, device, record)

"""The pool under CuPy: when it serves, how it refuses, and when its memory goes back."""

from snugfit.pool.arrays.budget import ArrayPool, attach
from snugfit.pool.arrays.streams import Streams
from snugfit.pool.cuda import DeviceMemory
from snugfit.records.errors import SnugfitError

NO_CUPY = "cupy_pool needs CuPy. Install the build for your CUDA, such as: pip install cupy-cuda13x"
NO_GPU = "CuPy can't use a GPU ({}). Run `snugfit doctor` to see why."


class CupyPool(ArrayPool, Streams):
    """It serves one device, for every thread. Other devices keep the allocator that they had."""

    source: DeviceMemory

    def __init__(self, limit: int | str, growth: bool, device: int | None, record: bool) -> None:
        try:
            from cupy import cuda
        except ImportError as error:
            raise SnugfitError(NO_CUPY) from error
        try:
            source = DeviceMemory(cuda.runtime.getDevice() if device is None else device)
        except RuntimeError as error:  # CuPy's, for a missing driver or card.
            raise SnugfitError(NO_GPU.format(error)) from error
        super().__init__(limit, growth, source, "cupy_bfc", record)
        self._cuda = cuda
        self._connect(cuda, source.device, most_held=self.limit // 4)

    def release_free_regions(self) -> int:
        """Waits for the device, returns each wholly free region, and gives their total size."""
        self._settle()
        return super().release_free_regions()

    def _install(self) -> None:
        if self.fallback is not None:
            raise SnugfitError("This pool has been used. Call snugfit.cupy_pool for a new one.")
        self.fallback = self._cuda.get_allocator()
        self._cuda.set_allocator(self.malloc)
        self.serving = True

    def _uninstall(self) -> None:
        self.serving = False
        # Where threads leave their blocks out of order, this one stays and passes requests on.
        if self._cuda.get_allocator() == self.malloc:
            self._cuda.set_allocator(self.fallback)
        self.release_free_regions()

    def _settle(self) -> None:
        with self._regions_lock:
            self._free_held(self.source.synchronize)

    def _reclaim(self) -> None:
        self._settle()
        super()._reclaim()

    def _on_miss(self, size: int) -> int:
        if address := self._try_everything(size):
            return address
        raise self._error(size)  # A local name would tie the error and its frames into a cycle.

    def _error(self, size: int) -> MemoryError:
        in_use = self.stats.in_use_bytes
        error: MemoryError = self._cuda.memory.OutOfMemoryError(size, in_use, self.limit)
        attach(self._keep_refusal(size, None), error)
        return error

"""Device memory and pinned host memory as sources: the one door to the CUDA driver."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from snugfit.records.errors import SnugfitError

NO_BINDINGS = "CUDA memory needs NVIDIA's bindings. Install them with: pip install 'snugfit[cuda]'"
NO_DRIVER = "The NVIDIA driver could not be loaded. Run `snugfit doctor` to see why."


class CudaError(SnugfitError):
    """The driver failed for some reason other than a lack of memory."""


class _CudaMemory:
    """Works in the device's primary context, which CuPy and the frameworks also use."""

    def __init__(self, device: int = 0) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise SnugfitError(NO_BINDINGS) from error
        self.device = device
        self._driver = driver
        self._process = os.getpid()
        try:
            self._call("cuInit", 0)
        except RuntimeError as error:
            raise SnugfitError(NO_DRIVER) from error
        # Never released: the last release would destroy whatever else lives in the context.
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", device))

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which can't use its parent's context."""
        return os.getpid() != self._process

    def synchronize(self) -> None:
        """Waits for the work on every stream of the device."""
        if not self.inherited:
            with self._selected():
                self._call("cuCtxSynchronize")

    def _allocate(self, function: str, *arguments: int) -> int | None:
        with self._selected():
            status, address = getattr(self._driver, function)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        self._check(function, status)
        return int(address)

    def _free(self, function: str, address: int) -> None:
        if not self.inherited:
            self.synchronize()  # The driver does not promise that a free waits for work on it.
            with self._selected():
                self._call(function, address)

    @contextmanager
    def _selected(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def _call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        self._check(function, status)
        return results[0] if results else None

    def _check(self, function: str, status: Any) -> None:
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise CudaError(
                f"{function} failed on GPU {self.device} with {status.name}. "
                "Run `snugfit doctor` to check the driver and the cards."
            )


class DeviceMemory(_CudaMemory):
    """The memory of one GPU, numbered as CUDA numbers them."""

    @property
    def pool_name(self) -> str:
        return f"GPU_{self.device}_bfc"

    def acquire(self, size: int) -> int | None:
        return self._allocate("cuMemAlloc", size)

    def release(self, address: int, size: int) -> None:
        self._free("cuMemFree", address)


class PinnedMemory(_CudaMemory):
    """Page-locked RAM, which every GPU can copy to and from directly."""

    pool_name = "gpu_host_bfc"

    def acquire(self, size: int) -> int | None:
        return self._allocate("cuMemHostAlloc", size, self._driver.CU_MEMHOSTALLOC_PORTABLE)

    def release(self, address: int, size: int) -> None:
        self._free("cuMemFreeHost", address)

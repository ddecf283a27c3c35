"""Where a pool gets its regions."""

from typing import Protocol

BASE_ADDRESS = 0x7F00_0000_0000  # Not 0, which is null.


class MemorySource(Protocol):
    """Set `coalesces = True` on a source whose adjacent regions may be used as one.

    Set `pool_name` to name its pools. A diagnosis tells the kind of memory from that name.
    """

    def acquire(self, size: int) -> int | None:
        """The address of `size` new bytes, a multiple of 256, or None to refuse."""

    def release(self, address: int, size: int) -> None:
        """Takes back a region that `acquire` gave."""


class Addresses:
    """Bare addresses, end to end, with no memory behind them."""

    def __init__(self, first: int = BASE_ADDRESS) -> None:
        self._next = first

    def acquire(self, size: int) -> int:
        self._next += size
        return self._next - size

    def release(self, address: int, size: int) -> None:
        pass

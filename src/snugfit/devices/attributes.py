"""What CUDA says of a card, beyond the table's figures.

The limits are those of the CUDA C++ Programming Guide's table of technical specifications per
compute capability. The numbers of the attributes are `CUdevice_attribute`, in cuda.h.
"""

from snugfit.devices.cards import Card
from snugfit.records.sizes import KIB, MIB

DRIVER_RELEASE = 580  # The first that runs CUDA 13.
DRIVER_VERSION = 13000
CUDA_12_VERSION = 12090  # The last release of 12.
CUDNN_VERSION = 99900  # Later than any release of cuDNN 9, so that no build finds it too old.
_OLDEST_ACCEPTED = 3.5  # TensorFlow 2 ignores a card of a lower capability, and says so in its log.

# From a capability on: threads, blocks and KiB of shared memory for each multiprocessor, the KiB
# that one block may opt in to, and the MiB of L2 cache of that generation's commonest card.
_GENERATIONS = (
    (12.0, 1536, 24, 100, 99, 96),
    (10.0, 2048, 32, 228, 227, 126),
    (9.0, 2048, 32, 228, 227, 50),
    (8.9, 1536, 24, 100, 99, 48),
    (8.6, 1536, 16, 100, 99, 6),
    (8.0, 2048, 32, 164, 163, 40),
    (7.5, 1024, 16, 64, 64, 4),
    (7.0, 2048, 32, 96, 96, 6),
    (5.0, 2048, 32, 64, 48, 4),
    (0.0, 2048, 16, 48, 48, 1),
)
# The same for every card: no allocation depends on them.
_CLOCK_KHZ = 1_500_000
_MEMORY_BUS_BITS = 4096


def link_generation(card: Card) -> int:
    """Of PCI Express: 16 lanes carry 16 GB/s in the third, and twice as much in each later one."""
    return 3 + sum(card.link_bytes_per_second > rate for rate in (16e9, 32e9))


def resident_threads(card: Card) -> int:
    return card.multiprocessors * _generation(card)[0]


def _generation(card: Card) -> tuple[int, ...]:
    return next(row[1:] for row in _GENERATIONS if card.capability >= row[0])


def attributes(card: Card) -> dict[str, tuple[int, int]]:
    """By name, each attribute's number and value. One that is not here is 0."""
    major, minor = divmod(round(max(card.capability, _OLDEST_ACCEPTED) * 10), 10)
    threads, blocks, shared, opt_in, cache = _generation(card)
    # Only their product is used, as the bandwidth.
    memory_khz = round(card.memory_bytes_per_second * 8 / 2 / _MEMORY_BUS_BITS / 1000)
    return {
        "maxThreadsPerBlock": (1, 1024),
        "maxBlockDimX": (2, 1024),
        "maxBlockDimY": (3, 1024),
        "maxBlockDimZ": (4, 64),
        "maxGridDimX": (5, 2**31 - 1),
        "maxGridDimY": (6, 65535),
        "maxGridDimZ": (7, 65535),
        "sharedMemPerBlock": (8, 48 * KIB),
        "totalConstMem": (9, 64 * KIB),
        "warpSize": (10, 32),
        "memPitch": (11, 2**31 - 1),
        "regsPerBlock": (12, 64 * KIB),
        "clockRate": (13, _CLOCK_KHZ),
        "textureAlignment": (14, 512),
        "multiProcessorCount": (16, card.multiprocessors),
        "canMapHostMemory": (19, 1),
        "concurrentKernels": (31, 1),
        "memoryClockRate": (36, memory_khz),
        "memoryBusWidth": (37, _MEMORY_BUS_BITS),
        "l2CacheSize": (38, cache * MIB),
        "maxThreadsPerMultiProcessor": (39, threads),
        "asyncEngineCount": (40, 2),
        "unifiedAddressing": (41, 1),
        "major": (75, major),
        "minor": (76, minor),
        "streamPrioritiesSupported": (78, 1),
        "sharedMemPerMultiprocessor": (81, shared * KIB),
        "regsPerMultiprocessor": (82, 64 * KIB),
        "managedMemory": (83, 1),
        "concurrentManagedAccess": (89, 1),
        "canUseHostPointerForRegisteredMem": (91, 1),
        "cooperativeLaunch": (95, 1),
        "sharedMemPerBlockOptin": (97, opt_in * KIB),
        "hostRegisterSupported": (99, 1),
        "virtualMemoryManagementSupported": (102, 1),
        "maxBlocksPerMultiProcessor": (106, blocks),
        "reservedSharedMemPerBlock": (111, KIB if major >= 8 else 0),
        "memoryPoolsSupported": (115, 1),
        "clusterLaunch": (120, int(major >= 9)),
    }

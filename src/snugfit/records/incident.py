"""What was known when memory ran out. Any part may be missing."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from snugfit.records.heap import Heap, Owner
from snugfit.records.text_enum import TextEnum
from snugfit.records.timeline import Timeline


class Evidence(NamedTuple):
    line: int | None  # Counted from 1; None for a measurement.
    text: str


class Sign(Enum):
    """Something that a log said."""

    # The figures.
    REQUEST = auto()
    ERROR = auto()
    LIMIT = auto()
    IN_USE = auto()
    PEAK = auto()
    EXECUTABLE = auto()
    CARD_MEMORY = auto()
    DEVICE_READY = auto()
    PROGRESS = auto()
    # How it failed.
    HOST_COPY = auto()  # An array could not be copied to the device.
    FRAGMENTED = auto()  # The allocator said so itself.
    CAPPED = auto()  # A limit that the user set was reached.
    NO_CONTEXT = auto()  # The card was too full even to open.
    CARD_SHARED = auto()  # A server found that something else uses the card.
    OVER_BUDGET = auto()  # The program worked out beforehand that it would not fit.
    CACHE_FULL = auto()  # A server's KV cache filled while it was serving.
    ON_CHIP = auto()  # A kernel's shared memory, or a TPU's scratch space.
    TOO_LARGE_AT_ONCE = auto()  # The device limits the size of one allocation.
    NO_READER = auto()  # The line says that memory ran out, in words that no reader knows.
    DRIVER_ERROR = auto()  # The error is the driver's own, and not an allocator's.
    OUTSIDE_POOL = auto()  # NCCL or a kernel loader was refused, and they can't use the pool.
    DRIVER_REFUSED = auto()
    UNIFIED_REFUSED = auto()
    PINNED_REFUSED = auto()
    RAM_REFUSED = auto()
    RAM_NEARLY_FULL = auto()
    SHARED_MEMORY_FULL = auto()  # /dev/shm.
    OOM_KILL = auto()
    SIGKILL = auto()
    CANCELLED = auto()  # By a person or a time limit.
    LIBRARY_FAILED = auto()
    LIBRARY_STARVED = auto()  # It said that memory was why.
    LIBRARY_BROKEN = auto()  # Missing, or of the wrong version.
    CRASH = auto()  # Any uncaught error.
    # Warnings that a job survives.
    HANDLED = auto()  # The program ran out of memory, and says that it went on another way.
    SCRATCH_REFUSED = auto()
    LARGE_HOST_ARRAY = auto()
    OVER_COMPILER_BUDGET = auto()
    CPU_NOTICE = auto()
    NO_NUMA = auto()
    ASYNC_HINT = auto()
    # How the job was set up.
    WINDOWS = auto()
    OTHER_VENDOR = auto()  # The card is not NVIDIA's.
    HALF_PRECISION = auto()
    OFFLOADS = auto()
    LAUNCHER = auto()  # torchrun or DeepSpeed started its processes.
    LOADING_CHECKPOINT = auto()
    # Why there is no GPU.
    NO_DRIVER = auto()
    OLD_DRIVER = auto()
    NO_CARD = auto()
    MISSING_LIBRARY = auto()
    NO_RUNTIME = auto()  # libcudart, which says nothing of the driver.
    CARD_UNSUPPORTED = auto()
    CPU_BUILD = auto()


class Phase(TextEnum):
    """What a job was doing."""

    DATA = "copying data"
    LOADING = "loading"
    GATHERING = "gathering weights"  # From their shards on other cards.
    SAVING = "saving"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    GRADIENTS = "gradients"  # Storing, reducing or clipping those of the weights.
    OPTIMIZER = "optimizer"
    WORKSPACE = "workspace"
    KV_CACHE = "kv-cache"
    EVALUATION = "evaluation"
    GENERATION = "generation"


UNNAMED_FILE = "??"  # As native stacks print it.


class Frame(NamedTuple):
    file: str
    line: int | None
    function: str = ""
    code: str = ""

    @property
    def place(self) -> str:
        """`FILE FUNCTION` with forward slashes, which is what rules about stacks search."""
        return f"/{self.file} {self.function}".replace("\\", "/")

    @property
    def is_users(self) -> bool:
        path = self.file.replace("\\", "/").lower()
        parts = ["-packages/", "/lib/python", "<frozen", "<string>", "/torch/", "/keras/"]
        parts += ["tensorflow/python", "__autograph", "/snugfit/frameworks/", UNNAMED_FILE]
        return not any(part in path for part in parts)

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Request:
    """The allocation that was refused."""

    bytes: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    op: str | None = None
    owner: Owner | None = None


@dataclass(frozen=True)
class PoolState:
    name: str | None = None
    limit_bytes: int | None = None
    in_use_bytes: int | None = None
    largest_free_bytes: int | None = None
    reserved_bytes: int | None = None  # Taken from the system so far, in use or not.
    peak_bytes: int | None = None
    allocations: int | None = None

    @property
    def on_host(self) -> bool:
        return any(word in (self.name or "") for word in ("cpu", "host", "numpy", "pinned"))


class Process(NamedTuple):
    pid: int
    bytes: int


@dataclass(frozen=True)
class Device:
    name: str | None = None
    total_bytes: int | None = None
    free_at_start_bytes: int | None = None
    free_bytes: int | None = None  # When the request failed.
    own_bytes: int | None = None  # Held by the failing process, its context included.
    claimed_bytes: int | None = None  # What the words around the log say the card has.
    processes: tuple[Process, ...] = ()  # Those that the error lists, perhaps with its own.


class Buffer(NamedTuple):
    size: int
    owner: Owner
    line: int | None = None


@dataclass(frozen=True)
class Executable:
    """XLA's account of the one compiled program that did not fit."""

    argument_bytes: int | None = None
    output_bytes: int | None = None
    temporary_bytes: int | None = None
    padding_bytes: int | None = None
    buffers: tuple[Buffer, ...] = ()
    has_gradients: bool = False
    has_loop: bool = False


@dataclass(frozen=True)
class Serving:
    """What an inference server printed of its settings and its budget."""

    weights_bytes: int | None = None  # On the first card.
    activation_bytes: int | None = None
    fraction: float | None = None  # Of the card, that it may use.
    least_fraction: float | None = None
    context: int | None = None  # Tokens.
    tokens_that_fit: int | None = None
    batch_tokens: int | None = None
    sequences: int | None = None
    layers: int | None = None
    layers_on_card: int | None = None


@dataclass(frozen=True)
class Incident:
    framework: str | None = None  # tensorflow, jax, pytorch, paddle, onnxruntime, numpy or cupy.
    failed: bool | None = None
    request: Request = Request()
    pool: PoolState = PoolState()
    device: Device = Device()
    heap: Heap = field(default=Heap(), repr=False)
    executable: Executable = Executable()
    serving: Serving = Serving()
    programs: tuple[str, ...] = ()  # Trainers, servers and applications that the log's lines show.
    phase: Phase | None = None  # Where the program said so itself. Otherwise the frames tell.
    compiled: bool = False  # XLA asked, so the request may be a whole step's temporaries.
    occupancy: str | None = None  # TensorFlow's map of 100 cells.
    dialect: str | None = None  # Of TensorFlow: tf1, tf2 or keras3. Of PyTorch: torch1, torch2.
    language: str = "python"
    process: str | None = None  # Its rank or label, where several share the log.
    batch_size: int | None = None
    is_prediction: bool = False
    largest_batch: int | None = None  # That fits, where a plan has found it.
    earlier_models_bytes: int | None = None  # What they hold at the peak, where a plan found it.
    parameters: int | None = None
    steps_done: int = 0  # At least this many steps or runs were reported beforehand.
    harmless_warnings: int = 0
    driver_back_off: tuple[int, int] | None = None  # The first and least sizes that it refused.
    frames: tuple[Frame, ...] = ()  # Outermost first.
    signs: dict[Sign, Evidence] = field(default_factory=dict)
    timeline: Timeline | None = field(default=None, repr=False)

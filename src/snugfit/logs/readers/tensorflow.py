"""TensorFlow's device lines and errors."""

import re

from snugfit.logs.readers.bfc import name_pool
from snugfit.logs.scan import note, on, search_for
from snugfit.logs.state import Hit, LogState
from snugfit.records.incident import Frame, Sign
from snugfit.records.sizes import MIB
from snugfit.records.tensors import dtype_name, tensor_bytes

NAME = "tensorflow"
_ALLOCATOR = r"[\w:.-]*?(?:bfc(?!_cpu)|for_gpu|Allocator)|mklcpu|cpu|[\w:.-]+"

search_for("OOM when", "EXHAUSTED", "xhausted", "Dst tensor", "convolution algorithm")
search_for("gpu_device", "exceeds 10%")
note(Sign.CPU_NOTICE, "binary", "TensorFlow binary (?:was not compiled|is optimized)")
note(Sign.NO_NUMA, "NUMA", "could not open file to read NUMA node")
note(Sign.LARGE_HOST_ARRAY, "10%", r"Allocation of \d+ exceeds 10% of", NAME)
note(Sign.MISSING_LIBRARY, "dlopen", "Cannot dlopen some GPU libraries")
note(
    Sign.MISSING_LIBRARY, "dynamic", r"Could not load dynamic library .(?:lib)?(?:cu|hip|roc|nvcu)"
)
note(Sign.NO_RUNTIME, "drivers", "Could not find cuda drivers on your machine", NAME)
note(Sign.NO_DRIVER, "dynamic", r"Could not load dynamic library .(?:libcuda\.so|nvcuda\.dll)")
# TensorFlow's stub returns 303 when it can't load the driver's library.
note(Sign.NO_DRIVER, "cuInit", r"call to cuInit: UNKNOWN ERROR \(303\)")
note(Sign.CARD_UNSUPPORTED, "Ignoring", "Ignoring (?:visible )?gpu device", NAME)
note(Sign.NO_CARD, "Available", r"Num GPUs Available:? 0(?!\d)")
note(Sign.DEVICE_READY, "Adding", r"Adding visible gpu devices: \d", NAME)
note(Sign.DEVICE_READY, "Metal DirectML", "Metal device set to|DirectML: creating device", NAME)
note(Sign.LIBRARY_FAILED, "convolution", "Failed to get convolution algorithm", NAME)
note(Sign.LIBRARY_FAILED, "Blas", r"Blas \w{4,12} launch failed", NAME)
note(Sign.LIBRARY_FAILED, "DNN", "DNN library (?:is not found|initialization failed)")


@on("session.py totalMemory Node: tensorflow_backend", r"client.session\.py|totalMemory|\[\[Node:")
def _version_1(log: LogState, hit: Hit) -> None:
    log.mention(NAME, "tf1")


@on(
    "__inference_ [Op: deviceMemorySize _EagerConst Created",
    r"__inference_|\[Op:|deviceMemorySize|_EagerConst|Created device",
)
def _version_2(log: LogState, hit: Hit) -> None:
    log.mention(None if hit.text.startswith("Created", hit.start) else NAME, "tf2")


@on("backend step_on_", r"keras.src.backend.tensorflow|_step_on_(?:data|iterator)")
def _keras_3(log: LogState, hit: Hit) -> None:
    log.mention(NAME, "keras3")


@on(
    "tensorflow/ tensorflow\\",
    r"(?<!org_)tensorflow[/\\](?:core|stream_executor|compiler)",
    once=True,
)
@on("errors_impl ExhaustedError", r"errors_impl|ResourceExhaustedError")
def _exception(log: LogState, hit: Hit) -> None:
    log.mention(NAME)


@on(
    "properties",
    r"Found device <int> with properties:(?s:.){0,60}?name: ([^\n]{1,60}?) "
    r"(?:major|compute|AMDGPU|\n)",
)
def _found(log: LogState, hit: Hit, number: int, name: str) -> None:
    log.card_number = number
    log.cards[number]["name"] = name.strip()


@on(
    "totalMemory Total",
    r"(?:totalMemory|Total memory): <size> (?:freeMemory|Free memory): <size>(?<=B)",
)
@on("deviceMemorySize", r"deviceMemorySize: <size>(?<=B)")
def _card_memory(log: LogState, hit: Hit, total: int, free: int | None = None) -> None:
    card = log.cards[log.card_number]
    if "total_bytes" not in card:  # A later session sees the job's own pool as taken.
        card.update(total_bytes=total, free_at_start_bytes=free)
        card.setdefault("signs", {})[Sign.CARD_MEMORY] = hit.evidence


@on(
    "Created Creating",
    r"Creat(?:ed|ing) (?:TensorFlow )?device \(?\S{0,60}?(?:GPU|gpu|DML):<int>"
    r"(?: with <int> MB memory)?(?:(?s:.){0,80}?name: ([^,]{1,80}),)?",
)
def _created(log: LogState, hit: Hit, number: int, megabytes: int | None, name: str | None) -> None:
    log.note(Sign.DEVICE_READY, hit)
    log.mention(NAME)
    card = log.cards[number]
    if name:
        card["name"] = " ".join(name.split())
    if megabytes and megabytes * MIB > card.get("limit_bytes", 0):  # Metal always says 0.
        card["limit_bytes"] = megabytes * MIB
        card.setdefault("signs", {})[Sign.DEVICE_READY] = hit.evidence


@on(
    "OOM",
    r"OOM when allocating (?:temporary )?tensor (?:with|of) shape "
    r"(?:\[([\d,\s]{0,200})\]|((?:dim \{ size: \d+ "
    r"\} ){1,9}))"
    r"(?: and type ([a-z]+?\d*?)(?=\s*on\s*/|\s))?(?: on (/\S{0,80}?) by allocator "
    rf"({_ALLOCATOR}))?",
)
def _tensor_refused(
    log: LogState, hit: Hit, dims: str | None, old_dims: str | None, *details: str | None
) -> None:
    spelling, device, allocator = details
    shape = tuple(map(int, re.findall(r"\d{1,19}", dims or old_dims or "")))
    dtype = dtype_name(spelling) if spelling else None
    failure = log.error(hit, NAME, tensor_bytes(shape, dtype), shape=shape, dtype=dtype)
    if allocator:
        name_pool(failure, allocator)
    # Constant folding runs on a device of its own, outside any job.
    failure.speculative |= bool(device and device.startswith("/device:CPU"))
    if allocator in ("cpu", "mklcpu"):
        failure.signs[Sign.RAM_REFUSED] = hit.evidence
    log.reported = failure


@on(
    "failed",
    r"(?:EXHAUSTED|xhausted|ExhaustedError):? (?:\{\{\S{0,200} \S{0,200}\}\} )?failed to allocate "
    r"memory",
)
@on("Op: node", r"\nfailed to allocate memory(?= \[)")
def _bare_refusal(log: LogState, hit: Hit) -> None:
    log.reported = log.error(hit, NAME, None)


@on("Dst", r"Dst tensor is not initialized")
def _copy_refused(log: LogState, hit: Hit) -> None:
    failure = log.reported = log.error(hit, NAME, None)
    failure.signs[Sign.HOST_COPY] = hit.evidence


@on(
    "[[ [Op:",
    r"\[(?:\[ (?:\{\{)?[Nn]ode:? ([\w./:-]+)(?:\}\})?(?: \(defined at ([^\n)]{1,200}):<int>\))?"
    r"(?: = \w+\[T=(DT_\w+))?|Op:(?!__inference)(\w+)\](?:\x20name:\x20([\w./-]+/))?)",
)
def _node(log: LogState, hit: Hit, node: str | None, file: str | None, *rest: str | None) -> None:
    """The first node after an error is the one that failed."""
    line, spelling, eager_op, scope = rest
    failure, log.reported = log.reported, None
    if failure is None:
        return
    if not failure.request.get("op"):
        failure.request["op"] = node or f"{scope or ''}{eager_op}"
    if spelling and failure.request.get("shape") is not None:
        failure.request["dtype"] = failure.request.get("dtype") or dtype_name(spelling)
    if file and line:
        failure.frames.append(Frame(file, int(line)))

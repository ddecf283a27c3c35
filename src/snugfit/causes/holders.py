"""Who holds the heap, in words."""

from collections import defaultdict

from snugfit.causes.attribution import Attribution
from snugfit.causes.purpose import optimizer_of
from snugfit.causes.tensor_groups import PRINTED_ERROR, TensorGroup
from snugfit.causes.weights import MOST_COPIES
from snugfit.records.diagnosis import Holder
from snugfit.records.heap import GRANULARITY, STATE, Chunk, Heap, Kind
from snugfit.records.incident import Executable
from snugfit.records.sizes import format_size
from snugfit.records.tensors import describe_tensor, item_size

_LONG_ROW = 4096  # Bytes. Shorter rows divide many sizes by chance.
_NUMBERS = {1: "slot", 2: "two slots"}
_ROLES = {
    Kind.WEIGHTS: "weights",
    Kind.GRADIENTS: "gradients",
    Kind.OPTIMIZER: "optimizer state",
    Kind.ACTIVATIONS: "activations",
    Kind.DATA: "a data set",
    Kind.WORKSPACE: "workspace",
    Kind.OTHER: "not identified",
}


def inferred_holders(attribution: Attribution, kinds: list[Kind]) -> list[Holder]:
    return [
        Holder(
            one.held,
            kind,
            what + _padding(one.held, one.copies * one.size),
            role,
            one.line,
            one.chunk_sizes,
        )
        for one, kind in zip(attribution.groups, kinds, strict=True)
        for what, role in [_describe(attribution, one, kind)]
    ]


def named_holders(heap: Heap) -> list[Holder]:
    """For a heap whose chunks know their owners, as a plan's and a snapshot's do."""
    owned: defaultdict[tuple[Kind, str], list[Chunk]] = defaultdict(list)
    for chunk in heap.chunks:
        if chunk.in_use:
            owned[chunk.owner[:2] if chunk.owner else (Kind.OTHER, "")].append(chunk)
    holders = [
        Holder(sum(chunk.size for chunk in chunks), kind, _contents(chunks), _role(kind, name))
        for (kind, name), chunks in owned.items()
    ]
    return sorted(holders, key=lambda holder: -holder.bytes)


def executable_holders(program: Executable) -> list[Holder]:
    return [
        Holder(size, owner.kind, describe_tensor(owner.shape or (), owner.dtype), owner.name, line)
        for size, owner, line in program.buffers
    ]


def _role(kind: Kind, name: str) -> str:
    return name if kind is Kind.OTHER and name else f"{_ROLES[kind]}: {name}".removesuffix(": ")


def _contents(chunks: list[Chunk]) -> str:
    largest = max(chunks, key=lambda chunk: chunk.requested or chunk.size)
    size = largest.requested or largest.size
    copies = sum((chunk.requested or chunk.size) == size for chunk in chunks)
    owner = largest.owner
    one = describe_tensor(owner.shape, owner.dtype) if owner and owner.shape else format_size(size)
    rest = len(chunks) - copies
    held = sum(chunk.size for chunk in chunks)
    return f"{copies} × {one}" + (f" and {rest} more" if rest else _padding(held, copies * size))


def _padding(held: int, asked: int) -> str:
    """What makes a row multiply out, since a chunk may be larger than its tensor."""
    return f" + {format_size(held - asked)} padding" if held > asked * (1 + PRINTED_ERROR) else ""


def _describe(attribution: Attribution, group: TensorGroup, kind: Kind) -> tuple[str, str]:
    request = attribution.incident.request
    one = ("" if group.exact else "about ") + format_size(group.size)
    if attribution.is_request_sized(group):
        if request.shape:
            one = describe_tensor(request.shape, request.dtype)
        role = _copies_of_weight(attribution, group) if kind in STATE else _ROLES[kind]
        return f"{group.copies} × {one}", "the request's size" if kind is Kind.OTHER else role
    if kind in STATE and (shape := _neighbouring_kernel(attribution, group)):
        return (
            f"{group.copies} × {describe_tensor(shape, request.dtype)}",
            "probably the next layer",
        )
    role = _copies_of_weight(attribution, group) if kind in STATE else _ROLES[kind]
    return f"{group.copies} × {one}", role if kind is Kind.OTHER else f"probably {role}"


def _copies_of_weight(attribution: Attribution, group: TensorGroup) -> str:
    optimizer = optimizer_of(attribution.incident)
    if optimizer and group.copies == 1 + optimizer[1]:
        return f"a weight and {optimizer[0]}'s {_NUMBERS[optimizer[1]]}"
    if group.copies > MOST_COPIES:
        return "weights and their copies"
    return "a weight" if group.copies == 1 else "one weight and its copies"


def _neighbouring_kernel(attribution: Attribution, group: TensorGroup) -> tuple[int, int] | None:
    """The layer after a dense one has as many rows as that one has columns."""
    request = attribution.incident.request
    item = item_size(request.dtype)
    if attribution.purpose not in STATE or not item or len(request.shape or ()) != 2:
        return None
    rows = (request.shape or (0, 0))[1]
    columns, spare = divmod(group.size, rows * item or 1)
    is_telling = group.exact and rows * item > _LONG_ROW and rows.bit_count() > 1
    return (rows, columns) if is_telling and spare < GRANULARITY and columns > 1 else None

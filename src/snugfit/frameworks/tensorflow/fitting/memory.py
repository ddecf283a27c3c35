"""What a function allocates when its nodes run one at a time, in their order."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from snugfit.frameworks.tensorflow.fitting.graph import CALLS, LOOPS, Copier, Function, Node, Port
from snugfit.frameworks.tensorflow.fitting.shapes import storage_of

SMALL = 4096  # Bytes. Anything smaller is neither scheduled nor counted.
_MOST_OVERLAPPING_ITERATIONS = 4

Block = tuple[int, Node, "Port | None"]  # Its size, and the tensor or the workspace that it is.


def count_copied_reads(function: Function, on_host: Collection[int]) -> Function:
    """A read usually shares its variable's buffer.

    It is a copy where the variable is on the host, or has had some of its rows gathered.
    """
    copied = set(on_host) | {
        node.inputs[0].value.variable for node in function.walk() if node.op == "ResourceGather"
    }
    copier = Copier(function)
    for node in function.nodes:
        new = copier.copy(node)
        if node.op == "ReadVariableOp" and node.inputs[0].value.variable in copied:
            new.outputs[0].size = new.outputs[0].value.size
        elif any(inner.op == "ReadVariableOp" for inner in node.inner()):
            new.bodies = {
                key: replace(count_copied_reads(body, copied), origin=body.origin)  # type: ignore[arg-type]
                for key, body in node.bodies.items()
            }
    return copier.finish()


def workspace_of(node: Node) -> int:
    inside = max(map(peak_of, node.bodies.values()), default=0)
    if node.op in LOOPS:
        inside *= min(node.attr["parallel_iterations"].i, _MOST_OVERLAPPING_ITERATIONS)
    elif node.op in CALLS or node.bodies:
        inside = max(0, inside - sum(port.size for port in node.outputs))
    return node.workspace + inside


def autotuning(function: Function) -> Iterator[tuple[bool, Block]]:
    """While it compiles, XLA tries each convolution on buffers of its own, in the same pool."""
    convolutions = [node for node in function.walk() if node.op.startswith("Conv")]
    if largest := max(convolutions, key=lambda node: node.workspace, default=None):
        ports = [port for port in (*largest.inputs, *largest.outputs) if port.value.size >= SMALL]
        blocks: list[Block] = [(port.value.size, largest, port) for port in dict.fromkeys(ports)]
        blocks.append((largest.workspace, largest, None))
        yield from ((is_made, block) for is_made in (True, False) for block in blocks)


def peak_of(function: Function) -> int:
    level = peak = 0
    for is_made, (size, _, _) in allocations(function):
        level += size if is_made else -size
        peak = max(peak, level)
    return peak


def allocations(
    function: Function, other_cards: Collection[str] = ()
) -> Iterator[tuple[bool, Block]]:
    """Each block when it is made (True) and when it is freed. The results are freed last."""
    last_use: dict[Port, Node | None] = {
        storage_of(port): node for node in function.nodes for port in node.inputs
    }
    last_use.update((storage_of(port), None) for port in function.results)
    held: dict[Port, Block] = {}
    for node in function.nodes:
        inputs = [storage_of(port) for port in node.inputs]
        made = node.outputs if node.device not in other_cards else []
        for port in made:
            if port.size < SMALL:
                continue
            spare = (inputs[n] for n in port.reuses if last_use[inputs[n]] is node)
            reused = next((one for one in spare if one in held and one.size >= port.size), None)
            held[port] = held.pop(reused) if reused else (port.size, node, port)
            if not reused:
                yield True, held[port]
        if node.device not in other_cards and (workspace := workspace_of(node)) >= SMALL:
            yield from ((is_made, (workspace, node, None)) for is_made in (True, False))
        for port in (*inputs, *made):
            if port in held and last_use.get(port, node) is node:
                yield False, held.pop(port)
    yield from ((False, block) for block in held.values())

"""An Incident with what follows from it, and the form in which a cause answers."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from snugfit.causes.attribution import Attribution
from snugfit.causes.holders import executable_holders, inferred_holders, named_holders
from snugfit.causes.programs import Program, programs_of
from snugfit.causes.purpose import phase, purpose
from snugfit.causes.settings import on_windows
from snugfit.causes.tensor_groups import PRINTED_ERROR, TensorGroup, tensor_groups
from snugfit.devices.cards import Card, match_card
from snugfit.devices.limits import context_bytes
from snugfit.records.diagnosis import Cause, Fix, Holder
from snugfit.records.heap import GRANULARITY, STATE, Kind
from snugfit.records.incident import Incident, Phase, Process, Sign
from snugfit.records.stack import is_training, pass_without_gradients

POOL_FIGURES = (Sign.REQUEST, Sign.LIMIT, Sign.IN_USE, Sign.ERROR)
FIGURES = (Sign.CARD_MEMORY, Sign.EXECUTABLE, *POOL_FIGURES)
_CAUSE_OF = dict.fromkeys(STATE, Cause.MODEL_STATE)
_CAUSE_OF |= {Kind.ACTIVATIONS: Cause.ACTIVATIONS, Kind.WORKSPACE: Cause.ACTIVATIONS}
_CAUSE_OF |= {Kind.DATA: Cause.DATASET_ON_DEVICE}
_SETTLED_STEPS = 3  # By then the optimizer has its slots, so each step needs what the last did.
_IDENTIFIED_SHARE = 0.5  # With less of the heap identified, the rest could outweigh it.
_CHUNKS_TO_CHECK = 1000  # Where owners are known, nearly every chunk has one.


@dataclass
class Finding:
    cause: Cause
    summary: str
    signs: tuple[Sign, ...] = ()  # The lines that prove it.
    fixes: list[Fix | None] = field(default_factory=list)
    notes: list[str | None] = field(default_factory=list)
    will_not_help: list[str | None] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    bring: list[str] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)  # In place of the case's.


class Case:
    def __init__(self, incident: Incident) -> None:
        self.incident = incident
        self.request, self.pool, self.device = incident.request, incident.pool, incident.device
        self.signs = incident.signs
        self.asked = incident.request.bytes or 0
        self.purpose = purpose(incident)
        self.phase = phase(incident)

    @cached_property
    def programs(self) -> list[Program]:
        return programs_of(self.incident)

    @property
    def has_script(self) -> bool:
        """Whether the user has code of their own to change."""
        return not self.programs or self.programs[0].has_script

    def passes_through(self, pattern: str, innermost: int = 0) -> bool:
        """Whether a frame, as "FILE FUNCTION", or the failing operation matches the pattern."""
        places = [frame.place for frame in self.incident.frames[-innermost:]]
        return bool(re.search(pattern, "\n".join([*places, self.request.op or ""]), re.MULTILINE))

    @cached_property
    def pass_without_gradients(self) -> Phase | None:
        if self.phase in (Phase.BACKWARD, Phase.GRADIENTS, Phase.OPTIMIZER):
            return None
        return pass_without_gradients(self.incident.frames)

    @cached_property
    def trains(self) -> bool | None:
        """None where the log does not show."""
        executable = self.incident.executable
        if self.incident.framework == "onnxruntime" or any(p.only_infers for p in self.programs):
            return False
        if is_training(self.incident.frames) or executable.has_gradients:
            return True
        if self.purpose in (Kind.GRADIENTS, Kind.OPTIMIZER):
            return True
        if executable.output_bytes and executable.argument_bytes:
            # A training step returns new weights, as large as those that it was given.
            returns_more = executable.output_bytes > 2 * executable.argument_bytes
            return False if returns_more else None
        return False if self.pass_without_gradients is Phase.GENERATION else None

    @property
    def uses_half_precision(self) -> bool:
        types = [self.request.dtype, *(one.owner.dtype for one in self.incident.executable.buffers)]
        casts = self.passes_through(r"autocast|convert_to_fp32|/bf16_|/fp16/|/precision/amp")
        is_stated = Sign.HALF_PRECISION in self.signs
        return casts or is_stated or any(name in ("float16", "bfloat16") for name in types)

    @property
    def is_quantised(self) -> bool:
        return (
            self.passes_through(r"bitsandbytes|quantizer|gptq|awq|kbit")
            or Sign.OVER_BUDGET in self.signs
        )

    @property
    def is_one_of_many_ranks(self) -> bool:
        label = re.fullmatch(r"(rank|default) ?\d+|\d+(,\d+.*)?", self.incident.process or "")
        if label or Sign.LAUNCHER in self.signs:
            return True
        return self.passes_through(r"/distributed(/|\.py)|multiprocessing/spawn")

    @property
    def was_loading_checkpoint(self) -> bool:
        has_trained = Sign.PROGRESS in self.signs or self.ran_steps
        is_past_it = (
            has_trained or Sign.RAM_NEARLY_FULL in self.signs or Sign.OFFLOADS in self.signs
        )
        return Sign.LOADING_CHECKPOINT in self.signs and not is_past_it

    @property
    def on_windows(self) -> bool:
        return on_windows(self.incident)

    @property
    def spilled_bytes(self) -> int:
        """What the pool holds beyond the card's size, which the Windows driver keeps in RAM."""
        card = self.device.total_bytes
        return max(0, (self.pool.in_use_bytes or 0) - card) if card and not self.on_host else 0

    @property
    def refused(self) -> bool:
        """Whether a pool refused a request that mattered."""
        said = Sign.REQUEST in self.signs or Sign.ERROR in self.signs
        held = (
            self.pool.in_use_bytes is not None
            or self.incident.heap.groups
            or self.incident.heap.bins
        )
        return bool(said or held or self.incident.heap.chunks) and self.incident.failed is not False

    @property
    def ran_steps(self) -> bool:
        return self.incident.steps_done >= _SETTLED_STEPS

    @property
    def on_host(self) -> bool:
        return self.pool.on_host

    @cached_property
    def card(self) -> Card | None:
        return match_card(self.device.name) if self.device.name and not self.on_host else None

    @property
    def card_bytes(self) -> int | None:
        if self.on_host:
            return None
        return self.device.total_bytes or (self.card.total_bytes if self.card else None)

    @property
    def capacity(self) -> int | None:
        """The most that the pool could have held."""
        if self.pool.limit_bytes is not None:
            return self.pool.limit_bytes
        if self.pool.reserved_bytes is not None and self.device.free_bytes is not None:
            return self.pool.reserved_bytes + self.device.free_bytes
        return self.device.free_at_start_bytes or self.card_bytes

    @property
    def headroom(self) -> int | None:
        """What the pool had yet to take from the system."""
        if self.pool.limit_bytes is None or self.pool.reserved_bytes is None:
            return None
        return self.pool.limit_bytes - self.pool.reserved_bytes

    @property
    def system_refused(self) -> bool:
        """The pool was allowed to grow by enough, so what failed was the memory behind it."""
        has_bfc_limit = self.incident.framework != "pytorch"
        rounded_up = self.asked * (1 + PRINTED_ERROR) + GRANULARITY
        return has_bfc_limit and bool(self.asked) and (self.headroom or 0) >= rounded_up

    @property
    def held_by_others(self) -> int | None:
        device = self.device
        if self.card_bytes is None:
            return None
        if device.free_at_start_bytes is not None:
            return max(0, self.card_bytes - device.free_at_start_bytes)
        if device.total_bytes is None or device.free_bytes is None:
            return None
        if (device.own_bytes or self.pool.reserved_bytes) is None:
            return None
        own = device.own_bytes or (self.pool.reserved_bytes or 0) + context_bytes(self.card)
        return max(0, device.total_bytes - device.free_bytes - own)

    @cached_property
    def other_processes(self) -> list[Process]:
        """Those that the error lists, less the job's own, which a container lists by number too."""
        listed, reserved = list(self.device.processes), self.pool.reserved_bytes
        if self.device.own_bytes is not None:
            return listed
        if reserved is None:
            return []
        could_be_own = [process for process in listed if process.bytes >= reserved]
        own = min(could_be_own, key=lambda process: process.bytes, default=None)
        return [process for process in listed if process != own]

    @cached_property
    def knows_owners(self) -> bool:
        return any(chunk.owner for chunk in self.incident.heap.chunks[:_CHUNKS_TO_CHECK]) or bool(
            self.request.owner or self.incident.earlier_models_bytes
        )

    @cached_property
    def attribution(self) -> Attribution:
        return Attribution(
            self.incident, self.purpose, tensor_groups(self.incident.heap, self.asked)
        )

    @cached_property
    def kinds(self) -> list[tuple[TensorGroup, Kind]]:
        return list(zip(self.attribution.groups, self.attribution.kinds(), strict=True))

    @cached_property
    def holders(self) -> list[Holder]:
        if self.knows_owners:
            return named_holders(self.incident.heap)
        if self.incident.executable.buffers:
            return executable_holders(self.incident.executable)
        return inferred_holders(self.attribution, [kind for _, kind in self.kinds])

    @cached_property
    def held(self) -> Counter[Cause]:
        """The bytes in use, by the cause that they point to."""
        program = self.incident.executable
        if program.temporary_bytes is not None:
            arguments = program.argument_bytes or 0
            fresh = max(0, (program.output_bytes or 0) - arguments)  # The rest is the new state.
            return Counter(
                {Cause.MODEL_STATE: arguments, Cause.ACTIVATIONS: program.temporary_bytes + fresh}
            )
        held: Counter[Cause] = Counter()
        for holder in self.holders:
            held[_CAUSE_OF.get(holder.kind, Cause.UNKNOWN)] += holder.bytes
        return held

    @cached_property
    def blame(self) -> Counter[Cause]:
        """`held`, with the request."""
        blame = self.held.copy()
        if self.incident.executable.temporary_bytes is None:
            blame[self.request_points_to] += self.asked
        return +blame

    @property
    def sees_heap(self) -> bool:
        """Whether the holders account for enough of what is in use to go by."""
        known = self.blame.total() - self.blame[Cause.UNKNOWN]
        whole = max(self.blame.total(), (self.pool.in_use_bytes or 0) + self.asked)
        has_program = self.incident.executable.temporary_bytes is not None
        return has_program or (bool(self.held) and known >= _IDENTIFIED_SHARE * whole)

    @property
    def request_points_to(self) -> Cause:
        if self.purpose is None and self.incident.compiled and self.attribution.groups:
            is_copy = any(map(self.attribution.is_request_sized, self.attribution.groups))
            return Cause.UNKNOWN if is_copy else Cause.ACTIVATIONS
        return _CAUSE_OF.get(self.purpose, Cause.UNKNOWN) if self.purpose else Cause.UNKNOWN

    @property
    def batch_size(self) -> int | None:
        shape = self.request.shape or ()
        stated = self.incident.batch_size
        if self.pass_without_gradients and len(shape) < 2:
            return None  # The one that was printed is most likely the training batch.
        if self.knows_owners or self.purpose is not Kind.ACTIVATIONS or len(shape) < 2:
            return stated
        if len(shape) == 2 or "backpropfilter" in (self.request.op or "").lower():
            return stated if stated else None  # Rows may be the batch times a length.
        return shape[0] if shape[0] > 1 or not stated else stated

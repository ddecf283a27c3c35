"""What each family of chunks is, from how its size and count relate to the request's."""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from snugfit.causes.families import Family
from snugfit.causes.purpose import WHOLE_DATA_SET, is_recurrent
from snugfit.records.heap import Kind
from snugfit.records.incident import Incident
from snugfit.records.sizes import KIB
from snugfit.records.tensors import item_size

STATE = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER)


@dataclass
class Attribution:
    """Weights stand for all model state here, since a size can't tell a weight from its slots."""

    incident: Incident
    purpose: Kind | None
    families: list[Family]

    def kinds(self) -> list[Kind]:
        sure = [self._kind(family) for family in self.families]
        held: Counter[Kind | None] = Counter()
        for family, kind in zip(self.families, sure, strict=True):
            held[kind] += family.held
        rest = self._default(held)
        return [kind or rest for kind in sure]

    def is_request_sized(self, family: Family) -> bool:
        size = self.incident.request.bytes
        return size is not None and -size * 0.003 <= family.size - size < max(256, size * 0.003)

    @cached_property
    def copies_per_weight(self) -> int | None:
        """An optimizer copies every weight alike, so many sizes share one count."""
        small = [f for f in self.families if f.exact and 512 <= f.size < self._in_use / 20]
        counts = Counter(family.copies for family in small if 2 <= family.copies <= 6)
        enough = 2 if len(small) <= 8 else 3
        return next((copies for copies, sizes in counts.most_common(1) if sizes >= enough), None)

    @cached_property
    def _item(self) -> int:
        return item_size(self.incident.request.dtype) or 4

    @cached_property
    def _batch_shape(self) -> tuple[int, ...]:
        """The request's shape, where it leads with the batch."""
        shape = self.incident.request.shape or ()
        leads = self.purpose is Kind.ACTIVATIONS and len(shape) > 1 and all(shape)
        return shape if leads and (shape[0] > 1 or math.prod(shape) > 4096) else ()

    @cached_property
    def _in_use(self) -> int:
        return self.incident.pool.in_use_bytes or sum(family.held for family in self.families)

    def _default(self, held: Counter[Kind | None]) -> Kind:
        leader = max((Kind.WEIGHTS, Kind.ACTIVATIONS), key=lambda kind: held[kind])
        if self.incident.compiled:  # Between compiled steps only their arguments stay.
            return Kind.WEIGHTS if self.copies_per_weight else Kind.OTHER
        if held[leader] >= (0.15 if self.purpose else 0.5) * self._in_use:
            return leader
        if self.purpose in STATE:
            return Kind.WEIGHTS
        return Kind.ACTIVATIONS if self.purpose is Kind.ACTIVATIONS else Kind.OTHER

    def _kind(self, family: Family) -> Kind | None:
        if self.is_request_sized(family) and self.purpose:
            return Kind.WEIGHTS if self.purpose in STATE else self.purpose
        if self._is_data_set(family):
            return Kind.DATA
        if self._is_multiple_of_request(family) and self.purpose in (Kind.ACTIVATIONS, Kind.DATA):
            return self.purpose
        if self._is_weight(family):
            return Kind.WEIGHTS
        lacks_slots = self.purpose is Kind.ACTIVATIONS and family.copies < (
            self.copies_per_weight or 0
        )
        return Kind.ACTIVATIONS if lacks_slots or self._is_feature_map(family) else None

    def _is_multiple_of_request(self, family: Family) -> bool:
        """Layers double and halve their channels and sides."""
        size = self.incident.request.bytes
        if not size or size < 64 * KIB or not family.exact:
            return False
        ratio = Fraction(family.size, size)
        if len(self._batch_shape) == 2 and not is_recurrent(self.incident):
            return ratio in (Fraction(1, 4), Fraction(1, 2), 2, 4)  # Larger, it may be a kernel.
        return ratio <= 32 and 384 % ratio.denominator == 0 and 96 % ratio.numerator == 0

    def _is_weight(self, family: Family) -> bool:
        if family.exact and family.copies > 1 and self._batch_shape:
            per_sample = self._batch_shape[0] * self._item
            if family.size % per_sample >= 256 or (family.size % per_sample and family.copies > 2):
                return not self._is_recurrent_state(family)
        shape = self.incident.request.shape or ()
        if self.purpose in STATE and len(shape) == 2 and all(shape) and family.copies > 1:
            return any(family.size % (side * self._item) == 0 for side in shape)
        is_everything = family.held > 0.9 * self._in_use and 2 <= family.copies <= 4
        if is_everything and family.size > 4 * (self.incident.request.bytes or family.size):
            return not self._is_feature_map(family, strictly=True)  # Those come in many sizes.
        if self.purpose is None and not self.incident.compiled:
            # With no request to compare, sizes that are powers of two could be anything.
            is_telling = family.size.bit_count() > 2 or family.copies > 8
            return is_telling and (
                self._has_biases(family) or family.copies == self.copies_per_weight
            )
        return family.copies == self.copies_per_weight and not self._is_feature_map(family, True)

    def _has_biases(self, family: Family) -> bool:
        """Whether there are about as many short vectors as it has copies, as long as a row."""
        return family.copies > 2 and any(
            family.size % length < 256 and length * 16 < family.size
            for other in self.families
            if 512 <= other.size <= 64 * KIB and 0.8 <= other.copies / family.copies <= 1.5
            for length in range(other.size, other.size - 256, -16)
        )

    def _is_recurrent_state(self, family: Family) -> bool:
        return family.copies > 8 and is_recurrent(self.incident)

    def _is_feature_map(self, family: Family, strictly: bool = False) -> bool:
        """Whether it is the batch times channels times a square. Strictly: near the request's."""
        shape = self._batch_shape
        if len(shape) != 4 or not family.exact or family.size % (shape[0] * self._item):
            return False
        values = family.size // (shape[0] * self._item)
        for channels in (1, 3, *range(8, 2049, 8)):
            side = math.isqrt(values // channels)
            if side > 6 and side * side * channels == values:
                near = any(abs(side - shape[2] * scale) <= 3 * scale for scale in (1, 2, 4))
                if not strictly or (near and channels <= 2 * max(shape[1:][::2])):
                    return True
        return False

    def _is_data_set(self, family: Family) -> bool:
        request = self.incident.request.bytes or 0
        if family.held < 0.12 * self._in_use or family.copies > 4:
            return False
        if self.purpose is Kind.DATA:
            return family.size >= request / 2 and family.copies != self.copies_per_weight
        if family.size < 4.5 * request or (self.purpose in STATE and family.copies > 1):
            return False
        return self._holds_images(family) or self._stands_alone(family)

    def _holds_images(self, family: Family) -> bool:
        """Thousands of RGB images of the size that the failing layer works on."""
        shape = self._batch_shape
        if len(shape) != 4 or not family.exact or self._is_multiple_of_request(family):
            return False
        pixels = shape[2] * (shape[1] if shape[1] == shape[2] else shape[3])
        count, remainder = divmod(family.size, pixels * 3 * 4)
        is_plural = count >= max(WHOLE_DATA_SET, 40 * shape[0])
        return is_plural and not remainder and family.copies != self.copies_per_weight

    def _stands_alone(self, family: Family) -> bool:
        """Making a weight takes twice its size or more, and a feature map has smaller kin."""
        peak = self.incident.pool.peak_bytes or self._in_use
        others = [other.size for other in self.families if other is not family]
        dwarfs_the_rest = family.size >= 3 * max(others, default=0)
        is_activation = self._is_feature_map(family, strictly=True) or self._batch_is_everything
        return (
            family.copies == 1
            and family.size > 0.45 * peak
            and dwarfs_the_rest
            and not is_activation
        )

    @property
    def _batch_is_everything(self) -> bool:
        return bool(self._batch_shape) and self._batch_shape[0] >= WHOLE_DATA_SET

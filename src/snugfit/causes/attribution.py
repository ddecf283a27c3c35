"""What each group of chunks is, from how its size and count relate to the request's."""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from snugfit.causes.purpose import WHOLE_DATA_SET, is_recurrent
from snugfit.causes.tensor_groups import TensorGroup
from snugfit.causes.weights import COPIES_IN_TWO_MODELS, MOST_COPIES, USUAL_COPIES
from snugfit.records.heap import GRANULARITY, STATE, Kind
from snugfit.records.incident import Incident
from snugfit.records.sizes import KIB, MIB
from snugfit.records.tensors import item_size

_SAME_SIZE = 0.003  # A request's size is often known only as printed, to two decimals of a unit.
# Weights.
_SHORTEST_VECTOR, _LONGEST_VECTOR = 512, 64 * KIB  # A bias. Scalars all take 256 bytes.
_BIASES_PER_KERNEL = (0.8, 1.5)  # About one, give or take copies that are being made.
_FEWEST_ROWS = 16  # Of a kernel, so that it is not taken for another vector.
_SMALL_SHARE = 1 / 20  # Of the heap. Smaller tensors are counted to learn the copies per weight.
_FEW_SIZES = 8  # Among so few, two sizes that share a count are a pattern. Among more, three.
_NEARLY_ALL = 0.9  # Of the heap.
_LAYER_RATIO = 4  # One layer changes the size of a feature map by at most this factor.
_FAR_LARGER = 4.5  # The same, with the borders that a convolution trims.
_WINDOWS = (3, 5, 7)  # Of convolutions. With a window of 1, any square would pass for a kernel.
_FEWEST_CHANNELS = 32  # With fewer, a kernel is too small to matter.
# Activations.
_SMALLEST_ACTIVATION = 64 * KIB  # Ratios to a smaller request come about by chance.
_LARGEST_RATIO = 32  # To the request, over five poolings.
_NUMERATORS, _DENOMINATORS = 96, 384  # A simple ratio's terms divide these: twos, and one 3.
_SMALLEST_SAMPLE = 4096  # Values. A smaller tensor that leads with 1 is no batch of one.
_CHANNELS = (1, 3, *range(8, 2049, 8))  # Of images, and of the layers in common networks.
_SMALLEST_SIDE = 7  # Of a feature map, as at the end of a ResNet.
_SMALLEST_IN_A_PYRAMID = 32 * MIB  # Small sizes are in simple ratios by chance.
_ODD_FACTOR_OF_A_WEIGHT = 625  # At most, where its sides are round numbers such as 1600 and 6400.
_BORDER = 3  # What convolutions without padding take from a side.
# The share of the heap that makes one kind the default, with a request that agrees and without.
_LEADING_SHARE, _MAJORITY = 0.15, 0.5
# Data sets.
_DATA_SET_SHARE = 0.12  # Of the heap. A smaller one is not what filled it.
_DATA_SET_COPIES = 4  # Casting and scaling a data set makes a few copies of it.
_BATCHES_IN_A_DATA_SET = 40  # At least. No activation is so many times its batch of images.
_RGB_PIXEL = 3 * 4  # Bytes, in float32.
_ALONE_SHARE = 0.45  # Of the peak. A weight this large could not have been initialised.
_ALONE_RATIO = 3  # To the next size. Feature maps come in steps of two.


@dataclass
class Attribution:
    """Weights stand for all model state here, since a size can't tell a weight from its slots."""

    incident: Incident
    purpose: Kind | None
    groups: list[TensorGroup]

    def kinds(self) -> list[Kind]:
        sure = [self._kind(group) for group in self.groups]
        held: Counter[Kind | None] = Counter()
        for group, kind in zip(self.groups, sure, strict=True):
            held[kind] += group.held
        rest = self._default(held)
        return [kind or rest for kind in sure]

    def is_request_sized(self, group: TensorGroup) -> bool:
        size = self.incident.request.bytes
        if size is None:
            return False
        return -size * _SAME_SIZE <= group.size - size < max(GRANULARITY, size * _SAME_SIZE)

    @cached_property
    def copies_per_weight(self) -> int | None:
        """The count that many small sizes share, since an optimizer copies every weight alike."""
        most = self._in_use * _SMALL_SHARE
        small = [one for one in self.groups if one.exact and _SHORTEST_VECTOR <= one.size < most]
        counts = Counter(one.copies for one in small if 1 < one.copies <= MOST_COPIES)
        enough = 2 if len(small) <= _FEW_SIZES else 3
        return next((copies for copies, sizes in counts.most_common(1) if sizes >= enough), None)

    @cached_property
    def _item(self) -> int:
        return item_size(self.incident.request.dtype) or 4

    @cached_property
    def _batch_shape(self) -> tuple[int, ...]:
        """The request's shape, where it leads with the batch."""
        shape = self.incident.request.shape or ()
        leads = self.purpose is Kind.ACTIVATIONS and len(shape) > 1 and all(shape)
        return shape if leads and (shape[0] > 1 or math.prod(shape) > _SMALLEST_SAMPLE) else ()

    @cached_property
    def _in_use(self) -> int:
        return self.incident.pool.in_use_bytes or sum(group.held for group in self.groups)

    def _default(self, held: Counter[Kind | None]) -> Kind:
        leader = max((Kind.WEIGHTS, Kind.ACTIVATIONS), key=lambda kind: held[kind])
        if self.incident.compiled:  # Between compiled steps only their arguments stay.
            return Kind.WEIGHTS if self.copies_per_weight else Kind.OTHER
        if held[leader] >= (_LEADING_SHARE if self.purpose else _MAJORITY) * self._in_use:
            return leader
        if self.purpose in STATE:
            return Kind.WEIGHTS
        return Kind.ACTIVATIONS if self.purpose is Kind.ACTIVATIONS else Kind.OTHER

    def _kind(self, group: TensorGroup) -> Kind | None:
        if self.is_request_sized(group) and self.purpose:
            return Kind.WEIGHTS if self.purpose in STATE else self.purpose
        if self._is_kernel(group):
            return Kind.WEIGHTS
        if self._is_data_set(group):
            return Kind.DATA
        if self._is_multiple_of_request(group) and self.purpose in (Kind.ACTIVATIONS, Kind.DATA):
            return self.purpose
        if self._is_weight(group):
            return Kind.WEIGHTS
        if self.purpose is None and self._is_in_a_pyramid(group):
            return Kind.ACTIVATIONS
        lacks_slots = self.purpose is Kind.ACTIVATIONS and group.copies < (
            self.copies_per_weight or 0
        )
        return Kind.ACTIVATIONS if lacks_slots or self._is_feature_map(group) else None

    def _is_kernel(self, group: TensorGroup) -> bool:
        """Whether it is k × k × C × C values, for a channel count in the request's shape."""
        shape = self.incident.request.shape or ()
        if len(shape) != 4 or not group.exact:
            return False
        if self.purpose in STATE:
            counts: tuple[int, ...] = shape[2:]
        else:  # Channels come last unless the last two sides are the equal ones.
            counts = shape[1:2] if shape[2] == shape[3] != shape[1] else shape[3:]
        return any(
            0 <= group.size - (window * channels) ** 2 * 4 < GRANULARITY
            for channels in counts
            for window in _WINDOWS
            if channels >= _FEWEST_CHANNELS
        )

    def _is_multiple_of_request(self, group: TensorGroup) -> bool:
        """Layers double and halve their channels and sides."""
        size = self.incident.request.bytes
        if not size or size < _SMALLEST_ACTIVATION or not group.exact:
            return False
        ratio = Fraction(group.size, size)
        if len(self._batch_shape) == 2 and not is_recurrent(self.incident):
            return ratio in (Fraction(1, 4), Fraction(1, 2), 2, 4)  # Larger, it may be a kernel.
        is_simple = not (_DENOMINATORS % ratio.denominator or _NUMERATORS % ratio.numerator)
        return is_simple and ratio <= _LARGEST_RATIO

    def _is_in_a_pyramid(self, group: TensorGroup) -> bool:
        """Feature maps halve from layer to layer, and their sizes have an image's odd sides."""
        odd_factor = group.size // (group.size & -group.size)
        ratios = {Fraction(group.size, other.size) for other in self.groups if other.exact}
        halves = any(max(ratio, 1 / ratio) in (2, _LAYER_RATIO) for ratio in ratios)
        is_telling = group.size >= _SMALLEST_IN_A_PYRAMID and odd_factor > _ODD_FACTOR_OF_A_WEIGHT
        return halves and is_telling and not self.incident.compiled

    def _is_weight(self, group: TensorGroup) -> bool:
        if group.exact and group.copies > 1 and self._batch_shape:
            per_sample = self._batch_shape[0] * self._item
            spare = group.size % per_sample
            if spare >= GRANULARITY or (spare and group.copies > 2):
                return not self._is_recurrent_state(group)
        shape = self.incident.request.shape or ()
        if self.purpose in STATE and len(shape) == 2 and all(shape) and group.copies > 1:
            return any(group.size % (side * self._item) == 0 for side in shape)
        is_everything = group.held > _NEARLY_ALL * self._in_use and 1 < group.copies <= USUAL_COPIES
        if is_everything and group.size > _LAYER_RATIO * (
            self.incident.request.bytes or group.size
        ):
            return not self._is_feature_map(group, strictly=True)
        if self.purpose is None and not self.incident.compiled:
            # With no request to compare, sizes that are powers of two could be anything.
            is_telling = group.size.bit_count() > 2 or group.copies > COPIES_IN_TWO_MODELS
            return is_telling and (self.has_biases(group) or group.copies == self.copies_per_weight)
        return group.copies == self.copies_per_weight and not self._is_feature_map(group, True)

    def has_biases(self, group: TensorGroup) -> bool:
        """Whether there are about as many short vectors as it has copies, as long as a row."""
        fewest, most = _BIASES_PER_KERNEL
        return group.copies > 2 and any(
            group.size % length < GRANULARITY and length * _FEWEST_ROWS < group.size
            for other in self.groups
            if _SHORTEST_VECTOR <= other.size <= _LONGEST_VECTOR
            and fewest <= other.copies / group.copies <= most
            for length in range(other.size, other.size - GRANULARITY, -4 * 4)  # Of four floats.
        )

    def _is_recurrent_state(self, group: TensorGroup) -> bool:
        return group.copies > COPIES_IN_TWO_MODELS and is_recurrent(self.incident)

    def _is_feature_map(self, group: TensorGroup, strictly: bool = False) -> bool:
        """Whether it is the batch times channels times a square. Strictly: near the request's."""
        shape = self._batch_shape
        if len(shape) != 4 or not group.exact or group.size % (shape[0] * self._item):
            return False
        values = group.size // (shape[0] * self._item)
        for channels in _CHANNELS:
            side = math.isqrt(values // channels)
            if side >= _SMALLEST_SIDE and side * side * channels == values:
                near = any(abs(side - shape[2] * scale) <= _BORDER * scale for scale in (1, 2, 4))
                if not strictly or (near and channels <= 2 * max(shape[1:][::2])):
                    return True
        return False

    def _is_data_set(self, group: TensorGroup) -> bool:
        request = self.incident.request.bytes or 0
        if group.held < _DATA_SET_SHARE * self._in_use or group.copies > _DATA_SET_COPIES:
            return False
        if self.purpose is Kind.DATA:
            return group.size >= request / 2 and group.copies != self.copies_per_weight
        if group.size < _FAR_LARGER * request or (self.purpose in STATE and group.copies > 1):
            return False
        return self._holds_images(group) or self._stands_alone(group)

    def _holds_images(self, group: TensorGroup) -> bool:
        """Thousands of RGB images of the size that the failing layer works on."""
        shape = self._batch_shape
        if len(shape) != 4 or not group.exact or self._is_multiple_of_request(group):
            return False
        pixels = shape[2] * (shape[1] if shape[1] == shape[2] else shape[3])
        count, remainder = divmod(group.size, pixels * _RGB_PIXEL)
        is_plural = count >= max(WHOLE_DATA_SET, _BATCHES_IN_A_DATA_SET * shape[0])
        return is_plural and not remainder and group.copies != self.copies_per_weight

    def _stands_alone(self, group: TensorGroup) -> bool:
        """Whether it is one tensor too large to be a weight, with no feature maps near its size."""
        peak = self.incident.pool.peak_bytes or self._in_use
        others = [other.size for other in self.groups if other is not group]
        dwarfs_the_rest = group.size >= _ALONE_RATIO * max(others, default=0)
        is_activation = self._is_feature_map(group, strictly=True) or self._batch_is_everything
        return (
            group.copies == 1
            and group.size > _ALONE_SHARE * peak
            and dwarfs_the_rest
            and not is_activation
        )

    @property
    def _batch_is_everything(self) -> bool:
        return bool(self._batch_shape) and self._batch_shape[0] >= WHOLE_DATA_SET

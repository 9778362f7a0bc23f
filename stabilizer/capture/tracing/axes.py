"""Where a projection's features lie among a tensor's axes, and how that gives the heads.

A projection turns each token into features. The model then reshapes, permutes and slices them, and the
product of queries and keys sums over some. The features that are left over number the heads, wherever they
have gone: to an axis of their own, into the batch, or among the queries. The other axes count tokens, blocks
or sequences. Everything here is arithmetic on shapes.
"""

import math
import string
from dataclasses import dataclass
from functools import cached_property, lru_cache

from torch import Tensor

Shape = tuple[int, ...]
# For each axis, the digits of its index that count features, as (step, size), the lowest first. An axis of
# sequences * heads has ((1, heads),), and one of heads * sequences has ((sequences, heads),).
Features = tuple[tuple[tuple[int, int], ...], ...]

_SEQUENCE, _HEAD, _QUERY = range(3)  # what a digit of a row's index counts


def all_features(size: int) -> tuple[tuple[int, int], ...]:
    """Return the digits of an axis of this size that counts nothing but features."""
    return ((1, size),) if size > 1 else ()


def features_on_axis(axis: int, shape: Shape) -> Features:
    """Return the features of a tensor that has them all on one axis."""
    return tuple(all_features(size) if n == axis % len(shape) else () for n, size in enumerate(shape))


def feature_count(features: Features) -> int:
    """Return how many features there are on all axes together."""
    return math.prod(size for digits in features for _, size in digits)


@lru_cache(maxsize=1024)
def reshaped(features: Features, old: Shape, new: Shape) -> Features | None:
    """Follow the features through a reshape. Return None if a new axis cuts across a digit.

    >>> reshaped(((), ((1, 3),), (), ((1, 8),)), (2, 3, 10, 8), (6, 10, 8))
    (((1, 3),), (), ((1, 8),))
    """
    if math.prod(old) != math.prod(new) or 0 in old:
        return None
    spans: list[list[int]] = []  # [first step, last step * size] in the flat index
    for axis in reversed(range(len(old))):
        for step, size in features[axis]:
            start = step * math.prod(old[axis + 1 :])
            if spans and spans[-1][1] == start:
                spans[-1][1] *= size
            else:
                spans.append([start, start * size])
    result = []
    for axis, size in enumerate(new):
        unit = math.prod(new[axis + 1 :])
        cuts = [(max(start, unit), min(stop, unit * size), start, stop) for start, stop in spans]
        cuts = [cut for cut in cuts if cut[0] < cut[1]]
        if any(a % unit or a % start or b % a or stop % b or unit * size % b for a, b, start, stop in cuts):
            return None
        result.append(tuple((a // unit, b // a) for a, b, *_ in cuts))
    return tuple(result)


@lru_cache(maxsize=1024)
def resized(features: Features, old: Shape, new: Shape) -> Features | None:
    """Follow the features through an operation that may broadcast, cut or lengthen axes, in their order."""
    extra = len(new) - len(old)
    changed = [n for n, size in enumerate(old) if extra >= 0 and size not in (1, new[n + extra])]
    if extra < 0 or (extra and changed) or (len(changed) > 1 and any(features[n] for n in changed)):
        return None
    return _move_axes(features, old, new, tuple(range(extra, len(new))))


@lru_cache(maxsize=1024)
def viewed(features: Features, old: Shape, new: Shape, before: Shape, after: Shape) -> Features | None:
    """Follow the features through a view that merges and splits no axes, by the strides before and after."""
    places = {stride: axis for axis, stride in enumerate(after) if new[axis] > 1}
    # A slice with a step changes the stride, but not the place.
    stepped = [n if len(old) == len(new) and after[n] not in before else None for n in range(len(old))]
    return _move_axes(features, old, new, tuple(map(places.get, before, stepped)))


def _move_axes(features: Features, old: Shape, new: Shape, places: tuple[int | None, ...]) -> Features | None:
    """Carry each old axis's features to its new place, which is None for an axis that is gone."""
    result = [all_features(1)] * len(new)
    for digits, size, place in zip(features, old, places, strict=True):
        if not digits:
            continue
        if place is not None and new[place] == size:
            result[place] = digits
        elif digits != all_features(size):
            return None  # some of sequences * heads: which heads they are is not known
        elif place is not None:
            result[place] = all_features(new[place])
    return tuple(result)


@lru_cache(maxsize=256)
def einsum_labels(equation: str, *axes: int) -> tuple[str, ...]:
    """Return a letter for every axis of an einsum's operands and result, given how many each has.

    >>> einsum_labels("...qd,...kd->...qk", 4, 3, 4)
    ('YZqd', 'Zkd', 'YZqk')
    """
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    return tuple(
        labels.replace("...", spare[len(spare) - (n - len(labels) + 3) :])
        for labels, n in zip(parts, axes, strict=True)
    )


@dataclass(frozen=True)
class RowLayout:
    """How sequences, heads and queries share the rows of an attention matrix."""

    shape: Shape  # of the rows, with the queries' axis last
    features: Features  # which number the heads

    @property
    def heads(self) -> int:
        return feature_count(self.features)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of sequences, heads and queries."""
        queries = self.shape[-1] // feature_count(self.features[-1:])
        return math.prod(self.shape[:-1]) // feature_count(self.features[:-1]), self.heads, queries

    def to_standard_axes(self, tensor: Tensor) -> Tensor:
        """Rearrange what broadcasts to [*shape, X] as [B or 1, H or 1, T or 1, X]."""
        *rows, width = (1,) * (len(self.shape) + 1 - tensor.ndim) + tensor.shape
        digits = self._digits
        held = [1 if rows[axis] == 1 else size for axis, size, _ in digits]
        groups = [[n for n, digit in enumerate(digits) if digit[2] == role] for role in range(3)]
        sizes = [[digits[n][1] if any(held[m] != 1 for m in group) else 1 for n in group] for group in groups]
        tensor = tensor.reshape(*held, width).permute(*(n for group in groups for n in group), -1)
        return tensor.expand(*(n for group in sizes for n in group), -1).reshape(
            *map(math.prod, sizes), width
        )

    def broadcast_heads(self, values: Tensor) -> Tensor:
        """Turn one value for each head into a tensor that broadcasts to ``shape``."""
        values = values.reshape([size if role == _HEAD else 1 for _, size, role in self._digits])
        values = values.expand([size if self.features[axis] else 1 for axis, size, _ in self._digits])
        return values.reshape([size if self.features[axis] else 1 for axis, size in enumerate(self.shape)])

    @cached_property
    def _digits(self) -> list[tuple[int, int, int]]:
        """(axis, size, role) for every digit of a row's index, the highest first."""
        found = []
        for axis, rest in enumerate(self.shape):
            role = _QUERY if axis == len(self.shape) - 1 else _SEQUENCE
            for step, size in reversed(self.features[axis]):
                found += [(axis, rest // (step * size), role), (axis, size, _HEAD)]
                rest = step
            found.append((axis, rest, role))
        return found

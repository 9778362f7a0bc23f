"""Which input each projected tensor came from, and where its features have gone since.

Attention is given only q and k, and their shapes settle neither of two questions. Which axis holds the heads?
It may hold blocks or tokens instead, so the features are followed from the projection that made them. And are
q and k the same tokens, so that a hidden key marks a padded query? Cross-attention is often square too.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from . import axes
from .axes import Features, RowLayout, Shape
from .chosen_masks import ChosenMasks
from .scores import PRODUCTS, ScoreTraces, labelled_operands

# The argument that holds a projection's input, and the axis of its features.
_PROJECTIONS = {"linear": (0, -1), "addmm": (1, -1), "mm": (0, -1), "matmul": (0, -1)}
_PROJECTIONS |= {f"conv{n}d": (0, -1 - n) for n in (1, 2, 3)}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_VIEWS = {"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "get"}
_VIEWS |= {"getitem", "select", "unbind", "unfold", "as_strided"}
_JOINS = {"cat", "concat", "concatenate", "stack"}
_POOLS = {"amax", "amin", "max", "min", "mean", "sum"}
_FIRST_ONLY = _RESHAPES | _VIEWS | {"to", "type_as", "expand_as"}  # other arguments only lend a form


class _Origin(NamedTuple):
    """The projection that a tensor was computed from."""

    source: weakref.ref[Tensor]  # weak, or checkpointed activations would outlive their block
    tokens: int  # in all sequences together
    scope: object  # the module call in which it ran
    features: Features | None  # None once they are lost
    part: object  # the same for tensors with the same features of one projection
    complete: bool  # False if heads may have been split off before the projection


class Origins:
    """Follows tensors from the layers that projected them."""

    def __init__(self) -> None:
        self.chosen_masks = ChosenMasks()
        self.scores = ScoreTraces()
        self._known: dict[int, tuple[weakref.ref[Tensor], _Origin, Shape]] = {}
        self._weights = WeakIdKeyDictionary()  # views and casts of parameters
        self._recent: deque[Tensor] = deque(maxlen=4)  # keeps the inputs of q, k and v comparable

    def __contains__(self, tensor: Any) -> bool:
        return self._get(tensor) is not None

    def record(self, name: str, args: tuple[Any, ...], kwargs: Any, result: Any, scope: object) -> None:
        """Note an operation that ran in the module call ``scope``."""
        results = result if isinstance(result, (tuple, list)) else (result,)
        if not args or not results or not isinstance(results[0], Tensor):
            return
        if name in _FIRST_ONLY and self._is_weight(args[0]):
            for view in results:
                self._weights[view] = None
        index, axis = _PROJECTIONS.get(name, (len(args), 0))
        if len(args) > index + 1 and (name != "matmul" or args[1].ndim == 2):
            self._record_projection(args[index], axis, result, scope)
        elif name in PRODUCTS:
            self._record_product(name, args, kwargs, result, scope)
        elif name in _JOINS:
            self._record_join(name, args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0), result)
        else:
            operands = args[0] if isinstance(args[0], (tuple, list)) else args
            known = [x for x in (args[:1] if name in _FIRST_ONLY else operands) if x in self]
            if known:
                for tensor in results:
                    if isinstance(tensor, Tensor):
                        self._record_other(name, args, kwargs, max(known, key=Tensor.numel), tensor)

    def same_tokens(self, query: Tensor, key: Tensor) -> bool | Tensor:
        """Return whether both were projected from one input. Without evidence, they were."""
        first, second = self._get(query), self._get(key)
        if first is None or second is None or first.source is second.source:
            return True
        return same_values(first.source(), second.source())

    def features(self, tensor: Tensor) -> Features | None:
        """Return where the projection's features lie among the tensor's axes, or None if that is unknown."""
        origin = self._get(tensor)
        return None if origin is None else origin.features

    def row_layout(self, query: Tensor, key: Tensor, labels: Sequence[str], shape: Shape) -> RowLayout | None:
        """Return where the heads lie among a product's rows, or None if its operands do not show it.

        ``labels`` name the axes of the query, of the key, and of the product's rows, which have ``shape``.
        """
        origin, rows = self._get(query), dict(zip(labels[2], shape, strict=True))
        ours, theirs = (
            self._features_in_product(x, own, rows) for x, own in zip((query, key), labels, strict=False)
        )
        if origin is None:  # learned queries. The keys' heads may be shared, so an axis of heads says more.
            keys_tell = len(shape) == 2 or is_expanded_over_heads(query)
            return RowLayout(shape, theirs) if theirs and any(theirs) and keys_tell else None
        if ours is None or origin.features is None:
            return None
        if not any(digits for x, digits in zip(labels[0], origin.features, strict=True) if x not in rows):
            ours = (*ours[:-1], ())  # it sums over tokens, so features attend to features
        heads = tuple(a or b for a, b in zip(ours, theirs or ours, strict=True))
        if not any(heads[:-1]) and math.prod(shape[1:-1]) > 1 and (heads[-1] or theirs is None):
            return None  # an axis that looks like heads, and that nothing explains
        if any(heads[n] not in ((), axes.all_features(shape[n])) for n in range(1, len(shape) - 1)):
            return None  # or that the features explain only in part
        return RowLayout(shape, heads) if any(heads) or origin.complete else None

    def assume_row_layout(self, query: Tensor, shape: Shape) -> RowLayout | None:
        """Take the rows as [B, T] or [B, H, T], unless the query's tokens do not fill B and T."""
        origin = self._get(query)
        if math.prod(shape[:-1]) > 1:
            if len(shape) > 3 or (origin is not None and origin.tokens != shape[0] * shape[-1]):
                return None
            if len(shape) == 3:
                return (
                    None
                    if is_expanded_over_heads(query)
                    else RowLayout(shape, axes.features_on_axis(1, shape))
                )
            if origin is not None and not origin.complete:
                return None
        return RowLayout(shape, ((),) * len(shape))

    def _is_weight(self, tensor: Any) -> bool:
        return isinstance(tensor, nn.Parameter) or (isinstance(tensor, Tensor) and tensor in self._weights)

    def _get(self, tensor: Any) -> _Origin | None:
        entry = self._known.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def _set(self, tensor: Tensor, origin: _Origin) -> None:
        self._known[id(tensor)] = (weakref.ref(tensor), origin, tensor.shape)

    def _features_in_product(self, tensor: Tensor, labels: str, sizes: dict[str, int]) -> Features | None:
        """Return an operand's features on the axes of its product, which have these ``sizes`` by label."""
        features = self.features(tensor)
        if features is None:
            return None
        own = dict(zip(zip(labels, tensor.shape, strict=True), features, strict=True))
        return tuple(own.get(axis, ()) for axis in sizes.items())

    def _new_origin(self, source: Tensor, tokens: int, scope: object) -> _Origin:
        """Return the origin of a projection of ``source``, as yet without features."""
        origin = self._get(source)
        # Chained projections inside one module (adapters, latent attention) keep their first input.
        if origin is not None and origin.scope is scope:
            return origin._replace(part=object())
        self._recent.append(source)
        return _Origin(weakref.ref(source), tokens, scope, None, object(), True)

    def _record_projection(self, source: Tensor, axis: int, result: Tensor, scope: object) -> None:
        earlier, features = self._get(source), axes.features_on_axis(axis, result.shape)
        origin = self._new_origin(source, result.numel() // max(result.shape[axis], 1), scope)
        if earlier is not None and earlier.features is not None:
            others = list(earlier.features)
            others[axis] = ()
            if any(others) and earlier.scope is scope and earlier.features[axis]:  # applied to each head
                features = (*others[:axis], *features[axis:])
            elif any(others):
                origin = origin._replace(complete=False)
        elif earlier is not None and earlier.scope is scope:
            origin = origin._replace(complete=False)
        self._set(result, origin._replace(features=features))

    def _record_product(
        self, name: str, args: tuple[Any, ...], kwargs: Any, result: Tensor, scope: object
    ) -> None:
        pair, labels = labelled_operands(name, args, kwargs, result)
        origin = next(filter(None, map(self._get, pair)), None)
        features = None
        if labels:
            sizes = dict(zip(labels[2], result.shape, strict=True))
            left, right = (
                self._features_in_product(x, own, sizes) for x, own in zip(pair, labels, strict=False)
            )
            if self._is_weight(pair[1]):  # a projection with several axes of features
                given = {*zip(labels[0], pair[0].shape, strict=True)}
                right = tuple(() if axis in given else axes.all_features(axis[1]) for axis in sizes.items())
                origin = self._new_origin(pair[0], result.numel() // axes.feature_count(right), scope)
                left = left or right
            if left is not None and right is not None:
                features = tuple(a or b for a, b in zip(left, right, strict=True))
        if origin is not None:
            self._set(result, origin._replace(features=features))

    def _record_join(self, name: str, tensors: Sequence[Tensor], axis: int, result: Tensor) -> None:
        known = [(x, origin) for x in tensors if (origin := self._get(x)) is not None]
        if not known:
            return
        (first, origin), axis = known[0], axis % result.ndim
        features, shape = origin.features, tuple(first.shape)
        if features is not None and name == "stack":
            features, shape = (*features[:axis], (), *features[axis:]), (*shape[:axis], 1, *shape[axis:])
        alike = all(x.shape == first.shape and other.source is origin.source for x, other in known)
        if features is not None and alike and len({other.part for _, other in known}) == len(tensors) > 1:
            # Different features of the same tokens: heads that were split off, or projected one by one.
            digits = (*features[axis], (shape[axis], len(tensors)))
            features = axes.reshaped((*features[:axis], digits, *features[axis + 1 :]), *[result.shape] * 2)
        elif features is not None:
            features = axes.resized(features, shape, result.shape)
        self._set(result, origin._replace(features=features))

    def _record_other(
        self, name: str, args: tuple[Any, ...], kwargs: Any, operand: Tensor, result: Tensor
    ) -> None:
        """Follow ``operand`` into the result of a view, a reduction or an elementwise operation."""
        _, origin, old = self._known[id(operand)]
        before, new = origin.features, result.shape
        if before is None or (old == new and name not in _VIEWS):
            features = before
        elif name in _RESHAPES:
            features = axes.reshaped(before, old, new)
        elif name in _VIEWS and not (name == "getitem" and _is_advanced_index(args[1])):
            strides = operand.stride(), result.stride()
            features = (
                None if result is operand and name != "get" else axes.viewed(before, old, new, *strides)
            )
        elif name in _POOLS and len(new) == len(old) - 1:
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            pooled = isinstance(axis, int) and not before[axis]  # over tokens
            features = (*before[: axis % len(old)], *before[axis % len(old) + 1 :]) if pooled else None
        elif name in ("view_as_complex", "view_as_real"):
            features = before[:-1] if len(new) < len(old) else (*before, axes.all_features(2))
        else:
            features = axes.resized(before, old, new)
        if features != before:
            cut = (
                features is not None
                and before is not None
                and axes.feature_count(features) < axes.feature_count(before)
            )
            origin = origin._replace(features=features, part=object() if cut else origin.part)
            if features is None and before is not None and before[0]:  # heads were lost among the sequences
                origin = origin._replace(complete=False)
        self._set(result, origin)


def is_expanded_over_heads(query: Tensor) -> bool:
    """Return whether it was merely expanded along the axis that usually holds the heads."""
    return query.ndim > 3 and query.shape[-3] > 1 and query.stride(-3) == 0


def _is_advanced_index(index: Any) -> bool:
    return any(isinstance(x, (Tensor, list)) for x in (index if isinstance(index, tuple) else (index,)))


def same_values(first: Tensor | None, second: Tensor | None) -> bool | Tensor:
    """Compare two tensors without waiting for the device: the answer may be a 0-d tensor."""
    if first is None or second is None or first.shape != second.shape:
        return False
    return first is second or (first == second).all()

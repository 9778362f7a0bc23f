"""Attention written out as product, softmax, product.

A softmax counts as attention when its weights go on to multiply something, and its input either has a
head axis or is a product of two activations. A mixture-of-experts router has neither, and linear
attention takes its softmax before any such product.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...records import HIDDEN, AttentionCall
from ..errors import Unmeasurable
from ..listeners import Frame, decline, has_temperature, report, thread, wants_zero_logits
from ..tracing.axes import RowLayout, reshaped
from ..tracing.chosen_masks import hide_padding
from ..tracing.origins import Origins
from ..tracing.scores import PRODUCTS, Mark, Product, ScoreTrace, operands
from .arguments import HEAD_AXIS_ADVICE, UNCLEAR_HEAD_AXIS, require_dense
from .base import Backend, Invocation
from .temperature import Factors, scaled, try_temperature

_SUMS_BY_INDEX = frozenset({"scatter_add", "scatter_reduce", "index_add"})
_GRAPH = "it takes a softmax over a graph's edges or nodes. Only attention over sequences is supported"
_UNTRACED = (
    "its scores are not a batched product of queries and keys, as in graph attention. That is not supported"
)
_LINEAR = "it takes a softmax before it multiplies queries and keys. Linear attention is not supported"


class HandWritten(Backend):
    """Follows a softmax's weights into the next product. Attention over a graph is found only to say so."""

    needs_tracing = True

    def __init__(self) -> None:
        # Each softmax's output, with what is yet to be reported: [(Softmax or why it is declined, Frame)].
        self._weights = WeakIdKeyDictionary()
        self._last_exponential: Callable[[], Tensor | None] = lambda: None  # a weak reference

    def for_forward_pass(self) -> Backend:
        return HandWritten()

    def matches(self, function: Any) -> bool:
        return getattr(function, "__name__", "").strip("_") == "softmax"

    def read(self, call: Invocation) -> AttentionCall:
        softmax = Softmax.of(call)
        if softmax is None:
            raise Unmeasurable(UNCLEAR_HEAD_AXIS)
        return _read_softmax(softmax)

    def run(self, call: Invocation, frame: Frame) -> Any:
        softmax = Softmax.of(call)
        if softmax is None:
            return call.run()
        is_traced = softmax.trace is not None
        if not is_traced and not (softmax.scores.ndim > 3 and frame.multiplied):
            weights = call.run()
            if (reason := _unsupported_reason(softmax)) is not None:
                self._weights[weights] = [(reason, frame)]
            return weights
        if wants_zero_logits(frame):
            frame.calls += 1
            return call.function(torch.zeros_like(softmax.scores), *call.args[1:], **call.kwargs)
        if has_temperature() and is_traced:
            softmax = try_temperature(frame, softmax, _scale_scores)
        weights = call.function(softmax.scores, *call.args[1:], **call.kwargs)
        if is_traced and frame.has_attention_class_name:  # evidence enough, wherever the weights go
            report(frame, partial(_read_softmax, softmax))
            self._weights[weights] = []
        else:
            self._weights[weights] = [(softmax, frame)]
        return weights

    def follow(self, name: str, args: tuple[Any, ...], result: Any, origins: Origins) -> bool:
        if len(self._weights) and self._follow_weights(name, args, result):
            return True
        if name == "exp":
            self._last_exponential = weakref.ref(result)
        elif name in _SUMS_BY_INDEX and len(args) > 3 and args[3] is self._last_exponential():
            decline(thread.frames[-1], _GRAPH)  # the denominator of a softmax over each node's edges
        return False

    def _follow_weights(self, name: str, args: tuple[Any, ...], result: Any) -> bool:
        """Carry softmax outputs through dropout and casts, and report them once they multiply values."""
        is_product = name in PRODUCTS
        for operand in operands(name, args) if is_product else args[:2]:
            if not isinstance(operand, Tensor) or operand not in self._weights:
                continue
            if is_product and self._weights[operand]:
                softmax, frame = self._weights[operand].pop()
                thread.frames[-1].attended = True  # the softmax may have had a submodule to itself
                if isinstance(softmax, str):
                    decline(frame, softmax)
                    return False
                if has_temperature() and softmax.trace is None:  # refused, if a temperature applies here
                    try_temperature(frame, softmax, _scale_scores)
                report(frame, partial(_read_softmax, softmax))
            elif not is_product and isinstance(result, Tensor) and result.ndim > 2:
                if result.numel() > operand.numel():  # mixed into something else
                    return False
                self._weights[result] = self._weights[operand]
            return True
        return False


@dataclass(frozen=True)
class Softmax:
    """A softmax that may turn out to be attention."""

    scores: Tensor
    axis: int
    trace: ScoreTrace | None
    origins: Origins

    @staticmethod
    def of(call: Invocation) -> "Softmax | None":
        """Read a softmax's arguments. Return None if it is not given a tensor first, and an axis."""
        scores = call.args[0] if call.args else None
        axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
        if not isinstance(scores, Tensor) or not isinstance(axis, int):
            return None
        return Softmax(scores, axis % max(scores.ndim, 1), call.origins.scores.get(scores), call.origins)


@dataclass(frozen=True)
class _ProductRoles:
    """The roles in a product: which operand holds the queries, and which axes run over queries and keys."""

    product: Product
    operand: int
    query_axis: int
    key_axis: int

    @property
    def query(self) -> Tensor:
        return self.product.operands[self.operand]

    @property
    def key(self) -> Tensor:
        return self.product.operands[1 - self.operand]

    @property
    def rows(self) -> list[int]:
        """The product's axes without the keys', and with the queries' last."""
        last = (self.query_axis, self.key_axis)
        return [*(axis for axis in range(len(self.product.shape)) if axis not in last), self.query_axis]

    @property
    def labels(self) -> tuple[str, str, str]:
        """The einsum labels of the query, the key and the rows."""
        inputs, output = self.product.inputs, self.product.output
        return inputs[self.operand], inputs[1 - self.operand], "".join(output[axis] for axis in self.rows)

    def arrange(self, scores: Tensor) -> Tensor:
        """Return the scores as [*rows, keys]. They may have been reshaped, or have gained a sink column."""
        shape = [-1 if axis == self.key_axis else n for axis, n in enumerate(self.product.shape)]
        return scores.reshape(shape).permute(*self.rows, self.key_axis)

    def queries(self) -> Tensor | None:
        """Return the queries as [*rows, D], or None if the product sums over several axes."""
        labels, _, rows = self.labels
        summed = [label for label in labels if label not in rows]
        if len(summed) != 1 or any(label not in labels for label in rows):
            return None
        return self.query.permute([labels.index(label) for label in (*rows, *summed)])


def _unsupported_reason(softmax: Softmax) -> str | None:
    """Say which other kind of attention a softmax without a product before it would be, if any."""
    scores, origins = softmax.scores, softmax.origins
    if scores in origins and scores.ndim > 1 and scores.size(-1) == scores.size(-2) > 1:
        return _UNTRACED  # perhaps a graph's, as a matrix
    if scores.ndim > 3 and sum(map(bool, origins.features(scores) or ())) > 1:
        return _LINEAR  # of queries or keys, split into heads
    return None


def _read_softmax(softmax: Softmax) -> AttentionCall:
    """Describe the attention, with its scores as [B, H, T, S] and its mask taken apart from them."""
    scores, trace, origins = softmax.scores, softmax.trace, softmax.origins
    require_dense(scores)
    roles = _product_roles(softmax)
    layout = _row_layout(softmax, roles)
    sequences, heads, queries = layout.sizes
    keys = scores.shape[softmax.axis] if roles is None else roles.product.shape[roles.key_axis]

    def arrange(tensor: Tensor) -> Tensor:
        """[B, H, T, S]."""
        return layout.to_standard_axes(tensor if roles is None else roles.arrange(tensor))

    if trace is not None and Mark.SHIFTED in trace.marks:
        scores = trace.rebuild(lambda product: product.compute())
    scores = arrange(scores)

    mask = query = None
    if trace is None:
        # With mask and logits inseparable, only values that no logit reaches can be taken as masked.
        mask = ~(scores <= max(torch.finfo(scores.dtype).min / 2, -1e8))
    elif Mark.MASKED in trace.marks:
        bias = trace.rebuild(
            lambda product: product.zeros() if product is trace.product else product.compute()
        )
        mask = ~(arrange(bias) <= HIDDEN)

    self_attention: bool | Tensor = mask is not None and queries == keys <= scores.shape[3]
    if roles is not None:
        self_attention = self_attention and origins.same_tokens(roles.query, roles.key)
        if (query := roles.queries()) is not None:
            query = layout.to_standard_axes(query).expand(sequences, heads, -1, -1)
    given = origins.chosen_masks.fixed_parts([softmax.scores] if trace is None else trace.constants())
    if mask is not None and given is not None:
        shape = [keys if axis == softmax.axis else n for axis, n in enumerate(softmax.scores.shape)]
        mask = hide_padding(mask, given, lambda part: arrange(part.expand(shape)), self_attention)
        self_attention = False
    return AttentionCall(query=query, key=None, mask=mask, scores=scores, self_attention=self_attention)


def _scale_scores(softmax: Softmax, factors: Factors) -> Softmax:
    """Return the same softmax, on scores that are built again from the scaled product."""
    roles = _product_roles(softmax)
    layout = _row_layout(softmax, roles)
    factor = factors(layout.heads)
    if factor is None:
        return softmax
    if roles is None or softmax.trace is None:
        raise Unmeasurable("its scores cannot be followed back to a product of queries and keys")
    if Mark.PARTIAL in softmax.trace.marks:
        raise Unmeasurable("part of its scores is computed from the rest, in a way that cannot be repeated")
    main = roles.product
    factor = (
        layout.broadcast_heads(factor).unsqueeze(-1).movedim((-2, -1), (roles.query_axis, roles.key_axis))
    )

    def scale_product(product: Product) -> Tensor:
        if product.shape != main.shape:
            raise Unmeasurable("its scores add up products of different shapes")
        return scaled(product.compute(), factor)

    trace = replace(softmax.trace, marks=softmax.trace.marks - {Mark.SHIFTED})  # a rebuild leaves it out
    return replace(softmax, scores=trace.rebuild(scale_product), trace=trace)


def _product_roles(softmax: Softmax) -> _ProductRoles | None:
    """Find which operand holds the queries and which the keys. Return None if the trace does not show it."""
    trace = softmax.trace
    if trace is None or Mark.REORDERED in trace.marks:
        return None
    product = trace.product
    last = softmax.axis == softmax.scores.ndim - 1
    if not last and softmax.scores.shape != product.shape:
        return None
    if last and math.prod(softmax.scores.shape[:-1]) != math.prod(product.shape[:-1]):
        return None
    key_axis = len(product.shape) - 1 if last else softmax.axis
    has_keys = [product.output[key_axis] in labels for labels in product.inputs]
    if has_keys[0] == has_keys[1]:
        return None
    operand = has_keys.index(False)
    own = [axis for axis, label in enumerate(product.output) if label not in product.inputs[1 - operand]]
    if not own:
        return None
    # With shared keys the head axis is the queries' own too; prefer the axis that is as long as the keys.
    query_axis = max(own, key=lambda axis: (product.shape[axis] == product.shape[key_axis], axis))
    return _ProductRoles(product, operand, query_axis, key_axis)


def _row_layout(softmax: Softmax, roles: _ProductRoles | None) -> RowLayout:
    """Find the heads among the rows of the product, or without one, among those of the scores."""
    scores, origins, layout = softmax.scores, softmax.origins, None
    if roles is not None:
        shape = tuple(roles.product.shape[axis] for axis in roles.rows)
        layout = origins.row_layout(roles.query, roles.key, roles.labels, shape)
        if layout is None and scores.ndim == len(roles.product.shape):
            layout = origins.assume_row_layout(roles.query, shape)
        elif layout is None and roles.rows == sorted(roles.rows):  # reshaped since, perhaps to show its heads
            layout = origins.assume_row_layout(roles.query, scores.shape[:-1])
            features = layout and reshaped(layout.features, layout.shape, shape)
            layout = RowLayout(shape, features) if features else None
    else:
        features = (origins.features(scores) or ((), ()))[:-1]
        if softmax.axis != scores.ndim - 1 or scores.ndim < 3 or features[-1]:
            raise Unmeasurable(f"its query axis is unclear. {HEAD_AXIS_ADVICE}")
        shape = scores.shape[:-1]
        layout = RowLayout(shape, features) if any(features) else origins.assume_row_layout(scores, shape)
    if layout is None:
        raise Unmeasurable(UNCLEAR_HEAD_AXIS)
    return layout

"""Attention written out as product, softmax, product.

A softmax counts as attention when its weights go on to multiply something, and its input either has a
head axis or is a product of two activations. A mixture-of-experts router has neither, and linear
attention takes its softmax before any such product.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..records import HIDDEN, AttentionCall
from .fused import Factors, Unmeasurable, require_dense, scaled
from .origins import Fold, Origins
from .traces import Product, Trace


@dataclass(frozen=True)
class Softmax:
    """A softmax that may turn out to be attention."""

    scores: Tensor
    axis: int
    trace: Trace | None


@dataclass(frozen=True)
class _Layout:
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

    def queries(self) -> Tensor | None:
        """[sequences * heads, T, D]."""
        labels, output = self.product.inputs[self.operand], self.product.output
        summed = [label for label in labels if label not in output]
        lead = [label for axis, label in enumerate(output) if axis not in (self.query_axis, self.key_axis)]
        if len(summed) != 1 or any(label not in labels for label in lead):
            return None
        order = [labels.index(label) for label in (*lead, output[self.query_axis], *summed)]
        return self.query.permute(order).flatten(0, -3)


def read(softmax: Softmax, origins: Origins) -> AttentionCall:
    scores, trace = softmax.scores, softmax.trace
    require_dense(scores)
    layout = _layout(softmax)
    fold = _fold(softmax, layout, origins)
    if trace is not None and "shifted" in trace.marks:
        scores = trace.replay(lambda product: product.compute())
    scores = _arrange(scores, softmax, layout, fold)
    sequences, heads, queries, keys = scores.shape

    mask = query = None
    if trace is None:
        # With mask and logits inseparable, only values that no logit reaches can be taken as masked.
        mask = ~(scores <= max(torch.finfo(scores.dtype).min / 2, -1e8))
    elif "masked" in trace.marks:
        bias = trace.replay(
            lambda product: product.zeros() if product is trace.product else product.compute()
        )
        mask = ~(_arrange(bias, softmax, layout, fold) <= HIDDEN)

    self_attention: bool | Tensor = queries == keys
    if layout is not None:
        shape = layout.product.shape
        # The product's shape, since the scores may have gained a sink column.
        square = queries == shape[layout.key_axis] <= keys
        self_attention = square and mask is not None and origins.same_tokens(layout.query, layout.key)
        query = layout.queries()
        if query is not None:
            whole = query.shape[0] * query.shape[1] == sequences * heads * queries
            query = fold.undo(query.reshape(sequences * heads, queries, -1)) if whole else None
    return AttentionCall(query=query, key=None, mask=mask, scores=scores, self_attention=self_attention)


def temper(softmax: Softmax, origins: Origins, factors: Factors) -> Softmax:
    """The same softmax, on scores built again from the scaled product."""
    layout = _layout(softmax)
    fold = _fold(softmax, layout, origins)
    factor = factors(fold.heads)
    if factor is None:
        return softmax
    if layout is None or softmax.trace is None:
        raise Unmeasurable("its scores cannot be followed back to a product of queries and keys")
    main = layout.product
    shape = [1 if axis in (layout.query_axis, layout.key_axis) else n for axis, n in enumerate(main.shape)]
    if math.prod(shape) % fold.heads:
        raise Unmeasurable("its heads are not a separate axis of the product of queries and keys")
    factor = fold.spread(factor, math.prod(shape)).view(shape)

    def tempered(product: Product) -> Tensor:
        if product.shape != main.shape:
            raise Unmeasurable("its scores add up products of different shapes")
        return scaled(product.compute(), factor)

    trace = replace(softmax.trace, marks=softmax.trace.marks - {"shifted"})  # a replay leaves the shift out
    return Softmax(trace.replay(tempered), softmax.axis, trace)


def _layout(softmax: Softmax) -> _Layout | None:
    trace = softmax.trace
    if trace is None or "reordered" in trace.marks:
        return None
    product = trace.product
    last = softmax.axis == softmax.scores.ndim - 1
    if not last and softmax.scores.shape != product.shape:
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
    return _Layout(product, operand, query_axis, key_axis)


def _axes(softmax: Softmax, layout: _Layout | None) -> tuple[int, int]:
    """The query and key axes of the scores."""
    axes = softmax.scores.ndim
    if layout is not None and axes == len(layout.product.shape):
        return layout.query_axis, layout.key_axis
    if softmax.axis != axes - 1 or axes < 3:
        raise Unmeasurable(
            "its query axis is unclear. Hand q and k to stabilizer.observe_attention, or put the keys last"
        )
    return axes - 2, axes - 1


def _fold(softmax: Softmax, layout: _Layout | None, origins: Origins) -> Fold:
    axes = _axes(softmax, layout)
    lead = [n for axis, n in enumerate(softmax.scores.shape) if axis not in axes]
    if len(lead) == 1 and layout is not None and layout.query.ndim == 3:
        return origins.fold(layout.query, softmax.scores.shape[axes[0]])
    return Fold(math.prod(lead[1:]))


def _arrange(scores: Tensor, softmax: Softmax, layout: _Layout | None, fold: Fold) -> Tensor:
    """[B, H, T, S]."""
    return fold.undo(scores.movedim(_axes(softmax, layout), (-2, -1)).flatten(0, -3))

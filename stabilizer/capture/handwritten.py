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
from .axes import Fold, reshaped
from .choices import hide_padding
from .fused import UNCLEAR, Factors, Unmeasurable, require_dense, scaled
from .origins import Origins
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

    @property
    def rows(self) -> list[int]:
        """The product's axes without the keys', and with the queries' last."""
        last = (self.query_axis, self.key_axis)
        return [*(axis for axis in range(len(self.product.shape)) if axis not in last), self.query_axis]

    @property
    def labels(self) -> tuple[str, str, str]:
        """Of the query, the key and the rows."""
        inputs, output = self.product.inputs, self.product.output
        return inputs[self.operand], inputs[1 - self.operand], "".join(output[axis] for axis in self.rows)

    def arrange(self, scores: Tensor) -> Tensor:
        """[*rows, keys]. The scores may have been reshaped, or have gained a sink column."""
        shape = [-1 if axis == self.key_axis else n for axis, n in enumerate(self.product.shape)]
        return scores.reshape(shape).permute(*self.rows, self.key_axis)

    def queries(self) -> Tensor | None:
        """[*rows, D]."""
        labels, _, rows = self.labels
        summed = [label for label in labels if label not in rows]
        if len(summed) != 1 or any(label not in labels for label in rows):
            return None
        return self.query.permute([labels.index(label) for label in (*rows, *summed)])


def read(softmax: Softmax, origins: Origins) -> AttentionCall:
    scores, trace = softmax.scores, softmax.trace
    require_dense(scores)
    layout = _layout(softmax)
    fold = _fold(softmax, layout, origins)
    sequences, heads, queries = fold.sizes
    keys = scores.shape[softmax.axis] if layout is None else layout.product.shape[layout.key_axis]

    def arrange(tensor: Tensor) -> Tensor:
        """[B, H, T, S]."""
        return fold.undo(tensor if layout is None else layout.arrange(tensor))

    if trace is not None and "shifted" in trace.marks:
        scores = trace.replay(lambda product: product.compute())
    scores = arrange(scores)

    mask = query = None
    if trace is None:
        # With mask and logits inseparable, only values that no logit reaches can be taken as masked.
        mask = ~(scores <= max(torch.finfo(scores.dtype).min / 2, -1e8))
    elif "masked" in trace.marks:
        bias = trace.replay(
            lambda product: product.zeros() if product is trace.product else product.compute()
        )
        mask = ~(arrange(bias) <= HIDDEN)

    self_attention: bool | Tensor = mask is not None and queries == keys <= scores.shape[3]
    if layout is not None:
        self_attention = self_attention and origins.same_tokens(layout.query, layout.key)
        if (query := layout.queries()) is not None:
            query = fold.undo(query).expand(sequences, heads, -1, -1)
    given = origins.choices.given([softmax.scores] if trace is None else trace.constants())
    if mask is not None and given is not None:
        shape = [keys if axis == softmax.axis else n for axis, n in enumerate(softmax.scores.shape)]
        mask = hide_padding(mask, given, lambda part: arrange(part.expand(shape)), self_attention)
        self_attention = False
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
    if "partial" in softmax.trace.marks:
        raise Unmeasurable("part of its scores is computed from the rest, in a way that cannot be repeated")
    main = layout.product
    factor = fold.spread(factor).unsqueeze(-1).movedim((-2, -1), (layout.query_axis, layout.key_axis))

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
    return _Layout(product, operand, query_axis, key_axis)


def _fold(softmax: Softmax, layout: _Layout | None, origins: Origins) -> Fold:
    """Where the heads are among the rows of the product, or without one, among those of the scores."""
    scores, fold = softmax.scores, None
    if layout is not None:
        shape = tuple(layout.product.shape[axis] for axis in layout.rows)
        fold = origins.fold(layout.query, layout.key, layout.labels, shape)
        if fold is None and scores.ndim == len(layout.product.shape):
            fold = origins.presume(layout.query, shape)
        elif fold is None and layout.rows == sorted(layout.rows):  # reshaped since, perhaps to show its heads
            fold = origins.presume(layout.query, scores.shape[:-1])
            features = fold and reshaped(fold.features, fold.shape, shape)
            fold = Fold(shape, features) if features else None
    else:
        features = (origins.features(scores) or ((), ()))[:-1]
        if softmax.axis != scores.ndim - 1 or scores.ndim < 3 or features[-1]:
            raise Unmeasurable("its query axis is unclear. " + UNCLEAR.partition(". ")[2])
        shape = scores.shape[:-1]
        fold = Fold(shape, features) if any(features) else origins.presume(scores, shape)
    if fold is None:
        raise Unmeasurable(UNCLEAR)
    return fold

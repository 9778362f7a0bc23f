"""How a model built its own attention scores: a product of two activations, then scaling and masking.

Keeping the operations lets them be run again on another product. On zeros they yield the mask alone,
whatever form it took; on a scaled product they yield the logits under a temperature.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._torch import tree_leaves, tree_map, version
from .axes import einsum_labels

PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum"})
_REORDERING = frozenset({"permute", "transpose", "movedim", "swapaxes"})
_STEPS = _REORDERING | {
    *("add", "radd", "iadd", "sub", "isub", "mul", "rmul", "imul", "div", "truediv", "itruediv", "tanh"),
    *("masked_fill", "where", "setitem", "clamp", "clip", "max", "maximum", "nan_to_num", "cat", "concat"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
}
_TAKE_FORM_OF_SECOND = frozenset({"type_as", "view_as", "expand_as", "to"})
_MAX_DEPTH = 24  # scores meet their softmax well within this; a residual stream would go on for ever


class Mark(Enum):
    """What was done to a product on its way to the softmax."""

    MASKED = auto()  # another tensor went in, such as a mask or a bias
    REORDERED = auto()  # its axes were permuted
    SHIFTED = auto()  # each row's maximum was subtracted
    PARTIAL = auto()  # part of it was computed from the rest, in a way that cannot be repeated


@dataclass(frozen=True, eq=False)
class Product:
    """``einsum(f"{inputs[0]},{inputs[1]}->{output}", *operands)``."""

    operands: tuple[Tensor, Tensor]
    inputs: tuple[str, str]
    output: str
    shape: torch.Size
    dtype: torch.dtype
    compute: Callable[[], Tensor]

    def zeros(self) -> Tensor:
        """Return zeros in the product's shape and dtype."""
        return self.operands[0].new_zeros(self.shape, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class ScoreTrace:
    """``func(*args, **kwargs)``, where arguments may be traces; with no ``func``, the product itself."""

    product: Product
    func: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    depth: int = 0
    marks: frozenset[Mark] = frozenset()

    def rebuild(self, leaf: Callable[[Product], Tensor]) -> Tensor:
        """Run the traced operations again, on what ``leaf`` returns for each product."""
        if self.func is None:
            return leaf(self.product)
        args, kwargs = tree_map(
            lambda x: x.rebuild(leaf) if isinstance(x, ScoreTrace) else x, (self.args, self.kwargs)
        )
        result: Tensor | None = self.func(*args, **kwargs)
        return args[0] if result is None else result

    def constants(self) -> Iterator[Tensor]:
        """Yield the masks, biases and other tensors that a rebuild takes as they were."""
        for leaf in tree_leaves((self.args, self.kwargs)):
            if isinstance(leaf, ScoreTrace):
                yield from leaf.constants()
            elif isinstance(leaf, Tensor):
                yield leaf


class ScoreTraces:
    """The trace of each living tensor that could become attention scores."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()
        self._escaped = WeakIdKeyDictionary()  # computed from scores, in a way that cannot be repeated

    def __contains__(self, tensor: Any) -> bool:
        return self.get(tensor) is not None

    def get(self, tensor: Any) -> ScoreTrace | None:
        """Return the trace of a tensor, if it has one and has not changed since."""
        if not isinstance(tensor, Tensor) or tensor not in self._known:
            return None
        trace: ScoreTrace
        trace, recorded = self._known[tensor]
        return trace if recorded == version(tensor) else None  # else edited in place, unseen

    def record(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        """Start a trace at a product, or extend one through a step that can be repeated."""
        if name == "setitem":
            result = args[0]
        results = result if isinstance(result, tuple) and result else (result,)
        if not isinstance(results[0], Tensor) or "out" in kwargs:
            return
        trace = None
        if name in PRODUCTS:
            trace = _start_trace(name, func, args, kwargs, result)
        elif name in _STEPS and len(self._known) and results[0] is result:
            trace = self._extend(name, func, args, kwargs, result)
        if trace is not None:
            self._known[result] = (trace, version(result))
        elif (len(self._known) or len(self._escaped)) and not name.startswith("new_") and "_like" not in name:
            used = args[:1] if name in _TAKE_FORM_OF_SECOND else _flat_arguments(args, kwargs)
            product = next(filter(None, map(self._product, used)), None)
            for tensor in results if product is not None else ():
                self._escaped[tensor] = weakref.ref(product)

    def _product(self, value: Any) -> Product | None:
        """Return the product that this was computed from, as long as any trace of that lives."""
        if not isinstance(value, Tensor):
            return None
        known, escaped = self._known.get(value), self._escaped.get(value)
        product: Product | None = known[0].product if known else escaped and escaped()
        return product

    def _extend(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
    ) -> ScoreTrace | None:
        def swap(value: Any) -> Any:
            if value is result and value in self._known:  # in place: its version has just moved
                return self._known[value][0]
            return self.get(value) or value

        if not any(isinstance(swap(value), ScoreTrace) for value in _flat_arguments(args, kwargs)):
            return None
        if name in _TAKE_FORM_OF_SECOND and not isinstance(swap(args[0]), ScoreTrace):
            return None  # the traced tensor only lends its dtype or shape
        traced_args, traced_kwargs = tree_map(swap, (args, kwargs))
        leaves = tree_leaves((traced_args, traced_kwargs))
        parents = [leaf for leaf in leaves if isinstance(leaf, ScoreTrace)]
        depth = 1 + max(parent.depth for parent in parents)
        if depth > _MAX_DEPTH or any(leaf is result for leaf in leaves):
            return None
        marks = frozenset().union(*(parent.marks for parent in parents))
        if name in ("sub", "isub") and len(args) > 1 and _is_row_constant(args[1], result):
            # Subtracting each row's maximum changes no weight, but would hide the size of the logits.
            return replace(parents[0], marks=parents[0].marks | {Mark.SHIFTED})
        if name == "max" and result.shape != args[0].shape:
            return None
        if name in _REORDERING:
            marks |= {Mark.REORDERED}
        if name == "setitem" or any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
            marks |= {Mark.MASKED}
        if any(self._product(leaf) is parent.product for leaf in leaves for parent in parents):
            marks |= {Mark.PARTIAL}  # a rebuild on another product would leave this share as it is
        return ScoreTrace(parents[0].product, func, traced_args, traced_kwargs, depth, marks)


def operands(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the positional arguments that a product multiplies."""
    if name == "einsum" and isinstance(args[-1], (tuple, list)):
        return tuple(args[-1])
    return args[1:] if name in ("einsum", "baddbmm") else args


def labelled_operands(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """Return a product's operands and, if they are two matrices, their einsum labels and the result's."""
    named = [kwargs[key] for key in ("batch1", "batch2", "other", "mat2") if key in kwargs]
    pair = (*operands(name, args), *named)
    equation = args[0] if name == "einsum" else "...qd,...dk->...qk"
    if len(pair) != 2 or not all(isinstance(x, Tensor) and x.ndim > 1 for x in pair) or "->" not in equation:
        return pair, ()
    return pair, einsum_labels(equation, pair[0].ndim, pair[1].ndim, result.ndim)


def _start_trace(
    name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> ScoreTrace | None:
    pair, labels = labelled_operands(name, args, kwargs, result)
    if not labels or min(map(len, labels)) < 3:
        return None
    left, right, output = labels
    compute = (lambda: pair[0] @ pair[1]) if name == "baddbmm" else (lambda: func(*args, **kwargs))
    trace = ScoreTrace(
        Product((pair[0], pair[1]), (left, right), output, result.shape, result.dtype, compute)
    )
    if name != "baddbmm":
        return trace
    alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
    if beta == 0:  # the added tensor is then ignored, and often uninitialised
        return ScoreTrace(trace.product, torch.mul, (trace, alpha), depth=1)
    step = (lambda x, bias: beta * bias + alpha * x), (trace, args[0])
    return ScoreTrace(trace.product, *step, depth=1, marks=frozenset({Mark.MASKED}))


def _flat_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, (tuple, list)) else (value,)


def _is_row_constant(other: Any, scores: Tensor) -> bool:
    return isinstance(other, Tensor) and other.shape == (*scores.shape[:-1], 1) != scores.shape

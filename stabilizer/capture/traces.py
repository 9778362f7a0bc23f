"""How a model built its own attention scores: a product of two activations, then scaling and masking.

Keeping the operations lets them be run again on another product. On zeros they yield the mask alone,
whatever form it took; on a scaled product they yield tempered logits.
"""

import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import tree_leaves, tree_map, version

PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum"})
_REORDERING = frozenset({"permute", "transpose", "movedim", "swapaxes"})
_STEPS = _REORDERING | {
    *("add", "radd", "iadd", "sub", "isub", "mul", "rmul", "imul", "div", "truediv", "itruediv", "tanh"),
    *("masked_fill", "where", "setitem", "clamp", "clip", "max", "maximum", "nan_to_num", "cat", "concat"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
}
_MAX_DEPTH = 24  # scores meet their softmax well within this; a residual stream would go on for ever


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
        return self.operands[0].new_zeros(self.shape, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Trace:
    """``func(*args, **kwargs)``, where arguments may be traces; with no ``func``, the product itself."""

    product: Product
    func: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    depth: int = 0
    marks: frozenset[str] = frozenset()  # "masked", "reordered", "shifted"

    def replay(self, leaf: Callable[[Product], Tensor]) -> Tensor:
        if self.func is None:
            return leaf(self.product)
        args, kwargs = tree_map(
            lambda x: x.replay(leaf) if isinstance(x, Trace) else x, (self.args, self.kwargs)
        )
        result: Tensor | None = self.func(*args, **kwargs)
        return args[0] if result is None else result


class Traces:
    """The trace of each living tensor that could become attention scores."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def get(self, tensor: Any) -> Trace | None:
        if not isinstance(tensor, Tensor) or tensor not in self._known:
            return None
        trace: Trace
        trace, recorded = self._known[tensor]
        return trace if recorded == version(tensor) else None  # else edited in place, unseen

    def record(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        if name == "setitem":
            result = args[0]
        if not isinstance(result, Tensor) or "out" in kwargs:
            return
        trace = None
        if name in PRODUCTS:
            trace = _start(name, func, args, kwargs, result)
        elif name in _STEPS and len(self._known):
            trace = self._extend(name, func, args, kwargs, result)
        if trace is not None:
            self._known[result] = (trace, version(result))

    def _extend(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
    ) -> Trace | None:
        def swap(value: Any) -> Any:
            if value is result and value in self._known:  # in place: its version has just moved
                return self._known[value][0]
            return self.get(value) or value

        if not any(isinstance(swap(value), Trace) for value in _flat(args, kwargs)):
            return None
        if name in ("type_as", "view_as", "to") and not isinstance(swap(args[0]), Trace):
            return None  # the traced tensor only lends its dtype or shape
        traced_args, traced_kwargs = tree_map(swap, (args, kwargs))
        leaves = tree_leaves((traced_args, traced_kwargs))
        parents = [leaf for leaf in leaves if isinstance(leaf, Trace)]
        depth = 1 + max(parent.depth for parent in parents)
        if depth > _MAX_DEPTH or any(leaf is result for leaf in leaves):
            return None
        marks = frozenset().union(*(parent.marks for parent in parents))
        if name in ("sub", "isub") and len(args) > 1 and _is_row_constant(args[1], result):
            # Subtracting each row's maximum changes no weight, but would hide the size of the logits.
            return replace(parents[0], marks=parents[0].marks | {"shifted"})
        if name == "max" and result.shape != args[0].shape:
            return None
        if name in _REORDERING:
            marks |= {"reordered"}
        if name == "setitem" or any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
            marks |= {"masked"}
        return Trace(parents[0].product, func, traced_args, traced_kwargs, depth, marks)


def operands(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What a product multiplies."""
    if name == "einsum" and isinstance(args[-1], (tuple, list)):
        return tuple(args[-1])
    return args[1:] if name in ("einsum", "baddbmm") else args


def _start(
    name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> Trace | None:
    named = [kwargs[key] for key in ("batch1", "batch2", "other", "mat2") if key in kwargs]
    pair = (*operands(name, args), *named)
    if len(pair) != 2 or result.ndim < 3 or not all(isinstance(x, Tensor) and x.ndim > 2 for x in pair):
        return None
    equation = args[0] if name == "einsum" else "...qd,...dk->...qk"
    if "->" not in equation:
        return None
    left, right, output = equation.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    left, right, output = (
        labels.replace("...", spare[len(spare) - (x.ndim - len(labels) + 3) :])
        for labels, x in zip((left, right, output), (*pair, result), strict=True)
    )
    compute = (lambda: pair[0] @ pair[1]) if name == "baddbmm" else (lambda: func(*args, **kwargs))
    trace = Trace(Product((pair[0], pair[1]), (left, right), output, result.shape, result.dtype, compute))
    if name != "baddbmm":
        return trace
    alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
    if beta == 0:  # the added tensor is then ignored, and often uninitialised
        return Trace(trace.product, torch.mul, (trace, alpha), depth=1)
    return Trace(trace.product, lambda x: beta * args[0] + alpha * x, (trace,), {}, 1, frozenset({"masked"}))


def _flat(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, (tuple, list)) else (value,)


def _is_row_constant(other: Any, scores: Tensor) -> bool:
    return isinstance(other, Tensor) and other.shape == (*scores.shape[:-1], 1) != scores.shape

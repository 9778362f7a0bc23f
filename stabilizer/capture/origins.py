"""Which input each projected tensor came from.

A fused kernel is given only q and k. Whether they belong to the same tokens decides whether a hidden key
marks a padded query, and equal lengths do not settle that: cross-attention is often square.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# The argument that holds a projection's input.
_PROJECTIONS: dict[Callable[..., Any], int] = {
    torch.nn.functional.linear: 0,
    torch.addmm: 1,
    torch.mm: 0,
    torch.matmul: 0,
    Tensor.matmul: 0,
    Tensor.__matmul__: 0,
}


@dataclass(frozen=True)
class _Origin:
    source: weakref.ref[Tensor]  # weak, or checkpointed activations would outlive their block
    tokens: int
    scope: object
    heads_first: bool = False


@dataclass(frozen=True)
class Fold:
    """How heads were folded into the batch axis of a [B * H, T, ...] tensor."""

    heads: int = 1
    heads_first: bool = False

    def undo(self, tensor: Tensor) -> Tensor:
        """[B * H, ...] as [B, H, ...]."""
        if self.heads_first:
            return tensor.unflatten(0, (self.heads, -1)).transpose(0, 1)
        return tensor.unflatten(0, (-1, self.heads))

    def spread(self, values: Tensor, size: int) -> Tensor:
        """One value per head as one per entry of the folded axis."""
        sequences = size // self.heads
        return values.repeat_interleave(sequences) if self.heads_first else values.repeat(sequences)


class Origins:
    """Follows tensors from the linear layers that made them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], _Origin]] = {}
        self._recent: deque[Tensor] = deque(maxlen=4)  # keeps the inputs of q, k and v comparable

    def record(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any, scope: object) -> None:
        """Note an operation that ran in the module call ``scope``."""
        results = result if isinstance(result, (tuple, list)) else (result,)
        if not args or not results or not isinstance(results[0], Tensor):
            return
        index = _PROJECTIONS.get(func)
        if index is not None and len(args) > index + 1 and args[index + 1].ndim == 2:
            source = args[index]
            origin = self._get(source)
            # Chained projections inside one module (adapters, latent attention) keep their first input.
            if origin is None or origin.scope is not scope:
                origin = _Origin(weakref.ref(source), source.numel() // max(source.size(-1), 1), scope)
                self._recent.append(source)
        else:
            operands = args[0] if isinstance(args[0], (tuple, list)) else args
            origin = next(filter(None, map(self._get, operands)), None)
            if origin is not None and _puts_heads_first(func, args, results[0]):
                origin = replace(origin, heads_first=True)
        if origin is not None:
            for tensor in results:
                if isinstance(tensor, Tensor):
                    self._known[id(tensor)] = (weakref.ref(tensor), origin)

    def same_tokens(self, query: Tensor, key: Tensor) -> bool | Tensor:
        """Whether both were projected from one input. Without evidence, they were."""
        first, second = self._get(query), self._get(key)
        if first is None or second is None or first.source is second.source:
            return True
        return same_values(first.source(), second.source())

    def fold(self, query: Tensor, length: int) -> Fold:
        """Whether queries with three axes are one head or several: their input tells how many sequences."""
        origin = self._get(query)
        if origin is None or not origin.tokens or origin.tokens % length:
            return Fold()
        heads, rest = divmod(len(query), origin.tokens // length)
        return Fold() if rest else Fold(heads, origin.heads_first)

    def _get(self, tensor: Any) -> _Origin | None:
        entry = self._known.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None


def _puts_heads_first(func: Callable[..., Any], args: tuple[Any, ...], result: Tensor) -> bool:
    if func is torch.cat:  # heads split off the last axis, and stacked along the first
        return result.ndim == 3 and result.shape[1:] == args[0][0].shape[1:] and len(args[0]) > 1
    if func in (Tensor.permute, torch.permute) and result.ndim == 4 and len(args) > 1:  # from [B, T, H, D]
        return (args[1] if isinstance(args[1], int) else args[1][0]) == 2
    return False


def same_values(first: Tensor | None, second: Tensor | None) -> bool | Tensor:
    """Equality that does not wait for the device."""
    if first is None or second is None or first.shape != second.shape:
        return False
    return first is second or (first == second).all()

"""Rotary position embeddings: their channels, and finding out which one each layer of a model applies.

RoPE turns pairs of coordinates by an angle that grows with position. Where one pair dominates q·k, the map
shows diagonals at that pair's period.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..capture import evaluating, intercept
from ..capture.replay import HookFilter, ReachableState
from ..records import AttentionCall

_PROBE_TOKENS = 16  # positions over which the fast channels turn far
_MAX_UNEXPLAINED = 0.05  # of the probe's change with position; bf16 rounding alone leaves about 0.02


@dataclass(frozen=True, eq=False)
class Rope:
    """Channel m of a head turns by ``frequencies[m]`` radians a token.

    Of n channels, channel m is coordinates m and m + n, as in Llama, or 2m and 2m + 1 if ``interleaved``.
    They are counted from coordinate ``start``; the rest of the head is not rotated.
    """

    frequencies: Tensor
    interleaved: bool = False
    start: int = 0

    @classmethod
    def from_base(cls, base: float, width: int, *, interleaved: bool = False) -> "Rope":
        """Build the usual frequencies, base^(−2m/width), for ``width`` rotated coordinates."""
        if base <= 0 or width < 2 or width % 2:
            raise ValueError(f"Rope needs a positive base and an even width, got {base} and {width}.")
        return cls(base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width), interleaved)


def _coordinates(rope: Rope, size: int) -> tuple[slice, slice]:
    """Return the first and the second coordinate of every channel, in a head of this size."""
    start, count = rope.start, len(rope.frequencies)
    end = start + 2 * count
    if end > size:
        raise ValueError(f"rope= rotates {end} coordinates, and the heads have {size}")
    if rope.interleaved:
        return slice(start, end, 2), slice(start + 1, end, 2)
    return slice(start, start + count), slice(start + count, end)


def unrotate(vectors: Tensor, rope: Rope) -> Tensor:
    """Undo RoPE on ``vectors`` [..., T, D] of consecutive positions, up to one common turn."""
    first, second = _coordinates(rope, vectors.shape[-1])
    angles = torch.arange(vectors.shape[-2], dtype=torch.float64)[:, None] * rope.frequencies.cpu().double()
    cos, sin = (x.float().to(vectors.device) for x in (angles.cos(), angles.sin()))
    plain = vectors.to(torch.float32, copy=True)
    x, y = plain[..., first], plain[..., second]
    plain[..., first], plain[..., second] = x * cos + y * sin, y * cos - x * sin
    return plain


def channel_weights(query: Tensor, key: Tensor, rope: Rope) -> Tensor:
    """Return each channel's share [H, channels] of mean‖q‖ × mean‖k‖.

    ``query`` is [H, T, D] and ``key`` is [H / groups, S, D].
    """
    first, second = _coordinates(rope, query.shape[-1])
    q, k = (torch.hypot(x[..., first].float(), x[..., second].float()).mean(-2) for x in (query, key))
    weights = q * k.repeat_interleave(len(q) // len(k), 0)
    return weights / weights.sum(-1, keepdim=True)


def periods(rope: Rope) -> Tensor:
    """Return the tokens between the diagonals that each channel would draw: [channels]."""
    return (2 * math.pi / rope.frequencies.cpu().double()).float()


def find_rope(model: nn.Module) -> dict[str, Rope]:
    """Find each layer's rotation, if it has one, among the frequencies in the ``inv_freq`` buffers.

    Configs do not say how coordinates are paired, and layers may differ, so each is tried on one token
    repeated. Every position then holds the same state, and the right rotation, undone, makes all
    queries equal.
    """
    tables = {
        tuple(buffer.tolist())
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq") and not name.endswith("original_inv_freq") and buffer.ndim == 1
    }
    if not tables:
        return {}
    queries: dict[str, Tensor] = {}

    def keep(layer: str, call: AttentionCall) -> None:
        if call.query is not None:
            queries[layer] = call.query[0].float()

    embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    token = embedding.num_embeddings // 2  # the ends hold padding and unused rows, which may be zero
    with evaluating(model), intercept(model, observe=keep), ExitStack() as undo:
        HookFilter(undo, ReachableState(*model.modules())).add(model.modules())
        model(torch.full((1, _PROBE_TOKENS), token, device=embedding.weight.device))
    found = {layer: _best_fit(query, tables) for layer, query in queries.items()}
    return {layer: rope for layer, rope in found.items() if rope is not None}


def _best_fit(query: Tensor, tables: set[tuple[float, ...]]) -> Rope | None:
    """Return the rotation that, undone, makes the queries [H, T, D] equal, if any does."""

    def change(vectors: Tensor) -> float:
        return float((vectors - vectors[:, :1]).norm())

    size = query.shape[-1]
    residuals = {
        rope: change(unrotate(query, rope))
        for table in tables
        if 2 * len(table) <= size
        for start in {0, size - 2 * len(table)}
        for rope in (Rope(torch.tensor(table), interleaved, start) for interleaved in (False, True))
    }
    best = min(residuals, key=residuals.__getitem__, default=None)
    return best if best is not None and residuals[best] < _MAX_UNEXPLAINED * change(query) else None

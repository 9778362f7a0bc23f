"""Entropy and max logit of each query, a block at a time, so that no attention matrix is ever whole."""

import math

import torch
from torch import Tensor

from ..records import AttentionCall
from .formulas import entropy_and_max_
from .masks import block, indices, visible

_ROWS = 128
_CPU_BLOCK = 2**21  # logits held at once
_GPU_BLOCK = 2**24


def row_statistics(call: AttentionCall, rows: range) -> tuple[Tensor, Tensor, Tensor]:
    """Entropy (nats), max logit and visible keys of the queries in ``rows``: each [B, H, len(rows)].

    The first two are meaningless for a query that sees no key.
    """
    sequences, heads, _, keys = call.shape
    source = call.scores if call.scores is not None else call.query
    assert source is not None
    device, dtype = source.device, torch.promote_types(source.dtype, torch.float32)
    out = torch.empty(3, sequences, heads, len(rows), dtype=dtype, device=device)
    budget = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    height = max(1, min(_ROWS, len(rows), budget // (heads * keys)))
    depth = max(1, budget // (heads * keys * height))
    for first in range(0, sequences, depth):
        batch = range(first, min(first + depth, sequences))
        key = None
        if call.scores is None and call.key is not None:
            key = call.key[first : batch.stop].to(dtype).contiguous()
        for top in range(0, len(rows), height):
            part = rows[top : top + height]
            reach = min(keys, part[-1] + 1) if call.causal else keys
            logits = _logits(call, key, batch, part, reach, dtype)
            target = out[:, first : batch.stop, :, top : top + height]
            seen = visible(call, batch, part, device)
            if seen is None:
                target[2] = keys
            else:
                target[2] = seen.sum(-1)
                logits.masked_fill_(~seen[..., :reach], -math.inf)
            target[0], target[1] = entropy_and_max_(logits)
    return out[0], out[1], out[2]


def _logits(
    call: AttentionCall, key: Tensor | None, batch: range, rows: range, reach: int, dtype: torch.dtype
) -> Tensor:
    """A new [b, H, t, reach] block of what enters the softmax."""
    if call.scores is not None:
        return block(call.scores, batch, rows)[..., :reach].to(dtype, copy=True)
    assert call.query is not None and key is not None
    query = block(call.query, batch, rows).to(dtype) * call.scale
    sequences, heads, height, size = query.shape
    # Heads that share a key are stacked along the query axis, so the keys are never repeated.
    grouped = query.reshape(sequences, key.shape[1], -1, size)
    logits = (grouped @ key[:, :, :reach].mT).view(sequences, heads, height, reach)
    if call.mask is not None and call.mask.dtype != torch.bool:
        logits += block(call.mask, batch, rows)[..., :reach]
    if call.score_mod is not None:
        changed = call.score_mod(logits, *indices(batch, heads, rows, reach, logits.device))
        logits = changed.to(dtype).expand_as(logits).clone()
    return logits

"""Entropy and max logit of each query, without ever holding a whole attention matrix.

As in flash attention, a block of queries goes along the keys a tile at a time. Each tile leaves three numbers
a row, which combine exactly. Tiles that a mask hides are skipped.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import full_precision_matmul
from ..records import AttentionCall
from .formulas import entropy_of_sums, row_sums_
from .logits import sink_logits, tile_logits, tile_queries
from .masks import Rows, Tile, hide_, key_tiles, scores_or_queries


class _TileLimits(NamedTuple):
    height: int  # queries
    area: int  # logits of one head
    size: int  # logits of all heads and sequences


_CPU_TILE = _TileLimits(height=128, area=2**15, size=2**19)  # stays in the cache
_GPU_TILE = _TileLimits(height=512, area=2**21, size=2**24)  # leaves few kernels to launch
_CPU_SAMPLED_HEIGHT = 48  # sampled queries lie far apart, so a causal mask wastes more of a tall tile


def row_statistics(call: AttentionCall, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Compute entropy (nats), max logit and visible keys for the queries in ``rows``: each [B, H, t].

    The first two are meaningless for a query that sees no key, and all three for one beyond its sequence's
    length. A sink counts as a key.
    """
    source = scores_or_queries(call)
    sequences, heads, _, _ = call.shape
    count = len(rows) if isinstance(rows, range) else rows.shape[1]
    dtype = torch.promote_types(source.dtype, torch.float32)
    out = torch.zeros(3, sequences, heads, count, dtype=dtype, device=source.device)
    tallest = min(count, _CPU_SAMPLED_HEIGHT) if source.is_cpu and isinstance(rows, Tensor) else count
    depth, height, width = _tile_shape(call, tallest, source.device)
    # A lower precision rounds the operands of a product, and bf16 ones survive that.
    with nullcontext() if source.dtype == torch.bfloat16 else full_precision_matmul(source.device):
        for first in range(0, sequences, depth):
            batch = range(first, min(first + depth, sequences))
            for top in range(0, count, height):
                if isinstance(rows, range):
                    part: Rows = rows[top : top + height]
                else:
                    part = (rows[first : batch.stop] if len(rows) > 1 else rows)[:, top : top + height]
                _sweep(call, batch, part, width, out[:, first : batch.stop, :, top : top + height])
    return out[0], out[1], out[2]


def _tile_shape(call: AttentionCall, count: int, device: torch.device) -> tuple[int, int, int]:
    """Return the numbers of sequences, queries and keys in a tile."""
    _, heads, _, keys = call.shape
    tallest, area, size = _CPU_TILE if device.type == "cpu" else _GPU_TILE
    height = max(1, min(tallest, count))
    # Few queries make a wide tile, whose keys may be copied: they count towards its size too.
    span = height if call.key is None else max(height, call.key.shape[3])
    width = min(keys, max(128, min(area, size // heads) // span))
    return max(1, size // (heads * span * width)), height, width


def _sweep(call: AttentionCall, batch: range, rows: Rows, width: int, out: Tensor) -> None:
    """Go along the keys of a block of queries, and fill ``out`` [3, b, H, t], which holds zeros."""
    tile = Tile.whole(call)._replace(batch=batch, rows=rows)
    query = tile_queries(call, tile, out.dtype)
    parts, counts = [], []
    for part, seen, count in key_tiles(call, tile, width):
        logits = tile_logits(call, part, out.dtype, query=query)
        if seen is not None:
            hide_(logits[..., -seen.shape[3] :], seen)
        parts.append(row_sums_(logits))
        counts.append(count)
    if call.sinks is not None:
        parts.append(row_sums_(sink_logits(call, tile, out.shape[1:], out.dtype)))
        counts.append(1)
    if parts:
        out[0], out[1] = entropy_of_sums(parts)
        out[2] = sum(counts[1:], counts[0])

"""Per-head totals, which add up exactly across calls, batches and ranks, and the statistics they give.

Totals are one tensor [6, heads], so that all layers reach the host in a single transfer.
"""

import math

import torch
from torch import Tensor

from ..records import AttentionCall, LayerStats
from .formulas import effective_span, pair_similarity
from .masks import Rows, Tile, real_queries, source_of
from .queries import choose_queries, sample_size
from .rows import row_statistics

ENTROPY, LOG_KEYS, QUERIES, SIMILARITY, SEQUENCES, MAX_LOGIT = range(6)


def no_totals(heads: int, device: torch.device | None = None) -> Tensor:
    """The totals of no query at all."""
    totals = torch.zeros(6, heads, dtype=torch.float32, device=device)
    totals[MAX_LOGIT] = -math.inf
    return totals


def attention_totals(call: AttentionCall, *, max_queries: int | None = None, phase: int = 0) -> Tensor:
    """Totals [6, heads] of one call. Nothing here waits for the device.

    With ``max_queries``, entropy and max logit come from that many real queries of each sequence at most,
    each standing for its neighbours; ``phase`` shifts which ones. q-similarity always uses all of them.
    """
    source = source_of(call)
    _, heads, queries, _ = call.shape
    totals = no_totals(heads, source.device)
    if 0 in call.shape:
        return totals
    kind = source.device.type if torch.amp.is_autocast_available(source.device.type) else "cpu"
    with torch.no_grad(), torch.autocast(kind, enabled=False):
        real = real_queries(call)
        rows: Rows = range(queries)
        shares = None
        if max_queries is not None and queries > sample_size(queries, heads, max_queries):
            rows, shares = choose_queries(real, queries, heads, max_queries, phase, source.device)
        entropy, peak, keys = row_statistics(call, rows)
        tile = Tile.whole(call)._replace(rows=rows)
        weights = (keys > 0 if real is None else tile.queries(real)).to(entropy.dtype)
        if shares is not None:
            weights *= shares.unsqueeze(1)
        counted = weights > 0
        terms = torch.stack([entropy, keys.log(), weights.new_ones(()).expand_as(weights)])
        totals[ENTROPY : QUERIES + 1] = (terms.where(counted, 0.0) * weights).sum((1, 3))
        totals[MAX_LOGIT] = peak.where(counted, -math.inf).amax((0, 2))
        if call.query is not None and queries > 1:
            similarity = pair_similarity(call.query, real)
            paired = torch.ones_like(similarity, dtype=torch.bool) if real is None else real.sum(-1) > 1
            totals[SIMILARITY] = similarity.where(paired, 0.0).sum(0)
            totals[SEQUENCES] = paired.sum(0)
    return totals


def add_totals(first: Tensor, second: Tensor) -> Tensor:
    """The totals of two calls together."""
    if first.shape != second.shape:
        raise ValueError(f"calls with {first.shape[1]} and {second.shape[1]} heads cannot be pooled")
    total = first + second
    total[MAX_LOGIT] = torch.maximum(first[MAX_LOGIT], second[MAX_LOGIT])
    return total


def layer_stats(totals: Tensor) -> LayerStats:
    """The statistics that these totals give. One that is undefined for any head is None."""
    _, has_choice, has_queries, _, has_pairs, _ = (totals > 0).all(1).tolist()
    similarity = totals[SIMILARITY] / totals[SEQUENCES] if has_pairs else None
    if not has_queries:
        return LayerStats(q_similarity=similarity)
    entropy = totals[ENTROPY] / totals[QUERIES]
    return LayerStats(
        entropy=entropy,
        normalized_entropy=totals[ENTROPY] / totals[LOG_KEYS] if has_choice else None,
        effective_span=effective_span(entropy),
        max_logit=totals[MAX_LOGIT].clone(),
        q_similarity=similarity,
    )

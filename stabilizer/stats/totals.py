"""Per-head totals, which add up exactly across calls, batches and ranks, and the statistics they give.

Totals are one tensor [6, heads], so that all layers reach the host in a single transfer.
"""

import math
from functools import lru_cache, reduce

import torch
from torch import Tensor

from ..records import AttentionCall, LayerStats
from . import triton_launch
from .logits import no_autocast
from .masks import Rows, Tile, real_queries, scores_or_queries, with_stored_mask
from .packing import padded_batches, sequence_count
from .rows import row_statistics
from .similarity import pair_similarity

# The rows of the totals.
ENTROPY = 0  # nats, summed over the queries
LOG_KEYS = 1  # ln(visible keys), likewise: the entropy of uniform attention
QUERIES = 2
SIMILARITY = 3  # q-similarity, summed over the sequences
SEQUENCES = 4  # that have a pair of queries
MAX_LOGIT = 5

_QUERIES_PER_SAMPLE = 4  # neighbouring queries that a sampled one stands for
_FEW_HEADS = 6  # with no more than these, a layer's mean needs the largest sample


def no_totals(heads: int, device: torch.device | None = None) -> Tensor:
    """Return the totals [6, heads] of no query at all."""
    totals = torch.zeros(6, heads, dtype=torch.float32, device=device)
    totals[MAX_LOGIT].fill_(-math.inf)
    return totals


def attention_totals(
    call: AttentionCall, *, max_queries: int | None = None, phase: int = 0, layer_heads: int | None = None
) -> Tensor:
    """Compute the totals [6, heads] of one call. Nothing here waits for the device.

    With ``max_queries``, entropy and max logit come from that many real queries of each sequence at most,
    each standing for its neighbours; ``phase`` shifts which ones. q-similarity always uses all of them.
    How many depends on ``layer_heads``, by default the call's. Packed sequences count as separate ones.
    """
    device = scores_or_queries(call).device
    layer_heads = layer_heads or call.shape[1]
    with torch.no_grad(), no_autocast(device):
        if triton_launch.is_available(device) and 0 not in (sequence_count(call), *call.shape):
            call = with_stored_mask(call)
            if (totals := _totals_by_triton(call, max_queries, phase, layer_heads)) is not None:
                return totals
        batches = [call] if call.packing is None or 0 in call.shape else padded_batches(call)
        parts = [_totals(batch, max_queries, phase, layer_heads) for batch in batches if 0 not in batch.shape]
        return reduce(add_totals, parts) if parts else no_totals(call.shape[1], device)


def _totals_by_triton(
    call: AttentionCall, max_queries: int | None, phase: int, layer_heads: int
) -> Tensor | None:
    sampling = triton_launch.Sampling()
    if max_queries is not None:
        least = _min_sample_size(layer_heads, max_queries)
        sampling = triton_launch.Sampling(_QUERIES_PER_SAMPLE, least, max_queries, phase)
    if not triton_launch.supports(call) or (parts := triton_launch.partial_totals(call, sampling)) is None:
        return None
    totals = parts.sum(0)
    torch.amax(parts[:, MAX_LOGIT], 0, out=totals[MAX_LOGIT])
    return totals


def _totals(call: AttentionCall, max_queries: int | None, phase: int, layer_heads: int) -> Tensor:
    sequences, heads, queries, _ = call.shape
    real = real_queries(call)
    rows: Rows = range(queries)
    weights = None  # [B or 1, H or 1, t]: how many queries each row stands for
    if max_queries is not None and queries > sample_size(queries, layer_heads, max_queries):
        rows, shares = choose_queries(
            real, queries, layer_heads, max_queries, phase, scores_or_queries(call).device
        )
        weights = shares.unsqueeze(1)
    entropy, peak, keys = row_statistics(call, rows)
    terms = torch.stack([entropy, keys.log()])
    if real is None:
        count = entropy.new_full((heads,), sequences * queries)
    else:
        chosen = Tile.whole(call)._replace(rows=rows).queries(real)
        weights = chosen if weights is None else chosen * weights
        ignored, count = weights == 0, weights.sum((0, 2), dtype=entropy.dtype)
        terms, peak = terms.masked_fill_(ignored, 0.0), peak.masked_fill_(ignored, -math.inf)
    sums = (terms if weights is None else terms * weights).sum((1, 3))
    if call.query is None or queries == 1:
        similarity = paired = torch.zeros_like(count)
    elif real is None:
        similarity, paired = pair_similarity(call.query).sum(0), torch.full_like(count, sequences)
    else:
        enough = real.sum(-1) > 1
        similarity = pair_similarity(call.query, real).where(enough, 0.0).sum(0)
        paired = enough.sum(0, dtype=count.dtype)
    return torch.stack([*sums, count, similarity, paired, peak.amax((0, 2))]).float()


def add_totals(first: Tensor, second: Tensor) -> Tensor:
    """Return the totals of two calls together."""
    if first.shape != second.shape:
        raise ValueError(f"calls with {first.shape[1]} and {second.shape[1]} heads cannot be pooled")
    second = second.to(first.device)  # DataParallel's replicas run on several
    total = first + second
    torch.maximum(first[MAX_LOGIT], second[MAX_LOGIT], out=total[MAX_LOGIT])
    return total


def layer_stats(totals: Tensor) -> LayerStats:
    """Turn totals into statistics. One that is undefined for any head is None."""
    _, has_choice, has_queries, _, has_pairs, _ = (totals > 0).all(1).tolist()
    similarity = totals[SIMILARITY] / totals[SEQUENCES] if has_pairs else None
    if not has_queries:
        return LayerStats(q_similarity=similarity)
    entropy = totals[ENTROPY] / totals[QUERIES]
    return LayerStats(
        entropy=entropy,
        normalized_entropy=totals[ENTROPY] / totals[LOG_KEYS] if has_choice else None,
        effective_span=entropy.exp(),
        max_logit=totals[MAX_LOGIT].clone(),
        q_similarity=similarity,
    )


def sample_size(queries: int, heads: int, max_queries: int) -> int:
    """Return how many queries to measure: a quarter, but between half of ``max_queries`` and all of it.

    The heads' errors cancel in a layer's mean, so with few heads it takes more queries.

    >>> [sample_size(queries, 12, 256) for queries in (100, 512, 800, 4096)], sample_size(512, 4, 256)
    ([100, 128, 200, 256], 256)
    """
    return min(
        max(queries // _QUERIES_PER_SAMPLE, _min_sample_size(heads, max_queries)), max_queries, queries
    )


def _min_sample_size(heads: int, max_queries: int) -> int:
    return min(max(max_queries // 2, max_queries * _FEW_HEADS // heads), max_queries)


def choose_queries(
    real: Tensor | None, queries: int, heads: int, max_queries: int, phase: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Choose queries in each sequence. Return their positions and how many each stands for: [B or 1, n].

    A sequence's real queries (``real`` [B, H, T], or all) are cut into ``sample_size`` runs of nearly equal
    length, and one is taken from each. The places that a shorter sequence does not need stand for none. The
    choice uses no random state and ignores padding and the other sequences, so it is the same however a batch
    is split over ranks. Successive phases walk through each run.
    """
    if real is None:
        # Made on the host and copied without waiting, in one launch where there would be a dozen.
        chosen, sizes = _choose_among_all(queries, heads, max_queries, phase).to(device, non_blocking=True)
        return chosen, sizes
    ranks = real.any(1).cumsum(-1)
    lengths = ranks[:, -1:]
    counts = (
        (lengths // _QUERIES_PER_SAMPLE)
        .clamp(_min_sample_size(heads, max_queries), max_queries)
        .clamp(max=lengths)
        .clamp(min=1)
    )
    runs = torch.arange(sample_size(queries, heads, max_queries) + 1, device=device).unsqueeze(0)
    chosen, sizes = _one_from_each(runs.clamp(max=counts) * lengths // counts, runs, phase)
    return torch.searchsorted(ranks, chosen, right=True).clamp_(max=queries - 1), sizes


@lru_cache(maxsize=8)
def _choose_among_all(queries: int, heads: int, max_queries: int, phase: int) -> Tensor:
    count = sample_size(queries, heads, max_queries)
    runs = torch.arange(count + 1, device="cpu").unsqueeze(0)
    return torch.stack(_one_from_each(runs * queries // count, runs, phase))


def _one_from_each(edges: Tensor, runs: Tensor, phase: int) -> tuple[Tensor, Tensor]:
    """Return a place in each of the runs between ``edges``, and their sizes. ``runs`` numbers the edges."""
    sizes = edges.diff()
    # Scattered starts: a fixed stride would fall in step with the columns of an image or a periodic text.
    return edges[:, :-1] + (runs[:, :-1] ** 3 % 251 + phase) % sizes.clamp(min=1), sizes

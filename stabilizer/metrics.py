"""Attention entropy and q-similarity as torchmetrics ``Metric`` classes."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from .records import AttentionCall, checked_mask
from .stats.similarity import adjacent_similarity, last_real, pair_similarity
from .stats.totals import ENTROPY, LOG_KEYS, QUERIES, attention_totals


def _gather(state: Tensor, group: Any = None) -> list[Tensor]:
    """Gather every rank's state. One that has had no update holds a single zero, not one for each head."""
    return list(torch.broadcast_tensors(*gather_all_tensors(state.reshape(-1), group)))


class AttentionEntropy(Metric):
    """Mean entropy of each head over all real queries seen: [heads], in nats, NaN before there is one.

    With ``normalize=True`` it is the share of the greatest possible entropy, so 1 is uniform.

    >>> metric = AttentionEntropy()
    >>> metric(torch.zeros(1, 2, 8, 4), torch.zeros(1, 2, 8, 4))  # ln 8
    tensor([2.0794, 2.0794])
    """

    is_differentiable = False
    higher_is_better = None
    full_state_update = False
    entropy: Tensor
    weight: Tensor

    def __init__(self, *, normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather} | kwargs)
        self.normalize = normalize
        # Scalars until the first update shows how many heads there are.
        self.add_state("entropy", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("weight", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(
        self,
        query: Tensor,
        key: Tensor,
        mask: Tensor | None = None,
        *,
        causal: bool = False,
        scale: float | None = None,
        cross_attention: bool = False,
    ) -> None:
        """Add queries [B, H, T, D] and keys [B, H / groups, S, D], as the fused kernel takes them.

        Where T equals S, a position whose key is hidden from all counts as padding, unless
        ``cross_attention`` is set.
        """
        if (
            query.ndim != 4
            or key.ndim != 4
            or query.shape[1] % key.shape[1]
            or query.shape[::3] != key.shape[::3]
        ):
            raise ValueError(
                "AttentionEntropy takes queries [batch, heads, queries, size] and keys [batch, heads, keys, "
                f"size], got {tuple(query.shape)} and {tuple(key.shape)}."
            )
        if self.entropy.ndim and len(self.entropy) != query.shape[1]:
            raise ValueError(
                f"Got {query.shape[1]} heads after {len(self.entropy)}. Use one metric per layer, or reset()."
            )
        totals = attention_totals(
            AttentionCall(
                query=query,
                key=key,
                scale=1 / math.sqrt(query.shape[-1]) if scale is None else scale,
                causal=causal,
                mask=checked_mask(mask, query, key),
                self_attention=not cross_attention and query.shape[2] == key.shape[2],
            )
        )
        self.entropy = self.entropy + totals[ENTROPY]
        self.weight = self.weight + totals[LOG_KEYS if self.normalize else QUERIES]

    def compute(self) -> Tensor:
        return (self.entropy / self.weight).where(self.weight > 0, math.nan)


class QuerySimilarity(Metric):
    """Mean cosine between a sequence's queries, averaged over sequences: [heads], NaN before there is a pair.

    Give it keys, and it is key similarity.

    Args:
        adjacent: Compare each query with the next only, instead of all distinct pairs.
        window: Use only this many of each sequence's last real queries.

    >>> QuerySimilarity()(torch.ones(1, 2, 8, 4))
    tensor([1., 1.])
    """

    is_differentiable = False
    higher_is_better = None
    full_state_update = False
    similarity: Tensor
    sequences: Tensor

    def __init__(self, *, adjacent: bool = False, window: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather} | kwargs)
        if window is not None and (not isinstance(window, int) or window < 2):
            raise ValueError(f"window must be a whole number of at least 2 queries, or None, got {window!r}.")
        self.adjacent, self.window = adjacent, window
        self.add_state("similarity", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("sequences", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, query: Tensor, real: Tensor | None = None) -> None:
        """Add queries [B, H, T, D]. ``real`` [B, T] is true, or 1, for the tokens that are not padding."""
        if query.ndim != 4 or (real is not None and real.shape != query.shape[::2]):
            raise ValueError(
                "QuerySimilarity takes queries [batch, heads, tokens, size] and a mask [batch, tokens], got "
                f"{tuple(query.shape)} and {None if real is None else tuple(real.shape)}."
            )
        if real is not None and real.is_floating_point() and (real < 0).any():
            raise ValueError("QuerySimilarity takes 1 for real tokens, not an additive mask. Pass mask == 0.")
        if self.similarity.ndim and len(self.similarity) != query.shape[1]:
            raise ValueError(
                f"Got {query.shape[1]} heads after {len(self.similarity)}. "
                "Use one metric per layer, or reset()."
            )
        real = query.new_ones(query.shape[::2], dtype=torch.bool) if real is None else real.bool()
        if self.window is not None:
            real = last_real(real, self.window)
        paired = (real[:, 1:] & real[:, :-1]).any(-1) if self.adjacent else real.sum(-1) > 1
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            similarity = (adjacent_similarity if self.adjacent else pair_similarity)(query, real[:, None])
        self.similarity = self.similarity + similarity.where(paired[:, None], 0.0).sum(0)
        self.sequences = self.sequences + paired.sum()

    def compute(self) -> Tensor:
        return (self.similarity / self.sequences).where(self.sequences > 0, math.nan)

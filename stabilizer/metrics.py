"""Attention entropy as a torchmetrics ``Metric``."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .records import AttentionCall
from .stats.totals import ENTROPY, LOG_KEYS, QUERIES, attention_totals


class AttentionEntropy(Metric):
    """Mean entropy of each head over all real queries seen: [heads], in nats, NaN before there is one.

    With ``normalize=True`` it is the share of the greatest possible entropy, so 1 is uniform.

    >>> metric = AttentionEntropy()
    >>> metric(torch.zeros(1, 2, 8, 4), torch.zeros(1, 2, 8, 4)).exp()
    tensor([8., 8.])
    """

    is_differentiable = False
    higher_is_better = None
    full_state_update = False
    entropy: Tensor
    weight: Tensor

    def __init__(self, *, normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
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
                mask=None if mask is None else mask[(None,) * (4 - mask.ndim)],
                self_attention=not cross_attention and query.shape[2] == key.shape[2],
            )
        )
        self.entropy = self.entropy + totals[ENTROPY]
        self.weight = self.weight + totals[LOG_KEYS if self.normalize else QUERIES]

    def compute(self) -> Tensor:
        return (self.entropy / self.weight).where(self.weight > 0, math.nan)

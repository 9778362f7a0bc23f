"""Closed-form quantities of attention rows."""

import math

import torch
from torch import Tensor

# exp(-60) adds nothing to a row's sum, and stays clear of denormal numbers, which are slow.
_FLOOR = -60.0


def entropy_and_max_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax entropy (nats) and maximum of each row of ``logits`` [..., S], which is overwritten.

    Hidden keys are -inf. Working relative to the row's maximum keeps the precision at any logit size.
    """
    peak = logits.amax(-1, keepdim=True)
    shifted = logits.sub_(peak).clamp_(min=_FLOOR)
    weights = shifted.exp()
    total = weights.sum(-1)
    return total.log() - weights.mul_(shifted).sum(-1) / total, peak.squeeze(-1)


def effective_span(entropy: Tensor) -> Tensor:
    """Number of equally weighted keys that would give this entropy (nats).

    >>> effective_span(torch.tensor(8.0).log())
    tensor(8.)
    """
    return entropy.exp()


def pair_similarity(vectors: Tensor, real: Tensor | None = None) -> Tensor:
    """Mean cosine over all distinct pairs of ``vectors`` [..., T, D], in time linear in T.

    ``real`` [..., T] marks the vectors that count. Fewer than two give NaN.
    """
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    count: Tensor | int = vectors.shape[-2]
    if real is not None:
        vectors, count = vectors.where(real.unsqueeze(-1), 0.0), real.sum(-1)
    norms = torch.linalg.vector_norm(vectors, dim=-1)
    inverse = norms.clamp(min=1e-8).reciprocal()
    resultant = (inverse.unsqueeze(-2) @ vectors).squeeze(-2)
    pairs = resultant.square().sum(-1) - (norms * inverse).square().sum(-1)
    return (pairs / (count * (count - 1))).where(torch.as_tensor(count > 1), math.nan)


def entropy_bound(norm: Tensor | float, keys: int) -> Tensor:
    """Least entropy (nats) of a row of ``keys`` logits whose Euclidean norm is at most ``norm``.

    From Zhai et al., "Stabilizing Transformer Training by Preventing Attention Entropy Collapse".

    >>> entropy_bound(3.0, 16)
    tensor(1.7675)
    """
    norm = torch.as_tensor(norm) * 1.0
    if keys < 1 or (norm < 0).any():
        raise ValueError(f"entropy_bound needs keys >= 1 and norm >= 0, got keys={keys} and norm={norm}.")
    if keys == 1:
        return torch.zeros_like(norm)
    gap = norm * math.sqrt(keys / (keys - 1))  # between the one high logit and the equal others
    rest = (keys - 1) * torch.exp(-gap)
    return torch.log1p(rest) + gap * rest / (1 + rest)

"""Entropy from partial sums, and its lower bound.

With x a row's logits less their maximum, its entropy is ln Σeˣ − Σx·eˣ / Σeˣ. Both sums can be taken over
parts of the keys and moved to a common maximum afterwards.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A weight of 2**-60 adds nothing to a row's sum, and stays clear of denormal numbers, which are slow.
_MIN_EXPONENT = -60.0
_BITS_PER_NAT = 1 / math.log(2)


class RowSums(NamedTuple):
    """What entropy needs of some keys, with x = (logit - peak) / ln 2. Each has one value per row."""

    peak: Tensor
    total: Tensor  # Σ 2**x
    moment: Tensor  # Σ x·2**x


def row_sums_(logits: Tensor) -> RowSums:
    """Return the sums of each row of ``logits`` [..., S], which may be overwritten. Hidden keys are -inf.

    Working relative to the row's maximum keeps the precision at any logit size.
    """
    peak = logits.amax(-1)
    shifted = _bits_below_(logits, peak.unsqueeze(-1))
    weights = shifted.exp2()  # on a CPU, up to three times as fast as exp
    total = weights.sum(-1)
    return RowSums(peak, total, weights.mul_(shifted).sum(-1))


def entropy_of_sums(parts: Sequence[RowSums]) -> tuple[Tensor, Tensor]:
    """Return the softmax entropy (nats) and the maximum of rows whose keys were summed in these parts."""
    peak, total, moment = parts[0]
    if len(parts) > 1:
        peaks, totals, moments = (torch.stack(values) for values in zip(*parts, strict=True))
        peak = peaks.amax(0)
        gaps = _bits_below_(peaks, peak)
        weights = gaps.exp2()
        total, moment = (weights * totals).sum(0), (weights * (moments + gaps * totals)).sum(0)
    entropy = total.log().addcdiv_(moment, total, value=-1 / _BITS_PER_NAT)
    return entropy.masked_fill_(peak == -math.inf, math.nan), peak


def _bits_below_(values: Tensor, peak: Tensor) -> Tensor:
    """Turn ``values`` into (values - peak) / ln 2, in place."""
    # A part in which a row sees no key has a peak of -inf, and must not turn the whole row into NaN.
    peak = peak.clamp(min=torch.finfo(peak.dtype).min)
    return values.sub_(peak).mul_(_BITS_PER_NAT).clamp_(min=_MIN_EXPONENT)


def entropy_bound(norm: Tensor | float, keys: int) -> Tensor:
    """Return the least entropy (nats) of ``keys`` logits whose Euclidean norm is at most ``norm``.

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

"""How alike a head's queries, or its keys, are from step to step. All pairs: ``pair_similarity``."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def unit(vectors: Tensor) -> Tensor:
    """``vectors`` [..., D] at length 1, in fp32 at least. A zero vector stays zero."""
    return F.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1, eps=1e-8)


def recent(real: Tensor, window: int) -> Tensor:
    """The last ``window`` of the positions that ``real`` [..., T] marks, wherever the padding is.

    >>> recent(torch.tensor([True, True, True, False]), 2)
    tensor([False,  True,  True, False])
    """
    return real & (real.flip(-1).cumsum(-1).flip(-1) <= window)


def adjacent_similarity(vectors: Tensor, real: Tensor | None = None) -> Tensor:
    """Mean cosine between each of ``vectors`` [..., T, D] and the next.

    ``real`` [..., T] marks the vectors that count. Without two real neighbours it is NaN.
    """
    units = unit(vectors)
    cosines = torch.linalg.vecdot(units[..., 1:, :], units[..., :-1, :])
    if real is None:
        return cosines.mean(-1)
    paired = real[..., 1:] & real[..., :-1]
    return (cosines.where(paired, 0.0).sum(-1) / paired.sum(-1)).where(paired.any(-1), math.nan)


def lag_similarity(vectors: Tensor, lags: int) -> Tensor:
    """Mean cosine between ``vectors`` [T, D] that are 0, 1, ... ``lags`` steps apart: [lags + 1]."""
    count = len(vectors)
    power = torch.fft.rfft(unit(vectors), 2 * count, dim=0).abs().square().sum(-1)
    return torch.fft.irfft(power)[: lags + 1] / torch.arange(count, count - lags - 1, -1, device=power.device)

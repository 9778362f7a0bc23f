"""How alike a head's queries, or its keys, are.

No T × T matrix of cosines is built. The sum over all pairs is the squared length of the summed unit vectors,
less each vector's own term; the sums at each lag are an autocorrelation, taken by FFT.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Vector entries that are converted to fp32 at once.
_CPU_BLOCK = 2**22  # 16 MB
_GPU_BLOCK = 2**23  # more, for fewer launches


def unit_vectors(vectors: Tensor) -> Tensor:
    """Scale ``vectors`` [..., D] to length 1, in fp32 at least. A zero vector stays zero."""
    return F.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1, eps=1e-8)


def last_real(real: Tensor, window: int) -> Tensor:
    """Keep the last ``window`` of the positions that ``real`` [..., T] marks, wherever the padding is.

    >>> last_real(torch.tensor([True, True, True, False]), 2)
    tensor([False,  True,  True, False])
    """
    return real & (real.flip(-1).cumsum(-1).flip(-1) <= window)


def pair_similarity(vectors: Tensor, real: Tensor | None = None) -> Tensor:
    """Return the mean cosine over all distinct pairs of ``vectors`` [..., T, D], in time linear in T.

    ``real`` [..., T] marks the vectors that count. Fewer than two give NaN.
    """
    dtype, length = torch.promote_types(vectors.dtype, torch.float32), vectors.shape[-2]
    step = max(1, (_CPU_BLOCK if vectors.is_cpu else _GPU_BLOCK) * length // max(1, vectors.numel()))
    resultants, self_products = [], []  # the second holds each vector's product with itself
    for start in range(0, max(1, length), step):
        part = vectors[..., start : start + step, :].to(dtype)
        if real is not None:
            part = part.where(real[..., start : start + step, None], 0.0)
        norms = torch.linalg.vector_norm(part, dim=-1)
        inverse = norms.clamp(min=1e-8).reciprocal()
        resultants.append((part * inverse.unsqueeze(-1)).sum(-2))
        self_products.append((norms * inverse).square().sum(-1))
    pairs = sum(resultants[1:], resultants[0]).square().sum(-1) - sum(self_products[1:], self_products[0])
    if real is None:
        return pairs / (length * (length - 1) or math.nan)
    count = real.sum(-1, dtype=dtype)
    return (pairs / (count * (count - 1))).where(count > 1, math.nan)


def adjacent_similarity(vectors: Tensor, real: Tensor | None = None) -> Tensor:
    """Return the mean cosine between each of ``vectors`` [..., T, D] and the next.

    ``real`` [..., T] marks the vectors that count. Without two real neighbours it is NaN.
    """
    units = unit_vectors(vectors)
    cosines = torch.linalg.vecdot(units[..., 1:, :], units[..., :-1, :])
    if real is None:
        return cosines.mean(-1)
    paired = real[..., 1:] & real[..., :-1]
    return (cosines.where(paired, 0.0).sum(-1) / paired.sum(-1)).where(paired.any(-1), math.nan)


def lag_similarity(vectors: Tensor, lags: int) -> Tensor:
    """Return the mean cosine between ``vectors`` [T, D] that are 0, 1, ... ``lags`` apart: [lags + 1]."""
    count = len(vectors)
    power = torch.fft.rfft(unit_vectors(vectors), 2 * count, dim=0).abs().square().sum(-1)
    return torch.fft.irfft(power)[: lags + 1] / torch.arange(count, count - lags - 1, -1, device=power.device)

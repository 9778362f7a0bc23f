"""One head's attention map to a label.

The four patterns are TAPPA's; the rules that recognise them are this library's. Each pattern is scored as
the share of a typical row's attention that it accounts for, beyond what uniform attention would put there.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..stats.similarity import lag_similarity

LABELS = ("re-access", "sequential", "periodic", "seasonal", "unpredictable")
MIN_TOKENS = 32  # a smaller map has too few rows to show a pattern

_MIN_SHARE = 0.25  # the share that earns a pattern's label
_BAND = 16  # tokens either side of the diagonal, or an eighth of a short sequence


@dataclass(frozen=True)
class Pattern:
    """What one head's map looks like."""

    label: str
    share: float  # of the strongest pattern, even if that was too weak to give its name
    spacing: float | None = None  # tokens between diagonals (periodic) or recurring rows (seasonal)
    stripe_key: int | None = None  # where the strongest stripe is (re-access)


def classify(weights: Tensor, query: Tensor | None = None) -> Pattern:
    """Label a self-attention map [T, T]. Seasons are looked for in ``query`` [T, D], before RoPE."""
    count = len(weights)
    causal = not weights.triu(1).any()
    # A causal head's early rows have few keys to choose from, and all of them are both first and near.
    first = count // 2 if causal else 0
    rows = weights[first:]
    uniform = float((1 / torch.arange(first + 1, count + 1)).mean()) if causal else 1 / count

    # Medians, because a head that hops between a few keys has bright columns too, but no stripe.
    columns = (rows.median(0).values - uniform).clamp(min=0)
    stripes = float(columns.sum())
    by_distance = _by_distance(rows, first)
    diagonals = (by_distance.median(0).values - uniform).clamp(min=0)
    half_width = min(_BAND, count // 8)
    near = slice(count - 1 - (0 if causal else half_width), count + half_width)
    band = float((by_distance[:, near].mean(0) - uniform).sum())
    shifting = max(band, float(diagonals[near].sum())) + float(diagonals.sum() - diagonals[near].sum())

    # Seasons come first: when keys recur too, they also draw diagonals.
    season = None if query is None else _season(query)
    if season is not None:
        recurring = _overlap(weights, season, first) - _overlap(weights, 1, first)
        if recurring >= max(_MIN_SHARE, stripes):
            return Pattern("seasonal", recurring, float(season))
    if max(stripes, shifting) < _MIN_SHARE:
        return Pattern("unpredictable", max(stripes, shifting))
    if stripes >= shifting:
        return Pattern("re-access", stripes, stripe_key=int(columns.argmax()))
    spacing = _spacing(diagonals[count - 1 : count + count // 2 - 1])
    return Pattern("sequential" if spacing is None else "periodic", min(shifting, 1.0), spacing)


def _by_distance(rows: Tensor, first: int) -> Tensor:
    """Shift the rows into [rows, 2T − 1]: column T − 1 + d is the weight on the key d places back, or 0."""
    count = rows.shape[1]
    padded = F.pad(rows.flip(1), (count - 1, count - 1))
    width = padded.shape[1]
    return padded.as_strided((len(rows), 2 * count - 1), (width - 1, 1), count - 1 - first)


def _spacing(profile: Tensor) -> float | None:
    """Return the distance between the peaks of ``profile`` [distances], if at least 3 are evenly spaced."""
    profile = profile.cpu()
    raised = profile > 0.1 * profile.max()
    peak = (raised & ~F.pad(raised, (1, 0))[:-1]).cumsum(0)[raised] - 1
    mass = torch.bincount(peak, profile[raised])
    if len(mass) < 3 or mass.max() > 0.6 * mass.sum():  # ripples on the tail of a band are no period
        return None
    centres = torch.bincount(peak, (profile * torch.arange(len(profile)))[raised]) / mass
    whole = mass > 0.1 * mass.max()
    cut = torch.zeros_like(whole)  # by either end of the profile, which moves its centre
    cut[0], cut[-1] = raised[0], raised[-1]
    gaps, inner = centres[whole].diff(), centres[whole & ~cut].diff()
    if len(gaps) < 2 or (gaps - gaps.median()).abs().max() > max(1.0, 0.25 * float(gaps.median())):
        return None
    return float((inner if len(inner) else gaps).mean())


def _season(query: Tensor) -> int | None:
    """Return the shortest lag at which queries are much more alike than neighbours are."""
    similarity = lag_similarity(query, len(query) // 3)[1:]
    usual = float(similarity.mean())
    gain = similarity - max(float(similarity[0]), usual)
    best = float(gain.max())
    if best < max(0.5 * (1 - usual), 0.01):
        return None
    return int((gain > 0.8 * best).nonzero()[0]) + 1


def _overlap(weights: Tensor, lag: int, first: int) -> float:
    """Return the attention that a row shares with the row ``lag`` earlier, key by key."""
    start = max(first, lag)
    return float(torch.minimum(weights[start:], weights[start - lag : -lag]).sum(1).mean())

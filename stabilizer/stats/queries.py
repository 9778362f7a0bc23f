"""Which queries a sampled step looks at."""

import torch
from torch import Tensor

_RUN = 4
_FEW_HEADS = 6


def sample_size(queries: int, heads: int, most: int) -> int:
    """A quarter of a sequence's queries, but between half of ``most`` and all of it.

    The heads' errors cancel in a layer's mean, so with few heads it takes more queries.

    >>> [sample_size(queries, 12, 256) for queries in (100, 512, 800, 4096)], sample_size(512, 4, 256)
    ([100, 128, 200, 256], 256)
    """
    return min(max(queries // _RUN, _least(heads, most)), most, queries)


def _least(heads: int, most: int) -> int:
    return min(max(most // 2, most * _FEW_HEADS // heads), most)


def choose_queries(
    real: Tensor | None, queries: int, heads: int, most: int, phase: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Positions of some queries in each sequence, and how many each stands for: both [B or 1, sample size].

    A sequence's real queries (``real`` [B, H, T], or all) are cut into ``sample_size`` runs of nearly equal
    length, and one is taken from each. The places that a shorter sequence does not need stand for none. The
    choice uses no random state and ignores padding and the other sequences, so it is the same however a batch
    is split over ranks. Successive phases walk through each run.
    """
    count = sample_size(queries, heads, most)
    ranks = None if real is None else real.any(1).cumsum(-1)
    runs = torch.arange(count + 1, device=device).unsqueeze(0)
    if ranks is None:
        edges = runs * queries // count
    else:
        lengths, least = ranks[:, -1:], _least(heads, most)
        counts = (lengths // _RUN).clamp(least, most).clamp(max=lengths).clamp(min=1)
        edges = runs.clamp(max=counts) * lengths // counts
    sizes = edges.diff()
    # Scattered starts: a fixed stride would fall in step with the columns of an image or a periodic text.
    chosen = edges[:, :-1] + (runs[:, :-1] ** 3 % 251 + phase) % sizes.clamp(min=1)
    if ranks is not None:
        chosen = torch.searchsorted(ranks, chosen, right=True).clamp_(max=queries - 1)
    return chosen, sizes

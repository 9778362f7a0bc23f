"""Which queries a sampled step looks at."""

import torch
from torch import Tensor


def choose_queries(
    real: Tensor | None, queries: int, count: int, phase: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Positions of ``count`` queries in each sequence, and how many each stands for: both [B or 1, count].

    A sequence's real queries (``real`` [B, H, T], or all) are cut into ``count`` runs of nearly equal length,
    and one is taken from each. A short sequence leaves runs empty, and so is measured exactly. The choice
    uses no random state and ignores padding and the other sequences, so it is the same however a batch is
    split over ranks. Successive phases walk through each run.
    """
    ranks = None if real is None else real.any(1).cumsum(-1)
    runs = torch.arange(count + 1, device=device).unsqueeze(0)
    edges = runs * (queries if ranks is None else ranks[:, -1:]) // count
    sizes = edges.diff()
    # Scattered starts: a fixed stride would fall in step with the columns of an image or a periodic text.
    chosen = edges[:, :-1] + (runs[:, :-1] ** 3 % 251 + phase) % sizes.clamp(min=1)
    if ranks is not None:
        chosen = torch.searchsorted(ranks, chosen, right=True).clamp_(max=queries - 1)
    return chosen, sizes

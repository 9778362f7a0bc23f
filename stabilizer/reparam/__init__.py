"""σReparam (Zhai et al., 2023): each weight matrix becomes γ·W/σ(W)."""

from stabilizer.reparam.norms import spectral_norms
from stabilizer.reparam.wrap import decay_groups, merge_reparam, sigma_reparam

__all__ = ["decay_groups", "merge_reparam", "sigma_reparam", "spectral_norms"]

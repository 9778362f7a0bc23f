"""σReparam (Zhai et al., 2023): each weight matrix becomes γ·W/σ(W)."""

from stabilizer.reparam.decay import decay_groups
from stabilizer.reparam.merge import merge_reparam
from stabilizer.reparam.norms import spectral_norms
from stabilizer.reparam.wrap import sigma_reparam

__all__ = ["decay_groups", "merge_reparam", "sigma_reparam", "spectral_norms"]

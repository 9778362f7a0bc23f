"""What σReparam keeps beside a weight W to compute Ŵ = γ·W/max(σ, floor), in either form.

Each form lends its own tensors to a `SpectralState`: the wrapper a layer's buffers (wrapped_weight.py), and
the optimizer's form views of its padded batches (batch.py). `SpectralState.copy_` writes through to them.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..distributed import Matrix
from .power_iteration import SingularVectors
from .products import singular_value

MIN_SIGMA = 1e-15  # Only so that a W which was zeroed by hand gives zeros, not NaN.


def floored(sigma: Tensor, floor: Tensor) -> Tensor:
    """Return what W is divided by: σ, but at least the floor, and never zero."""
    return torch.maximum(sigma, floor).clamp_min(MIN_SIGMA)


class SpectralState(NamedTuple):
    """The state of one matrix, or with a first axis that of a stack. Use it inside `untracked`.

    It is never below single precision: in bfloat16, 1 − 0.001 is 1, and γ would not learn.
    """

    vectors: SingularVectors
    sigma: Tensor  # [..., 1], |Wᵀu| when u was found
    gamma: Tensor  # [..., 1], which has an axis because FSDP refuses scalars
    floor: Tensor  # [..., 1], zero unless W began as zeros: then it trains as a plain one until σ gets here

    @classmethod
    def start(cls, matrix: Matrix, *, gamma: float | None = None) -> Self:
        """Start from W, so that Ŵ has the spectral norm ``gamma``. By default, Ŵ is W itself."""
        vectors = SingularVectors.find(matrix)
        sigma = singular_value(matrix, vectors.u)
        floor = (sigma == 0).to(sigma.dtype) * (gamma or 1.0)
        first_gamma = floored(sigma, floor) if gamma is None else torch.full_like(sigma, gamma)
        return cls(vectors, sigma, first_gamma, floor)

    def divisor(self) -> Tensor:
        """Return what W is divided by [..., 1]."""
        return floored(self.sigma, self.floor)

    def scale(self) -> Tensor:
        """Return c [..., 1], for which Ŵ = cW."""
        return self.gamma / self.divisor()

    def refit(self, matrix: Matrix) -> Self:
        """Return the state for an edited W. γ moves with σ, so that c stays and Ŵ changes just as W did."""
        found = self.start(matrix)._replace(floor=self.floor)
        return found._replace(gamma=self.gamma * (found.divisor() / self.divisor()))

    def divided_by(self, factor: Tensor) -> Self:
        """Return the state that gives the same Ŵ from W/``factor`` [..., 1], above the floor."""
        return self._replace(sigma=self.sigma / factor.abs(), gamma=self.gamma * factor.sign())

    def copy_(self, source: "SpectralState") -> None:
        """Overwrite this state in place, and with it the tensors that it was made of."""
        self.vectors.copy_(source.vectors)
        self.sigma.copy_(source.sigma)
        self.gamma.copy_(source.gamma)
        self.floor.copy_(source.floor)

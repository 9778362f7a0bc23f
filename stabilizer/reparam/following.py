"""The top singular vector of each matrix, from one optimizer step to the next.

Training drives the largest singular values together and swaps them, so a single vector keeps being overtaken
by a direction that it knows nothing of. A large matrix therefore carries *leaders*, right vectors that span
its top few directions. Each step multiplies them by W four times, and takes the best combination of what
comes out (block Lanczos). The work is fixed, and never waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stabilizer.reparam.power import (
    TINY,
    as_matrix,
    aside,
    batches,
    chirps,
    is_small,
    iterate,
    pieces_for,
    stacked,
    stretch,
    top_eigenvector,
)

_LEADERS = 12  # With eight, σ is more than 1% off while a new direction rises out of a random matrix.
_RIDGE = 1e-5  # Above the rounding of a Gram matrix, so that a direction made of noise cannot win.
_WARM_ROUNDS = 3


class Followed(NamedTuple):
    """What an optimizer step moves on. The fields are named as the layer's buffers are."""

    u: Tensor  # [rows]
    sigma: Tensor  # [1], |Wᵀu|
    leaders: Tensor | None  # [12, columns], unless the matrix is small


def first_leaders(weight: Tensor, u: Tensor) -> Tensor | None:
    """Leaders for a weight of which only the top left vector is known."""
    with aside(weight.device):
        matrix = as_matrix(weight)
        if is_small(matrix):
            return None
        product, sigma = stretch(matrix, u)
        leaders = chirps(_LEADERS, matrix.shape[1], like=matrix)
        leaders[0] = torch.where(sigma > 0, product / sigma, leaders[0])
        state = Followed(u, sigma, leaders)
        for _ in range(_WARM_ROUNDS):
            [state] = advance([matrix], [state])
        return state.leaders


def advance(weights: Sequence[Tensor], before: Sequence[Followed]) -> list[Followed]:
    """The new state of weights of one dtype and device, given that of one step ago. Call it `aside`."""
    after = list(before)
    large, spans = [], []
    for batch in batches(weights):
        matrices = [as_matrix(weights[i]) for i in batch]
        u = stacked([before[i].u for i in batch]).to(matrices[0].dtype)
        if known := [leaders for i in batch if (leaders := before[i].leaders) is not None]:
            leaders = stacked(known).to(u.dtype)
            large.append((batch, u, leaders))
            spans.append(_span(stacked(matrices), leaders))
        else:
            for i, vector, sigma in zip(batch, *iterate(matrices, u), strict=True):
                after[i] = Followed(vector, sigma, None)
    if not large:
        return after
    # These are 24 × 24 whatever the weight's shape, so all are solved together.
    lengths, stretches = (torch.cat([_gram(side) for side in sides]) for sides in zip(*spans, strict=True))
    sizes = [len(batch) for batch, _, _ in large]
    bests, leadings = (found.split(sizes) for found in _combinations(lengths, stretches))
    for (batch, u, leaders), (left, right), best, leading in zip(large, spans, bests, leadings, strict=True):
        u, leaders = _unit_or((best @ left)[:, 0], u), _unit_or(leading @ right, leaders)
        for i, vector, block in zip(batch, u, leaders, strict=True):
            # As the forward pass will compute it, so that a lower matmul precision cannot set them apart.
            after[i] = Followed(vector, stretch(as_matrix(weights[i]), vector)[1], block)
    return after


def _span(stack: Tensor, leaders: Tensor) -> tuple[Tensor, Tensor]:
    """Left vectors [n, 24, rows], and their products with W [n, 24, columns] up to a common factor."""
    count = len(stack)
    pieces = pieces_for(stack) if count == 1 else 1
    stack = stack.reshape(count * pieces, -1, stack.shape[2])
    flipped = stack.mT

    def there_and_back(right: Tensor) -> tuple[Tensor, Tensor]:
        left = torch.bmm(right.expand(len(stack), -1, -1), flipped)  # [n · pieces, 12, rows of a piece]
        back = torch.bmm(left, stack)
        return left, back.sum(0, keepdim=True) if pieces > 1 else back

    first, first_right = there_and_back(leaders)
    square = first_right.abs().amax((1, 2), keepdim=True)  # Of the order of σ², whose powers would overflow.
    second, second_right = there_and_back(first_right.div_(square))
    left = torch.cat([first, second], dim=1).transpose(0, 1).reshape(2 * _LEADERS, count, -1).transpose(0, 1)
    return left, torch.cat([first_right, second_right.div_(square)], dim=1)


def _gram(vectors: Tensor) -> Tensor:
    """Summed in double precision: in a long sum of like terms, rounding can exceed `_RIDGE`."""
    wide = vectors if vectors.is_mps else vectors.double()
    return (wide @ wide.mT).to(vectors.dtype)


def _combinations(lengths: Tensor, stretches: Tensor) -> tuple[Tensor, Tensor]:
    """The weights on a span's vectors that give u [n, 1, 24], and those that give leaders [n, 12, 24].

    The arguments are the Gram matrices of the vectors and of their products with W.
    """
    whiten = _whitening(lengths)
    small = whiten @ stretches @ whiten.mT  # ∝ WWᵀ in an orthonormal basis, the old leaders first
    best = top_eigenvector(small, rounds=3)
    small = small / (best @ small @ best.mT)
    small.diagonal(dim1=1, dim2=2).add_(0.5)  # Or under one dominant direction all twelve would become it.
    leading = torch.linalg.matrix_power(small, 8)[:, :_LEADERS]
    return best @ whiten, _whitening(leading @ leading.mT) @ leading @ whiten


def _whitening(gram: Tensor) -> Tensor:
    """The triangular [n, k, k] that makes vectors with this Gram matrix orthonormal."""
    diagonal = torch.diag_embed(gram.diagonal(dim1=1, dim2=2) + TINY)
    lower, failed = torch.linalg.cholesky_ex(gram.add(diagonal, alpha=_RIDGE))
    lower = torch.where(failed[:, None, None] == 0, lower, diagonal.sqrt())  # Then they are only scaled.
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _unit_or(vectors: Tensor, old: Tensor) -> Tensor:
    """A matrix of zeros or NaNs says nothing, and must not spoil the vectors for the steps after it."""
    lengths = vector_norm(vectors, dim=-1, keepdim=True)
    return torch.where(lengths > 0, vectors / lengths, old)

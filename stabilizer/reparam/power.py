"""The top singular vector of a matrix, by power iteration. Nothing here waits for the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.utils._python_dispatch import _disable_current_modes

TRACKING_STEPS = 8  # From the vector of one optimizer step ago.
COLD_STEPS = 64  # From a vector that says nothing about the matrix.
SMALL = 128  # Up to this many rows or columns, squaring the Gram matrix is cheap and needs no start.
TINY = 1e-30


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Compute unseen by autograd, autocast and the cache of selective checkpointing."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), _disable_current_modes():
        yield


def as_matrix(weight: Tensor) -> Tensor:
    """[rows, ...] -> [rows, columns], in at least single precision."""
    return weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32))


def stretch(matrix: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Wᵀu [columns] and its length σ [1]. With v = Wᵀu/σ, that length is uᵀWv."""
    product = torch.mv(matrix.T, u.to(matrix.dtype))
    return product, vector_norm(product, dim=0, keepdim=True)


def iterate(matrices: Sequence[Tensor], start: Tensor, steps: int) -> Tensor:
    """Improve the left singular vectors `start` [matrices, rows] of matrices of one shape."""
    start = _unit(start[:, None])
    # Each round raises to the eighth power. Tracking needs σ to a fraction of 1%, a cold start exactly.
    rounds = 2 if steps < COLD_STEPS else 8
    if min(matrices[0].shape) <= SMALL:
        best = _by_squaring(torch.stack(list(matrices)), rounds)
    else:
        best = _by_lanczos(matrices, start, steps, rounds + 1)
    best = best / vector_norm(best, dim=2, keepdim=True)
    best = torch.where(best @ start.mT < 0, -best, best)  # So that successive vectors can be averaged.
    # A matrix of zeros or NaNs says nothing, and must not spoil the vector for the steps after it.
    return torch.where(best.isfinite().all(dim=2, keepdim=True), best, start)[:, 0]


def cold_start(matrix: Tensor) -> Tensor:
    """[1, rows]. A chirp is as unlikely as noise to be orthogonal to the answer, and needs no generator."""
    index = torch.arange(1, len(matrix) + 1, device=matrix.device)
    return (index * index % 65521).to(matrix.dtype).sin()[None]


def converge(matrix: Tensor) -> Tensor:
    """The left singular vector [rows] of σ(matrix), from the matrix alone."""
    return iterate([matrix], cold_start(matrix), COLD_STEPS)[0]


def batch_size(shape: torch.Size, device: torch.device) -> int:
    """How many matrices to iterate together: many to save launches, on a CPU few enough to stay cached."""
    return max(1, (1 << 20 if device.type == "cpu" else 1 << 26) // shape.numel())


def _unit(vector: Tensor) -> Tensor:
    return vector / vector_norm(vector, dim=-1, keepdim=True).clamp_min(TINY)


def _by_squaring(matrices: Tensor, rounds: int) -> Tensor:
    """[n, rows, columns] -> [n, 1, rows]: power iteration from every direction at once."""
    if matrices.shape[1] <= matrices.shape[2]:
        return _top_eigenvector(matrices @ matrices.mT, rounds)
    return _top_eigenvector(matrices.mT @ matrices, rounds) @ matrices.mT


def _by_lanczos(matrices: Sequence[Tensor], start: Tensor, steps: int, rounds: int) -> Tensor:
    """The best combination [n, 1, rows] of all the power iterates from `start` [n, 1, rows].

    Training drives the largest singular values together, and the last iterate alone is slow to part them.
    """
    basis = start.new_zeros(len(start), steps, start.shape[2])
    images = torch.empty_like(basis)  # WWᵀ times each vector of the basis
    basis[:, :1] = start
    for step in range(steps):
        for matrix, vector, image in zip(matrices, basis[:, step], images[:, step], strict=True):
            torch.mv(matrix, torch.mv(matrix.T, vector), out=image)
        if step + 1 < steps:
            basis[:, step + 1 : step + 2] = _new_direction(images[:, step : step + 1], basis[:, : step + 1])
    return _top_eigenvector(basis @ images.mT, rounds) @ images


def _new_direction(vector: Tensor, basis: Tensor) -> Tensor:
    """The unit part of vector [n, 1, rows] outside basis [n, k, rows]; about zero if there is none."""
    noise = vector_norm(vector, dim=2, keepdim=True) * (8 * torch.finfo(vector.dtype).eps) + TINY
    for _ in range(2):  # Near convergence, the first pass leaves mostly its own rounding error.
        vector = torch.baddbmm(vector, vector @ basis.mT, basis, alpha=-1)
    return vector / torch.maximum(vector_norm(vector, dim=2, keepdim=True), noise)


def _top_eigenvector(small: Tensor, rounds: int) -> Tensor:
    """[n, k, k], positive semi-definite -> [n, 1, k]. By squaring: `eigh` syncs, and raises on NaN."""
    for _ in range(rounds):
        small = torch.linalg.matrix_power(small / _trace(small), 8)
    small = small / _trace(small)
    row = small.diagonal(dim1=1, dim2=2).argmax(dim=1)
    return _unit(small.take_along_dim(row[:, None, None], dim=1) @ small)


def _trace(small: Tensor) -> Tensor:
    return small.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]

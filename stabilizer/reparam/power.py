"""The top singular vector of a matrix, by power iteration.

One plain iteration a step is not enough: training drives the largest singular values together and swaps
them. Small matrices therefore iterate from every direction at once, by squaring their Gram matrix. Large
ones take the best combination of all their iterates (Lanczos) instead of the last.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.utils._python_dispatch import _disable_current_modes

SMALL = 128  # The most rows or columns for which squaring is cheap.
TINY = 1e-30

_COLD_STEPS = 64  # From a start that says nothing about the matrix.
_BLIND_STEPS = 12  # From the last step's vector, where looking at the progress would wait for the device.
_MOST_STEPS = 32  # The same where we can look, and stop once a step adds too little to σ:
_SETTLED = 1e-6  # less than this share,
_FADING = 1e-4  # or less than this share and falling. That halves the work but can miss a swap for a step,
_MEDIUM = 256  # so it is only for matrices with more rows and columns than this, where the work is felt.
_HOST_DEVICES = ("cpu",)


def syncs(tensor: Tensor) -> bool:
    """Whether reading a value of this tensor waits for a device."""
    return tensor.device.type not in _HOST_DEVICES


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Compute unseen by autograd, autocast and the cache of selective checkpointing."""
    if torch._C._len_torch_dispatch_stack() or torch.is_autocast_enabled(device.type):
        with torch.no_grad(), torch.autocast(device.type, enabled=False), _disable_current_modes():
            yield
    else:  # The usual case, at a fifth of the cost.
        with torch.no_grad():
            yield


def as_matrix(weight: Tensor) -> Tensor:
    """[rows, ...] -> [rows, columns], in at least single precision."""
    matrix = weight if weight.ndim == 2 else weight.flatten(1)
    return matrix if matrix.itemsize >= 4 else matrix.float()


def stretch(matrix: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Wᵀu [columns] and its length σ [1]. With v = Wᵀu/σ, that length is uᵀWv."""
    product = torch.mv(matrix.T, u.to(matrix.dtype))
    return product, vector_norm(product, dim=0, keepdim=True)


def batch_size(shape: torch.Size, device: torch.device) -> int:
    """How many matrices to iterate together: many to save launches, on a CPU few enough to stay cached."""
    return max(1, (1 << 18 if device.type == "cpu" else 1 << 26) // shape.numel())


def converge(matrix: Tensor) -> Tensor:
    """The left singular vector [rows] of σ(matrix), from the matrix alone."""
    return _iterate([matrix], _cold_start(matrix), steps=_COLD_STEPS, rounds=7)[0][0]


def estimate(matrices: Sequence[Tensor]) -> Tensor:
    """σ [n] of matrices of one shape, within 1% even for random ones, which are the hardest."""
    return _iterate(matrices, _cold_start(matrices[0]).expand(len(matrices), -1), steps=24, rounds=2)[1][:, 0]


def advance(matrices: Sequence[Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
    """u [n, rows] and σ [n, 1] of matrices of one shape, given their u of one optimizer step ago."""
    if syncs(start) or min(matrices[0].shape) <= SMALL:
        return _iterate(matrices, start, steps=_BLIND_STEPS, rounds=2)
    vectors, sigmas = zip(*map(_until_settled, matrices, start), strict=True)
    return torch.stack(vectors), torch.stack(sigmas)


def _cold_start(matrix: Tensor) -> Tensor:
    """[1, rows]. A chirp is as unlikely as noise to be orthogonal to the answer, and needs no generator."""
    index = torch.arange(1, len(matrix) + 1, device=matrix.device)
    return (index * index % 65521).to(matrix.dtype).sin()[None]


def _until_settled(matrix: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """Lanczos that stops when σ stops growing: often after three steps, and later just when it matters.

    It needs no reorthogonalisation, since the basis only loses its right angles after converging.
    """
    transposed = matrix.T
    basis = [start / vector_norm(start)]
    products = [torch.mv(transposed, basis[0])]
    diagonal = [vector_norm(products[0]).item() ** 2]  # WWᵀ in this basis is tridiagonal.
    beside: list[float] = []
    if not TINY**0.5 < diagonal[0] < TINY**-0.5:  # Zero, NaN, or too far from 1 to be squared again.
        vectors, sigmas = _iterate([matrix], start[None], steps=_BLIND_STEPS, rounds=2)
        return vectors[0], sigmas[0]
    fading = _FADING if min(matrix.shape) > _MEDIUM else 0.0
    value, weights, most = diagonal[0], [1.0], 0.0
    while len(basis) < _MOST_STEPS:
        vector = torch.addmv(basis[-1], matrix, products[-1], beta=-diagonal[-1])
        if beside:
            vector.sub_(basis[-2], alpha=beside[-1])
        length = vector_norm(vector).item()
        if not 1e-6 * value < length < math.inf:  # No new direction is left.
            break
        basis.append(vector.div_(length))
        products.append(torch.mv(transposed, vector))
        diagonal.append(vector_norm(products[-1]).item() ** 2)
        beside.append(length)
        before, (value, weights) = value, _top_of_tridiagonal(diagonal, beside, value)
        gain = (value / before) ** 0.5 - 1
        # Small gains that are still growing mean that another direction is about to overtake this one.
        if len(basis) > 2 and (gain < _SETTLED or gain < min(fading, most / 2)):
            break
        most = max(most, gain)
    best = start.new_tensor(weights)
    u = best @ torch.stack(basis)
    length_of_u = vector_norm(u)
    return u / length_of_u, vector_norm(best @ torch.stack(products), dim=0, keepdim=True) / length_of_u


def _top_of_tridiagonal(
    diagonal: list[float], beside: list[float], before: float
) -> tuple[float, list[float]]:
    """The largest eigenvalue and its vector. `before` is that eigenvalue without the last row and column."""
    value = max(before, diagonal[-1]) + beside[-1]  # An upper bound, from which Newton's method descends.
    for _ in range(100):
        # The pivots of value·I − T from the bottom up. Their product is its determinant.
        pivots, slope, total = [value - diagonal[-1]], 1.0, 0.0
        for a, b in zip(diagonal[-2::-1], beside[::-1], strict=True):
            total += slope / pivots[-1]
            slope = 1 + slope * (b / pivots[-1]) ** 2
            pivots.append(value - a - b * b / pivots[-1])
        change = pivots[-1] / (total * pivots[-1] + slope)
        if change < 1e-9 * value:
            break
        value -= change * (1 - 1e-3)  # Staying above the root keeps every pivot positive.
    weights = [1.0]
    for b, pivot in zip(beside, pivots[-2::-1], strict=True):
        weights.append(weights[-1] * b / pivot)
    return value, weights


def _iterate(matrices: Sequence[Tensor], start: Tensor, *, steps: int, rounds: int) -> tuple[Tensor, Tensor]:
    """u [n, rows] and σ [n, 1] for a fixed amount of work, which never waits for the device."""
    stack = matrices[0][None] if len(matrices) == 1 else torch.stack(list(matrices))
    start = _unit(start[:, None])
    rows, columns = stack.shape[1:]
    if min(rows, columns) > SMALL:
        best = _lanczos(stack, start, steps, rounds + 1)
    elif rows <= columns:
        best = _top_eigenvector(stack @ stack.mT, rounds)
    else:
        best = _top_eigenvector(stack.mT @ stack, rounds) @ stack.mT
    best = best / vector_norm(best, dim=2, keepdim=True)
    best = torch.where(best @ start.mT < 0, -best, best)  # So that successive vectors can be averaged.
    # A matrix of zeros or NaNs says nothing, and must not spoil the vector for the steps after it.
    best = torch.where(best.isfinite().all(dim=2, keepdim=True), best, start)
    return best[:, 0], vector_norm(best @ stack, dim=2)


def _lanczos(stack: Tensor, start: Tensor, steps: int, rounds: int) -> Tensor:
    """[n, rows, columns] and [n, 1, rows] -> [n, 1, rows]."""
    basis, products = start, start @ stack
    noise = 8 * torch.finfo(stack.dtype).eps
    for _ in range(steps - 1):
        vector = _unit(products[:, -1:]) @ stack.mT
        least = vector_norm(vector, dim=2, keepdim=True) * noise
        for _ in range(2):  # Near convergence, the first pass leaves mostly its own rounding error.
            vector = torch.baddbmm(vector, vector @ basis.mT, basis, alpha=-1)
        length = vector_norm(vector, dim=2, keepdim=True)
        vector = torch.where(length > least, vector / length, 0.0)  # Zero once no new direction is left.
        basis, products = torch.cat([basis, vector], dim=1), torch.cat([products, vector @ stack], dim=1)
    return _top_eigenvector(products @ products.mT, rounds) @ basis


def _top_eigenvector(small: Tensor, rounds: int) -> Tensor:
    """[n, k, k], positive semi-definite -> [n, 1, k], from its 2·8^rounds-th power. `eigh` would sync."""
    for _ in range(rounds):
        small = torch.linalg.matrix_power(_unit_trace(small), 8)
    small = _unit_trace(small)
    row = small.diagonal(dim1=1, dim2=2).argmax(dim=1)
    return _unit(small.take_along_dim(row[:, None, None], dim=1) @ small)


def _unit_trace(small: Tensor) -> Tensor:
    return small / small.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]


def _unit(vector: Tensor) -> Tensor:
    return vector / vector_norm(vector, dim=-1, keepdim=True).clamp_min(TINY)

"""The top singular vector of a matrix, from the matrix alone, without waiting for the device.

A small matrix iterates from every direction at once, by squaring its Gram matrix. A large one takes the best
combination of all its power iterates (Lanczos) instead of the last.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stabilizer._torch import has_dispatch_modes, without_dispatch_modes

TINY = 1e-30
_HOST_DEVICES = ("cpu",)


def syncs(tensor: Tensor) -> bool:
    """Whether reading a value of this tensor waits for a device."""
    return tensor.device.type not in _HOST_DEVICES


def aside(device: torch.device) -> AbstractContextManager[None]:
    """Compute unseen by autograd, autocast and the cache of selective checkpointing."""
    if has_dispatch_modes() or torch.is_autocast_enabled(device.type):
        return _past_every_mode(device)
    return torch.no_grad()  # The usual case, at a fraction of the cost.


@contextmanager
def _past_every_mode(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False), without_dispatch_modes():
        yield


def as_matrix(weight: Tensor) -> Tensor:
    """[rows, ...] -> [rows, columns], in at least single precision."""
    matrix = weight if weight.ndim == 2 else weight.flatten(1)
    return matrix if matrix.itemsize >= 4 else matrix.float()


def pieces_for(matrix: Tensor) -> int:
    """Into how many to cut the rows: a CPU's BLAS gives a thin product to one thread unless it is a batch."""
    if not matrix.is_cpu or is_small(matrix) or torch.compiler.is_compiling():
        return 1
    return math.gcd(matrix.shape[-2], 8)


def stretch(matrix: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Wᵀu [columns] and its length σ [1]. With v = Wᵀu/σ, that length is uᵀWv."""
    u = u.to(matrix.dtype)
    if (pieces := pieces_for(matrix)) > 1:
        product = torch.bmm(u.reshape(pieces, 1, -1), matrix.reshape(pieces, -1, matrix.shape[1])).sum((0, 1))
    else:
        product = torch.mv(matrix.T, u)
    return product, vector_norm(product, dim=0, keepdim=True)


def batches(weights: Sequence[Tensor]) -> Iterator[list[int]]:
    """Which weights to iterate together: many to save launches, on a CPU few enough to stay cached."""
    alike: dict[tuple[torch.Size, torch.dtype, torch.device], list[int]] = defaultdict(list)
    for i, weight in enumerate(weights):
        alike[weight.shape, weight.dtype, weight.device].append(i)
    for (shape, _, device), found in alike.items():
        size = max(1, (1 << 18 if device.type == "cpu" else 1 << 26) // shape.numel())
        yield from (found[first : first + size] for first in range(0, len(found), size))


def is_small(matrix: Tensor) -> bool:
    """Whether squaring its Gram matrix is cheap."""
    return min(matrix.shape[-2:]) <= 128


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which does not copy a single tensor."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def chirps(count: int, length: int, *, like: Tensor) -> Tensor:
    """[count, length]. As unlikely as noise to be orthogonal to the answer, and they need no generator."""
    index = torch.arange(1, count * length + 1, device=like.device).view(count, length)
    return (index * index % 65521).to(like.dtype).sin()


def converge(matrix: Tensor) -> Tensor:
    """The left singular vector [rows] of σ(matrix), from the matrix alone."""
    return iterate([matrix], chirps(1, len(matrix), like=matrix), steps=64, rounds=7)[0][0]


def estimate(matrices: Sequence[Tensor]) -> Tensor:
    """σ [n] of matrices of one shape, within 1% even for random ones, which are the hardest."""
    start = chirps(1, len(matrices[0]), like=matrices[0])
    return iterate(matrices, start.expand(len(matrices), -1))[1][:, 0]


def iterate(
    matrices: Sequence[Tensor], start: Tensor, *, steps: int = 24, rounds: int = 2
) -> tuple[Tensor, Tensor]:
    """u [n, rows] and σ [n, 1] of matrices of one shape, for a fixed amount of work."""
    stack = stacked(matrices)
    start = _unit(start[:, None])
    rows, columns = stack.shape[1:]
    if not is_small(stack):
        best = _lanczos(stack, start, steps, rounds + 1)
    elif rows <= columns:
        best = top_eigenvector(stack @ stack.mT, rounds)
    else:
        best = top_eigenvector(stack.mT @ stack, rounds) @ stack.mT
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
    return top_eigenvector(products @ products.mT, rounds) @ basis


def top_eigenvector(small: Tensor, rounds: int) -> Tensor:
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

"""The top singular vector of a weight, with a fixed amount of work and without waiting for the device.

From the matrix alone (`converge`, `estimate`): a small matrix iterates from every direction at once, by
squaring its Gram matrix. A large one takes the best combination of all its power iterates (Lanczos) instead
of the last.

From one optimizer step to the next (`advance`): training drives the largest singular values together and
swaps them, so a single vector keeps being overtaken by a direction that it knows nothing of. A large matrix
therefore carries *leaders*, right vectors that span its top few directions. Each step multiplies them by W
four times, and takes the best combination of what comes out (block Lanczos).
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stabilizer._torch import has_dispatch_modes, without_dispatch_modes

_TINY = 1e-30
_HOST_DEVICES = ("cpu",)
_LEADERS = 12  # With eight, σ is more than 1% off while a new direction rises out of a random matrix.
_RIDGE = 1e-5  # Above the rounding of a Gram matrix, so that a direction made of noise cannot win.
_WARM_ROUNDS = 3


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


def _pieces_for(matrix: Tensor) -> int:
    """Into how many to cut the rows: a CPU's BLAS gives a thin product to one thread unless it is a batch."""
    if not matrix.is_cpu or _is_small(matrix) or torch.compiler.is_compiling():
        return 1
    return math.gcd(matrix.shape[-2], 8)


def stretch(matrix: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Wᵀu [columns] and its length σ [1]. With v = Wᵀu/σ, that length is uᵀWv."""
    u = u.to(matrix.dtype)
    if (pieces := _pieces_for(matrix)) > 1:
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


def _is_small(matrix: Tensor) -> bool:
    """Whether squaring its Gram matrix is cheap."""
    return min(matrix.shape[-2:]) <= 128


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which does not copy a single tensor."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _chirps(count: int, length: int, *, like: Tensor) -> Tensor:
    """[count, length]. As unlikely as noise to be orthogonal to the answer, and they need no generator."""
    index = torch.arange(1, count * length + 1, device=like.device).view(count, length)
    return (index * index % 65521).to(like.dtype).sin()


def converge(matrix: Tensor) -> Tensor:
    """The left singular vector [rows] of σ(matrix), from the matrix alone."""
    return _iterate([matrix], _chirps(1, len(matrix), like=matrix), steps=64, rounds=7)[0][0]


def estimate(matrices: Sequence[Tensor]) -> Tensor:
    """σ [n] of matrices of one shape, within 1% even for random ones, which are the hardest."""
    start = _chirps(1, len(matrices[0]), like=matrices[0])
    return _iterate(matrices, start.expand(len(matrices), -1))[1][:, 0]


def _iterate(
    matrices: Sequence[Tensor], start: Tensor, *, steps: int = 24, rounds: int = 2
) -> tuple[Tensor, Tensor]:
    """u [n, rows] and σ [n, 1] of matrices of one shape, for a fixed amount of work."""
    stack = _stacked(matrices)
    start = _unit(start[:, None])
    rows, columns = stack.shape[1:]
    if not _is_small(stack):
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
    return vector / vector_norm(vector, dim=-1, keepdim=True).clamp_min(_TINY)


class Followed(NamedTuple):
    """What an optimizer step moves on. The fields are named as the layer's buffers are."""

    u: Tensor  # [rows]
    sigma: Tensor  # [1], |Wᵀu|
    leaders: Tensor | None  # [12, columns], unless the matrix is small


def first_leaders(weight: Tensor, u: Tensor) -> Tensor | None:
    """Leaders for a weight of which only the top left vector is known."""
    with aside(weight.device):
        matrix = as_matrix(weight)
        if _is_small(matrix):
            return None
        product, sigma = stretch(matrix, u)
        leaders = _chirps(_LEADERS, matrix.shape[1], like=matrix)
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
        u = _stacked([before[i].u for i in batch]).to(matrices[0].dtype)
        if known := [leaders for i in batch if (leaders := before[i].leaders) is not None]:
            leaders = _stacked(known).to(u.dtype)
            large.append((batch, u, leaders))
            spans.append(_span(_stacked(matrices), leaders))
        else:
            for i, vector, sigma in zip(batch, *_iterate(matrices, u), strict=True):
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
    pieces = _pieces_for(stack) if count == 1 else 1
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
    best = _top_eigenvector(small, rounds=3)
    small = small / (best @ small @ best.mT)
    small.diagonal(dim1=1, dim2=2).add_(0.5)  # Or under one dominant direction all twelve would become it.
    leading = torch.linalg.matrix_power(small, 8)[:, :_LEADERS]
    return best @ whiten, _whitening(leading @ leading.mT) @ leading @ whiten


def _whitening(gram: Tensor) -> Tensor:
    """The triangular [n, k, k] that makes vectors with this Gram matrix orthonormal."""
    diagonal = torch.diag_embed(gram.diagonal(dim1=1, dim2=2) + _TINY)
    lower, failed = torch.linalg.cholesky_ex(gram.add(diagonal, alpha=_RIDGE))
    lower = torch.where(failed[:, None, None] == 0, lower, diagonal.sqrt())  # Then they are only scaled.
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _unit_or(vectors: Tensor, old: Tensor) -> Tensor:
    """A matrix of zeros or NaNs says nothing, and must not spoil the vectors for the steps after it."""
    lengths = vector_norm(vectors, dim=-1, keepdim=True)
    return torch.where(lengths > 0, vectors / lengths, old)

"""The top singular vector of a weight, with a fixed amount of work and without waiting for the device.

From the matrix alone (`converge`, `estimate`): a small matrix iterates from every direction at once, by
squaring its Gram matrix. A large one takes the best combination of all its power iterates (Lanczos) instead
of the last.

From one optimizer step to the next (`advance`): training drives the largest singular values together and
swaps them, so a single vector keeps being overtaken by a direction that it knows nothing of. A large matrix
therefore carries *leaders*, right vectors that span its top few directions. Each step multiplies them by W
four times, and takes the best combination of what comes out (block Lanczos).

That needs only products with a few vectors, so a large matrix may stay sharded. A small one is gathered.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._torch import has_dispatch_modes, without_dispatch_modes
from ..distributed import Matrix, ShardedMatrix

_TINY = 1e-30
_HOST_DEVICES = ("cpu",)
_LEADERS = 4  # Fewer end at a higher loss, and more at no lower one: see docs/results/reparam.md.
_SMALL = 128  # Up to this many rows or columns, squaring the Gram matrix is cheap.
_RIDGE = 1e-5  # Above the rounding of a Gram matrix, so that a direction made of noise cannot win.
_WARM_ROUNDS = 3


def syncs(tensor: Tensor) -> bool:
    """Whether reading a value of this tensor waits for a device."""
    return tensor.device.type not in _HOST_DEVICES


def untracked(device: torch.device) -> AbstractContextManager[None]:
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


def _pieces_for(matrix: Matrix) -> int:
    """Into how many to cut the rows: a CPU's BLAS gives a thin product to one thread unless it is a batch."""
    if (
        isinstance(matrix, ShardedMatrix)
        or not matrix.is_cpu
        or _is_small(matrix)
        or torch.compiler.is_compiling()
    ):
        return 1
    return math.gcd(matrix.shape[-2], 8)


def left_product(matrix: Matrix, u: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Wᵀu [columns], or [matrices, columns] for a stack."""
    if isinstance(matrix, ShardedMatrix) or matrix.ndim == 3:
        product = (u.reshape(-1, 1, u.shape[-1]) @ matrix).view(*matrix.shape[:-2], -1)
        return product if out is None else out.copy_(product)
    if (pieces := _pieces_for(matrix)) > 1:
        parts = torch.bmm(u.reshape(pieces, 1, -1), matrix.reshape(pieces, -1, matrix.shape[1]))
        return torch.sum(parts, (0, 1), out=out)
    return torch.mv(matrix.T, u, out=out)


def stretch(matrix: Matrix, u: Tensor) -> tuple[Tensor, Tensor]:
    """Wᵀu [columns] and its length σ [1]. With v = Wᵀu/σ, that length is uᵀWv."""
    product = left_product(matrix, u.to(matrix.dtype))
    return product, vector_norm(product, dim=-1, keepdim=True)


def batches(weights: Sequence[Matrix]) -> Iterator[list[int]]:
    """Which weights to iterate together."""
    alike: dict[tuple[torch.Size, torch.dtype, torch.device], list[int]] = defaultdict(list)
    for i, weight in enumerate(weights):
        alike[weight.shape, weight.dtype, weight.device].append(i)
    for found in alike.values():
        size = _at_once(weights[found[0]])
        yield from (found[first : first + size] for first in range(0, len(found), size))


def _at_once(weight: Matrix) -> int:
    """How many weights to copy into one stack: many to save launches, on a CPU few enough to stay cached."""
    if isinstance(weight, ShardedMatrix) and not _is_small(weight):
        return 1 << 16  # nothing is copied
    return max(1, (1 << 18 if weight.device.type == "cpu" else 1 << 26) // weight.shape.numel())


def _is_small(matrix: Matrix) -> bool:
    return min(matrix.shape[-2:]) <= _SMALL


def _joined(weights: Sequence[Any]) -> Matrix:
    """Matrices or stacks of them -> [n, rows, columns], in at least single precision. One is not copied."""
    if any(isinstance(weight, ShardedMatrix) for weight in weights):
        sharded = ShardedMatrix.stack(weights)
        return sharded.gather() if _is_small(sharded) else sharded
    stacks = [weight if weight.ndim == 3 else weight[None] for weight in weights]
    stack = stacks[0] if len(stacks) == 1 else torch.cat(stacks)
    return stack if stack.itemsize >= 4 else stack.float()


def _chirps(count: int, length: int, *, like: Matrix) -> Tensor:
    """[count, length]. As unlikely as noise to be orthogonal to the answer, and they need no generator."""
    index = torch.arange(1, count * length + 1, device=like.device).view(count, length)
    return (index * index % 65521).to(like.dtype).sin()


def converge(matrix: Matrix) -> Tensor:
    """The left singular vector [rows] of σ(matrix), from the matrix alone; [matrices, rows] for a stack."""
    stack = _joined([matrix])
    start = _chirps(1, stack.shape[1], like=stack).expand(len(stack), -1)
    return _iterate(stack, start, steps=64, rounds=7)[0].view(matrix.shape[:-1])


def estimate(matrices: Sequence[Matrix]) -> Tensor:
    """σ [n] of matrices or stacks of one shape, within 1% even for random ones, which are the hardest."""
    stack = _joined(matrices)
    return _iterate(stack, _chirps(1, stack.shape[1], like=stack).expand(len(stack), -1))[1][:, 0]


def _iterate(stack: Matrix, start: Tensor, *, steps: int = 24, rounds: int = 2) -> tuple[Tensor, Tensor]:
    """u [n, rows] and σ [n, 1] of a stack, for a fixed amount of work."""
    start = _unit(start[:, None])
    rows, columns = stack.shape[1:]
    if isinstance(stack, ShardedMatrix) or not _is_small(stack):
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


def _lanczos(stack: Matrix, start: Tensor, steps: int, rounds: int) -> Tensor:
    """[n, rows, columns] and [n, 1, rows] -> [n, 1, rows]."""
    basis, products = start.to(_exact_dtype(start)), start @ stack
    noise = 8 * torch.finfo(stack.dtype).eps
    for _ in range(steps - 1):
        vector = (_unit(products[:, -1:]) @ stack.mT).to(basis.dtype)
        least = vector_norm(vector, dim=2, keepdim=True) * noise
        for _ in range(2):  # Near convergence, the first pass leaves mostly its own rounding error.
            vector = torch.baddbmm(vector, vector @ basis.mT, basis, alpha=-1)
        length = vector_norm(vector, dim=2, keepdim=True)
        vector = torch.where(length > least, vector / length, 0.0)  # Zero once no new direction is left.
        basis = torch.cat([basis, vector], dim=1)
        products = torch.cat([products, vector.to(stack.dtype) @ stack], dim=1)
    return _top_eigenvector(products @ products.mT, rounds) @ basis.to(stack.dtype)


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


class Vectors(NamedTuple):
    """What is followed of n matrices of one shape."""

    u: Tensor  # [n, rows]
    leaders: Tensor | None  # [n, leaders, columns], unless the matrices are small


def blank_leaders(shape: Sequence[int], *, like: Matrix) -> Tensor | None:
    """Leaders [n, leaders, columns] that know nothing yet, for weights of shape [n, rows, columns]."""
    if min(shape[1:]) <= _SMALL:
        return None
    return _chirps(_LEADERS, shape[2], like=like).repeat(shape[0], 1, 1)


def first_leaders(matrix: Matrix, u: Tensor) -> Tensor | None:
    """Leaders [leaders, columns] for a matrix of which only u is known; with one more axis for a stack."""
    if _is_small(matrix):  # before `_joined`, which would gather it
        return None
    with untracked(matrix.device):
        stack = _joined([matrix])
        leaders = blank_leaders(stack.shape, like=stack)
        assert leaders is not None
        u = u.reshape(stack.shape[:2])
        product, sigma = stretch(stack, u)
        leaders[:, 0] = torch.where(sigma > 0, product / sigma, leaders[:, 0])
        vectors = Vectors(u, leaders)
        for _ in range(_WARM_ROUNDS):
            [vectors] = advance([([stack], vectors)])
        assert vectors.leaders is not None
        return vectors.leaders if matrix.ndim == 3 else vectors.leaders[0]


def enough_leaders(stored: Tensor) -> Tensor:
    """Earlier releases followed twelve, the strongest first."""
    return stored[:_LEADERS].clone() if len(stored) > _LEADERS else stored


def advance(groups: Sequence[tuple[Sequence[Matrix], Vectors]]) -> list[Vectors]:
    """The vectors of each group of weights, given those of one step ago. Call it `untracked`.

    A group's weights have one shape, as matrices or as stacks. All have one dtype and device.
    """
    after, large, spans = [before for _, before in groups], [], []
    for i, (weights, before) in enumerate(groups):
        size = _at_once(weights[0])
        rows = size * len(before.u) // len(weights)
        stacks = (_joined(weights[first : first + size]) for first in range(0, len(weights), size))
        if before.leaders is None:
            pairs = zip(stacks, before.u.split(rows), strict=True)
            after[i] = Vectors(_cat([_iterate(stack, u.to(stack.dtype))[0] for stack, u in pairs]), None)
        else:
            pairs = zip(stacks, before.leaders.split(rows), strict=True)
            found = [_span(stack, leaders.to(stack.dtype)) for stack, leaders in pairs]
            large.append((i, before.u, before.leaders))
            spans.append([_cat(side) for side in zip(*found, strict=True)])
    if not large:
        return after
    # These are 8 × 8 whatever the weight's shape, so all are solved together.
    lengths, stretches = (_cat([_gram(side) for side in sides]) for sides in zip(*spans, strict=True))
    sizes = [len(u) for _, u, _ in large]
    dtype = spans[0][0].dtype
    bests, leadings = (found.to(dtype).split(sizes) for found in _combinations(lengths, stretches))
    for (i, u, leaders), (left, right), best, leading in zip(large, spans, bests, leadings, strict=True):
        after[i] = Vectors(_unit_or((best @ left)[:, 0], u), _unit_or(leading @ right, leaders))
    return after


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _span(stack: Matrix, leaders: Tensor) -> tuple[Tensor, Tensor]:
    """Left vectors [n, 8, rows], and their products with W [n, 8, columns] up to a common factor."""
    count = len(stack)
    pieces = _pieces_for(stack) if count == 1 else 1
    if isinstance(stack, Tensor):
        stack = stack.reshape(count * pieces, -1, stack.shape[2])
    flipped = stack.mT

    def there_and_back(right: Tensor) -> tuple[Tensor, Tensor]:
        left = right.expand(len(stack), -1, -1) @ flipped  # [n · pieces, 4, rows of a piece]
        back = left @ stack
        return left, back.sum(0, keepdim=True) if pieces > 1 else back

    first, first_right = there_and_back(leaders)
    square = first_right.abs().amax((1, 2), keepdim=True)  # Of the order of σ², whose powers would overflow.
    second, second_right = there_and_back(first_right.div_(square))
    left = torch.cat([first, second], dim=1).transpose(0, 1).reshape(2 * _LEADERS, count, -1).transpose(0, 1)
    return left, torch.cat([first_right, second_right.div_(square)], dim=1)


def _gram(vectors: Tensor) -> Tensor:
    """Summed in double precision: in a long sum of like terms, rounding can exceed `_RIDGE`."""
    wide = vectors if vectors.is_mps else vectors.double()
    return (wide @ wide.mT).to(_exact_dtype(vectors))


def _exact_dtype(like: Tensor) -> torch.dtype:
    """A dtype in which a matrix product does not round its operands, as TF32 does.

    Products with W can bear that rounding. Making vectors orthogonal magnifies it, up to 1/`_RIDGE` times.
    """
    backends: Any = torch.backends
    settings = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
    exact = like.is_mps or (like.is_cpu and settings <= {"none", "ieee"})
    return like.dtype if exact else torch.float64


def _combinations(lengths: Tensor, stretches: Tensor) -> tuple[Tensor, Tensor]:
    """The weights on a span's vectors that give u [n, 1, 8], and those that give leaders [n, 4, 8].

    The arguments are the Gram matrices of the vectors and of their products with W.
    """
    whiten = _whitening(lengths)
    small = whiten @ stretches @ whiten.mT  # ∝ WWᵀ in an orthonormal basis, the old leaders first
    best = _top_eigenvector(small, rounds=3)
    small = small / (best @ small @ best.mT)
    small.diagonal(dim1=1, dim2=2).add_(0.5)  # Or under one dominant direction all of them would become it.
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

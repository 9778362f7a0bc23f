"""Weights as matrices and stacks of them, and their products with vectors, arranged to be fast."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..distributed import Matrix, ShardedMatrix
from .devices import reading_syncs

MAX_SMALL_SIDE = 128  # Up to this many rows or columns, squaring the Gram matrix is cheap.
_CPU_STACK_ENTRIES = 1 << 18  # few enough to stay in the cache
_DEVICE_STACK_ENTRIES = 1 << 26  # many, to save kernel launches
_MAX_COPIED_ENTRIES = 1 << 20  # of a matrix that a GPU copies into a stack faster than it launches a kernel
_SHARDED_STACK_MATRICES = 1 << 16  # as good as all, since nothing is copied
_MAX_ROW_BLOCKS = 8  # and so threads, for one product on a CPU


def as_matrix(weight: Tensor) -> Tensor:
    """Flatten [rows, ...] to [rows, columns], in at least single precision."""
    matrix = weight if weight.ndim == 2 else weight.flatten(1)
    return matrix if matrix.itemsize >= 4 else matrix.float()


def is_small(shape: Sequence[int]) -> bool:
    """Return whether matrices [..., rows, columns] are iterated through their Gram matrix."""
    return min(shape[-2:]) <= MAX_SMALL_SIDE


def left_product(matrix: Matrix, u: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return Wᵀu [columns], or [matrices, columns] for a stack."""
    if isinstance(matrix, ShardedMatrix) or matrix.ndim == 3:
        product = (u.reshape(-1, 1, u.shape[-1]) @ matrix).view(*matrix.shape[:-2], -1)
        return product if out is None else out.copy_(product)
    if (blocks := row_block_count(matrix)) > 1:
        shares = torch.bmm(u.reshape(blocks, 1, -1), matrix.reshape(blocks, -1, matrix.shape[1]))
        return torch.sum(shares, (0, 1), out=out)
    return torch.mv(matrix.T, u, out=out)


def singular_value(matrix: Matrix, u: Tensor) -> Tensor:
    """Return σ = |Wᵀu| [1] for a left singular vector u, or [matrices, 1] for a stack."""
    return vector_norm(left_product(matrix, u.to(matrix.dtype)), dim=-1, keepdim=True)


def row_block_count(matrix: Matrix) -> int:
    """Return into how many blocks to cut the rows for a product with a few vectors.

    A CPU's BLAS gives such a thin product to one thread, unless it is a batch.
    """
    if isinstance(matrix, ShardedMatrix) or not matrix.is_cpu:
        return 1
    if is_small(matrix.shape) or torch.compiler.is_compiling():
        return 1
    return math.gcd(matrix.shape[-2], _MAX_ROW_BLOCKS)


def stack_matrices(matrices: Sequence[Any]) -> Matrix:
    """Join matrices or stacks of one shape into [n, rows, columns], in at least single precision.

    A single one is not copied. Sharded ones stay sharded if they are large, and are gathered if small.
    """
    if any(isinstance(matrix, ShardedMatrix) for matrix in matrices):
        sharded = ShardedMatrix.stack(matrices)
        return sharded.gather() if is_small(sharded.shape) else sharded
    stacks = [matrix if matrix.ndim == 3 else matrix[None] for matrix in matrices]
    stack = concatenate(stacks)
    return stack if stack.itemsize >= 4 else stack.float()


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their first axis, without copying a single one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def stack_size(matrix: Matrix) -> int:
    """Return how many matrices like this one to put into one stack."""
    if isinstance(matrix, ShardedMatrix) and not is_small(matrix.shape):
        return _SHARDED_STACK_MATRICES
    entries = _CPU_STACK_ENTRIES if matrix.device.type == "cpu" else _DEVICE_STACK_ENTRIES
    return max(1, entries // matrix.shape.numel())


def is_worth_stacking(values: Tensor) -> bool:
    """Return whether even a single pass over tensors like this one is faster on a stacked copy of them."""
    return reading_syncs(values) and 0 < values.numel() <= _MAX_COPIED_ENTRIES


def stackable_groups(matrices: Sequence[Matrix]) -> Iterator[list[int]]:
    """Yield the indices of matrices to stack together: alike in shape, dtype and device, and not too many."""
    alike: dict[tuple[torch.Size, torch.dtype, torch.device], list[int]] = defaultdict(list)
    for i, matrix in enumerate(matrices):
        alike[matrix.shape, matrix.dtype, matrix.device].append(i)
    for indices in alike.values():
        size = stack_size(matrices[indices[0]])
        yield from (indices[first : first + size] for first in range(0, len(indices), size))

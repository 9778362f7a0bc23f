"""Matrices that are spread over ranks as DTensors, and their products with vectors that every rank has whole.

Each rank multiplies its own shard, and an all-reduce adds the results up. So only vectors travel, and one
collective serves many weights, where DTensor's own operators would take one for each. DTensor says which rows
and columns a shard holds, whatever the mesh and the placements.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .dtensors import is_dtensor, local_shard, numbers_on
from .ranks import raise_on_all_ranks

Index = slice | Tensor
_ALL = slice(None)


class MatrixShard(NamedTuple):
    """What this rank holds of one weight, seen as a matrix or a stack. Of a plain weight it is all."""

    values: Tensor  # with the weight's own axes
    shape: Sequence[int]  # of the whole: [rows, columns], or [experts, rows, columns]
    experts: slice = _ALL
    rows: Index = _ALL
    columns: Index = _ALL
    groups: tuple[Any, ...] = ()  # the process groups that it is spread over
    device_type: str | None = None  # on which they communicate
    has_whole_matrices: bool = True  # on every rank, as where only the experts are shared out

    @classmethod
    def of(cls, weight: Any, shape: Sequence[int] | None = None) -> Self:
        """Describe this rank's shard of a weight. By default its axes after the first are the columns."""
        shape = shape or [len(weight), weight.shape[1:].numel()]
        if not is_dtensor(weight):
            return cls(weight, shape)
        mesh, placements, values = weight.device_mesh, weight.placements, local_shard(weight)
        groups = tuple(mesh.get_group(i) for i, p in enumerate(placements) if not p.is_replicate())
        index = _shard_index(mesh, placements, tuple(weight.shape), len(shape), values.device)
        whole = all(p.is_replicate() or (len(shape) == 3 and p.is_shard(0)) for p in placements)
        return cls(values, shape, *index, groups, mesh.device_type, whole)

    @property
    def matrix_count(self) -> int:
        """How many matrices the whole weight has: one, or one for each expert."""
        return math.prod(self.shape[:-2])

    @property
    def index_in_whole(self) -> tuple[slice, Index, Index]:
        """Where the shard lies in the whole weight [matrices, rows, columns]."""
        rows, columns = self.rows, self.columns
        if isinstance(rows, Tensor) and isinstance(columns, Tensor):
            rows = rows[:, None]
        return self.experts, rows, columns

    def matrix(self, values: Tensor | None = None) -> Tensor:
        """Return its values, or others of their shape, with as many axes as ``shape``."""
        return (self.values if values is None else values).flatten(len(self.shape) - 1)

    def local_entries(self, vectors: Tensor, index: Index = _ALL) -> Tensor:
        """Pick this rank's matrices from ``vectors`` [length] or [experts, length], and their ``index``."""
        if not self.groups:
            return vectors
        return (vectors[self.experts] if vectors.ndim > 1 else vectors)[..., index]

    def operand(self, *, check_ranks: bool = False) -> "Matrix":
        """Return the whole weight as something that vectors can be multiplied by."""
        if not self.groups:
            return self.matrix()
        return ShardedMatrix([self], torch.Size(self.shape), check_ranks=check_ranks)


@lru_cache(maxsize=256)
def _shard_index(
    mesh: Any, placements: tuple[Any, ...], sizes: tuple[int, ...], axes: int, device: torch.device
) -> tuple[Any, Index, Index]:
    """Return this rank's experts, rows and columns of a weight that is seen with 2 or 3 ``axes``."""
    numbers = numbers_on(mesh, placements, sizes)
    columns = numbers[axes - 1]
    for later, size in zip(numbers[axes:], sizes[axes:], strict=True):  # of a convolution
        columns = (columns[:, None] * size + later).flatten()
    found = [_slice_if_contiguous(index, device) for index in (*numbers[: axes - 1], columns)]
    if axes == 3 and not isinstance(found[0], slice):
        raise ValueError("Experts that are dealt out to the ranks in turn are not supported. Exclude them.")
    return found[0] if axes == 3 else _ALL, found[-2], found[-1]


def _slice_if_contiguous(index: Tensor, device: torch.device) -> Index:
    start = int(index[0]) if len(index) else 0
    return slice(start, start + len(index)) if (index.diff() == 1).all() else index.to(device)


def sum_over_shards(rows: Tensor, shards: Sequence[MatrixShard]) -> Tensor:
    """Add to ``rows`` [matrices, ...], in place, the values of the ranks that hold the other shards."""
    counts = [shard.matrix_count for shard in shards]
    meshes = dict.fromkeys((shard.groups, shard.device_type) for shard in shards if shard.groups)
    for groups, device_type in meshes:
        alike = all(shard.groups == groups for shard in shards)
        total = rows.to(rows.device if rows.device.type == device_type else device_type, copy=not alike)
        for group in groups:
            dist.all_reduce(total, group=group)
        if total is not rows:
            for shard, own, summed in zip(shards, rows.split(counts), total.split(counts), strict=True):
                if shard.groups == groups:
                    own.copy_(summed)
    return rows


@dataclass(frozen=True)
class ShardedMatrix:
    """Stands in for a matrix or a stack in ``vectors @ matrix``. Every rank must do the same with it."""

    shards: Sequence[MatrixShard]
    shape: torch.Size
    transposed: bool = False
    check_ranks: bool = False  # before each collective, make sure that no rank has failed, and wait for that

    @classmethod
    def stack(cls, matrices: Sequence["Matrix"]) -> Self:
        """Join matrices or stacks of one shape into [n, rows, columns], without copying them."""
        shards: list[MatrixShard] = []
        for matrix in matrices:
            shards += (
                matrix.shards if isinstance(matrix, ShardedMatrix) else [MatrixShard(matrix, matrix.shape)]
            )
        shape = torch.Size([sum(shard.matrix_count for shard in shards), *shards[0].shape[-2:]])
        check_ranks = any(isinstance(matrix, ShardedMatrix) and matrix.check_ranks for matrix in matrices)
        return cls(shards, shape, check_ranks=check_ranks)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.shards[0].values.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.shards[0].values.dtype, torch.float32)

    @property
    def mT(self) -> Self:
        return replace(self, shape=self.shape[:-2] + self.shape[:-3:-1], transposed=not self.transposed)

    def __rmatmul__(self, vectors: Tensor) -> Tensor:
        """Multiply ``vectors`` [n, k, rows] by the matrices, which gives [n, k, columns]."""
        with raise_on_all_ranks() if self.check_ranks else nullcontext():
            result = vectors.new_zeros(*vectors.shape[:2], self.shape[-1])
            counts = [shard.matrix_count for shard in self.shards]
            for shard, given, out in zip(
                self.shards, vectors.split(counts), result.split(counts), strict=True
            ):
                matrix, rows, columns = shard.matrix().to(vectors.dtype), shard.rows, shard.columns
                if self.transposed:
                    matrix, rows, columns = matrix.mT, columns, rows
                out[shard.experts][..., columns] = given[shard.experts][..., rows] @ matrix
        return sum_over_shards(result, self.shards)

    def gather(self) -> Tensor:
        """Return the whole matrices [n, rows, columns]. It is for thin matrices, or for one at a time."""
        with raise_on_all_ranks() if self.check_ranks else nullcontext():
            counts = [shard.matrix_count for shard in self.shards]
            result = torch.zeros(sum(counts), *self.shape[-2:], dtype=self.dtype, device=self.device)
            for shard, out in zip(self.shards, result.split(counts), strict=True):
                out[shard.index_in_whole] = shard.matrix().to(self.dtype)
        return sum_over_shards(result, self.shards)


Matrix = Tensor | ShardedMatrix

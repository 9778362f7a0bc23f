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

from ..distributed import is_dtensor, local_shard, numbers_on, raise_on_all_ranks, shard_numbers

Index = slice | Tensor
_ALL = slice(None)


class Part(NamedTuple):
    """What this rank holds of one weight, which is all of a plain one."""

    values: Tensor  # with the weight's own axes
    shape: Sequence[int]  # of the whole: [rows, columns], or [experts, rows, columns]
    experts: slice = _ALL
    rows: Index = _ALL
    columns: Index = _ALL
    groups: tuple[Any, ...] = ()  # the process groups that it is spread over
    device_type: str | None = None  # on which they communicate
    has_whole_matrices: bool = True  # on every rank, as where only the experts are shared out

    @classmethod
    def of(cls, weight: Any, shape: Sequence[int]) -> Self:
        if not is_dtensor(weight):
            return cls(weight, shape)
        mesh, values = weight.device_mesh, local_shard(weight)
        groups = tuple(mesh.get_group(i) for i, p in enumerate(weight.placements) if not p.is_replicate())
        index = _index(mesh, weight.placements, tuple(weight.shape), len(shape), values.device)
        whole = all(p.is_replicate() or (len(shape) == 3 and p.is_shard(0)) for p in weight.placements)
        return cls(values, shape, *index, groups, mesh.device_type, whole)

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    def matrix(self, values: Tensor | None = None) -> Tensor:
        """Its values, or others of their shape, with the axes of ``shape``."""
        return (self.values if values is None else values).flatten(len(self.shape) - 1)

    def own(self, whole: Tensor, index: Index = _ALL) -> Tensor:
        """Of a vector for each of its matrices, those that this rank has, at ``index``."""
        if not self.groups:
            return whole
        return (whole[self.experts] if whole.ndim > 1 else whole)[..., index]


@lru_cache(maxsize=256)
def _index(
    mesh: Any, placements: tuple[Any, ...], sizes: tuple[int, ...], axes: int, device: torch.device
) -> tuple[Any, Index, Index]:
    """This rank's experts, rows and columns."""
    numbers = numbers_on(mesh, placements, sizes)
    columns = numbers[axes - 1]
    for later, size in zip(numbers[axes:], sizes[axes:], strict=True):  # of a convolution
        columns = (columns[:, None] * size + later).flatten()
    found = [_as_slice(index, device) for index in (*numbers[: axes - 1], columns)]
    if axes == 3 and not isinstance(found[0], slice):
        raise ValueError("Experts that are dealt out to the ranks in turn are not supported. Exclude them.")
    return found[0] if axes == 3 else _ALL, found[-2], found[-1]


def _as_slice(index: Tensor, device: torch.device) -> Index:
    start = int(index[0]) if len(index) else 0
    return slice(start, start + len(index)) if (index.diff() == 1).all() else index.to(device)


def complete(rows: Tensor, parts: Sequence[Part]) -> Tensor:
    """Add the other ranks' shares to ``rows`` [matrices, ...] in place."""
    counts = [part.matrices for part in parts]
    for groups, device in dict.fromkeys((part.groups, part.device_type) for part in parts if part.groups):
        alike = all(part.groups == groups for part in parts)
        total = rows.to(rows.device if rows.device.type == device else device, copy=not alike)
        for group in groups:
            dist.all_reduce(total, group=group)
        if total is not rows:
            for part, ours, theirs in zip(parts, rows.split(counts), total.split(counts), strict=True):
                if part.groups == groups:
                    ours.copy_(theirs)
    return rows


def corner(tensor: Any, size: int) -> Tensor:
    """The start of a tensor on the CPU in float32, the same on every rank that holds a shard of it.

    That is at most ``size`` places of the first axis, and about as many of the other axes together.
    """
    lengths: list[int] = []
    room = size
    for length in reversed(tensor.shape[1:]):
        lengths.insert(0, min(length, room))
        room = max(1, room // length)
    lengths.insert(0, min(len(tensor), size))
    if not is_dtensor(tensor):
        return tensor.detach()[tuple(map(slice, lengths))].to("cpu", torch.float32)
    values, places = local_shard(tensor), []
    for axis, (numbers, length) in enumerate(zip(shard_numbers(tensor), lengths, strict=True)):
        wanted = (numbers < length).nonzero()[:, 0]
        values = values.index_select(axis, wanted.to(values.device))
        places.append(numbers[wanted])
    mesh, whole = tensor.device_mesh, torch.zeros(lengths, dtype=torch.float32, device="cpu")
    whole[torch.meshgrid(places, indexing="ij")] = values.to(whole)
    whole = whole.to(mesh.device_type)
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            dist.all_reduce(whole, group=mesh.get_group(axis))
    return whole.cpu()


def _mesh_groups(weights: Sequence[Any]) -> list[tuple[Any, str]]:
    """Each process group of these weights' meshes, with the type of device on which it communicates."""
    meshes = dict.fromkeys(weight.device_mesh for weight in weights if is_dtensor(weight))
    return [(mesh.get_group(axis), mesh.device_type) for mesh in meshes for axis in range(mesh.ndim)]


def any_rank(own: bool, weights: Sequence[Tensor]) -> bool:
    """Whether it is true on any rank that shares these weights. Other stages of a pipeline take no part."""
    for group, device in _mesh_groups(weights):
        count = torch.tensor([float(own)], device=device)
        dist.all_reduce(count, group=group)
        own = bool(count)
    return own


def from_first_rank(own: Any, weights: Sequence[Tensor]) -> Any:
    """The value of the first rank among those that share these weights."""
    box = [own]
    for group, _ in _mesh_groups(weights):
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group=group)
    return box[0]


@dataclass(frozen=True)
class Sharded:
    """Stands in for a matrix or a stack in power iteration. Every rank must do the same with it."""

    parts: Sequence[Part]
    shape: torch.Size
    flipped: bool = False
    careful: bool = False  # before each collective, make sure that no rank has failed, and wait for that

    @classmethod
    def join(cls, matrices: Sequence["Tensor | Sharded"]) -> Self:
        """[n, rows, columns]."""
        parts = [p for m in matrices for p in (m.parts if isinstance(m, Sharded) else [Part(m, m.shape)])]
        careful = any(isinstance(matrix, Sharded) and matrix.careful for matrix in matrices)
        return cls(parts, torch.Size([sum(p.matrices for p in parts), *parts[0].shape[-2:]]), careful=careful)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.parts[0].values.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.parts[0].values.dtype, torch.float32)

    @property
    def mT(self) -> Self:
        return replace(self, shape=self.shape[:-2] + self.shape[:-3:-1], flipped=not self.flipped)

    def __rmatmul__(self, vectors: Tensor) -> Tensor:
        """[n, k, rows] -> [n, k, columns]."""
        with raise_on_all_ranks() if self.careful else nullcontext():
            result = vectors.new_zeros(*vectors.shape[:2], self.shape[-1])
            counts = [part.matrices for part in self.parts]
            for part, given, out in zip(self.parts, vectors.split(counts), result.split(counts), strict=True):
                matrix, rows, columns = part.matrix().to(vectors.dtype), part.rows, part.columns
                if self.flipped:
                    matrix, rows, columns = matrix.mT, columns, rows
                out[part.experts][..., columns] = given[part.experts][..., rows] @ matrix
        return complete(result, self.parts)

    def whole(self) -> Tensor:
        """[n, rows, columns]. For thin matrices, or for one at a time."""
        with raise_on_all_ranks() if self.careful else nullcontext():
            counts = [part.matrices for part in self.parts]
            result = torch.zeros(sum(counts), *self.shape[-2:], dtype=self.dtype, device=self.device)
            for part, out in zip(self.parts, result.split(counts), strict=True):
                out[(part.experts, *block(part))] = part.matrix().to(self.dtype)
        return complete(result, self.parts)


Matrix = Tensor | Sharded


def block(part: Part) -> tuple[Index, Index]:
    """The index of its rows and columns together."""
    rows, columns = part.rows, part.columns
    return rows[:, None] if isinstance(rows, Tensor) and isinstance(columns, Tensor) else rows, columns


def as_operand(part: Part, *, careful: bool = False) -> Matrix:
    return Sharded([part], torch.Size(part.shape), careful=careful) if part.groups else part.matrix()

"""Collectives among the ranks that share some DTensors. Other ranks, such as other stages, take no part."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .dtensors import is_dtensor, local_shard, shard_numbers


def any_on_mesh(flag: bool, weights: Sequence[Tensor]) -> bool:
    """Return whether ``flag`` is true on any rank that shares these weights."""
    for group, device_type in _mesh_groups(weights):
        count = torch.tensor([float(flag)], device=device_type)
        dist.all_reduce(count, group=group)
        flag = bool(count)
    return flag


def broadcast_on_mesh(value: Any, weights: Sequence[Tensor]) -> Any:
    """Return the ``value`` of the first rank among those that share these weights."""
    box = [value]
    for group, _ in _mesh_groups(weights):
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group=group)
    return box[0]


def gather_corner(tensor: Any, size: int) -> Tensor:
    """Return the start of a tensor on the CPU in float32, the same on every rank that holds a shard of it.

    That is at most ``size`` places of the first axis, and about as many of the other axes together.
    """
    lengths = _corner_shape(tensor.shape, size)
    if not is_dtensor(tensor):
        return tensor.detach()[tuple(map(slice, lengths))].to("cpu", torch.float32)
    values, places = local_shard(tensor), []
    for axis, (numbers, length) in enumerate(zip(shard_numbers(tensor), lengths, strict=True)):
        wanted = (numbers < length).nonzero()[:, 0]
        values = values.index_select(axis, wanted.to(values.device))
        places.append(numbers[wanted])
    mesh = tensor.device_mesh
    corner = torch.zeros(lengths, dtype=torch.float32, device="cpu")
    corner[torch.meshgrid(places, indexing="ij")] = values.to(corner)
    corner = corner.to(mesh.device_type)
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            dist.all_reduce(corner, group=mesh.get_group(axis))
    return corner.cpu()


def _corner_shape(shape: Sequence[int], size: int) -> list[int]:
    lengths: list[int] = []
    room = size
    for length in reversed(shape[1:]):
        lengths.insert(0, min(length, room))
        room = max(1, room // length)
    return [min(shape[0], size), *lengths]


def _mesh_groups(weights: Sequence[Any]) -> list[tuple[Any, str]]:
    """List each process group of these weights' meshes, with the type of device on which it communicates."""
    meshes = dict.fromkeys(weight.device_mesh for weight in weights if is_dtensor(weight))
    return [(mesh.get_group(axis), mesh.device_type) for mesh in meshes for axis in range(mesh.ndim)]

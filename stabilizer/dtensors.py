"""The little that the library needs of DTensor and FSDP2, without importing either."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ._torch import is_managed_by_fsdp


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's shard, on the same memory. A plain tensor is returned as it is."""
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    shard: Tensor = tensor
    return shard


def shard_numbers(tensor: Any) -> list[Tensor]:
    """For each axis, which of its places this rank holds."""
    if not is_dtensor(tensor):
        return [torch.arange(size, device="cpu") for size in tensor.shape]
    return numbers_on(tensor.device_mesh, tensor.placements, tuple(tensor.shape))


@lru_cache(maxsize=256)
def numbers_on(mesh: Any, placements: tuple[Any, ...], sizes: tuple[int, ...]) -> list[Tensor]:
    """DTensor shards the places' numbers as it did the tensor, with no communication."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    numbers = []
    for axis, size in enumerate(sizes):
        along = [
            p if getattr(p, "dim", None) in (axis, axis - len(sizes)) else Replicate() for p in placements
        ]
        whole = torch.arange(size).view([-1 if i == axis else 1 for i in range(len(sizes))])
        numbers.append(distribute_tensor(whole, mesh, along, src_data_rank=None).to_local().flatten().cpu())
    return numbers


def reshard(model: nn.Module) -> None:
    """Have the modules hold the parameters that the optimizer does.

    After a forward pass with no backward pass, as in a validation, FSDP2 leaves gathered copies on them.
    """
    for module in model.modules():
        if is_managed_by_fsdp(module) and callable(method := getattr(module, "reshard", None)):
            method()


def is_flattened(layer: nn.Module) -> bool:
    """Whether FSDP1 or DeepSpeed's ZeRO 3 holds its weights, as flat pieces. `reshard` first."""
    own = list(layer.parameters(recurse=False))
    return any(hasattr(p, "ds_id") for p in own) or (
        is_managed_by_fsdp(layer) and not any(map(is_dtensor, own))
    )

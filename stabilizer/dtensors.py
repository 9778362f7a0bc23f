"""The little that the library needs of DTensor and FSDP2, without importing either."""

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

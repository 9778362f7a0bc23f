"""Whether and how a model is sharded. It imports neither FSDP nor DeepSpeed."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any

from torch import Tensor, nn

from .._torch import is_managed_by_fsdp, is_managed_by_fsdp1
from .dtensors import is_dtensor, local_shard


class FlatStack(Enum):
    """The stacks whose optimizer sees only flat pieces of the weights."""

    FSDP1 = "FSDP1"
    DEEPSPEED = "DeepSpeed"


def flat_stack(model: nn.Module, optimizers: Sequence[Any]) -> FlatStack | None:
    """Return the stack that has flattened the model's weights, if one has."""
    marked = any(is_zero3_parameter(p) or hasattr(p, "get_full_hp_param") for p in model.parameters())
    if marked or any(map(zero_optimizer, [*optimizers, getattr(model, "optimizer", None)])):
        return FlatStack.DEEPSPEED
    return FlatStack.FSDP1 if any(map(is_managed_by_fsdp1, model.modules())) else None


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or DTensors spread the model's weights over the ranks."""
    return any(map(is_managed_by_fsdp, model.modules())) or any(map(is_dtensor, model.parameters()))


def call_needs_other_ranks(module: nn.Module) -> bool:
    """Whether a call of the module gathers or reduces anything, so that other ranks must make it too.

    A module inside an FSDP unit is sharded, but needs no other rank while that unit has gathered its weights.
    """
    homes = {cls.__module__ for kind in {type(part) for part in module.modules()} for cls in kind.__mro__}
    has_fsdp_unit = any(home.startswith("torch.distributed.fsdp") for home in homes)
    return has_fsdp_unit or any(map(is_dtensor, module.parameters()))


def is_flattened(layer: nn.Module) -> bool:
    """Whether FSDP1 or DeepSpeed's ZeRO 3 holds the layer's weights as flat pieces. Call `reshard` first."""
    own = list(layer.parameters(recurse=False))
    return any(map(is_zero3_parameter, own)) or (is_managed_by_fsdp(layer) and not any(map(is_dtensor, own)))


def is_zero3_parameter(weight: Tensor) -> bool:
    return hasattr(weight, "ds_id")


def zero_optimizer(optimizer: Any) -> Any:
    """Return DeepSpeed's own wrapper around the optimizer, or None. Other wrappers may lie around that."""
    found = None
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        found = optimizer if type(optimizer).__module__.startswith("deepspeed.") else found
        optimizer = inner
    return found


def shard_count(weight: Any, fsdp1_ranks: int) -> int:
    """Return over how many ranks one copy of a weight is spread, given the size of its FSDP1 group, or 1."""
    if not is_dtensor(weight):
        return fsdp1_ranks
    split = (axis for axis, place in enumerate(weight.placements) if not place.is_replicate())
    return math.prod(map(weight.device_mesh.size, split))


def fsdp1_shard_counts(model: nn.Module) -> dict[int, int]:
    """Return, by the id of each module under FSDP1, over how many ranks its weights are spread."""
    counts: dict[int, int] = {}
    for unit in model.modules():  # the outer ones first
        if hasattr(type(unit), "summon_full_params"):
            fsdp: Any = unit
            ranks = 1 if fsdp.sharding_strategy.name == "NO_SHARD" else fsdp.world_size
            counts |= {id(module): ranks for module in unit.modules()}
    return counts


def own_values(weight: Tensor) -> Tensor:
    """Return the part of a weight that this rank holds between steps, under any stack."""
    return local_shard(getattr(weight, "ds_tensor", weight))


def reshard(model: nn.Module) -> None:
    """Have the modules hold the parameters that the optimizer does.

    After a forward pass with no backward pass, as in a validation, FSDP2 leaves gathered copies on them.
    """
    for module in model.modules():
        if is_managed_by_fsdp(module) and callable(method := getattr(module, "reshard", None)):
            method()

"""Where σReparam inside an optimizer keeps its state: a list of batches under one more key of each group.

There it travels with ``state_dict``, is never cast to the weights' dtype, and is no obstacle to a scheduler
or a plain optimizer.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import locals_of_caller, tree_map_only
from ..distributed import any_on_mesh, broadcast_on_mesh
from .power_iteration import untracked
from .rescaling import Batch, as_tensors, batches_of, blank_state

GROUP_KEY = "sigma_reparam"
# The functions of torch.distributed.checkpoint.state_dict that ask an optimizer for its state.
_CHECKPOINTING = ("get_optimizer_state_dict", "set_optimizer_state_dict", "get_state_dict", "set_state_dict")


def group_states(optimizer: Optimizer) -> list[Any]:
    """Its state for each parameter group. Not a copy."""
    return [group.get(GROUP_KEY) for group in optimizer.param_groups]


def batches(optimizer: Optimizer) -> list[Batch]:
    return [Batch(group, state) for group in optimizer.param_groups for state in group.get(GROUP_KEY, ())]


def new_batches(optimizer: Optimizer, shapes: dict[int, list[int]], gamma: float | None) -> Iterator[Batch]:
    """Start a state for each of its weights whose id is in ``shapes``. The optimizer is not changed."""
    for group in optimizer.param_groups:
        alike = defaultdict(list)
        for place, weight in enumerate(group["params"]):
            if id(weight) in shapes:  # and only once, if two optimizers hold it
                alike[weight.device, weight.dtype].append((place, shapes.pop(id(weight))))
        for (device, _), found in alike.items():
            for chosen in batches_of([shape for _, shape in found]):
                places, sizes = zip(*(found[i] for i in chosen), strict=True)
                with untracked(device):
                    batch = Batch(group, blank_state(places, sizes, group["params"][places[0]]))
                    batch.start([True] * len(places), gamma=gamma)
                yield batch


def with_tensors_only(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """A ``state_dict`` hook, for the full state dicts of torch.distributed.checkpoint.

    They load into an optimizer without σReparam only if all that it lacks is tensors. Sharded ones keep their
    lists, because ``dcp.load`` needs each entry to be of the kind that was saved.
    """
    options = ((locals_of_caller(name) or {}).get("options") for name in _CHECKPOINTING)
    if any(getattr(one, "full_state_dict", False) for one in options):
        for group in state["param_groups"]:
            if GROUP_KEY in group:
                group[GROUP_KEY] = list(map(as_tensors, group[GROUP_KEY]))


def share_loaded_state(optimizer: Optimizer) -> None:
    """Give every rank of a sharded optimizer the state that only the first has loaded.

    ``broadcast_from_rank0`` sends the other ranks only the entries that their optimizers already have.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    has_state = any(group_states(optimizer))
    anyone_has, anyone_lacks = any_on_mesh(has_state, weights), any_on_mesh(not has_state, weights)
    if anyone_has and anyone_lacks:
        states = broadcast_on_mesh(tree_map_only(Tensor, torch.Tensor.cpu, group_states(optimizer)), weights)
        for group, state in zip(optimizer.param_groups, states, strict=True):
            group.pop(GROUP_KEY, None)
            group.update({GROUP_KEY: state} if state else {})

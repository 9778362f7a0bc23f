"""Once per optimizer step: move each singular vector on, and notice optimizers that miss a parameter.

Wrapping comes before any optimizer exists, so the hooks are torch's global ones. They are installed with the
first wrapped layer, and touch only wrapped layers.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._torch import live_instances, version
from ..distributed import is_managed_by_fsdp
from .power_iteration import advance, as_matrix, first_leaders, stretch, untracked
from .state import Followed, followed, frobenius, is_whole, parts_of, vectors_of
from .tracker import Tracker

# By id: a module may define __eq__, and a tensor does.
_LAYERS: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_RETIRED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def follow(layer: nn.Module) -> None:
    _install_hooks()
    _LAYERS[id(layer)] = layer


def retire(layer: Any) -> None:
    _LAYERS.pop(id(layer), None)
    for name in layer._trackers:
        gamma = parts_of(layer, name).gamma
        _RETIRED[id(gamma)] = gamma


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _weights() -> Iterator[tuple[nn.Module, str, Tracker]]:
    for layer in list(_LAYERS.values()):
        for name, tracker in vars(layer).get("_trackers", {}).items():
            yield layer, name, tracker


def _held(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not _LAYERS and not _RETIRED:
        return
    held = _held(optimizer)
    if not held.isdisjoint(_RETIRED):
        raise RuntimeError(
            "This optimizer was built before merge_reparam, so it would not train the merged weights. "
            "Build a new one from model.parameters()."
        )
    gammas = [
        layer._parameters.get(f"{name}_gamma")
        for layer, name, tracker in _weights()
        if not tracker.stepped and id(layer._parameters.get(f"{name}_raw")) in held
    ]
    missing = {id(gamma) for gamma in gammas if gamma is not None and gamma.requires_grad} - held
    if missing:  # Another optimizer may have them, as AdamW does beside Muon. This search runs once.
        for other in live_instances(Optimizer):
            missing -= _held(other)
    if missing:
        raise RuntimeError(
            f"No optimizer holds the γ of {len(missing)} σReparam weights, so γ would never train. Build the "
            "optimizer after sigma_reparam(model), or give it the parameters named '*_gamma' with "
            "add_param_group. To keep γ fixed, set its requires_grad to False."
        )


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not _LAYERS:
        return
    held = _held(optimizer)
    alike: dict[Any, dict[torch.Size, list[tuple[Tensor, Followed]]]] = defaultdict(lambda: defaultdict(list))
    for layer, name, tracker in _weights():
        if tracker.staged is not None:
            _commit(followed(layer, name), tracker.staged)
            tracker.staged = None
        raw = layer._parameters.get(f"{name}_raw")
        if raw is None or id(raw) not in held:
            continue
        tracker.stepped = True
        if raw.requires_grad and is_whole(raw) and not is_managed_by_fsdp(layer):
            state = followed(layer, name)
            if tracker.lost and tracker.found is not None:
                leaders = first_leaders(raw.flatten(1), tracker.found.u.to(raw.device))
                _commit(state, state._replace(leaders=leaders))
            tracker.version, tracker.lost = version(raw), False
            alike[raw.dtype, raw.device][raw.shape].append((raw, state))
    for (_, device), shapes in alike.items():
        with untracked(device):
            _advance(list(shapes.values()))


def _advance(groups: Sequence[Sequence[tuple[Tensor, Followed]]]) -> None:
    before = [([raw.flatten(1) for raw, _ in group], vectors_of([s for _, s in group])) for group in groups]
    for group, (u, leaders) in zip(groups, advance(before), strict=True):
        for i, (raw, state) in enumerate(group):
            # σ as the forward pass will compute it, so that a lower matmul precision cannot set them apart.
            matrix, own = as_matrix(raw), None if leaders is None else leaders[i]
            _commit(state, Followed(u[i], stretch(matrix, u[i])[1], frobenius(matrix), own))


def _commit(buffers: Followed, values: Followed) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        if buffer is not None and value is not None:
            buffer.copy_(value)

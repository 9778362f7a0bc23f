"""Once per optimizer step: advance each wrapped weight's vectors, and notice optimizers that miss a γ.

Wrapping comes before any optimizer exists, so the hooks are torch's global ones. They are installed with the
first wrapped layer, and touch only wrapped layers.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._torch import foreach_copy_, full_precision_matmul, live_instances, version
from ..distributed import is_managed_by_fsdp
from .devices import untracked
from .power_iteration import SingularVectors, advance_vectors, find_subspace
from .products import as_matrix, is_worth_stacking, stack_matrices, stack_size
from .tracker import Tracker
from .wrapped_weight import WeightNorms, is_whole, iteration_buffers

# By id: a module may define __eq__, and a tensor does.
_WRAPPED_LAYERS: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_MERGED_GAMMAS: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class _SteppedWeight(NamedTuple):
    """A W that an optimizer has just updated, and its layer's buffers."""

    raw: Tensor
    vectors: SingularVectors
    norms: WeightNorms


def register_layer(layer: nn.Module) -> None:
    """Have every optimizer's steps advance this wrapped layer's singular vectors."""
    _install_hooks()
    _WRAPPED_LAYERS[id(layer)] = layer


def unregister_layer(layer: Any) -> None:
    """Forget a layer that is being merged. An optimizer that still holds its γ will refuse to step."""
    _WRAPPED_LAYERS.pop(id(layer), None)
    for name in layer._trackers:
        gamma = getattr(layer, f"{name}_gamma")
        _MERGED_GAMMAS[id(gamma)] = gamma


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_check_optimizer))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _wrapped_weights() -> Iterator[tuple[nn.Module, str, Tracker]]:
    for layer in list(_WRAPPED_LAYERS.values()):
        for name, tracker in vars(layer).get("_trackers", {}).items():
            yield layer, name, tracker


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}


def _check_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Raise if the optimizer was built before the model was wrapped, or before it was merged."""
    if not _WRAPPED_LAYERS and not _MERGED_GAMMAS:
        return
    held = _parameter_ids(optimizer)
    if not held.isdisjoint(_MERGED_GAMMAS):
        raise RuntimeError(
            "This optimizer was built before merge_reparam, so it would not train the merged weights. "
            "Build a new one from model.parameters()."
        )
    gammas = [
        layer._parameters.get(f"{name}_gamma")
        for layer, name, tracker in _wrapped_weights()
        if not tracker.stepped and id(layer._parameters.get(f"{name}_raw")) in held
    ]
    missing = {id(gamma) for gamma in gammas if gamma is not None and gamma.requires_grad} - held
    if missing:  # Another optimizer may have them, as AdamW does beside Muon. This search runs once.
        for other in live_instances(Optimizer):
            missing -= _parameter_ids(other)
    if missing:
        raise RuntimeError(
            f"No optimizer holds the γ of {len(missing)} σReparam weights, so γ would never train. Build the "
            "optimizer after sigma_reparam(model), or give it the parameters named '*_gamma' with "
            "add_param_group. To keep γ fixed, set its requires_grad to False."
        )


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Store the vectors that sharded layers have staged, and advance those of the other updated weights."""
    if not _WRAPPED_LAYERS:
        return
    held = _parameter_ids(optimizer)
    alike: dict[Any, dict[torch.Size, list[_SteppedWeight]]] = defaultdict(lambda: defaultdict(list))
    for layer, name, tracker in _wrapped_weights():
        if tracker.staged is not None:
            _store(iteration_buffers(layer, name), *tracker.staged)
            tracker.staged = None
        raw = layer._parameters.get(f"{name}_raw")
        if raw is None or id(raw) not in held:
            continue
        tracker.stepped = True
        if raw.requires_grad and is_whole(raw) and not is_managed_by_fsdp(layer):
            weight = _SteppedWeight(raw, *iteration_buffers(layer, name))
            if tracker.subspace_is_stale and tracker.foreign is not None:
                _replace_subspace(weight, tracker.foreign.u)
            tracker.version, tracker.subspace_is_stale = version(raw), False
            alike[raw.dtype, raw.device][raw.shape].append(weight)
    for (_, device), by_shape in alike.items():
        with untracked(device):
            _advance(list(by_shape.values()))


def _replace_subspace(weight: _SteppedWeight, u: Tensor) -> None:
    """Find the subspace afresh from ``u``, for a W that someone else has set."""
    subspace = find_subspace(weight.raw.flatten(1), u.to(weight.raw.device))
    if subspace is not None and weight.vectors.subspace is not None:
        weight.vectors.subspace.copy_(subspace)


def _advance(groups: Sequence[Sequence[_SteppedWeight]]) -> None:
    """Update the buffers of weights of one dtype and device, in groups of one shape."""
    matrices = [[weight.raw.flatten(1) for weight in group] for group in groups]
    old = [SingularVectors.stack([weight.vectors for weight in group]) for group in groups]
    for group, new in zip(groups, advance_vectors(list(zip(matrices, old, strict=True))), strict=True):
        buffers = zip(*((*weight.vectors, *weight.norms) for weight in group), strict=True)
        for own, values in zip(buffers, (*new, *_norms(group, new.u)), strict=True):
            if values is not None:
                pairs = [pair for pair in zip(own, values.unbind(), strict=True) if pair[0] is not None]
                if pairs:  # A layer that was unpickled while sharded may lack its Frobenius norm.
                    foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _norms(group: Sequence[_SteppedWeight], u: Tensor) -> WeightNorms:
    """Return the norms [weights, 1] as a forward pass will find them, whatever the matmul precision."""
    matrices = [weight.raw.flatten(1) for weight in group]
    if not is_worth_stacking(matrices[0]):
        found = [WeightNorms.measure(as_matrix(one), own) for one, own in zip(matrices, u, strict=True)]
        return WeightNorms(*map(torch.stack, zip(*found, strict=True)))
    size = stack_size(matrices[0])
    with full_precision_matmul(u.device):  # as a GPU multiplies a single matrix by a vector
        found = [
            WeightNorms.measure(stack_matrices(matrices[first : first + size]), u[first : first + size])
            for first in range(0, len(matrices), size)
        ]
    return WeightNorms(*map(torch.cat, zip(*found, strict=True)))


def _store(
    buffers: tuple[SingularVectors, WeightNorms], vectors: SingularVectors, norms: WeightNorms
) -> None:
    stored_vectors, stored_norms = buffers
    stored_vectors.copy_(vectors)
    for buffer, norm in zip(stored_norms, norms, strict=True):
        if buffer is not None:  # A layer that was unpickled while sharded may lack its Frobenius norm.
            buffer.copy_(norm)

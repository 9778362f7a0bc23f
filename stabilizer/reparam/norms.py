"""The spectral norm of every weight matrix, for monitoring."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..distributed import Matrix
from .devices import untracked
from .layer import Wrapped
from .layer_matrices import wrappable_names
from .power_iteration import estimate_singular_values
from .products import stackable_groups
from .wrapped_weight import is_whole, read_from_layer


def spectral_norms(model: nn.Module) -> dict[str, Tensor]:
    """Return spectral norms by layer name, 0-d on the device: |γ| if wrapped, else σ(W) within 1%.

    A layer with several matrices gives the largest. Sharded, quantised and computed weights are left out.
    Nothing is changed, and nothing waits for the device or for another process.
    """
    norms: dict[str, list[Tensor]] = {}
    names: list[str] = []
    weights: list[Tensor] = []
    for name, layer in model.named_modules():
        norms[name] = []
        for matrix in wrappable_names(layer):
            wrapped = isinstance(layer, Wrapped)
            weight = layer._parameters.get(f"{matrix}_raw" if wrapped else matrix)
            if weight is None or not _is_measurable(weight):
                continue
            if wrapped:
                norms[name].append(_wrapped_norm(layer, matrix))
            else:
                names.append(name)
                weights.append(weight.detach().flatten(1))
    for name, sigma in zip(names, estimate_spectral_norms(weights), strict=True):
        norms[name].append(sigma)
    return {name: torch.cat(found).max() for name, found in norms.items() if found}


def estimate_spectral_norms(matrices: Sequence[Matrix]) -> list[Tensor]:
    """Return σ [1] of each matrix, within 1%, or the largest σ of a stack. It does not wait for the device.

    The matrices may differ in shape, dtype and device. Like ones are iterated together.
    """
    norms: dict[int, Tensor] = {}
    for indices in stackable_groups(matrices):
        with untracked(matrices[indices[0]].device):
            sigmas = estimate_singular_values([matrices[i] for i in indices])
        norms.update(zip(indices, sigmas.view(len(indices), -1).amax(1, keepdim=True), strict=True))
    return [norms[i] for i in range(len(matrices))]


def _is_measurable(weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and weight.layout == torch.strided and not weight.is_meta
    return (
        plain
        and is_whole(weight)
        and weight.is_floating_point()
        and weight.itemsize > 1
        and weight.numel() > 0
    )


def _wrapped_norm(layer: nn.Module, name: str) -> Tensor:
    """Return σ(Ŵ) [1] of a wrapped weight, from its state alone."""
    _, sigma, gamma, floor = read_from_layer(layer, name).state
    # A layer that began as zeros is below |γ| until σ reaches the floor.
    return gamma.detach().float().abs() * torch.where(sigma < floor, sigma / floor, 1.0).float()

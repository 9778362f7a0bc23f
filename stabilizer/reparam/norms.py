"""The spectral norm of every weight matrix, for monitoring."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..distributed import Matrix
from .layer import Wrapped
from .power_iteration import batches, estimate, untracked
from .selection import weight_names
from .state import is_whole


def spectral_norms(model: nn.Module) -> dict[str, Tensor]:
    """Spectral norms by layer name, as 0-d tensors on the device: |γ| if wrapped, else σ(W) within 1%.

    A layer with several matrices gives the largest. Sharded, quantised and computed weights are left out.
    Nothing is changed, and nothing waits for the device or for another process.
    """
    norms: dict[str, list[Tensor]] = {}
    names: list[str] = []
    weights: list[Tensor] = []
    for name, layer in model.named_modules():
        norms[name] = []
        for matrix in weight_names(layer):
            wrapped = isinstance(layer, Wrapped)
            weight = layer._parameters.get(f"{matrix}_raw" if wrapped else matrix)
            if weight is None or not _measurable(weight):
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
    for batch in batches(matrices):
        with untracked(matrices[batch[0]].device):
            sigmas = estimate([matrices[i] for i in batch]).view(len(batch), -1).amax(1, keepdim=True)
        norms.update(zip(batch, sigmas, strict=True))
    return [norms[i] for i in range(len(matrices))]


def _measurable(weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and weight.layout == torch.strided and not weight.is_meta
    return (
        plain
        and is_whole(weight)
        and weight.is_floating_point()
        and weight.itemsize > 1
        and weight.numel() > 0
    )


def _wrapped_norm(layer: nn.Module, name: str) -> Tensor:
    gamma, sigma, floor = (
        getattr(layer, f"{name}_{field}").detach() for field in ("gamma", "sigma", "floor")
    )
    # A layer that began as zeros is below |γ| until σ reaches the floor.
    return gamma.float().abs() * torch.where(sigma < floor, sigma / floor, 1.0).float()

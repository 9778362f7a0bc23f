"""The spectral norm of every weight matrix, for monitoring."""

import torch
from torch import Tensor, nn

from stabilizer.reparam.layer import Wrapped
from stabilizer.reparam.power_iteration import as_matrix, aside, batches, estimate
from stabilizer.reparam.selection import weight_names
from stabilizer.reparam.state import is_whole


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
                weights.append(weight)
    for batch in batches(weights):
        with aside(weights[batch[0]].device):
            sigmas = estimate([as_matrix(weights[i]) for i in batch])
        for i, sigma in zip(batch, sigmas[:, None], strict=True):
            norms[names[i]].append(sigma)
    return {name: torch.cat(found).max() for name, found in norms.items() if found}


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

"""How large each weight was in a healthy state, in two numbers, and how to bring it back within them.

A matrix has a limit on its singular values. Anything else, such as a bias or a gain, has a range for its
entries. What lies within the limits is left as it is.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..reparam.power_iteration import aside, batches, estimate
from ..reparam.selection import matrix_shape

Limits = Mapping[str, Sequence[float]]
"""[low, high] for each of the `trained` weights. A matrix's ``low`` is 0."""

Weights = Mapping[str, tuple[Tensor, list[int] | None]]
"""Each weight, and its shape as a matrix or a stack of them, if it is one."""

_SLACK = 1.01  # `estimate` may be this much too low


def trained(model: nn.Module, optimizers: Sequence[Optimizer]) -> Weights:
    """By optimizer, group and place, which a resumed run shares whatever wraps its model."""
    shapes = {
        id(weight): matrix_shape(name, layer, weight)
        for name, layer in model.named_modules()
        for weight in layer.parameters(recurse=False)
        if weight.requires_grad and weight.numel() and sum(size > 1 for size in weight.shape) > 1
    }
    return {
        f"{i}.{j}.{place}": (weight, shapes.get(id(weight)))
        for i, optimizer in enumerate(optimizers)
        for j, group in enumerate(optimizer.param_groups)
        for place, weight in enumerate(group["params"])
        if weight.requires_grad and weight.is_floating_point() and weight.numel()
    }


def measure(weights: Weights) -> Limits:
    """Waits for the device once."""
    found = {k: torch.stack(w.detach().aminmax()).float() for k, (w, shape) in weights.items() if not shape}
    shaped = {key: weight.detach().reshape(shape) for key, (weight, shape) in weights.items() if shape}
    keys, matrices = list(shaped), list(shaped.values())
    for batch in batches(matrices):
        with aside(matrices[batch[0]].device):
            sigmas = estimate([matrices[i] for i in batch]).view(len(batch), -1).amax(1).float()
        found |= zip((keys[i] for i in batch), torch.stack([0 * sigmas, sigmas], 1), strict=True)
    pairs = list(found.values())
    return dict(zip(found, torch.stack([pair.to(pairs[0].device) for pair in pairs]).tolist(), strict=True))


def enforce(weights: Weights, limits: Limits) -> tuple[int, int]:
    """How many matrices, and how many other weights, were beyond their limits."""
    matrices = others = 0
    for key, (weight, shape) in weights.items():
        if key not in limits:  # it has joined the training since
            continue
        low, high = limits[key]
        with aside(weight.device):
            if shape is not None:
                matrices += _cap(weight, shape, high)
            elif ((weight < low) | (weight > high)).any():
                weight.clamp_(low, high)
                others += 1
    return matrices, others


def _cap(weight: Tensor, shape: list[int], high: float) -> bool:
    """Through the Gram matrix of the shorter side, which needs a fraction of an SVD's time and memory."""
    changed = False
    for part in weight if len(shape) == 3 else [weight]:
        matrix = part.reshape(shape[-2:]).to("cpu" if part.is_mps else part.device)
        matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        wide = matrix if shape[-2] <= shape[-1] else matrix.T
        blocks = (block.double() for block in wide.split(4096, dim=1))
        squares, vectors = torch.linalg.eigh(sum(block @ block.T for block in blocks))
        if squares[-1] > (_SLACK * high) ** 2:
            factors = torch.where(squares > high**2, high * squares.rsqrt(), 1)
            capped = ((vectors * factors) @ vectors.T).to(wide.dtype) @ wide
            part.copy_((capped if wide is matrix else capped.T).reshape(part.shape))
            changed = True
    return changed

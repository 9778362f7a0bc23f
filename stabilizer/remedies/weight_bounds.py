"""How large each weight was in a healthy state, in two numbers, and how to bring it back within them.

A matrix has a limit on its singular values. Anything else, such as a bias or a gain, has a range for its
entries. What lies within the bounds is left as it is. With DTensors, every rank must call `measure` and
`enforce`, inside `raise_on_all_ranks`.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed import (
    MatrixShard,
    ShardedMatrix,
    all_reduce_max,
    is_dtensor,
    local_shard,
    raise_on_all_ranks,
)
from ..reparam import estimate_spectral_norms, matrix_shape, untracked

Bounds = Mapping[str, Sequence[float]]
"""[low, high] for each of the `trained_weights` weights. A matrix's ``low`` is 0."""

Weights = Mapping[str, tuple[Tensor, list[int] | None]]
"""Each weight, and its shape as a matrix or a stack of them, if it is one."""

_ESTIMATE_ERROR = 1.01  # `estimate_spectral_norms` may be this much too low


def trained_weights(model: nn.Module, optimizers: Sequence[Optimizer]) -> Weights:
    """Return them by optimizer, group and place, which a resumed run shares whatever wraps its model."""
    shapes = {
        id(weight): _shape(name, layer, weight)
        for name, layer in model.named_modules()
        for weight in layer.parameters(recurse=False)
        if _is_trained(weight)
    }
    return {
        f"{i}.{j}.{place}": (weight, shapes.get(id(weight)))
        for i, optimizer in enumerate(optimizers)
        for j, group in enumerate(optimizer.param_groups)
        for place, weight in enumerate(group["params"])
        if _is_trained(weight)
    }


def own_weights(modules: Iterable[tuple[int, nn.Module]]) -> Weights:
    """Return the modules' own weights by number and name, for stacks whose optimizer does not hold them."""
    return {
        f"{number}.{name}": (weight, _shape("", module, weight))
        for number, module in modules
        for name, weight in module.named_parameters(recurse=False)
        if _is_trained(weight)
    }


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad and weight.is_floating_point() and weight.numel() > 0


def _shape(name: str, layer: nn.Module, weight: Tensor) -> list[int] | None:
    return matrix_shape(name, layer, weight) if sum(size > 1 for size in weight.shape) > 1 else None


def measure(weights: Weights) -> Bounds:
    """Return each weight's bounds. Without DTensors, it waits for the device once."""
    found = {
        key: _range(local_shard(weight).detach()) for key, (weight, shape) in weights.items() if not shape
    }
    parts = {key: MatrixShard.of(weight.detach(), shape) for key, (weight, shape) in weights.items() if shape}
    sigmas = estimate_spectral_norms([part.operand(check_ranks=True) for part in parts.values()])
    found |= {key: torch.cat([0 * sigma, sigma]).float() for key, sigma in zip(parts, sigmas, strict=True)}
    pairs = list(found.values())
    ends = _max_over_shards(
        torch.cat([pair.to(pairs[0].device) for pair in pairs]).tolist() if pairs else [], weights
    )
    return {key: [0 - ends[2 * i], ends[2 * i + 1]] for i, key in enumerate(found)}


def _range(values: Tensor) -> Tensor:
    """Return [-low, high], so that both pool by taking the maximum."""
    ends = [-values.amin(), values.amax()] if values.numel() else [values.new_full((), -torch.inf)] * 2
    return torch.stack(ends).float()


def _max_over_shards(own: list[float], weights: Weights) -> list[float]:
    """Return the largest of the ranks' values if the weights are sharded, and else this rank's."""
    with raise_on_all_ranks():
        sharded = any(is_dtensor(weight) for weight, _ in weights.values())
    return all_reduce_max(own) if sharded else own


def enforce(weights: Weights, bounds: Bounds) -> tuple[int, int]:
    """Bring the weights within their bounds. Returns how many matrices, and how many others, were beyond."""
    beyond = {key: False for key in weights if key in bounds}  # others have joined the training since
    for key in beyond:
        (weight, shape), (low, high) = weights[key], bounds[key]
        with untracked(weight.device):
            if shape is not None:
                beyond[key] = _cap_part(MatrixShard.of(weight, shape), high)
            elif (((values := local_shard(weight)) < low) | (values > high)).any():
                values.clamp_(low, high)
                beyond[key] = True
    flags = zip(beyond, _max_over_shards(list(beyond.values()), weights), strict=True)
    matrices = [weights[key][1] is not None for key, flag in flags if flag]
    return sum(matrices), len(matrices) - sum(matrices)


def _cap_part(part: MatrixShard, high: float) -> bool:
    """A matrix that is split over ranks is gathered, and every rank keeps its part of the result."""
    if part.has_whole_matrices:
        return _cap(part.values, list(part.shape), high)
    whole = ShardedMatrix([part], torch.Size(part.shape), check_ranks=True).gather()
    if changed := _cap(whole, list(whole.shape), high):
        part.values.copy_(whole[part.index_in_whole].reshape(part.values.shape))
    return changed


def _cap(weight: Tensor, shape: list[int], high: float) -> bool:
    """Cap the singular values through the Gram matrix, in a fraction of an SVD's time and memory."""
    changed = False
    for part in weight if len(shape) == 3 else [weight]:
        matrix = part.reshape(shape[-2:]).to("cpu" if part.is_mps else part.device)
        matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        wide = matrix if shape[-2] <= shape[-1] else matrix.T
        blocks = (block.double() for block in wide.split(4096, dim=1))
        squares, vectors = torch.linalg.eigh(sum(block @ block.T for block in blocks))
        if squares[-1] > (_ESTIMATE_ERROR * high) ** 2:
            factors = torch.where(squares > high**2, high * squares.rsqrt(), 1)
            capped = ((vectors * factors) @ vectors.T).to(wide.dtype) @ wide
            part.copy_((capped if wide is matrix else capped.T).reshape(part.shape))
            changed = True
    return changed

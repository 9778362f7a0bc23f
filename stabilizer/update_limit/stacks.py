"""Measuring and scaling the steps of many weights at once. Use it all `untracked`.

Weights of one shape are copied into one tensor before the optimizer's step, and that tensor then becomes
their change. So the number of operators grows with the number of shapes, and not of layers. Of a DTensor
each rank copies its own shard. No copy outlives the step.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import foreach_add_, foreach_copy_, foreach_sub_, sparse_indices
from ..distributed import Matrix, MatrixShard, ShardedMatrix, is_dtensor, local_gradient, local_shard
from ..reparam import reading_syncs, stack_size
from .weights import MatrixInfo


class Stack:
    """Weights that are alike in shape, dtype, device and sharding."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.device = local_shard(weights[0]).device

    def copy(self) -> Tensor:
        """Return this rank's values [weights, ...]."""
        return torch.stack(self._shards())

    def steps_back(self, before: Tensor) -> Tensor:
        """Turn a `copy` from before the step, in place, into what would take the weights back there."""
        foreach_sub_(before.unbind(), self._shards())
        return before

    def scale(self, back: Tensor, factors: Tensor, *, seed: int) -> None:
        """Keep only ``factors`` of the steps, in a shape that broadcasts. A factor of 1 changes no bit."""
        if not reading_syncs(factors) and not (factors < 1).any():
            return
        back.nan_to_num_(0, 0, 0)  # a weight may hold -inf, as a mask
        if back.dtype != torch.bfloat16:
            foreach_add_(self._shards(), back.mul_(1 - factors).unbind())
            return
        shards, size = self._shards(), stack_size(self.weights[0])
        generator, shares = torch.Generator(self.device).manual_seed(seed), (1 - factors).expand_as(back)
        for part in (slice(first, first + size) for first in range(0, len(shards), size)):
            exact = torch.stack(shards[part]).float().addcmul_(back[part], shares[part])
            foreach_copy_(shards[part], _round_at_random(exact, generator).unbind())

    def _shards(self) -> list[Tensor]:
        return list(map(local_shard, self.weights))


def _round_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round float32 to bfloat16 without a bias. Rounding to the nearest would drop most of a small step."""
    bits = values.view(torch.int32)
    bits += torch.empty_like(bits).random_(1 << 16, generator=generator)
    return bits.bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


class MatrixStack(Stack):
    """Bounded weights. Each is one matrix, or one for each expert."""

    def __init__(self, weights: list[Tensor], infos: list[MatrixInfo], groups: list[int]) -> None:
        super().__init__(weights)
        shape = infos[0].shape
        self.names = [info.name for info in infos]
        self.groups = [group for group in groups for _ in range(math.prod(shape[:-2]))]  # of each matrix
        # Noise has a spectral norm ∝ √rows + √columns, so this is what a square matrix's bound comes to.
        self.shape_factor = (1 + math.sqrt(max(shape[-2:]) / min(shape[-2:]))) / 2
        self._shard = MatrixShard.of(weights[0], shape)._replace(values=torch.empty(0))

    def as_matrices(self, values: Tensor) -> Matrix:
        """See values [weights, ...] as [matrices, rows, columns], with the other ranks' shards."""
        shard = self._shard
        if not shard.groups:
            return values.reshape(-1, *shard.shape[-2:])
        if len(shard.shape) == 2:  # all in one product
            return shard._replace(values=values, shape=[len(values), *shard.shape]).operand()
        return ShardedMatrix.stack([shard._replace(values=one).operand() for one in values.unbind()])

    def gradients(self) -> Matrix:
        """Return a copy of the gradients, with zeros where there is none."""
        found = zip(map(local_gradient, self.weights), self._shards(), strict=True)
        dense = [torch.zeros_like(shard) if own is None else own.to_dense() for own, shard in found]
        return self.as_matrices(torch.stack(dense))

    def local_factors(self, factors: Tensor) -> Tensor:
        """Shape the factors [matrices] to multiply this rank's values [weights, ...]."""
        by_weight = factors.view(len(self.weights), -1)[:, self._shard.experts]
        return by_weight.view(*by_weight.shape, *[1] * (self.weights[0].ndim - 1))


def can_step(weight: Tensor) -> bool:
    return weight.requires_grad and not torch.nn.parameter.is_lazy(weight) and weight.numel() > 0


def stack_weights(
    groups: Sequence[Mapping[str, Any]],
    bounded: Mapping[int, MatrixInfo],
    output: Mapping[int, MatrixInfo],
    left_out: set[int],
) -> tuple[list[MatrixStack], list[MatrixStack], list[Stack]]:
    """Sort the trainable weights of an optimizer's groups into stacks: bounded, ``output``, and others."""
    weights = [(weight, number) for number, group in enumerate(groups) for weight in group["params"]]
    alike: dict[tuple[Any, ...], list[tuple[Tensor, int]]] = defaultdict(list)
    outputs, seen = [], set()
    for weight, number in sorted(weights, key=lambda pair: id(pair[0]) not in output):
        if not can_step(weight) or id(weight) in left_out or _memory_of(weight) in seen:
            continue
        seen.add(_memory_of(weight))
        if id(weight) in output:
            outputs.append(MatrixStack([weight], [output[id(weight)]], [number]))
            continue
        info = bounded.get(id(weight))
        sharding = (weight.device_mesh, weight.placements) if is_dtensor(weight) else None
        key = info and info.shape, weight.shape, weight.dtype, local_shard(weight).device, sharding
        alike[key].append((weight, number))
    matrices, others = [], []
    for (shape, *_), members in alike.items():
        # Each stack of sharded matrices takes its own collectives, so those are not split up.
        size = stack_size(members[0][0]) if shape and not is_dtensor(members[0][0]) else len(members)
        for first in range(0, len(members), size):
            own, numbers = map(list, zip(*members[first : first + size], strict=True))
            if shape:
                matrices.append(MatrixStack(own, [bounded[id(weight)] for weight in own], numbers))
            else:
                others.append(Stack(own))
    return matrices, outputs, others


def _memory_of(weight: Tensor) -> object:
    """Identify a weight by its memory. Two that are tied through ``.data`` would be scaled twice."""
    is_plain = type(weight) is torch.nn.Parameter and not weight.is_meta
    return (weight.device, weight.data_ptr(), weight.numel()) if is_plain else id(weight)


class SparseRows:
    """The rows of an embedding that a sparse gradient names. The whole table may be too large to copy."""

    def __init__(self, weight: Tensor) -> None:
        assert weight.grad is not None
        self._weight, self._rows = weight, sparse_indices(weight.grad)[0].clone()
        self._before = weight[self._rows]

    @staticmethod
    def suffice_for(weight: Tensor, group: Mapping[str, Any]) -> bool:
        """Return whether a step moves no other rows, as momentum does."""
        return weight.grad is not None and weight.grad.is_sparse and not group.get("momentum")

    def scale(self, factor: Tensor) -> None:
        after = self._weight[self._rows]
        self._weight.index_copy_(
            0, self._rows, after + (self._before - after).mul_(1 - factor.to(after.device))
        )

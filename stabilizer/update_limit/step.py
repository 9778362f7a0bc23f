"""The limit on one optimizer's steps: copy the weights, let it step, measure, and take back the excess."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import Optimizer

from ..distributed import sum_over_ranks
from ..optimizers import device_of
from ..reparam import rough_singular_vectors
from .bound import Bound, learning_rates
from .copies import WeightCopies
from .stacks import MatrixStack, SparseRows, Stack, can_step, stack_weights
from .weights import BoundedMatrices

# A new model's embeddings, output layer, gains and biases bear higher learning rates than its matrices do. So
# they are left alone until the matrices' steps are cut by this much, and are cut by that much less. A
# pretrained language model's do not: large activations let its output layer's steps move the logits far.
_FOLLOWER_SLACK = 4.0


class Totals(NamedTuple):
    """Sums over the matrices that a step has moved. Each is a number on the device."""

    matrices: Tensor
    limited: Tensor  # how many had a factor below 1
    factors: Tensor
    log_factors: Tensor


@dataclass
class Shared:
    """What the optimizers of a run have in common."""

    bounded: BoundedMatrices
    follower_factor: Tensor  # the latest, for an optimizer without matrices, such as AdamW beside Muon
    is_tight: bool = False  # whether a remedy has taken the followers' slack away


class StepLimit:
    """Call `before` and `after` around each of the optimizer's steps, `untracked`."""

    def __init__(self, optimizer: Optimizer, bound: Bound, shared: Shared) -> None:
        self.optimizer, self.bound, self._shared = optimizer, bound, shared
        self.totals: Totals | None = None  # of the latest step
        # In a fine-tune: the top singular vectors of the last step back, by each stack's first weight.
        self.directions: dict[str, tuple[Tensor, Tensor]] = {}
        self.rounding_seed = 0  # the same on all replicas, and apart from the user's random numbers
        self._layout: list[Any] = []
        self._matrices: list[MatrixStack] = []
        self._outputs: list[MatrixStack] = []  # in a fine-tune, the output layer: the first follower
        self._followers: list[Stack] = []
        self._copies = WeightCopies(optimizer)
        self._before: list[Tensor] | None = None  # a copy of each stack, during a step
        self._sparse: list[SparseRows] = []

    @property
    def device(self) -> torch.device:
        return device_of(self.optimizer)

    def before(self) -> None:
        """Copy the weights. A closure that runs several times in a step gets here each time."""
        if self._before is not None:
            return
        groups, device = self.optimizer.param_groups, self.device
        sparse = [p for group in groups for p in group["params"] if SparseRows.suffice_for(p, group)]
        self._arrange(set(map(id, sparse)))
        self.bound.to(device)
        self._shares = self.bound.shares(learning_rates(groups, device))
        if self.bound.is_searching:
            self.bound.adjust(self._overshoots(), self._shares.max())
        self._sparse = list(map(SparseRows, sparse))
        self._copies.before_step([*self._matrices, *self._followers])
        self._before = [stack.copy() for stack in (*self._matrices, *self._followers)]

    def after(self) -> Tensor | None:
        """Scale down the steps that are too large. Return the factor on those of the gains and biases."""
        before, sparse = self._before, self._sparse
        self.discard()
        if before is None:
            return None
        stacks, back = [*self._matrices, *self._followers], []
        for stack, copy in zip(stacks, before, strict=True):
            self._copies.after_step(stack, copy)
            back.append(stack.steps_back(copy))
        measured = [*self._matrices, *self._outputs]
        found = rough_singular_vectors([s.as_matrices(b) for s, b in zip(measured, back, strict=False)])
        factors = self._matrix_factors([right for _, right in found[: len(self._matrices)]])
        follower = self._shared.follower_factor
        if self.bound.is_searching:
            follower = follower * self.bound.follower_share.value
            self._keep_directions(found)
        factors += [follower.to(stack.device) for stack in self._followers]
        for stack, own_back, own_factors in zip(stacks, back, factors, strict=True):
            self.rounding_seed += 1
            stack.scale(own_back, own_factors, seed=self.rounding_seed)
            self._copies.scale(stack, own_factors)
        for rows in sparse:
            rows.scale(follower)
        return follower

    def discard(self) -> None:
        """Drop the copies, also after a step that has failed."""
        self._before, self._sparse = None, []

    def _arrange(self, left_out: set[int]) -> None:
        """Stack the weights again if they have changed, as when one is unfrozen or a group is added."""
        layout: list[Any] = [
            [(id(p), p.dtype, p.device, p.shape) for p in group["params"] if can_step(p)]
            for group in self.optimizer.param_groups
        ]
        layout += [left_out, self.bound.is_searching]
        if layout == self._layout:
            return
        output = self._shared.bounded.output_layer() if self.bound.is_searching else {}
        self._matrices, self._outputs, others = stack_weights(
            self.optimizer.param_groups, self._shared.bounded.by_id(), output, left_out
        )
        self._followers = [*self._outputs, *others]
        by_matrix = [(group, stack.shape_factor) for stack in self._matrices for group in stack.groups]
        table = torch.tensor(by_matrix, dtype=torch.float32, device="cpu").view(-1, 2)
        groups, self._shape_factors = table.to(self.device, non_blocking=True).T
        self._groups, self._layout = groups.long(), layout

    def _matrix_factors(self, rights: list[Tensor]) -> list[Tensor]:
        """Return the factors on each stack's steps, and note what they mean for the other weights.

        ``rights`` are the steps' top right singular vectors, each times its singular value.
        """
        stacks, device = self._matrices, self.device
        norms = [vector_norm(right, dim=1).to(device, torch.float32) for right in rights]
        sigma = torch.cat(norms) if norms else self._shape_factors
        moved = (sigma > 0) & sigma.isfinite()  # not if a GradScaler skips the step, or without a gradient
        allowed = self.bound.value() * self._shares[self._groups] * self._shape_factors
        factors = (allowed / sigma).clamp_max(1).where(moved, 1.0)
        sums = torch.stack([moved, factors < 1, factors * moved, factors.log()]).sum(1)
        # Over all ranks, so that stages and replicas scale their other weights alike.
        self.totals = totals = Totals(*sum_over_ranks(sums))
        has_moved = totals.matrices > 0
        self.bound.count_step(has_moved)
        is_tight = self._shared.is_tight or (self.bound.is_searching and self._shared.bounded.predicts_tokens)
        slack = 1 if is_tight else _FOLLOWER_SLACK
        follower = (slack * (totals.log_factors / totals.matrices).exp()).clamp_max(1)
        earlier = self._shared.follower_factor.to(device, non_blocking=device.type != "cpu")
        self._shared.follower_factor = follower.where(has_moved, earlier)
        by_stack = zip(stacks, factors.split(list(map(len, norms))) if norms else (), strict=True)
        return [stack.local_factors(own.to(stack.device)) for stack, own in by_stack]

    def _keep_directions(self, found: list[tuple[Tensor, Tensor]]) -> None:
        """Keep them for the next gradient to judge. A step that the bound left alone says nothing of it."""
        assert self.totals is not None
        was_limited = 2 * self.totals.limited >= self.totals.matrices
        self.directions = {
            stack.names[0]: (left if stack in self._outputs else left * was_limited.to(left.device), right)
            for stack, (left, right) in zip([*self._matrices, *self._outputs], found, strict=True)
        }

    def _overshoots(self) -> Tensor:
        """Return how the bounded matrices and the output layer [2] judge the last step.

        That is the share whose new gradient calls it back, less the others', and NaN if none says either. As
        it takes only signs, no loss scale or gradient clipping changes it.
        """
        votes = list(map(self._votes, (self._matrices, self._outputs)))
        totals, counts = sum_over_ranks(
            torch.stack([torch.stack([v.sum(), v.abs().sum()]) for v in votes], 1)
        )
        return totals / counts

    def _votes(self, stacks: list[MatrixStack]) -> Tensor:
        slopes = [self._shape_factors.new_zeros(0)]
        for stack in stacks:
            left, right = self.directions.get(stack.names[0], (None, None))
            if left is not None and right is not None and len(left) == len(stack.groups):
                gradients = stack.gradients()
                gradients = gradients.to(left.dtype) if isinstance(gradients, Tensor) else gradients
                along = (left.to(stack.device)[:, None] @ gradients)[:, 0] * right.to(stack.device)
                slopes.append(along.sum(1).to(self.device, torch.float32))
        return -torch.cat(slopes).nan_to_num(0, 0, 0).sign()

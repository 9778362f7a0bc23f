"""Decide whether a step is taken. All ranks decide alike, and nothing here waits for the device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import foreach_copy_
from ..detect import BadGradientRule
from ..distributed import FlatStack, flat_stack, local_shard, sum_over_ranks, world_size
from ..gradients import LossScale, after_each_backward, norms
from ..optimizers import device_of, held_weights, innermost, steps_in_backward
from ..reparam import untracked
from .loss_scale import LossScaleKeeper
from .step_hooks import SkipHooks

_RUNNING_STATISTICS = ("running_mean", "running_var")


class StepSkipper:
    """Skips the steps whose gradient is not finite and, with ``outliers``, those that are far out of line.

    Optimizers that step on the same gradients share a decision. Every rank makes every call.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], loss_scale: LossScale, *, outliers: bool
    ) -> None:
        self._is_deepspeed = flat_stack(model, optimizers) is FlatStack.DEEPSPEED
        if reason := _unsupported_reason(optimizers, refuses_deepspeed=outliers and self._is_deepspeed):
            raise ValueError(f"skip_bad_steps {reason}.")
        self._skips_outliers = outliers
        self.has_decided = False  # on any step so far
        self._optimizers, self._loss_scale = list(map(innermost, optimizers)), loss_scale
        self._rules = [BadGradientRule() for _ in optimizers]  # by the one that steps first
        self._hooks = [SkipHooks(one, partial(self._is_bad, i)) for i, one in enumerate(optimizers)]
        self._norm_layers = [one for one in model.modules() if getattr(one, "track_running_stats", False)]
        self._fewest_passes = math.inf  # backward passes that a decision has had, as with accumulation
        self._scale = LossScaleKeeper()
        self._trained: int | None = None  # how many weights
        self._trains_others = False  # than in the step before
        self._is_in_step = False
        self._statistics_before: Tensor | None
        self._start_step()

    def attach(self) -> None:
        for hooks in self._hooks:
            hooks.attach()

    def detach(self) -> None:
        for hooks in self._hooks:
            hooks.detach()
        self._is_in_step = False

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Put it around each of a step's batches."""
        self.attach()
        if not self._is_in_step:
            self._start_step()
            self._is_in_step = True
            trained = sum(weight.requires_grad for one in self._optimizers for weight in held_weights(one))
            # Unfreezing changes the gradient norm at once.
            self._trained, self._trains_others = trained, self._trained not in (None, trained)
            if statistics := self._running_statistics():
                self._statistics_before = torch.cat(statistics)
        with after_each_backward(self._after_backward):
            yield

    def end_step(self) -> Tensor | None:
        """Return the fields of the step's `StepReading` that follow its loss, or None without a decision."""
        for hooks in self._hooks:
            hooks.undo()
        if not self._is_in_step:
            return None
        with untracked(self._device):
            if self._record is None and self._scale_before is not None:  # The scaler has left the step out.
                self._decide(0, None)
            self._is_in_step = False
            if self._record is not None:
                self._put_back(self._record[0] > 0, is_finite=self._record[1] == 0)
        return self._record

    def abandon_step(self) -> None:
        """Forget a step that the loop has left without ending it, as after running out of memory."""
        self._is_in_step = False

    def restart(self) -> None:
        """Take the next steps as the usual ones, whatever they are."""
        for rule in self._rules:
            rule.restart()

    def state_dict(self) -> list[Any]:
        return [rule.state_dict() for rule in self._rules]

    def load_state_dict(self, state: list[Any]) -> None:
        for rule, saved in zip(self._rules, state, strict=False):
            rule.load_state_dict(saved)

    @property
    def _device(self) -> torch.device:
        return device_of(self._optimizers[0])

    def _start_step(self) -> None:
        self._record: Tensor | None = None
        self._statistics_before = None
        self._scale_before: Tensor | None = None
        self._start_decision()

    def _start_decision(self) -> None:
        self._verdict: Tensor | None = None
        self._obeyed_by: set[int] = set()  # the optimizers that have had the verdict
        self._passes = 0
        self._losses: list[Tensor] = []
        self._unclipped_norm: Tensor | None = None

    def _after_backward(self, loss: Tensor | None) -> None:
        if self._verdict is not None:
            self._start_decision()
        self._passes += 1
        self._loss_scale.after_backward()
        with untracked(device := self._device):
            if self._scale_before is None and self._loss_scale.value is not None:
                self._scale_before = self._loss_scale.value.clone()
            if loss is not None:
                own = local_shard(loss).detach().reshape(()).to(device, torch.float32, copy=True)
                self._losses.append(self._loss_scale.remove(own))
            if self._passes >= self._fewest_passes or not self.has_decided:
                norm = self._loss_scale.remove(self._gradient_norm(self._optimizers))
                self._unclipped_norm = norm if self._scale_before is None else norm.nan_to_num(0, 0)

    def _is_bad(self, number: int, optimizer: Optimizer) -> Tensor | None:
        if not self._is_in_step:
            return None
        if number in self._obeyed_by:  # It steps again, as under DeepSpeed, which shows it a group at a time.
            self._start_decision()
        self._obeyed_by.add(number)
        if self._verdict is None:
            with untracked(self._device):
                self._decide(number, optimizer)
        assert self._verdict is not None
        return self._verdict.to(device_of(optimizer))

    def _decide(self, number: int, optimizer: Optimizer | None) -> None:
        """``optimizer`` is the one that is about to step, if any is."""
        loss, has_nan_loss, norm, is_comparable = self._pooled(optimizer)
        non_finite = ~norm.isfinite()
        # DeepSpeed steps on one clipped group at a time, whose norms cannot be compared.
        judged = torch.stack([loss, norm]).where(~non_finite & (not self._is_deepspeed), math.nan)
        high, usual_norm = self._rules[number].judge(judged[0], judged[1], is_comparable)
        is_outlier = high.any() & self._skips_outliers
        self._verdict = non_finite | is_outlier
        # A GradScaler overflows now and then by design. That is news only if the scale cannot explain it.
        is_news = self._verdict
        if self._scale_before is not None:
            is_exhausted = self._scale.is_exhausted(self._scale_before).to(norm.device)
            is_news = (non_finite & (has_nan_loss | is_exhausted)) | is_outlier
        flags = torch.stack([is_news, non_finite, *high]).float()
        record = torch.cat([flags, torch.stack([norm, usual_norm, loss])])
        self._record = record if self._record is None else self._record.where(self._record[0] > 0, record)
        self.has_decided = True
        if self._passes:
            self._fewest_passes = min(self._fewest_passes, self._passes)

    def _pooled(self, optimizer: Optimizer | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the ranks' mean loss, whether any was not finite, the root mean square of their norms, and
        whether all train the same weights as before.
        """
        if self._scale_before is None:
            norm = self._gradient_norm(self._optimizers)  # again, since the loop may have changed them
        else:
            norm = self._norm_under_scaler(optimizer)
        if self._unclipped_norm is not None:
            norm = norm.maximum(self._unclipped_norm)
        loss = torch.stack(self._losses).sum() if self._losses else torch.full_like(norm, math.nan)
        is_nan = loss.isnan()  # as where every label is masked, which the other ranks' losses survive
        is_bad = ~loss.isfinite() if self._losses else ~is_nan
        has_changed = torch.full_like(norm, self._trains_others)
        own = [loss.where(~is_nan, 0), ~is_nan, is_bad, norm.square() / world_size(), has_changed]
        total, count, bad, square, changed = sum_over_ranks(torch.stack(own))
        return total / count, bad > 0, square.sqrt(), changed == 0

    def _norm_under_scaler(self, optimizer: Optimizer | None) -> Tensor:
        """Return NaN after an overflow. Only the scaler can tell, as a scaled norm may overflow by itself."""
        zero, own = torch.zeros((), device=self._device), vars(optimizer) if optimizer else {}
        if optimizer is None:
            return zero + math.nan
        norm = zero if own.get("grad_scale") is not None else self._gradient_norm([optimizer])
        return norm.where(own["found_inf"].to(norm.device) == 0, math.nan) if "found_inf" in own else norm

    def _gradient_norm(self, optimizers: Sequence[Optimizer]) -> Tensor:
        weights = (weight for optimizer in optimizers for weight in held_weights(optimizer))
        gradients = [local_shard(weight.grad) for weight in weights if weight.grad is not None]
        return torch.linalg.vector_norm(norms(gradients, self._device))

    def _running_statistics(self) -> list[Tensor]:
        """Return those of the batch norms that train, which the forward pass changes."""
        found = (
            getattr(one, name, None)
            for one in self._norm_layers
            if one.training
            for name in _RUNNING_STATISTICS
        )
        return [x for x in found if type(x) is Tensor and x.device == self._device and x.ndim == 1]

    def _put_back(self, is_skipped: Tensor, *, is_finite: Tensor) -> None:
        """Undo what else a skipped step has changed."""
        if (scale := self._loss_scale.value) is not None and self._scale_before is not None:
            self._scale.after_step(scale, self._scale_before, is_skipped=is_skipped, is_finite=is_finite)
        statistics, before = self._running_statistics(), self._statistics_before
        if before is not None and sum(map(len, statistics)) == len(before):
            kept = before.where(is_skipped, torch.cat(statistics))
            foreach_copy_(statistics, kept.split(list(map(len, statistics))))


def _unsupported_reason(optimizers: Sequence[Optimizer], *, refuses_deepspeed: bool) -> str | None:
    if not optimizers:
        return "leaves out the optimizer's steps, so it needs the optimizer. Pass optimizer="
    if refuses_deepspeed:
        return (
            'needs the gradients before clipping, which DeepSpeed hides. Leave it out: on_collapse="rescue" '
            "skips the gradients that are not finite"
        )
    for optimizer in map(innermost, optimizers):
        name = type(optimizer).__name__
        if steps_in_backward(optimizer):
            return (
                f"cannot stop {name}, which changes the weights in the backward pass. Use another optimizer"
            )
        if not hasattr(optimizer, "register_step_pre_hook"):
            return f"needs a torch.optim.Optimizer, and {name} is none. Pass the one inside it"
    return None

"""Whether the weights are worth saving now, which may be several steps after the latest sample."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..detect import Detector
from ..distributed import is_distributed
from ..records import Condition, Event, Sample
from ..remedies.lr_limit import LrLimiter
from .sampler import Sampler

_LAST_STEPS = 3  # whose learning rates are kept. After more steps than that, the loss shows a jump's harm.


class HealthCheck:
    """Checks the weights on request. It asks the other ranks only where one rank cannot know."""

    def __init__(self, sampler: Sampler, detector: Detector, limiter: LrLimiter) -> None:
        self._sampler, self._detector, self._limiter = sampler, detector, limiter
        self._blank_detector = copy.deepcopy(detector.state_dict())
        self.step = -1  # the latest that has ended
        self.is_sharded = False  # whether other ranks hold other weights
        self.was_judged = True  # False while the detector has failed on the latest sample
        self.shared_check: Sample | None = None  # what all ranks know of the weights as they are
        # As scheduled: the highest since the last sample, or at it, and those of the last steps.
        self._highest_lr: Tensor | float | None = None
        self._last_lrs: deque[float] = deque(maxlen=_LAST_STEPS)
        self._is_at_sample = False
        # After an edit of the weights: the loss to get back to, and the step until which that is waited for.
        self._loss_to_regain: float | None = None
        self._regain_by = 0

    def after_step(self, step: int, lr: Tensor | float | None) -> None:
        """Note a step and its scheduled learning rate, without waiting for the device."""
        self.step, self.shared_check = step, None
        earlier, self._is_at_sample = None if self._is_at_sample else self._highest_lr, False
        if isinstance(lr, Tensor) or isinstance(earlier, Tensor) or lr is None:
            self._highest_lr = lr
        else:
            self._highest_lr = max(lr, earlier or 0.0)
            self._last_lrs.append(self._limiter.applied(lr, step))

    def after_sample(self, sample: Sample) -> None:
        self.shared_check, self._is_at_sample = sample, True
        if self._is_regained(sample) or sample.step >= self._regain_by:
            self._loss_to_regain = None

    def restart_detector(self) -> None:
        """Forget the history, after a remedy has made weights that the run never had.

        They are no better than an earlier checkpoint until the loss is back where it was. That is waited for
        as long again as the run has lasted, since the data may have become harder meanwhile.
        """
        acceptable_loss = self._detector.health.acceptable_loss
        if self._loss_to_regain is None and acceptable_loss is not None:
            self._loss_to_regain, self._regain_by = acceptable_loss, 2 * self.step
        self._detector.load_state_dict(copy.deepcopy(self._blank_detector))

    def condition(self) -> Condition:
        if not self.was_judged or self._loss_to_regain is not None:
            return Condition.UNHEALTHY
        if self.is_sharded:
            return self._detector.condition(self.shared_check or self.check_on_all_ranks())
        return self._detector.condition(self._check(all_ranks=not is_distributed()))

    def is_good_start(self) -> bool:
        """Return whether the state before a run's first step is one to go back to. Every rank must ask."""
        check = self.check_on_all_ranks()
        has_known_fault = check.non_finite_weights or self._detector.health.is_in_trouble
        return not (has_known_fault or self._detector.has_onset(check))

    def judge_end(self, complete: Callable[[Sample], Sample]) -> tuple[Sample, list[Event]]:
        """Check the steps after the run's last sample. Every rank must call it."""
        check = complete(self.check_on_all_ranks())
        events = self._detector.finish(check, last_lrs=list(self._last_lrs))
        if not events and self._loss_to_regain is not None and not self._is_regained(check):
            message = (
                f"Step {check.step}: the run has ended with a higher loss than it had before its alarm. "
                "Compare the final weights with a checkpoint from before that."
            )
            events = [Event(check.step, "warning", (), message)]
        return check, events

    def check_on_all_ranks(self) -> Sample:
        """Take a sample without attention. Every rank must call it."""
        self.shared_check = self._check(all_ranks=True)
        return self.shared_check

    def with_applied_lr(self, sample: Sample) -> Sample:
        """Replace a sample's scheduled learning rate by the one that the limit has let through."""
        if sample.lr is None:
            return sample
        return replace(sample, lr=self._limiter.applied(sample.lr, sample.step))

    def state_dict(self) -> dict[str, Any]:
        return {
            "highest_lr": None if self._highest_lr is None else float(self._highest_lr),
            "is_at_sample": self._is_at_sample,
            "loss_to_regain": self._loss_to_regain,
            "regain_by": self._regain_by,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave. Earlier formats had none of it."""
        self._highest_lr, self._is_at_sample = state.get("highest_lr"), state.get("is_at_sample", False)
        self._loss_to_regain, self._regain_by = state.get("loss_to_regain"), state.get("regain_by", 0)
        self.shared_check = None

    def _is_regained(self, sample: Sample) -> bool:
        return sample.loss is not None and sample.loss <= (self._loss_to_regain or 0)

    def _check(self, *, all_ranks: bool) -> Sample:
        return self.with_applied_lr(self._sampler.check(self.step, self._highest_lr, all_ranks=all_ranks))

"""Whether the weights are worth saving now, which may be several steps after the latest sample."""

from dataclasses import replace

from torch import Tensor

from ..detect import Detector
from ..distributed import is_distributed
from ..records import Condition, Sample
from ..remedies.lr_limit import LrLimiter
from .sampler import Sampler


class Health:
    """Checks the weights on request. It asks the other ranks only where one rank cannot know."""

    def __init__(self, sampler: Sampler, detector: Detector, limiter: LrLimiter) -> None:
        self._sampler, self._detector, self._limiter = sampler, detector, limiter
        self.step = -1  # the latest that has ended
        self.scheduled_lr: Tensor | float | None = None  # of that step
        self.is_sharded = False  # whether other ranks hold other weights
        self.was_judged = True  # False while the detector has failed on the latest sample
        self.shared_check: Sample | None = None  # what all ranks know of the weights as they are

    def condition(self) -> Condition:
        if not self.was_judged:
            return Condition.UNHEALTHY
        if self.is_sharded:
            return self._detector.condition(self.shared_check or self.check_on_all_ranks())
        return self._detector.condition(self._check(all_ranks=not is_distributed()))

    def check_on_all_ranks(self) -> Sample:
        """A sample without attention, which every rank must take."""
        self.shared_check = self._check(all_ranks=True)
        return self.shared_check

    def is_good_start(self) -> bool:
        """Whether the state before a run's first step is one to go back to. Every rank must ask."""
        check = self.check_on_all_ranks()
        return not (check.non_finite_weights or self._detector.sick or self._detector.has_onset(check))

    def with_applied_lr(self, sample: Sample) -> Sample:
        if sample.lr is None:
            return sample
        return replace(sample, lr=self._limiter.applied(sample.lr, sample.step))

    def _check(self, *, all_ranks: bool) -> Sample:
        return self.with_applied_lr(self._sampler.check(self.step, self.scheduled_lr, all_ranks=all_ranks))

"""What a rescue and a repair share: the gentlest step comes first, and each stronger one needs evidence.

1. A warning, large steps or a jump of the learning rate switch ``limit_updates`` on. That loses no training.
2. An alarm puts the weights back. Unless the loss shows harm, that must be cheap, and it is on trial.
3. The learning rate is cut only if the run has failed under the limit, or cannot have one.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from ..records import DATA_CAUSES, Event, Health, Sample
from . import step_sizes
from .remedy import Remedy, RemedyContext, answer_to, one_line
from .trial import STEPS_PER_LOST_STEP, Trial

_CHEAP_SHARE = 0.1  # of the run: losing more steps than this is not worth it while the loss falls
_HARMED_SAMPLES = 2  # in a row, after an alarm that was not acted on, since one may be a hard batch


@dataclass
class _Waiting:
    """An alarm that is acted on once the loss shows harm."""

    alarm: Event
    harmed_samples: int = 0


class Treatment(Remedy):
    """A remedy that edits the weights. A subclass says how, and how many steps of training that loses."""

    lowers_lr = edits_weights = skips_non_finite = True

    def __init__(self, context: RemedyContext) -> None:
        super().__init__(context)
        self._training, self._recovery = context.training, context.recovery
        self._trial: Trial | None = None
        self._waiting: _Waiting | None = None
        self._last_loss = math.inf

    def treat(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event:
        """Edit the weights, and say what was done. `_trial` is set if the loss shows no harm."""
        raise NotImplementedError

    def lost_steps(self, step: int) -> int | None:
        """Return how many steps of training `treat` would undo, or None if it has no state to go back to."""
        raise NotImplementedError

    def keep_state(self, sample: Sample) -> None:
        """Note the weights at a safe sample, if that is due."""
        raise NotImplementedError

    def can_limit_late(self) -> bool:
        """Return whether the update limit is of use once harm may have been done."""
        return True

    def can_start_afresh(self) -> bool:
        """Return whether `treat` can work without a state to go back to."""
        return False

    def make_room(self) -> None:
        """Free what `treat` does not need, before a trial takes its copy of the state."""

    def before_step(self, step: int, lr: float) -> Event | None:
        # The stages of a pipeline may differ in their learning rates, and so have to wait for a sample.
        if not (factor := self._recovery.lr_jump(lr)) or self._training.is_split:
            return None
        return self._limit(
            step, f"the learning rate has jumped to {lr:.3g}, {factor:.3g} times its peak", since=0
        )

    def on_sample(self, sample: Sample, health: Health) -> Event | None:
        self.learn_from(sample, health)
        # A young fine-tune has too little history for the detector to tell an onset from noise.
        may_be_onset = self._recovery.is_young_fine_tune(sample.step) and (sample.loss or 0) > self._last_loss
        self._last_loss = sample.loss or math.inf
        if self._trial is not None:
            return self._judge_trial(self._trial, sample, health)
        is_worth_keeping = health.is_safe or health.is_learning_fast
        if not health.is_in_trouble:
            self._waiting = None
        if (waiting := self._waiting) is not None:
            waiting.harmed_samples = waiting.harmed_samples + 1 if health.shows_harm else 0
            if waiting.harmed_samples >= _HARMED_SAMPLES:
                return self._answer(
                    replace(waiting.alarm, step=sample.step), sample, health, is_last_step=False
                )
            # A false alarm may stand for weeks, and a later rollback must not lose all of those.
            is_worth_keeping = health.has_outlived_alarm
        if is_worth_keeping and not health.has_lr_jumped and not may_be_onset:
            self.keep_state(sample)
        return self._restrain(sample, health)

    def on_alarm(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event | None:
        self.learn_from(sample, health)
        return None if self.should_stop else self._answer(alarm, sample, health, is_last_step=is_last_step)

    def learn_from(self, sample: Sample, health: Health) -> None:
        self._recovery.learn_from(sample, health)

    def close(self, *, ends_well: bool) -> None:
        self._end_trial()

    def skips_start(self, kept: Collection[int], alarm: Event, health: Health, *, is_last_step: bool) -> bool:
        """Return whether the older state is the start, and going back so far is needless or too late."""
        first = self._recovery.progress.first_step
        if first is None or first not in kept:
            return False
        if alarm.kind == "non_finite" or alarm.cause in DATA_CAUSES:
            return True
        left = self._steps_left(alarm.step, is_last_step=is_last_step)
        return health.shows_harm and left < alarm.step - first

    def decline(self, alarm: Event, reason: str, *, is_last_step: bool) -> Event:
        """Leave the weights as they are, and do what costs nothing."""
        text = f"no {self.name}, as {reason}. The weights are as they were."
        if not is_last_step:
            is_limited = self.can_limit_late() and self._recovery.limit_updates(alarm.step, since=alarm.step)
            text += f" Training goes on{' under limit_updates' * is_limited}."
        return answer_to(alarm, "warning", text)

    def _answer(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event:
        self._waiting, lost = None, self.lost_steps(alarm.step)
        self._end_trial()
        if health.shows_harm or alarm.kind == "non_finite" or (lost is None and self.can_start_afresh()):
            return self.treat(alarm, sample, health, is_last_step=is_last_step)
        if reason := self._reason_to_wait(alarm.step, lost, health, is_last_step=is_last_step):
            return self._wait(alarm, sample, reason, is_last_step=is_last_step)
        if sample.loss is not None and lost is not None:  # Without a loss, nothing could judge a trial.
            self.make_room()
            try:
                self._trial = Trial(self.context, sample.step, sample.loss, lost_steps=lost)
            except Exception as error:
                reason = f"the present state cannot be kept to undo it ({one_line(error)})"
                return self._wait(alarm, sample, reason, is_last_step=False)
            self._recovery.progress.has_had_trial = True
        answer = self.treat(alarm, sample, health, is_last_step=False)
        if answer.kind == "warning" or self._trial is None:
            self._end_trial()
            return answer
        check = f"The loss showed no harm, so this is undone if it is much higher at step {self._trial.ends}."
        return replace(answer, message=f"{answer.message} {check}")

    def _reason_to_wait(
        self, step: int, lost: int | None, health: Health, *, is_last_step: bool
    ) -> str | None:
        """Return why an alarm is not acted on while the loss shows no harm."""
        total, left = self.context.total_steps, self._steps_left(step, is_last_step=is_last_step)
        if lost is None:
            return "there is no healthy state that it could go back to"
        if left < STEPS_PER_LOST_STEP * lost:
            return f"it would undo {lost:,} steps with only {left:,} left"
        if health.is_improving and lost > _CHEAP_SHARE * (total or step):
            return f"it would undo {lost:,} steps of a run that is still improving"
        return "such an alarm has been acted on before" if self._recovery.progress.has_had_trial else None

    def _steps_left(self, step: int, *, is_last_step: bool) -> float:
        return 0 if is_last_step else max((self.context.total_steps or math.inf) - step, 0)

    def _wait(self, alarm: Event, sample: Sample, reason: str, *, is_last_step: bool) -> Event:
        self._waiting = _Waiting(alarm)
        evidence = "no loss was given to show harm" if sample.loss is None else "the loss shows no harm"
        answer = self.decline(alarm, f"{evidence}, and {reason}", is_last_step=is_last_step)
        return replace(answer, message=f"{answer.message} Compare the final loss with what you expected.")

    def _judge_trial(self, trial: Trial, sample: Sample, health: Health) -> Event | None:
        if sample.loss is None or (sample.loss > trial.loss and sample.step < trial.ends):
            return None
        try:  # Going back loses the steps since the alarm, which only a much higher loss is worth.
            return trial.undo(self.name, sample) if sample.loss > trial.loss + health.least_rise else None
        finally:
            self._end_trial()

    def _end_trial(self) -> None:
        if self._trial is not None:
            self._trial.close()
        self._trial = None

    def _restrain(self, sample: Sample, health: Health) -> Event | None:
        """Make the steps smaller at a sign of trouble, and leave the weights alone."""
        recovery = self._recovery
        if recovery.update_limit.is_on:
            return self._tighten_limit(sample)
        if not self.can_limit_late():
            return None
        age = recovery.progress.age(sample.step)
        if step_sizes.are_large(sample, health, age=age, width=recovery.width, has_muon=recovery.has_muon):
            return self._limit(sample.step, "the steps are large enough to harm a run", since=sample.step)
        if health.blames_training and sample.cause not in DATA_CAUSES:
            return self._limit(sample.step, "an alarm may be near", since=sample.step)
        if health.has_lr_jumped:
            return self._limit(sample.step, "the learning rate has jumped", since=sample.step)
        return None

    def _tighten_limit(self, sample: Sample) -> Event | None:
        """A partly trained model's other weights do not bear the larger steps that a new one's get."""
        recovery = self._recovery
        if not step_sizes.follow_high_raise(sample, recovery.progress) or not recovery.update_limit.tighten():
            return None
        message = (
            f"Step {sample.step}: the learning rate has risen to {sample.lr:.3g}, and limit_updates scales "
            f'the matrices\' steps by {sample.update_scale:.2g}. So on_collapse="{self.name}" has it scale '
            "those of all other weights as much. Check the schedule."
        )
        return Event(sample.step, "limited", (), message)

    def _limit(self, step: int, reason: str, *, since: int) -> Event | None:
        """Switch the limit on, unless it is on already or cannot be. It counts as on from ``since``."""
        if self._recovery.update_limit.is_on or not self._recovery.limit_updates(step, since=since):
            return None
        message = f'Step {step}: {reason}, so on_collapse="{self.name}" has switched limit_updates on.'
        return Event(step, "limited", (), f"{message} The weights and the learning rate are as they were.")

"""The monitor's side of bad steps: each step's reading, the streaks among them, and their events.

The readings stay on the device until a sample, which pools them over the ranks. So all ranks have the same
streaks, and a streak's event comes at the first sample after its end.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..bad_steps import BatchKeeper, BoundBatch, Investigator, LossFn, StepSkipper
from ..detect import LASTING_STEPS, NAN_STREAK_STEPS, Detector, SpikeFinder, Streak, streak_event
from ..distributed import Placement, call_needs_other_ranks, is_distributed
from ..gradients import LossScale
from ..loggers.console import Warnings
from ..records import DATA_CAUSES, Event, Sample, StepReading
from ..remedies.training_state import State, TrainingState
from .options import Options

_MAX_BATCH_BYTES = 256 * 2**20  # of one step, where the user has asked for skipping or for saved batches
_DEFAULT_BATCH_BYTES = 32 * 2**20  # and otherwise, as a few steps' batches stay on the device
_UNSEEN_STEPS = 30  # without a decision. At fewer, a GradScaler may still be searching for its scale.
_MAX_BLANK_STEPS = 1000
_DECISION_FIELDS = len(StepReading._fields) - 2  # all but the step and its loss

Values = Tensor | list[float]


class BadSteps:
    """Finds spikes under any options, and skips steps under those that ask for it."""

    def __init__(
        self,
        options: Options,
        training: TrainingState,
        placement: Placement,
        loss_scale: LossScale,
        loss_fn: LossFn | None,
        autocast: Callable[[], AbstractContextManager[object]],
        warnings: Warnings,
    ) -> None:
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function from a batch to its loss, got {loss_fn!r}.")
        self._options, self._loss_fn, self._warnings = options, loss_fn, warnings
        self._skipper = None
        if options.skip_bad_steps or options.remedy.skips_non_finite:
            outliers = options.skip_bad_steps
            self._skipper = StepSkipper(training.model, training.optimizers, loss_scale, outliers=outliers)
        # A sharded model is run again only at a sample, which tells little unless the steps were skipped.
        can_replay = not (placement.is_split or training.is_flat) and (
            self._skipper is not None or not call_needs_other_ranks(training.model)
        )
        folder = options.own_folder
        self._holds_batches = can_replay or folder is not None
        self._investigator = Investigator(
            training.model, autocast, warnings, folder=folder, can_replay=can_replay
        )
        self._keeper = BatchKeeper(_MAX_BATCH_BYTES if self._skipper or folder else _DEFAULT_BATCH_BYTES)
        self._finder = SpikeFinder()
        self._pending: list[tuple[int, Values, Values | None]] = []  # step, loss, decision
        self._own_losses: dict[int, float] = {}  # this rank's, by step, since the last sample
        self._skipped = self._steps = 0
        self._watched_step: int | None = None
        self._skipped_loss: float | None = None  # of the latest step that a sample has read
        self._is_latest_skipped = self._has_alarmed = self._has_learned_bad_step = False
        self._latest_cause: tuple[int, str] | None = None  # the last step of the latest streak, and its cause

    def attach(self) -> None:
        if self._skipper is not None:
            self._skipper.attach()

    def close(self) -> None:
        if self._skipper is not None:
            self._skipper.detach()
        self._keeper.release()
        self._investigator.forget(math.inf)

    @contextmanager
    def watch(self, step: int, batch: Any) -> Iterator[None]:
        if step != self._watched_step:
            self._watched_step = step
            self._keeper.abandon_step()
            if self._skipper is not None:
                self._skipper.abandon_step()
        batch, loss_fn = batch if isinstance(batch, BoundBatch) else (batch, self._loss_fn)
        if batch is not None and self._holds_batches and (loss_fn or self._options.own_folder):
            with self._warnings.guard("keep the batch"):
                self._keeper.hold(batch, loss_fn)
        with nullcontext() if self._skipper is None else self._skipper.watch():
            yield

    def end_step(self, step: int, loss: Tensor | float | None) -> Tensor | float | None:
        """Note a step, and return its loss, or NaN if it was skipped: that says nothing of the weights."""
        decision = None if self._skipper is None else self._skipper.end_step()
        self._pending.append(
            (step, loss.view(1) if isinstance(loss, Tensor) else [] if loss is None else [loss], decision)
        )
        self._steps += 1
        if self._skipper is not None and not self._skipper.has_decided and self._steps == _UNSEEN_STEPS:
            self._warnings.warn(
                "stabilizer cannot skip this run's bad steps, as the optimizer's step() is not called "
                "between monitor.watch and monitor.update. Pass the optimizer that trains the model."
            )
        if self._keeper.is_used:
            with self._warnings.guard("run a bad batch again"):
                self._keeper.end_step(step, math.nan if loss is None else loss, decision)
                self._investigate(wait=False)
        if decision is None or loss is None:
            return loss
        if isinstance(loss, Tensor):
            return loss.to(decision.device).where(decision[0] == 0, math.nan)
        return decision[0].new_full((), loss).where(decision[0] == 0, math.nan)

    def readings(self) -> dict[Any, Values]:
        """Return what the ranks are to pool of the steps since the last sample, by each step's age."""
        steps = [(loss, decision) for _, loss, decision in reversed(self._pending)]
        if is_distributed():  # Every sample has the same keys then, which the ranks agree on only once.
            blank = [math.nan], None if self._skipper is None else [math.nan] * _DECISION_FIELDS
            steps += [blank] * (min(self._options.every_n_steps, _MAX_BLANK_STEPS) - len(steps))
        found: dict[Any, Values] = {}
        for age, (loss, decision) in enumerate(steps):
            if len(loss):
                found["loss", age] = loss
            if decision is not None:
                found["decision", age] = decision
        return found

    def judge(self, means: Mapping[Any, list[float]], own: Mapping[Any, list[float]]) -> list[Event]:
        """Take the ranks' ``means`` of the `readings`, and this rank's ``own``. Every rank must call it."""
        pending, self._pending = self._pending, []
        streaks: list[Streak] = []
        with self._warnings.guard("run a bad batch again"):
            self._investigate(wait=True)
        for age, (step, _, _) in zip(range(len(pending) - 1, -1, -1), pending, strict=True):
            (loss,) = means.get(("loss", age), [math.nan])
            reading = StepReading.of(step, [loss, *means.get(("decision", age), [])])
            (self._own_losses[step],) = own.get(("loss", age), [-math.inf])
            self._skipped, self._is_latest_skipped = self._skipped + reading.skipped, reading.skipped
            self._has_alarmed &= reading.non_finite
            self._skipped_loss = loss if reading.skipped and math.isfinite(loss) else None
            streaks += filter(None, [self._finder.add(reading)])
        step, ongoing = pending[-1][0] if pending else 0, self._finder.streak
        events = [event for streak in streaks for event in self._ending(streak, step)]
        if ongoing is not None and ongoing.is_clear:
            self._ask_ranks(ongoing, step)
            if ongoing.cause == "weights" and not ongoing.non_finite:  # Skipping would only freeze them so.
                events += self.restart()
            elif ongoing.non_finite >= LASTING_STEPS > ongoing.non_finite - len(pending):
                events += self.report_so_far()
        waiting = ongoing.first if ongoing is not None and ongoing.finding is None else math.inf
        self._investigator.forget(waiting)
        self._own_losses = {step: loss for step, loss in self._own_losses.items() if step >= waiting}
        return events

    def completed(self, sample: Sample, detector: Detector) -> Sample:
        """Add what the bad steps say to a sample: their count and cause, and any NaN that needs an alarm."""
        skipped = self._skipped if self._skipper or self._skipped else None
        sample = self.with_cause(replace(sample, skipped_steps=skipped))
        streak = self._finder.streak
        if streak is None or not streak.non_finite or streak.cause == "data" or self._has_alarmed:
            return sample
        is_suspicious = (
            streak.has_high_loss or detector.health.is_in_trouble or detector.has_lr_jumped(sample)
        )
        steps = 1 if streak.cause == "weights" else NAN_STREAK_STEPS if is_suspicious else LASTING_STEPS
        if streak.non_finite < steps:
            return sample
        self._has_alarmed = True
        return replace(sample, non_finite_steps=streak.non_finite, may_be_data=steps == LASTING_STEPS)

    @property
    def is_bad_batch(self) -> bool:
        """Whether the latest step was skipped, so that its attention may say nothing about the weights."""
        return self._is_latest_skipped

    def with_cause(self, sample: Sample) -> Sample:
        """Add the latest cause. Unless the batch was at fault, a skipped step's loss is the weights' own."""
        cause = self._cause_at(sample.step)
        loss = sample.loss if self._skipped_loss is None or cause in DATA_CAUSES else self._skipped_loss
        return replace(sample, cause=cause, loss=loss)

    def doubts_weights(self, step: int) -> bool:
        """Return whether the latest step was skipped, and may have been so for the weights' fault."""
        decision = self._pending[-1][2] if self._pending else [float(self._is_latest_skipped)]
        return decision is not None and bool(decision[0]) and self._cause_at(step) not in DATA_CAUSES

    def _cause_at(self, step: int) -> str | None:
        """Return the cause of the streak that any trouble at this step follows."""
        last, cause = self._latest_cause or (-math.inf, None)
        return cause if step - last <= LASTING_STEPS else None

    def after_sample(self, *, is_safe: bool) -> None:
        if is_safe and self._finder.streak is None:
            self._latest_cause = None

    def report_so_far(self) -> list[Event]:
        """Return the event of a streak that goes on, unless it has had one. It belongs before any alarm."""
        streak = self._finder.streak
        if streak is None or not streak.is_clear or streak.reported_until is not None:
            return []
        streak.reported_until = streak.last
        return [streak_event(streak, skips_outliers=self._options.skip_bad_steps, goes_on=True)]

    def after_remedy(self, cause: str | None) -> list[Event]:
        """Start afresh on the new weights. Bad data may go on, and is out of line on those too."""
        self._skipped_loss = None
        return [] if cause == "data" else self.restart()

    def restart(self) -> list[Event]:
        """End any streak, and take the next steps as the usual ones. Every rank must call it."""
        self._keeper.restart()
        if self._skipper is not None:
            self._skipper.restart()
        self._is_latest_skipped = False
        streak = self._finder.restart()
        self._has_alarmed &= streak is None or streak.cause is None
        return [] if streak is None else self._ending(streak, streak.last)

    def finish(self) -> list[Event]:
        """Return the event of the streak in which the run ends. Every rank must call it."""
        streak = self._finder.end_streak()
        return [] if streak is None else self._ending(streak, streak.last)

    def state_dict(self) -> State:
        def plain(values: Values | None) -> list[float] | None:
            return values.tolist() if isinstance(values, Tensor) else values

        return {
            "skipped": self._skipped,
            "saved_batches": self._investigator.saved,
            "rules": [] if self._skipper is None else self._skipper.state_dict(),
            "spikes": self._finder.state_dict(),
            "own_spikes": self._keeper.state_dict(),
            "pending": [[step, plain(loss), plain(decision)] for step, loss, decision in self._pending],
            "has_alarmed": self._has_alarmed,
        }

    def load_state_dict(self, state: State) -> None:
        self._skipped, self._investigator.saved = state["skipped"], state["saved_batches"]
        if self._skipper is not None:
            self._skipper.load_state_dict(state["rules"])
        self._finder.load_state_dict(state["spikes"])
        self._keeper.load_state_dict(state["own_spikes"])
        self._pending, self._has_alarmed = list(map(tuple, state["pending"])), state["has_alarmed"]

    def _investigate(self, *, wait: bool) -> None:
        for suspect in self._keeper.suspects(wait=wait):
            self._investigator.add(suspect)

    def _ask_ranks(self, streak: Streak, step: int) -> None:
        if streak.finding is None:
            losses = [
                loss for own_step, loss in self._own_losses.items() if streak.first <= own_step <= streak.last
            ]
            own_loss = max(losses, key=lambda loss: (math.isnan(loss), loss), default=-math.inf)
            streak.finding = self._investigator.finding(streak, step=step, own_loss=own_loss)
        cause, earlier = streak.cause, self._cause_at(streak.first)
        if earlier in DATA_CAUSES and self._has_learned_bad_step and cause != "data":
            cause = earlier  # which has damaged the weights
        else:
            self._has_learned_bad_step = streak.skipped <= streak.last - streak.first
        self._latest_cause = None if cause is None else (streak.last, cause)

    def _ending(self, streak: Streak, step: int) -> list[Event]:
        """Return the event of a streak that has ended. A second one is only for further skipped steps."""
        self._ask_ranks(streak, step)
        if streak.reported_until is not None and (not streak.skipped or streak.reported_until == streak.last):
            return []
        return [streak_event(streak, skips_outliers=self._options.skip_bad_steps)]

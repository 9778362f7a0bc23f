"""Each step's loss, and whether it was skipped, to streaks of bad steps."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ..records import Finding, StepReading
from . import thresholds
from .outliers import Outliers


@dataclass
class Streak:
    """Steps in a row that were skipped, or whose loss was out of line. Its fields' names are stored."""

    first: int
    last: int
    usual_loss: float | None
    usual_norm: float | None  # known only where the gradient norm was out of line, as is the highest
    highest_loss: float | None = None  # of the finite ones
    highest_norm: float | None = None
    skipped: int = 0
    non_finite: int = 0  # of those, the latest in a row whose gradient was not finite
    had_non_finite: bool = False
    has_high_loss: bool = False
    is_clear: bool = False  # so far out of line, or for so long, that it is worth an event
    is_lasting: bool = False  # it has become the new level
    reported_until: int | None = None  # its last step when it had an event, if that was before its end
    finding: Finding | None = None  # once the ranks have been asked

    @property
    def cause(self) -> str | None:
        return None if self.finding is None else self.finding.cause

    def stands_out(self, highest: float, lowest: float) -> bool:
        """Return whether one rank's loss was far more out of line than another's."""
        usual = self.usual_loss or 0
        return math.isfinite(lowest) and highest - usual > max(
            2 * (lowest - usual), thresholds.MIN_RELATIVE_RISE * abs(usual)
        )

    def add(self, reading: StepReading, *, has_high_loss: bool) -> None:
        self.last, self.skipped = reading.step, self.skipped + reading.skipped
        self.non_finite = self.non_finite + 1 if reading.skipped and reading.non_finite else 0
        self.had_non_finite |= self.non_finite > 0
        self.has_high_loss |= has_high_loss or reading.high_loss
        if math.isfinite(reading.loss):
            self.highest_loss = (
                reading.loss if self.highest_loss is None else max(self.highest_loss, reading.loss)
            )
        if reading.high_norm:
            self.usual_norm = self.usual_norm or reading.usual_norm
            self.highest_norm = max(self.highest_norm or 0, reading.norm)


class SpikeFinder:
    """Takes a run's steps in order. Each reading stands for ``stride`` steps, as in a log with gaps."""

    def __init__(self, stride: int = 1) -> None:
        self.streak: Streak | None = None  # the one that the latest step belongs to
        self._stride = stride
        self._large = Outliers(over_noise=thresholds.OUTLIER_OVER_NOISE)
        self._small = Outliers(over_noise=thresholds.SPIKE_OVER_NOISE)

    def is_typical(self, loss: float) -> bool:
        """Return whether a loss is close to the recent level. Among a run's first, any finite one is."""
        rule = self._small
        return math.isfinite(loss) and (rule.count < 2 or abs(loss - rule.level) <= 2 * rule.noise)

    def add(self, reading: StepReading) -> Streak | None:
        """Judge the next step. Return the streak that it ends, if that is worth an event."""
        large, small = self._large, self._small
        usual = small.level if small.count else None
        loss = reading.loss if math.isfinite(reading.loss) else math.nan
        far = large.least_loss_rise(thresholds.OUTLIER_RELATIVE_RISE, thresholds.OUTLIER_RISE_NATS)
        share = thresholds.MIN_RELATIVE_RISE
        near = small.least_loss_rise(share, thresholds.MIN_RISE_NATS, of_first=share)
        is_far, is_near = large.judge(loss, far), small.judge(loss, near)
        if not (is_far or is_near or reading.skipped or reading.high_norm):
            return self.end_streak()
        streak = self.streak = self.streak or Streak(reading.step, reading.step, usual, None)
        streak.add(reading, has_high_loss=is_far or is_near)
        has_lasted = streak.last - streak.first + self._stride >= thresholds.SPIKE_STEPS
        streak.is_clear |= is_far or reading.skipped or has_lasted
        if max(large.above, small.above) < thresholds.LASTING_STEPS:
            return None
        streak.is_lasting = True
        return self.restart()

    def end_streak(self) -> Streak | None:
        """Return the present streak as it is, if that is worth an event."""
        streak, self.streak = self.streak, None
        return streak if streak is not None and streak.is_clear else None

    def restart(self) -> Streak | None:
        """Take the next losses as the new level, and end the streak."""
        self._large.restart()
        self._small.restart()
        return self.end_streak()

    def state_dict(self) -> dict[str, Any]:
        return {
            "rules": [self._large.state, self._small.state],
            "streak": self.streak and asdict(self.streak),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._large.state, self._small.state = state["rules"]
        self.streak = saved = state["streak"]
        if saved is not None:
            self.streak = Streak(**saved | {"finding": saved["finding"] and Finding(**saved["finding"])})

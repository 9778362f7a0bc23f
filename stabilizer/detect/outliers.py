"""Whether a step's value is far above those of the steps before it.

The rule has no branch, so the same code judges floats on the host, and tensors on a device without a wait.
"""

import math
from typing import Any

from . import thresholds

_LEVEL_WEIGHT = 0.2  # of each step in the running level
_NOISE_WEIGHT = 0.05


class Floats:
    """The functions of torch that the rule needs, for plain floats."""

    isfinite, clamp_min, clamp_max, maximum = math.isfinite, max, min, max

    @staticmethod
    def where(condition: bool, if_true: float, if_false: float) -> float:
        return if_true if condition else if_false

    @staticmethod
    def logical_not(condition: bool) -> bool:
        return not condition


class Outliers:
    """Follows one series, or with ``ops=torch`` and a vector as ``zero``, several side by side.

    An outlier leaves the level and the noise as they were, so a streak cannot hide itself. Nor does a stretch
    of very low values count, after which the usual ones would look high. If either lasts, it is the level.
    """

    def __init__(self, *, over_noise: float, ops: Any = Floats, zero: Any = 0.0) -> None:
        self._over_noise, self._ops = over_noise, ops
        self.first = self.level = self.noise = zero
        self.count = zero  # of the values in the level
        self.above = self.below = zero  # outliers in a row
        self.raised = zero  # the share by which recurring outliers have raised the limit

    def judge(self, value: Any, least_rise: Any) -> Any:
        """Take the next value, and return whether it is an outlier. NaN is none, and changes nothing."""
        ops, rise = self._ops, value - self.level
        limit = ops.maximum(self._over_noise * self.noise, least_rise) * (1 + self.raised)
        is_ready, is_known = self.count >= thresholds.OUTLIER_MIN_STEPS, ops.isfinite(value)
        in_streak = self.above > 0
        is_above = is_ready & (rise > ops.where(in_streak, thresholds.OUTLIER_STREAK_SHARE * limit, limit))
        is_below = is_ready & (rise < -limit)

        nearness = limit / ops.where(is_above, rise, math.inf)
        cost = ops.clamp_min(thresholds.RECURRING_RAISE * nearness**3, thresholds.MIN_RECURRING_RAISE)
        change = ops.where(is_above & ops.logical_not(in_streak), cost, -thresholds.RECURRING_DECAY)
        self.raised = ops.clamp_min(self.raised + change * (1 + self.raised), 0)
        self.above = ops.where(is_known, (self.above + 1) * is_above, self.above)
        self.below = ops.where(is_known, (self.below + 1) * is_below, self.below)

        counts = is_known & ops.logical_not(is_above | is_below)
        rise, weight = ops.where(counts, rise, 0), 1 / (self.count + 1)
        self.first = ops.where(self.first == 0, rise, self.first)
        self.level = self.level + ops.clamp_min(weight, _LEVEL_WEIGHT) * rise
        noise = self.noise + counts * ops.clamp_min(weight, _NOISE_WEIGHT) * (abs(rise) - self.noise)
        self.noise = noise * (self.count > 0)
        self.count = (self.count + counts) * (self.above + self.below < thresholds.LASTING_STEPS)
        return is_above

    def least_loss_rise(self, relative: float, nats: float, *, of_first: float = 1.0) -> Any:
        """Return the larger of a share of the level, and ``nats`` or a share of the first value if less."""
        absolute = self._ops.clamp_max(of_first * abs(self.first), nats)
        return self._ops.maximum(relative * abs(self.level), absolute)

    def restart(self) -> None:
        """Take the next values as the new level."""
        self.count = self.above = self.below = self.count * 0

    @property
    def state(self) -> list[Any]:
        """Everything that it remembers. The order is stored."""
        return [self.first, self.level, self.noise, self.count, self.above, self.below, self.raised]

    @state.setter
    def state(self, values: list[Any]) -> None:
        self.first, self.level, self.noise, self.count, self.above, self.below, self.raised = values

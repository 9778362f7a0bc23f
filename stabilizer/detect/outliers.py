"""Whether a step's value is far above those of the steps before it.

The rule has no branch, so the same code judges floats on the host, and tensors on a device without a wait.
"""

import math
from typing import Any

from . import thresholds

_LEVEL_WEIGHT = 0.2  # of each step in the running level
_NOISE_WEIGHT = 0.05
_ROOM_MARGIN = 1.5  # times a recurring outlier's rise
_MAX_ROOM_GROWTH = 10  # times the limit, so that one absurd value does not blind the rule
_ROOM_KEPT = 0.999  # from one step to the next


class Floats:
    """The functions of torch that the rule needs, for plain floats."""

    isfinite, clamp_min, clamp_max, maximum, minimum = math.isfinite, max, min, max, min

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
        self.raised = zero  # the share by which near misses have raised the limit
        self.streaks = zero  # a count of the recent ones
        self.room = zero  # the least limit, once those keep coming

    def judge(self, value: Any, least_rise: Any) -> Any:
        """Take the next value, and return whether it is an outlier. NaN is none, and changes nothing."""
        ops, rise = self._ops, value - self.level
        limit = ops.maximum(self._over_noise * self.noise, least_rise) * (1 + self.raised)
        limit = ops.maximum(limit, self.room)
        is_ready, is_known = self.count >= thresholds.OUTLIER_MIN_STEPS, ops.isfinite(value)
        in_streak = self.above > 0
        is_above = is_ready & (rise > ops.where(in_streak, thresholds.OUTLIER_STREAK_SHARE * limit, limit))
        is_below = is_ready & (rise < -limit)

        self._allow_for(is_above & ops.logical_not(in_streak), rise, limit)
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

    def _allow_for(self, begins_streak: Any, rise: Any, limit: Any) -> None:
        """Raise the limit if outliers keep coming, so that no part of the data is left out for ever."""
        ops = self._ops
        # The room shrinks, unless values keep coming that need it.
        kept = ops.maximum(
            _ROOM_KEPT * self.room, ops.where(rise <= self.room, _ROOM_MARGIN * rise, 0 * limit)
        )
        rise = ops.where(begins_streak, rise, math.inf)
        raised = thresholds.NEAR_MISS_RAISE * (limit / rise) ** 3 - thresholds.NEAR_MISS_DECAY
        self.raised = ops.clamp_min(self.raised + raised * (1 + self.raised), 0)
        self.streaks = ops.clamp_min(self.streaks + begins_streak - thresholds.RECURRING_DECAY, 0)
        is_recurring = begins_streak & (self.streaks > thresholds.RECURRING_STREAKS)
        room = ops.minimum(_ROOM_MARGIN * rise, _MAX_ROOM_GROWTH * limit)
        self.room = ops.where(is_recurring, room, kept)

    def least_loss_rise(self, relative: float, nats: float, *, of_first: float = 1.0) -> Any:
        """Return the larger of a share of the level, and ``nats`` or a share of the first value if less."""
        absolute = self._ops.clamp_max(of_first * abs(self.first), nats)
        return self._ops.maximum(relative * abs(self.level), absolute)

    def restart(self, unless: Any = False) -> None:
        """Take the next values as the new level."""
        self.count, self.above, self.below = self.count * unless, self.above * unless, self.below * unless

    @property
    def state(self) -> list[Any]:
        """Everything that it remembers. The order is stored."""
        return [
            self.first,
            self.level,
            self.noise,
            self.count,
            self.above,
            self.below,
            self.raised,
            self.streaks,
            self.room,
        ]

    @state.setter
    def state(self, values: list[Any]) -> None:
        self.first, self.level, self.noise, self.count, self.above, self.below = values[:6]
        self.raised, self.streaks, self.room = values[6:]

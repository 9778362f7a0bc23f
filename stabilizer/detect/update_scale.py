"""What the factors of ``limit_updates`` say about the learning rate."""

from collections import deque
from statistics import median
from typing import Any

from ..records import BOUND_RAMP_START, BOUND_RAMP_STEPS, LIMITED_FACTOR, Event
from .thresholds import LIMITED_SAMPLES


class UpdateScaleWatch:
    """Says when the limit has cut the steps to a fraction for several samples, and again if that deepens."""

    def __init__(self) -> None:
        self._cuts: deque[float] = deque(maxlen=LIMITED_SAMPLES)  # by how many times, at the latest samples
        self._reported = 1.0

    def update(self, step: int, scale: float | None) -> list[Event]:
        if not scale:
            return []
        # A run's first steps have a lower bound, which cuts those of a good learning rate too.
        early = max(0.0, 1 - step / BOUND_RAMP_STEPS)
        self._cuts.append((1 - early * (1 - BOUND_RAMP_START)) / scale)
        cut = median(self._cuts)
        if len(self._cuts) < LIMITED_SAMPLES or cut < LIMITED_FACTOR * self._reported:
            return []
        self._reported = cut
        message = (
            f"Step {step}: limit_updates has scaled the steps by {scale:.2g}. The learning rate is probably "
            f"too high by {cut:,.0f} times or more. Lower it before you train without the limit."
        )
        return [Event(step, "limited", (), message)]

    def state_dict(self) -> dict[str, Any]:
        return {"cuts": list(self._cuts), "reported": self._reported}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cuts, self._reported = deque(state["cuts"], LIMITED_SAMPLES), state["reported"]

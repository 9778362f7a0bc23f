"""Statistics to events."""

from statistics import fmean
from typing import Any

from .records import Event, Sample

_SATURATED = 0.15  # mean normalised entropy
_HEALTHY = 0.3
_SAMPLES = 3


class Detector:
    """Raises one ``collapse`` when the layers' mean entropy has fallen from a healthy level and stays low."""

    def __init__(self) -> None:
        self._best = 0.0
        self._low = 0
        self._alarmed = False

    def update(self, sample: Sample) -> list[Event]:
        entropy = sample.layer_means("normalized_entropy")
        if not entropy:
            return []
        mean = fmean(entropy.values())
        self._best = max(self._best, mean)
        self._low = self._low + 1 if mean < min(_SATURATED, self._best / 2) else 0
        if self._alarmed and mean > _HEALTHY:
            self._alarmed = False
            return [
                Event(sample.step, "recovered", (), f"Step {sample.step}: entropy is back at {mean:.2f}.")
            ]
        if self._alarmed or self._low < _SAMPLES:
            return []
        self._alarmed = True
        layers = tuple(name for name, value in entropy.items() if value < _SATURATED)
        rate = "" if sample.lr is None else f" at learning rate {sample.lr:.3g}"
        message = (
            f"Step {sample.step}: attention has collapsed in {', '.join(layers)}. Mean normalised entropy "
            f"fell from {self._best:.2f} to {mean:.2f}{rate}. Lower the learning rate, warm up for longer, "
            "or apply stabilizer.sigma_reparam."
        )
        return [Event(sample.step, "collapse", layers, message)]

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "low": self._low, "alarmed": self._alarmed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._low, self._alarmed = state["best"], state["low"], state["alarmed"]

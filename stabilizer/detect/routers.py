"""Whether the routers of a mixture of experts have collapsed onto a few experts."""

from collections.abc import Mapping
from typing import Any

from ..records import Event
from . import thresholds
from .messages import format_list


class RouterWatch:
    """Warns once of each router that collapses, and again only after it has spread its load in between."""

    def __init__(self) -> None:
        self._low_samples: dict[str, int] = {}  # in a row, by router
        self.collapsed: list[str] = []

    def update(self, step: int, spreads: Mapping[str, float]) -> list[Event]:
        """Take each router's spread at a sample."""
        for name, spread in spreads.items():
            is_low = spread < thresholds.COLLAPSED_ROUTER_SPREAD
            self._low_samples[name] = self._low_samples.get(name, 0) + 1 if is_low else 0
            if name in self.collapsed and spread > thresholds.RECOVERED_ROUTER_SPREAD:
                self.collapsed.remove(name)
        low = (name for name in spreads if self._low_samples[name] >= thresholds.ROUTER_SAMPLES)
        if not (new := [name for name in low if name not in self.collapsed]):
            return []
        self.collapsed += new
        message = (
            f"Step {step}: the load has collapsed in {format_list(new)}. Nearly every token goes to the same "
            "experts, so the others do not learn. Add or raise the load-balancing loss, or lower the "
            "router's learning rate."
        )
        return [Event(step, "warning", tuple(new), message)]

    def state_dict(self) -> dict[str, Any]:
        return {"low_samples": dict(self._low_samples), "collapsed": list(self.collapsed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._low_samples, self.collapsed = dict(state["low_samples"]), list(state["collapsed"])

"""Samples to events. The rule judges; this groups what it finds into incidents, and says each thing once."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..records import Event, Sample
from . import messages, rule
from .history import History, Level

_FORMAT = 1


@dataclass
class _Incident:
    step: int
    layers: list[str] = field(default_factory=list)
    said: list[str] = field(default_factory=list)  # the causes warned of, "alarm" and "non_finite"
    clear_samples: int = 0
    last_seen: int = 0


class Detector:
    """Judges a run's samples, which it must be given in order."""

    def __init__(self) -> None:
        self._history = History()
        self._seen_since: dict[str, int] = {}  # cause -> the run's age when its sign appeared
        self._grave: list[str] = []  # the causes that were grave at the sample before
        self._incident: _Incident | None = None
        self._safe = True

    @property
    def safe(self) -> bool:
        """Whether the latest sample shows no sign of an onset, and so is a good state to roll back to."""
        return self._safe

    def update(self, sample: Sample) -> list[Event]:
        history = self._history
        rule.remember(history, sample)
        signs = rule.read_signs(history)
        broken = [name for name, stats in sample.layers.items() if rule.non_finite_heads(stats)]
        self._seen_since = {sign.cause: self._seen_since.get(sign.cause, history.age) for sign in signs}
        event = self._report_non_finite(broken, sample) if broken else self._report(signs, sample)
        self._grave = [sign.cause for sign in signs if sign.grave]
        if self._incident is not None:
            event = self._follow(self._incident, not broken and rule.is_clear(history), sample) or event
        self._safe = self._incident is None and not signs and rule.is_steady(history)
        if self._safe:
            history.mark_safe()
        return [] if event is None else [event]

    def state_dict(self) -> dict[str, Any]:
        """Plain values, a fixed number for each layer."""
        return {
            "format": _FORMAT,
            "history": asdict(self._history),
            "seen_since": dict(self._seen_since),
            "grave": list(self._grave),
            "incident": None if self._incident is None else asdict(self._incident),
            "safe": self._safe,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise ValueError(
                f"This detector state has format {state.get('format')!r}, and this version of stabilizer "
                f"reads format {_FORMAT}. Resume with the version that wrote it."
            )
        levels = {name: Level(**state["history"][name]) for name in ("now", "usual", "before")}
        self._history = History(**state["history"] | levels)
        self._incident = state["incident"] and _Incident(**state["incident"])
        self._seen_since, self._grave, self._safe = state["seen_since"], state["grave"], state["safe"]

    def _report_non_finite(self, layers: list[str], sample: Sample) -> Event | None:
        if not self._first_time("non_finite", sample, layers):
            return None
        return messages.non_finite(layers, sample, self._history)

    def _report(self, signs: list[rule.Sign], sample: Sample) -> Event | None:
        history, said = self._history, [] if self._incident is None else self._incident.said
        if not signs or "alarm" in said:
            return None
        # Only the first sign is told. Saturating queries grow alike too, and that is a collapse; and
        # beside a sign of attention, the loss's "attention looks healthy" would be false.
        sign = signs[0]
        if rule.is_alarm(signs, history, self._seen_since, self._grave):
            what, kind = "alarm", "collapse" if sign.cause == "saturation" else "uniform"
        elif "non_finite" not in said and rule.is_warning(sign, history, self._seen_since):
            what, kind = sign.cause, "warning"
        else:
            return None
        is_new = self._first_time(what, sample, sign.layers)
        return messages.describe(kind, sign, sample, history) if is_new else None

    def _first_time(self, what: str, sample: Sample, layers: list[str] | tuple[str, ...]) -> bool:
        incident = self._incident = self._incident or _Incident(sample.step)
        if what in incident.said:
            return False
        incident.said, incident.layers = [*incident.said, what], list(layers)
        return True

    def _follow(self, incident: _Incident, clear: bool, sample: Sample) -> Event | None:
        if not clear:
            incident.clear_samples, incident.last_seen = 0, sample.step
            return None
        incident.clear_samples += 1
        lasted, clear_for = incident.last_seen - incident.step, sample.step - incident.last_seen
        if not rule.has_recovered(incident.clear_samples, clear_steps=clear_for, troubled_steps=lasted):
            return None
        self._incident = None
        return messages.recovered(incident.step, incident.layers, sample, self._history)

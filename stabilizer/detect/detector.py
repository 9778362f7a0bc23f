"""Signs to events: each is said once an incident, when it has lasted."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..records import Event, Sample
from . import messages
from .history import History
from .levels import Level, non_finite_layers
from .signs import Sign, is_steady, read_signs

_FORMAT = 1
_SLACK = 2
_CLEAR_SAMPLES = 3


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
        history.add(sample)
        signs, broken = read_signs(history), non_finite_layers(sample)
        self._seen_since = {sign.cause: self._seen_since.get(sign.cause, history.age) for sign in signs}
        event = self._report_non_finite(broken, sample) if broken else self._report(signs, sample)
        self._grave = [sign.cause for sign in signs if sign.grave]
        if self._incident is not None:
            troubled = bool(broken or not self._could_tell() or read_signs(history, slack=_SLACK))
            event = self._follow(self._incident, troubled, sample) or event
        self._safe = self._incident is None and not signs and is_steady(history)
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

    def _report(self, signs: list[Sign], sample: Sample) -> Event | None:
        if self._incident is not None and "alarm" in self._incident.said:
            return None
        for sign in signs:
            if self._is_alarm(sign):
                if signs[0].cause == "saturation":  # Saturating queries grow alike too. That is a collapse.
                    sign = signs[0]
                self._first_time("alarm", sample, sign.layers)
                kind = "collapse" if sign.cause == "saturation" else "uniform"
                return messages.describe(kind, sign, sample, self._history)
        # Only the first sign: with one of attention present, "attention looks healthy" would be false.
        if self._incident is not None and "non_finite" in self._incident.said:
            return None
        for sign in signs[:1]:
            if self._is_warning(sign) and self._first_time(sign.cause, sample, sign.layers):
                return messages.describe("warning", sign, sample, self._history)
        return None

    def _is_alarm(self, sign: Sign) -> bool:
        if not (sign.grave and sign.cause in self._grave):
            return False
        return sign.cause != "alike" or self._outlasted(2)

    def _is_warning(self, sign: Sign) -> bool:
        return sign.cause != "alike" or (sign.grave and self._outlasted(1.5))

    def _outlasted(self, factor: float) -> bool:
        """Tokens are alike for a while early in many healthy runs, during the loss's first plateau.

        So that counts only once the run is ``factor`` times as old as when it began, or if it undoes
        something: the loss has risen, or attention had already learned to select.
        """
        history = self._history
        selective = history.before.entropy is not None and history.before.entropy < 0.8
        return bool(selective or history.rises) or history.age >= factor * self._seen_since["alike"]

    def _could_tell(self) -> bool:
        """A sample in which attention went unmeasured is no evidence of recovery."""
        return bool(self._history.now.entropies) or not self._history.usual.entropies

    def _first_time(self, what: str, sample: Sample, layers: list[str] | tuple[str, ...]) -> bool:
        incident = self._incident = self._incident or _Incident(sample.step)
        if what in incident.said:
            return False
        incident.said, incident.layers = [*incident.said, what], list(layers)
        return True

    def _follow(self, incident: _Incident, troubled: bool, sample: Sample) -> Event | None:
        if troubled:
            incident.clear_samples, incident.last_seen = 0, sample.step
            return None
        incident.clear_samples += 1
        lasted, clear_for = incident.last_seen - incident.step, sample.step - incident.last_seen
        if incident.clear_samples < _CLEAR_SAMPLES or clear_for < lasted / 4:
            return None
        self._incident = None
        return messages.recovered(incident.step, incident.layers, sample, self._history)

"""Samples to events. The rule judges; this groups what it finds into incidents, and says each thing once."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..records import Condition, Event, Sample, non_finite_heads
from . import messages, rule
from .history import History

_FORMAT = 2
ESCALATION = ("diverged", "uniform", "collapse", "non_finite")  # each may follow those before it


@dataclass
class _Incident:
    step: int
    layers: list[str] = field(default_factory=list)
    said: list[str] = field(default_factory=list)  # the causes warned of, and the kinds of alarm
    clear_samples: int = 0
    last_seen: int = 0

    @property
    def alarm(self) -> str | None:
        return max(set(self.said) & set(ESCALATION), key=ESCALATION.index, default=None)


class Detector:
    """Judges a run's samples, which it must be given in order."""

    def __init__(self) -> None:
        self._history = History()
        self._seen_since: dict[str, int] = {}  # cause -> the run's age when its sign appeared
        self._grave: list[str] = []  # the causes that were grave at the sample before
        self._incident: _Incident | None = None
        self._safe = True
        self._resumed = False  # with an alarm that has not been said again

    @property
    def safe(self) -> bool:
        """Whether the latest sample shows no sign of an onset, and so is a good state to roll back to."""
        return self._safe

    @property
    def collapsed(self) -> bool:
        """Whether attention was saturated at the latest sample, even if that has raised no alarm yet."""
        return "saturation" in self._grave

    @property
    def sick(self) -> bool:
        """Whether attention has collapsed or trouble has been reported, so this is no state to go back to."""
        return self.collapsed or self._incident is not None

    @property
    def acceptable_loss(self) -> float | None:
        """The highest loss at which the run would be as good as it was at its last safe sample."""
        return rule.acceptable_loss(self._history)

    @property
    def began_new(self) -> bool:
        """Whether the run has been watched from initialisation, and so is no pretrained model's."""
        return rule.is_fresh(self._history)

    def update(self, sample: Sample) -> list[Event]:
        history = self._history
        rule.remember(history, sample)
        signs = rule.read_signs(history)
        broken = [name for name, stats in sample.layers.items() if non_finite_heads(stats)]
        self._seen_since = {sign.cause: self._seen_since.get(sign.cause, history.age) for sign in signs}
        non_finite = bool(broken or sample.non_finite_weights)
        event = self._report_non_finite(broken, sample) if non_finite else self._report(signs, sample)
        self._grave = [sign.cause for sign in signs if sign.grave]
        if self._incident is not None:
            clear = not non_finite and rule.is_clear(history)
            event = self._repeat(self._incident, event, clear, sample) if self._resumed else event
            event = self._follow(self._incident, clear, sample) or event
        self._safe = self._incident is None and not signs and rule.is_steady(history)
        if self._safe:
            history.mark_safe()
        return [] if event is None else [event]

    def condition(self, check: Sample) -> Condition:
        """Whether the weights are worth saving, given a ``check`` of them and of the latest steps."""
        latest = self._history.now
        if (not latest.entropies and latest.loss is None) or check.non_finite_weights != ():
            return Condition.UNHEALTHY
        if self.sick or self._seen_since or self.has_onset(check):
            return Condition.UNHEALTHY
        is_worth_saving = self._safe or rule.has_far_lower_loss(self._history)
        return Condition.HEALTHY if is_worth_saving else Condition.DRIFTING

    def has_onset(self, check: Sample) -> bool:
        """Whether the learning rate has jumped or the loss has risen, too lately for a sample to confirm."""
        history = self._with(check)
        return bool(rule.lr_jump(self._history) or rule.lr_jump(history) or rule.is_loss_rising(history))

    def finish(self, check: Sample) -> list[Event]:
        """Judge a ``check`` after the run's last step. Unless it raises an event, it changes nothing."""
        history, event = self._with(check), None
        standing = self._incident and self._incident.alarm
        if check.non_finite_weights:
            event = self._report_non_finite([], check)
        elif not standing and rule.ends_diverged(history, self._grave):
            kind = "collapse" if self.collapsed else "diverged"
            layers = self._incident.layers if self._incident else []
            self._first_time(kind, check, layers)
            event = messages.ended_diverged(kind, layers, check, history)
        elif self._incident is None and (factor := rule.lr_jump(history) or rule.lr_jump(self._history)):
            self._first_time("lr_jump", check, [])
            event = messages.ended_on_lr_jump(factor, check)
        self._safe &= event is None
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
        if state.get("format") not in (1, _FORMAT):
            raise ValueError(
                f"This detector state has format {state.get('format')!r}, and this version of stabilizer "
                f"reads formats 1 and {_FORMAT}. Resume with the version that wrote it."
            )
        state = _from_format_1(state) if state["format"] == 1 else state
        self._history = History.load(state["history"])
        self._incident = state["incident"] and _Incident(**state["incident"])
        self._seen_since, self._grave, self._safe = state["seen_since"], state["grave"], state["safe"]
        self._resumed = self._incident is not None and self._incident.alarm is not None

    def _with(self, check: Sample) -> History:
        """The history as it would be if ``check`` were the next sample."""
        history = replace(self._history)
        if history.first_step is None or check.step > history.first_step + history.age:
            rule.remember(history, check)
        return history

    def _report_non_finite(self, layers: list[str], sample: Sample) -> Event | None:
        if not self._first_time("non_finite", sample, layers):
            return None
        return messages.non_finite(layers, sample, self._history) if layers else messages.nan_weights(sample)

    def _report(self, signs: list[rule.Sign], sample: Sample) -> Event | None:
        history, standing = self._history, self._incident and self._incident.alarm
        alarms = [sign for sign in signs if rule.is_alarm(sign, history, self._seen_since, self._grave)]
        if alarms:
            # Saturating queries grow alike too, and make the loss rise. That is a collapse.
            sign = signs[0] if signs[0].grave else alarms[0]
            what = kind = rule.KINDS[sign.cause]
            if standing in ESCALATION[ESCALATION.index(kind) : -1]:
                return None
            history.stuck_loss = history.now.loss if sign.cause in rule.STUCK else history.stuck_loss
        else:
            warnings = [sign for sign in signs if rule.is_warning(sign, history, self._seen_since)]
            if standing or not warnings:
                return None
            sign, what, kind = warnings[0], warnings[0].cause, "warning"
        is_new = self._first_time(what, sample, sign.layers)
        return messages.describe(kind, sign, sample, history, alone=sign is signs[0]) if is_new else None

    def _repeat(self, incident: _Incident, event: Event | None, clear: bool, sample: Sample) -> Event | None:
        """Whoever resumed the run may not know of its alarm, and ``on_collapse`` has not acted on it."""
        self._resumed = clear
        if clear or event is not None or incident.alarm is None:
            return event
        return messages.standing(incident.alarm, incident.step, incident.layers, sample, self._history)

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
        self._incident, self._resumed, self._history.stuck_loss = None, False, None
        return messages.recovered(incident.step, incident.layers, sample, self._history)


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """It had the start of a run in three numbers and not by layer, and one word for both of its alarms."""
    history, incident = dict(state["history"]), state["incident"]
    loss, entropy = history.pop("first_loss"), history.pop("highest_entropy")
    del history["lowest_saturation"]
    first = history["before"] if history["before"]["entropies"] else history["usual"]
    if (entropy or 0) > rule.FRESH:
        first = {
            "entropies": dict.fromkeys(first["entropies"], entropy),
            "logits": dict.fromkeys(first["logits"], 1.0),
        }
    history["first"] = first | {"loss": loss}
    if history["before"]["entropies"] or history["before"]["loss"] is not None:
        history["safe_age"] = (
            history["age"] if incident is None else max(incident["step"] - history["first_step"] - 1, 0)
        )
    if incident is not None:
        kind = (
            "uniform"
            if "alike" in state["seen_since"] and "saturation" not in state["seen_since"]
            else "collapse"
        )
        incident = incident | {"said": [kind if what == "alarm" else what for what in incident["said"]]}
    return state | {"history": history, "incident": incident}

"""Samples to events. The rule judges; this groups what it finds into incidents, and says each thing once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..records import ALARMS, Condition, Event, Health, Sample, non_finite_heads
from . import loss, messages, rule, stored, thresholds
from .history import History
from .symptoms import ALARM_KINDS, NO_PROGRESS_CAUSES, Symptom, find_symptoms

ESCALATION = ("diverged", "uniform", "collapse", "non_finite")  # each may follow those before it


@dataclass
class _Incident:
    """Trouble that has been reported, and has not passed yet. Its fields' names are stored."""

    step: int
    layers: list[str] = field(default_factory=list)
    said: list[str] = field(default_factory=list)  # the causes warned of, and the kinds of alarm
    clear_samples: int = 0
    last_seen: int = 0
    loss: float | None = None  # at its first alarm

    @property
    def alarm(self) -> str | None:
        """The kind of its most severe alarm, if it has had one."""
        return max(set(self.said) & set(ESCALATION), key=ESCALATION.index, default=None)


class Detector:
    """Judges a run's samples, which it must be given in order."""

    def __init__(self) -> None:
        self._history = History()
        self._latest = Sample(0, {})
        self._seen_since: dict[str, int] = {}  # cause -> the run's age when its symptom appeared
        self._severe_causes: list[str] = []  # at the latest sample
        self._incident: _Incident | None = None
        self._is_safe, self._has_outlived_alarm = True, False
        self._owes_alarm = False  # one that stood in a loaded state, and has not been said again

    @property
    def health(self) -> Health:
        """What the samples so far say of the run."""
        history, latest = self._history, self._latest
        is_collapsed = "saturation" in self._severe_causes
        baseline = history.baseline.loss
        return Health(
            is_safe=self._is_safe,
            is_learning_fast=not (self._incident or self._seen_since) and loss.is_far_below_baseline(history),
            has_outlived_alarm=self._has_outlived_alarm,
            is_collapsed=is_collapsed,
            is_in_trouble=is_collapsed or self._incident is not None,
            blames_training=self._incident is not None
            and bool(self._severe_causes or self._seen_since.keys() - {"loss", "non_finite_loss"}),
            shows_harm=history.rises > 0 or history.non_finite_losses > 0,
            is_improving=loss.is_improving(history),
            least_rise=loss.least_rise(history),
            has_lr_jumped=rule.lr_jump(history) is not None,
            began_new=history.began_new,
            has_learned_little=loss.has_learned_little(history),
            acceptable_loss=None if baseline is None else baseline + loss.least_rise(history),
            looks_new=rule.looks_new(latest),
            is_near_collapse=rule.is_near_collapse(latest),
            has_lost_selectivity=rule.has_lost_selectivity(latest),
            clearly_lower_loss=(latest.loss or 0) / thresholds.SUSPECT_START_RISE,
        )

    def update(self, sample: Sample) -> list[Event]:
        """Judge the next sample, and return its event, if it has one."""
        history, self._latest = self._history, sample
        rule.add_sample(history, sample)
        symptoms = find_symptoms(history)
        self._seen_since = {one.cause: self._seen_since.get(one.cause, history.age) for one in symptoms}

        nan_layers = [name for name, stats in sample.layers.items() if non_finite_heads(stats)]
        has_nan = bool(nan_layers or sample.non_finite_weights or sample.non_finite_steps)
        event = self._report_nan(nan_layers, sample) if has_nan else self._report_symptoms(symptoms, sample)
        self._severe_causes = [symptom.cause for symptom in symptoms if symptom.is_severe]

        if self._incident is not None:
            is_clear = not has_nan and rule.is_clear(history)
            if self._owes_alarm and not is_clear:
                self._owes_alarm = False
                event = event or self._repeat_alarm(self._incident, sample)
            event = self._track_recovery(self._incident, sample, is_clear=is_clear) or event
        self._is_safe = self._incident is None and not symptoms and rule.is_steady(history)
        incident = self._incident
        self._has_outlived_alarm = incident is not None and rule.has_outlived_alarm(history, incident.loss)
        if self._is_safe or self._has_outlived_alarm:
            history.mark_safe()
        if incident is not None and incident.alarm and incident.loss is None:
            incident.loss = history.now.loss
        return _with_cause(event, sample)

    def condition(self, check: Sample) -> Condition:
        """Return whether the weights are worth saving, given a ``check`` of them and of the latest steps."""
        has_symptom = self._incident is not None or bool(self._seen_since)
        if has_symptom or check.non_finite_weights != () or self.has_onset(check):
            return Condition.UNHEALTHY
        was_measured = bool(self._history.now.entropies) or self._history.now.loss is not None
        is_worth_saving = self._is_safe or loss.is_far_below_baseline(self._history)
        return Condition.HEALTHY if was_measured and is_worth_saving else Condition.UNCERTAIN

    def has_onset(self, check: Sample) -> bool:
        """Return whether the learning rate has jumped or the loss has risen, too lately to be confirmed."""
        return self.has_lr_jumped(check) or loss.is_rising(self._history_with(check))

    def has_lr_jumped(self, check: Sample) -> bool:
        """Return whether the learning rate has jumped, at the latest sample or since."""
        return bool(rule.lr_jump(self._history) or rule.lr_jump(self._history_with(check)))

    def finish(self, check: Sample, *, last_lrs: Sequence[float]) -> list[Event]:
        """Judge a ``check`` after the run's last step. Unless it returns an event, it changes nothing.

        ``last_lrs`` has the learning rates of the last few steps, whose harm no loss can have shown.
        """
        history, event = self._history_with(check), None
        jump = rule.lr_jump(history) or rule.lr_jump(self._history)
        has_alarm = self._incident is not None and self._incident.alarm is not None
        if check.non_finite_weights:
            event = self._report_nan([], check)
        elif not has_alarm and rule.ends_diverged(
            history, has_other_evidence=bool(jump or self._severe_causes or check.cause == "weights")
        ):
            kind = "collapse" if self.health.is_collapsed else "diverged"
            layers = self._incident.layers if self._incident else []
            self._add_to_incident(kind, check, layers)
            self._history = history
            event = messages.ended_diverged(kind, layers, check, history)
        elif self._incident is None and jump and rule.has_lr_step(last_lrs):
            self._add_to_incident("lr_jump", check, [])
            event = messages.ended_on_lr_jump(jump, check)
        self._is_safe &= event is None
        return _with_cause(event, check)

    def state_dict(self) -> dict[str, Any]:
        """Return plain values, a fixed number for each layer."""
        return {
            "format": stored.FORMAT,
            "history": self._history.state_dict(),
            "seen_since": dict(self._seen_since),
            "grave": list(self._severe_causes),
            "incident": None if self._incident is None else asdict(self._incident),
            "safe": self._is_safe,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = stored.migrated(state)
        self._history = History.load(state["history"])
        self._incident = state["incident"] and _Incident(**state["incident"])
        self._seen_since, self._severe_causes = state["seen_since"], state["grave"]
        self._is_safe = state["safe"]
        self._owes_alarm = self._incident is not None and self._incident.alarm is not None

    def _history_with(self, check: Sample) -> History:
        """Return the history as it would be if ``check`` were the next sample."""
        history = replace(self._history)
        if history.first_step is None or check.step > history.first_step + history.age:
            rule.add_sample(history, check)
        return history

    def _report_nan(self, layers: list[str], sample: Sample) -> Event | None:
        """Raise the alarm for NaN in these layers' attention or else in the weights or the gradients."""
        if not self._add_to_incident("non_finite", sample, layers):
            return None
        if layers:
            return messages.nan_attention(layers, sample, self._history)
        return messages.nan_weights(sample) if sample.non_finite_weights else messages.nan_gradients(sample)

    def _report_symptoms(self, symptoms: list[Symptom], sample: Sample) -> Event | None:
        """Return the alarm or else the warning that the symptoms earn, unless the incident has had it."""
        history, since = self._history, self._seen_since
        alarms = [one for one in symptoms if rule.is_alarm(one, history, since, self._severe_causes)]
        baseline_step = (history.first_step or 0) + (history.safe_age or 0)
        if self._incident and baseline_step > self._incident.step and any(a.cause == "loss" for a in alarms):
            self._incident = None  # The run has outlived its alarm, and this is new trouble.
        standing_alarm = self._incident and self._incident.alarm
        if alarms:
            # Saturating queries grow alike too, and make the loss rise. That is a collapse.
            symptom = symptoms[0] if symptoms[0].is_severe else alarms[0]
            topic = kind = ALARM_KINDS[symptom.cause]
            if standing_alarm in ESCALATION[ESCALATION.index(kind) : -1]:
                return None
            if symptom.cause in NO_PROGRESS_CAUSES:
                history.stuck_loss = history.now.loss
        else:
            warnings = [one for one in symptoms if rule.is_warning(one, history, since)]
            if standing_alarm or not warnings:
                return None
            symptom, topic, kind = warnings[0], warnings[0].cause, "warning"
        if not self._add_to_incident(topic, sample, symptom.layers):
            return None
        return messages.describe(kind, symptom, sample, history, alone=symptom is symptoms[0])

    def _repeat_alarm(self, incident: _Incident, sample: Sample) -> Event | None:
        """Say a standing alarm again. Whoever resumed the run may not know of it, and no remedy has acted."""
        if incident.alarm is None:
            return None
        return messages.still_standing(incident.alarm, incident.step, incident.layers, sample, self._history)

    def _add_to_incident(self, topic: str, sample: Sample, layers: Sequence[str]) -> bool:
        """Note a cause or a kind of alarm in the incident, or open one. Returns False if it was known."""
        incident = self._incident = self._incident or _Incident(sample.step)
        if topic in incident.said:
            return False
        incident.said, incident.layers = [*incident.said, topic], list(layers)
        return True

    def _track_recovery(self, incident: _Incident, sample: Sample, *, is_clear: bool) -> Event | None:
        """Count the clear samples in a row, and end the incident once there are enough."""
        if not is_clear:
            incident.clear_samples, incident.last_seen = 0, sample.step
            return None
        incident.clear_samples += 1
        lasted, clear_for = incident.last_seen - incident.step, sample.step - incident.last_seen
        if not rule.has_recovered(incident.clear_samples, clear_steps=clear_for, troubled_steps=lasted):
            return None
        self._incident, self._owes_alarm, self._history.stuck_loss = None, False, None
        return messages.recovered(incident.step, incident.layers, sample, self._history)


def _with_cause(event: Event | None, sample: Sample) -> list[Event]:
    if event is None:
        return []
    return [replace(event, cause=sample.cause) if event.kind in ALARMS else event]

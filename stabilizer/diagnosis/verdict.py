"""What a run's log says: its last state, each incident, when the trouble began, and in which layers."""

import math
from dataclasses import dataclass

from ..records import ALARMS, Event
from .events import find_events
from .incidents import Incident, group_incidents
from .runs import RunLog
from .segments import Series

SHARP = 0.2  # normalised entropy; it only dates a layer's fall, and judges nothing
_FEWEST_SAMPLES = 5
_HEADLINES = {
    "collapse": "Attention collapsed",
    "uniform": "Attention went uniform",
    "non_finite": "The run went NaN or infinite",
    "diverged": "Training diverged",
    "warning": "A warning stands",
}
_NOT_MEASURED = (
    "Add stabilizer.EntropyCallback() to the Trainer's callbacks, or give an AttentionMonitor the writer. If "
    "it was there, look for its warning in the run's output. For saved Hugging Face checkpoints, use "
    "stabilizer inspect."
)


@dataclass(frozen=True)
class Layer:
    """None is not measured."""

    name: str
    flagged: bool  # in the verdict's ``incident``
    at_incident: float | None  # normalised entropy, as are the next two
    lowest: float | None
    last: float | None
    sharp_since: int | None  # the step from which it stayed below SHARP to the end
    max_logit: float | None  # the last, as are the next two
    q_similarity: float | None
    head_entropies: list[float] | None  # nats


@dataclass(frozen=True)
class Verdict:
    """One run, as it was when its log ended."""

    name: str
    folder: str
    status: str  # an event's kind, "healthy", "no alarm" where the log cannot show health, or "not measured"
    alarm: bool  # whether one stands
    inconclusive: bool  # the log may hide one: it is damaged or partial, or ends on NaN
    headline: str
    onset: str  # what came before the incident's alarm
    advice: list[str]
    notes: list[str]
    first_step: int | None  # at which the monitor logged
    last_step: int | None
    last_loss: float | None
    incident: Incident | None  # the one that stands, or else the latest with an alarm, or else the latest
    incidents: list[Incident]  # all, oldest first
    layers: list[Layer]

    @property
    def events(self) -> list[Event]:
        return [event for incident in self.incidents for event in incident.events]


class Findings(list[Verdict]):
    """A list with the verdict of each run. ``logs`` has the curves behind each, for drawing them."""

    def __init__(self, logs: list[RunLog]) -> None:
        super().__init__(map(make_verdict, logs))
        self.logs = logs


def make_verdict(run: RunLog) -> Verdict:
    measured, found = run.measured_steps, find_events(run)
    notes = found.notes + _late_layers(run, measured)
    lost = [event for part in run.abandoned for event in part.events if event.kind in ALARMS]
    notes += [f"The replaced steps held an alarm. {e.kind}: {e.message or f'Step {e.step}.'}" for e in lost]
    incidents = group_incidents(found.events)
    latest = max(reversed(incidents), key=_urgency, default=None)
    damage = [part.note for part in run.unread if part.damaged]
    blind = damage + _blind_end(run, measured) + found.doubts
    weak = _weak_start(run, measured) + found.gaps
    unseen = blind + [part.note for part in run.unread if not part.damaged]
    advice: list[str] = []
    if latest is not None and latest.ended is None:
        status, headline = latest.kind, f"{_HEADLINES[latest.kind]}: flagged at step {latest.step}."
        # After an alarm, a warning tells how the run was stopped or why a remedy gave up.
        last_said = [event for event in latest.events if event.kind == latest.kind][-1]
        advice = [event.message for event in latest.events[latest.events.index(last_said) :]]
    elif not measured:
        status, advice = "not measured", [_NOT_MEASURED]
        headline = "This log holds no normalised attention entropy, so it says nothing about collapse."
    elif latest is not None and latest.outcome is not None:
        status = "no alarm" if unseen else latest.outcome
        headline = f"{latest.outcome.capitalize()} at step {latest.ended}, after “{latest.kind}” at step "
        headline += f"{latest.step}{', but this log cannot vouch for the run' * bool(unseen)}."
    else:
        status = "no alarm" if unseen or weak else "healthy"
        headline = f"No alarm from step {measured[0]} to step {measured[-1]}"
        headline += ", but this log cannot vouch for the run." if unseen or weak else "."
        if lost:
            headline += f" A resume went back to before the “{lost[-1].kind}” of step {lost[-1].step}."
    incident = max(reversed(incidents), key=lambda one: (one.ended is None, one.kind in ALARMS), default=None)
    layers = _layers(run, incident, measured)
    return Verdict(
        name=run.name,
        folder=str(run.folder),
        status=status,
        alarm=status in ALARMS,
        inconclusive=bool(blind),
        headline=headline,
        onset=_onset(incident, layers) if incident is latest else "",
        advice=advice,
        notes=unseen + weak + run.notes + notes,
        first_step=run.steps[0] if run.steps else None,
        last_step=run.steps[-1] if run.steps else None,
        last_loss=run.last_loss,
        incident=incident,
        incidents=incidents,
        layers=layers,
    )


def last(series: Series | None) -> float | None:
    return next(reversed(series.values())) if series else None


def _urgency(incident: Incident) -> tuple[bool, bool, int]:
    stands = incident.ended is None
    return stands, stands and incident.kind in ALARMS, incident.ended or incident.step


def _onset(incident: Incident | None, layers: list[Layer]) -> str:
    if incident is None:
        return ""
    first = incident.events[0]
    signs = [f"It began with “{first.kind}” at step {first.step}."] * (first.step != incident.step)
    fallen = {layer.name: layer.sharp_since for layer in layers if layer.sharp_since is not None}
    if any(event.kind == "collapse" for event in incident.events) and incident.ended is None and fallen:
        name = min(fallen, key=fallen.__getitem__)
        signs.append(f"The first layer to stay below {SHARP} was {name}, from step {fallen[name]}.")
    return " ".join(signs)


def _weak_start(run: RunLog, measured: list[int]) -> list[str]:
    """Why the absence of an alarm so far would prove little."""
    if 0 < len(measured) < _FEWEST_SAMPLES:
        return [f"Attention was sampled only {len(measured)} time{'s' * (len(measured) > 1)}."]
    if measured and measured[0] > run.interval:
        return [
            f"The log begins at step {measured[0]}, and an alarm may have come before that. "
            + (
                "Pass the folder that also holds the earlier part."
                if run.resumed
                else "It does not name a log that it resumes, so any earlier part is a run of its own here."
            )
        ]
    return [f"Nothing was recorded from step {start} to step {end}." for start, end in run.holes]


def _late_layers(run: RunLog, measured: list[int]) -> list[str]:
    """The Trainer's history keeps the layers' values of its latest samples only."""
    first = min((min(series) for series in run.by_layer("normalized_entropy").values()), default=None)
    if first is None or first == measured[0]:
        return []
    return [f"Each layer's values begin at step {first}. Before that, this log has only the whole model's."]


def _blind_end(run: RunLog, measured: list[int]) -> list[str]:
    """Why the run's last state may not be the last that was measured."""
    if not measured:
        return []
    gaps, end = [], max([run.steps[-1], run.unwatched_until, *run.loss])
    if end > measured[-1] + 2 * max(run.interval, 1):
        gaps.append(
            f"Attention was last measured at step {measured[-1]}, and the loss goes on to step {end}."
        )
    if not math.isfinite(run.last_loss or 0):
        gaps.append("The last loss is not finite.")
    return gaps


def _layers(run: RunLog, incident: Incident | None, measured: list[int]) -> list[Layer]:
    entropy, logits, similarity = map(run.by_layer, ("normalized_entropy", "max_logit", "q_similarity"))
    layers = []
    for name in {**entropy, **logits}:
        series = entropy.get(name, {})
        since = None
        for step, value in series.items():
            if math.isfinite(value):
                since = None if value >= SHARP else step if since is None else since
        if since is not None and measured[0] < since == min(series):
            since = None  # it fell at some time before its values begin
        layers.append(
            Layer(
                name,
                flagged=incident is not None and name in incident.layers,
                at_incident=None if incident is None else series.get(incident.step),
                lowest=min(filter(math.isfinite, series.values()), default=None),
                last=last(series),
                sharp_since=since,
                max_logit=last(logits.get(name)),
                q_similarity=last(similarity.get(name)),
                head_entropies=[next(reversed(head.values())) for head in run.by_head(name)] or None,
            )
        )
    return layers

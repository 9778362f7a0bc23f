"""What a run's log says: its last state, each incident, when the trouble began, and in which layers."""

import math
from dataclasses import dataclass, replace

import torch

from ..detect.detector import ESCALATION, Detector
from ..records import ALARMS, ENDINGS, Event, LayerStats, Sample
from ..report.scalars import LOSS, LR, STATISTICS
from ..stats.signals import SIGNALS
from .runs import Run
from .stretches import Series

SHARP = 0.2  # normalised entropy; it only dates a layer's fall, and judges nothing
_FEWEST_SAMPLES = 5
_HEADLINES = {
    "collapse": "Attention collapsed",
    "uniform": "Attention went uniform",
    "non_finite": "The run went NaN or infinite",
    "diverged": "Training diverged",
    "warning": "A warning stands",
}
_UNTOLD = "only the run's own output has this message. After an alarm, it tells of a stop or a remedy."
_NOT_MEASURED = (
    "Add stabilizer.EntropyCallback() to the Trainer's callbacks, or give an AttentionMonitor the writer. If "
    "it was there, look for its warning in the run's output. For saved Hugging Face checkpoints, use "
    "stabilizer inspect."
)


@dataclass(frozen=True)
class Incident:
    """One spell of trouble, from its first event to the one that ended it."""

    kind: str  # its latest alarm, or "warning" if it had none
    step: int  # of that event
    began: int  # the step of its first event
    ended: int | None  # None if it lasts to the end of the log
    outcome: str | None  # "recovered", "rescued" or "repaired"
    layers: tuple[str, ...]  # all that its alarms name, or else its warnings
    events: tuple[Event, ...]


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
    inconclusive: bool  # the log is damaged, stops measuring early or ends on NaN, so it may hide one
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


def judge(run: Run) -> Verdict:
    measured = sorted({step for series in run.by_layer("normalized_entropy").values() for step in series})
    events, notes = _events(run, bool(measured))
    lost = [event for part in run.abandoned for event in part.events if event.kind in ALARMS]
    notes += [f"The replaced steps held an alarm. {e.kind}: {e.message or f'Step {e.step}.'}" for e in lost]
    incidents = _incidents(events)
    latest = max(reversed(incidents), key=_urgency, default=None)
    blind, weak = _blind_end(run, measured), _weak_start(run, measured)
    unseen = blind + [part.note for part in sorted(run.unread, key=lambda part: not part.damaged)]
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
        headline += f"{latest.step}{', but this log does not show how the run went on' * bool(unseen)}."
    else:
        status = "no alarm" if unseen or weak else "healthy"
        headline = f"No alarm from step {measured[0]} to step {measured[-1]}"
        headline += ", but this log cannot vouch for the run." if unseen or weak else "."
        if lost:
            headline += f" A resume went back to before the “{lost[-1].kind}” of step {lost[-1].step}."
    incident = max(reversed(incidents), key=lambda one: (one.ended is None, one.kind in ALARMS), default=None)
    layers = _layers(run, incident)
    return Verdict(
        name=run.name,
        folder=str(run.folder),
        status=status,
        alarm=status in ALARMS,
        inconclusive=bool(blind) or any(part.damaged for part in run.unread),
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


def _events(run: Run, measured: bool) -> tuple[list[Event], list[str]]:
    """With a note where they are not all the monitor's own words."""
    if measured and not run.events and not run.keeps_events:
        note = "This log has no place for the monitor's events, so its layer means were judged afterwards."
        return _replay(run, run.steps[-1]), [note]
    if not (bare := [event.step for event in run.events if not event.message]):
        return run.events, []
    again = {(event.step, event.kind): event.message for event in _replay(run, max(bare))}
    events = [
        replace(e, message=e.message or again.get((e.step, e.kind), f"Step {e.step}: {_UNTOLD}"))
        for e in run.events
    ]
    return events, ["This log has the events without their messages. Those here were made from its scalars."]


def _replay(run: Run, until: int) -> list[Event]:
    """The detector's events, with each layer's logged mean standing for its heads."""
    tables = {statistic: run.by_layer(statistic) for statistic in STATISTICS}
    blocks = {signal: run.below(f"{signal}/") for signal in SIGNALS}
    restarts = {event.step for event in run.events if event.kind in ("rescued", "repaired")}
    detector, events = Detector(), []
    for step in (step for step in run.steps if step <= until):
        fields: dict[str, dict[str, torch.Tensor]] = {}
        for statistic, layers in tables.items():
            for name, series in layers.items():
                if step in series:
                    fields.setdefault(name, {})[statistic] = torch.tensor([series[step]])
        stats = {name: LayerStats(**values) for name, values in fields.items()}
        loss, lr = (run.series.get(tag, {}).get(step) for tag in (LOSS, LR))
        signals = {key: {name: s[step] for name, s in by.items() if step in s} for key, by in blocks.items()}
        events += detector.update(Sample(step, stats, loss, lr, signals=signals))
        detector = Detector() if step in restarts else detector
    return events


def _incidents(events: list[Event]) -> list[Incident]:
    spells: list[list[Event]] = []
    for event in (event for event in events if event.kind in (*_HEADLINES, *ENDINGS)):
        standing = [spell for spell in spells if spell[-1].kind not in ENDINGS]
        own = [spell for spell in standing if _overlap(event, spell[-1])]
        if own := own or [spell for spell in standing if _may_follow(event, spell[-1])]:
            own[-1].append(event)
        elif event.kind not in ENDINGS:  # which comes first if the log begins within an incident
            spells.append([event])
    incidents = []
    for spell in spells:
        ending = spell[-1] if spell[-1].kind in ENDINGS else None
        worst = [e for e in spell if e.kind in ALARMS] or [e for e in spell if e is not ending]
        kind = worst[-1].kind
        step = next(event.step for event in worst if event.kind == kind)
        layers = tuple(dict.fromkeys(layer for event in worst for layer in event.layers))
        ended, outcome = (None, None) if ending is None else (ending.step, ending.kind)
        incidents.append(Incident(kind, step, spell[0].step, ended, outcome, layers, tuple(spell)))
    return incidents


def _overlap(event: Event, other: Event) -> bool:
    return not set(event.layers).isdisjoint(other.layers)


def _may_follow(event: Event, last: Event) -> bool:
    """Whether one monitor could have said both. Several may share a log, each with layers of its own."""
    if not event.layers or not last.layers:
        return True
    if event.kind in ENDINGS or event.step == last.step:
        return False
    return last.kind == "warning" or event.kind in ESCALATION[ESCALATION.index(last.kind) + 1 :]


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


def _weak_start(run: Run, measured: list[int]) -> list[str]:
    """Why the absence of an alarm so far would prove little."""
    if 0 < len(measured) < _FEWEST_SAMPLES:
        return [f"Attention was sampled only {len(measured)} time{'s' * (len(measured) > 1)}."]
    if measured and measured[0] > run.interval:
        return [
            f"The log begins at step {measured[0]}, and an alarm may have come before that. "
            "Pass the folder that also holds the earlier part."
        ]
    return [f"Nothing was recorded from step {start} to step {end}." for start, end in run.holes]


def _blind_end(run: Run, measured: list[int]) -> list[str]:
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


def _layers(run: Run, incident: Incident | None) -> list[Layer]:
    entropy, logits, similarity = map(run.by_layer, ("normalized_entropy", "max_logit", "q_similarity"))
    layers = []
    for name in {**entropy, **logits}:
        series = entropy.get(name, {})
        since = None
        for step, value in series.items():
            if math.isfinite(value):
                since = None if value >= SHARP else step if since is None else since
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

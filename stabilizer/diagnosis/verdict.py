"""What a run's log says: its last state, each incident, when the trouble began, and in which layers."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

from ..detect import UpdateScaleWatch
from ..loggers.scalars import UPDATE_SCALE
from ..records import ALARMS, STREAKS, Event
from .conclusion import conclude
from .events import find_events
from .incidents import Incident, group_incidents
from .loss_curve import find_alarm, find_doubts, find_spikes
from .routers import collapsed_routers, is_about_routers
from .runs import RunLog
from .segments import Series
from .spikes import describe_spikes, with_message

LOW_ENTROPY = 0.2  # normalised entropy; it only dates a layer's fall, and judges nothing
_MIN_SAMPLES = 5  # with fewer, the absence of an alarm proves little
_MIN_LOSSES = 20  # likewise, of a log that has only a loss
_CANNOT_VOUCH = ", but this log cannot vouch for the run."
_TREATMENTS = ("rescued", "repaired")
_HEADLINES = {
    "collapse": "Attention collapsed",
    "uniform": "Attention went uniform",
    "non_finite": "The run went NaN or infinite",
    "diverged": "Training diverged",
    "warning": "A warning stands",
}
_NOT_MEASURED = (
    "If the run had stabilizer's callback, or a monitor with this writer, look for its warning in the run's "
    "output. For saved Hugging Face checkpoints, use stabilizer inspect."
)


@dataclass(frozen=True)
class Layer:
    """One attention layer of a run. A value of None was not measured."""

    name: str
    flagged: bool  # in the verdict's ``incident``
    at_incident: float | None  # normalised entropy, as are the next two
    lowest: float | None
    last: float | None
    sharp_since: int | None  # the step from which it stayed below LOW_ENTROPY to the end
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
    first_step: int | None  # at which the monitor logged, or else the loss was
    last_step: int | None
    last_loss: float | None
    incident: Incident | None  # the one that stands, or else the latest with an alarm, or else the latest
    incidents: list[Incident]  # all, oldest first
    layers: list[Layer]
    spikes: list[Event]  # of the kinds "spike" and "skipped"
    likely_cause: str
    next_step: str

    @property
    def events(self) -> list[Event]:
        """The events of all incidents, oldest incident first, and then the spikes."""
        return [*(event for incident in self.incidents for event in incident.events), *self.spikes]


class Findings(list[Verdict]):
    """A list with the verdict of each run. ``logs`` has the curves behind each, for drawing them."""

    def __init__(self, logs: list[RunLog]) -> None:
        super().__init__(map(make_verdict, logs))
        self.logs = logs


def make_verdict(run: RunLog) -> Verdict:
    """Decide a run's status from its events, and say what its log cannot show."""
    spikes = [with_message(event) for event in run.events if event.kind in STREAKS]
    routers, router_warnings = collapsed_routers(run)
    own = [event for event in run.events if event.kind not in STREAKS and not is_about_routers(event, run)]
    measured, found = run.measured_steps, find_events(replace(run, events=own))
    notes = found.notes + _late_layer_notes(run, measured)
    if not measured and (nan := [step for step, loss in run.loss.items() if not math.isfinite(loss)]):
        notes.append(f"The loss is NaN or infinite at {len(nan):,} of its points, first at step {nan[0]}.")
    abandoned_alarms = [event for part in run.abandoned for event in part.events if event.kind in ALARMS]
    for event in abandoned_alarms:
        message = event.message or f"Step {event.step}."
        notes.append(f"The replaced steps held an alarm. {event.kind}: {message}")
    incidents = group_incidents(found.events)
    if not measured:
        spikes = spikes if run.steps else find_spikes(run.loss, run.grad_norm)
        if not any(one.ended is None and one.kind in ALARMS for one in incidents):
            incidents += group_incidents(find_alarm(run.loss, run.grad_norm, run.learning_rate))
    latest = max(reversed(incidents), key=_urgency, default=None)
    damage = [part.note for part in run.unread if part.damaged]
    doubts = damage + _unmeasured_end(run, measured) + found.doubts
    is_loss_fine = len(run.loss) >= _MIN_LOSSES and not doubts
    gaps = _coverage_gaps(run, measured) + found.gaps
    caveats = doubts + [part.note for part in run.unread if not part.damaged]
    advice: list[str] = []
    if latest is not None and latest.ended is None:
        status, headline = latest.kind, f"{_HEADLINES[latest.kind]}: flagged at step {latest.step}."
        # After an alarm, a warning tells how the run was stopped or why a remedy gave up.
        last_of_kind = [event for event in latest.events if event.kind == latest.kind][-1]
        advice = [event.message for event in latest.events[latest.events.index(last_of_kind) :]]
        treated = [f"{one.outcome} at step {one.ended}" for one in incidents if one.outcome in _TREATMENTS]
        headline += f" Before that, the run was {' and '.join(treated)}." * bool(treated)
        headline += "" if measured else " Attention was not measured."
    elif not measured:
        status, advice = "not measured", [_NOT_MEASURED]
        headline = "Attention was not measured, so this log says nothing about collapse."
        headline += " The loss has not diverged." * is_loss_fine
    elif routers:
        status, headline = (
            "warning",
            f"The load has collapsed in {len(routers)} router{'s' * (len(routers) > 1)}.",
        )
    elif latest is not None and latest.outcome is not None:
        status = "no alarm" if caveats else latest.outcome
        headline = f"{latest.outcome.capitalize()} at step {latest.ended}, after “{latest.kind}” at step "
        headline += f"{latest.step}{_CANNOT_VOUCH if caveats else '.'}"
    else:
        status = "no alarm" if caveats or gaps else "healthy"
        headline = f"No alarm from step {measured[0]} to step {measured[-1]}"
        headline += _CANNOT_VOUCH if caveats or gaps else "."
        if abandoned_alarms:
            alarm = abandoned_alarms[-1]
            headline += f" A resume went back to before the “{alarm.kind}” of step {alarm.step}."
    if spikes:
        headline += f" {describe_spikes(spikes, run)}"
    conclusion = conclude(
        run, status, latest, spikes, routers, is_loss_fine=is_loss_fine, was_limited=bool(_limit_advice(run))
    )
    incident = max(reversed(incidents), key=lambda one: (one.ended is None, one.kind in ALARMS), default=None)
    layers = _summarize_layers(run, incident, measured)
    return Verdict(
        name=run.name,
        folder=str(run.folder),
        status=status,
        alarm=status in ALARMS,
        inconclusive=bool(doubts),
        headline=headline,
        onset=_describe_onset(incident, layers) if incident is latest else "",
        advice=advice + router_warnings + _limit_advice(run),
        notes=caveats + gaps + run.notes + notes,
        first_step=min(run.steps or run.loss, default=None),
        last_step=max(run.steps or run.loss, default=None),
        last_loss=run.last_loss,
        incident=incident,
        incidents=incidents,
        layers=layers,
        spikes=spikes,
        likely_cause=conclusion.likely_cause,
        next_step=conclusion.next_step,
    )


def last_value(series: Series | None) -> float | None:
    """Return the value at a series' last step, or None if it is empty or missing."""
    return next(reversed(series.values())) if series else None


def _limit_advice(run: RunLog) -> list[str]:
    """Repeat the latest "limited" event. It is made from the scalars, since an export may lack its text."""
    watch = UpdateScaleWatch()
    events = [event for point in run.series.get(UPDATE_SCALE, {}).items() for event in watch.update(*point)]
    return [event.message for event in events[-1:]]


def _urgency(incident: Incident) -> tuple[bool, bool, int]:
    """Rank incidents: a standing alarm is highest, then a standing warning, then the latest to end."""
    stands = incident.ended is None
    return stands, stands and incident.kind in ALARMS, incident.ended or incident.step


def _describe_onset(incident: Incident | None, layers: list[Layer]) -> str:
    """Say what came before an incident's alarm, and which layer's entropy fell first."""
    if incident is None:
        return ""
    first = incident.events[0]
    sentences = []
    if first.step != incident.step:
        sentences.append(f"It began with “{first.kind}” at step {first.step}.")
    fallen = {layer.name: layer.sharp_since for layer in layers if layer.sharp_since is not None}
    if any(event.kind == "collapse" for event in incident.events) and incident.ended is None and fallen:
        name = min(fallen, key=fallen.__getitem__)
        sentences.append(f"The first layer to stay below {LOW_ENTROPY} was {name}, from step {fallen[name]}.")
    return " ".join(sentences)


def _coverage_gaps(run: RunLog, measured: list[int]) -> list[str]:
    """List why the absence of an alarm would prove little: few samples, a late start, or a gap."""
    if 0 < len(measured) < _MIN_SAMPLES:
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
    return [f"Nothing was recorded from step {start} to step {end}." for start, end in run.unlogged_ranges]


def _late_layer_notes(run: RunLog, measured: list[int]) -> list[str]:
    """Note if the layers' values begin late, as in the Trainer's history, which keeps only the latest."""
    first = min((min(series) for series in run.by_layer("normalized_entropy").values()), default=None)
    if first is None or first == measured[0]:
        return []
    return [f"Each layer's values begin at step {first}. Before that, this log has only the whole model's."]


def _unmeasured_end(run: RunLog, measured: list[int]) -> list[str]:
    """List why the run's last state may not be the last that was measured."""
    if not measured:
        return find_doubts(run.loss)
    gaps, end = [], max([run.steps[-1], run.unmonitored_until, *run.loss])
    if end > measured[-1] + 2 * max(run.interval, 1):
        gaps.append(
            f"Attention was last measured at step {measured[-1]}, and the loss goes on to step {end}."
        )
    if not math.isfinite(run.last_loss or 0):
        gaps.append("The last loss is not finite.")
    return gaps


def _low_since(entropy: Series) -> int | None:
    """Return the step from which every finite value is below ``LOW_ENTROPY``, if there is one."""
    finite = [(step, value) for step, value in entropy.items() if math.isfinite(value)]
    low_to_the_end = takewhile(lambda point: point[1] < LOW_ENTROPY, reversed(finite))
    return min((step for step, _ in low_to_the_end), default=None)


def _summarize_layers(run: RunLog, incident: Incident | None, measured: list[int]) -> list[Layer]:
    """Return each layer's last and lowest values, and its part in ``incident``."""
    entropy, logits, similarity = map(run.by_layer, ("normalized_entropy", "max_logit", "q_similarity"))
    layers = []
    for name in {**entropy, **logits}:
        series = entropy.get(name, {})
        since = _low_since(series)
        if since is not None and measured[0] < since == min(series):
            since = None  # it fell at some time before its values begin
        layers.append(
            Layer(
                name,
                flagged=incident is not None and name in incident.layers,
                at_incident=None if incident is None else series.get(incident.step),
                lowest=min(filter(math.isfinite, series.values()), default=None),
                last=last_value(series),
                sharp_since=since,
                max_logit=last_value(logits.get(name)),
                q_similarity=last_value(similarity.get(name)),
                head_entropies=[next(reversed(head.values())) for head in run.by_head(name)] or None,
            )
        )
    return layers

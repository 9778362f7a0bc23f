"""What a run's log says: the verdict, when the trouble began, and in which layers."""

import math
from dataclasses import dataclass

import torch

from stabilizer.detect import Detector
from stabilizer.records import ALARMS, ENDINGS, Event, LayerStats, Sample
from stabilizer.report.scalars import LOSS, LR, STATISTICS

from .eventfiles import Series
from .runs import Run

SHARP = 0.2  # normalised entropy; it only dates a layer's fall, and judges nothing
_FEWEST_SAMPLES = 5
_HEADLINES = {
    "collapse": "Attention collapsed",
    "uniform": "Attention went uniform",
    "non_finite": "The run went NaN or infinite",
    "diverged": "Training diverged",
}


@dataclass(frozen=True)
class Layer:
    """None is not measured."""

    name: str
    named: bool  # by the deciding event
    at_event: float | None  # normalised entropy, as are the next two
    lowest: float | None
    last: float | None
    sharp_since: int | None  # the step from which it stayed below SHARP to the end
    max_logit: float | None  # the last, as is the next
    q_similarity: float | None


@dataclass(frozen=True)
class Verdict:
    status: str  # an event's kind, "healthy", "no alarm" where the log cannot show health, or "not measured"
    headline: str
    advice: list[str]
    cause: Event | None  # the alarm, or else the warning, that the verdict is about
    onset: str  # what came before it
    events: list[Event]
    layers: list[Layer]
    notes: list[str]


def judge(run: Run) -> Verdict:
    measured = sorted({step for series in run.by_layer("normalized_entropy").values() for step in series})
    events, notes = run.events, list(run.notes)
    if measured and not events and not run.keeps_events:
        events = _replay(run)
        notes.append(
            "This log has no place for the monitor's events, so its layer means were judged afterwards."
        )
    lost = [event for part in run.abandoned for event in part.events if event.kind in ALARMS]
    notes += [f"The replaced steps held an alarm. {event.kind}: {event.message}" for event in lost]
    gaps = _gaps(run, measured)

    opening, cause, ending = _last_episode(events)
    # After an alarm, a warning tells how the run was stopped or why a remedy gave up.
    advice = [] if cause is None else [cause.message] + [events[-1].message] * (events[-1] is not cause)
    if cause is not None and ending is not None:
        status = ending.kind
        headline = f"{status.capitalize()} at step {ending.step}, after “{cause.kind}” at step {cause.step}."
    elif cause is not None:
        status = cause.kind
        headline = f"{_HEADLINES.get(status, 'A warning, but no alarm')}: flagged at step {cause.step}."
    elif not measured:
        status, headline = (
            "not measured",
            "This log holds no normalised attention entropy, so it says nothing about collapse.",
        )
        advice = [
            "Add stabilizer.EntropyCallback() to the Trainer's callbacks, or give an AttentionMonitor the "
            "writer. If it was there, look for its warning in the run's output. For saved Hugging Face "
            "checkpoints, use stabilizer inspect."
        ]
    else:
        status = "no alarm" if gaps else "healthy"
        headline = f"No alarm from step {measured[0]} to step {measured[-1]}"
        headline += ", but this log does not show the whole run." if gaps else "."
        if lost:
            headline += f" A resume went back to before the “{lost[-1].kind}” of step {lost[-1].step}."
    layers = _layers(run, cause)
    onset = _onset(opening, cause, layers)
    return Verdict(status, headline, advice, cause, onset, events, layers, gaps + notes)


def last(series: Series | None) -> float | None:
    return next(reversed(series.values())) if series else None


def _last_episode(events: list[Event]) -> tuple[Event | None, Event | None, Event | None]:
    """The last trouble: the event that opened it, its first alarm or else that warning, and what ended it."""
    opening = cause = ending = None
    for event in events:
        if event.kind in ENDINGS:
            ending = ending or event
        elif event.kind in (*ALARMS, "warning") and (cause is None or ending is not None):
            opening, cause, ending = event, event, None
        elif event.kind in ALARMS and cause is not None and cause.kind == "warning":
            cause = event
    return opening, cause, ending


def _onset(opening: Event | None, cause: Event | None, layers: list[Layer]) -> str:
    if opening is None or cause is None:
        return ""
    signs = [] if opening is cause else [f"The warning came at step {opening.step}."]
    fallen = {layer.name: layer.sharp_since for layer in layers if layer.sharp_since is not None}
    if cause.kind == "collapse" and fallen:
        first = min(fallen, key=fallen.__getitem__)
        signs.append(f"The first layer to stay below {SHARP} was {first}, from step {fallen[first]}.")
    return " ".join(signs)


def _gaps(run: Run, measured: list[int]) -> list[str]:
    """Why the absence of an alarm would prove little."""
    if not measured:
        return []
    gaps = []
    if len(measured) < _FEWEST_SAMPLES:
        gaps.append(f"Attention was sampled only {len(measured)} time{'s' * (len(measured) > 1)}.")
    elif measured[0] > run.interval:
        gaps.append(
            f"The log begins at step {measured[0]}, and an alarm may have come before that. "
            "Pass the folder that also holds the earlier part."
        )
    end = max([run.steps[-1], *run.loss])
    if end > measured[-1] + 2 * max(run.interval, 1):
        gaps.append(
            f"Attention was last measured at step {measured[-1]}, and the loss goes on to step {end}."
        )
    if not math.isfinite(last(run.loss) or 0):
        gaps.append("The last loss is not finite.")
    return gaps


def _replay(run: Run) -> list[Event]:
    """The detector's events, with each layer's logged mean standing for its heads."""
    tables = {statistic: run.by_layer(statistic) for statistic in STATISTICS}
    detector, events = Detector(), []
    for step in run.steps:
        fields: dict[str, dict[str, torch.Tensor]] = {}
        for statistic, layers in tables.items():
            for name, series in layers.items():
                if step in series:
                    fields.setdefault(name, {})[statistic] = torch.tensor([series[step]])
        stats = {name: LayerStats(**values) for name, values in fields.items()}
        loss, lr = (run.series.get(tag, {}).get(step) for tag in (LOSS, LR))
        events += detector.update(Sample(step, stats, loss, lr))
    return events


def _layers(run: Run, cause: Event | None) -> list[Layer]:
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
                named=cause is not None and name in cause.layers,
                at_event=None if cause is None else series.get(cause.step),
                lowest=min(filter(math.isfinite, series.values()), default=None),
                last=last(series),
                sharp_since=since,
                max_logit=last(logits.get(name)),
                q_similarity=last(similarity.get(name)),
            )
        )
    return layers

"""A run's events: those in its log, and those that its scalars show where the log may have lost some.

An export has only the columns and rows that somebody chose, so a missing event proves nothing there.
"""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from ..detect import ESCALATION
from ..loggers.scalars import LOSS_NOISE, MAX_LOGIT, MEAN_ENTROPY
from ..records import ALARMS, ENDINGS, Event
from ..signals import signal_names
from .incidents import Incident, group_incidents
from .redetection import Redetection, redetect
from .runs import RunLog
from .segments import merge_events, values_by_step

_MESSAGE_NOT_LOGGED = (
    "only the run's own output has this message. After an alarm, it says what on_collapse did."
)
_EXPORT_ALL = "Export all of the run's columns."
_AS_IF_REMEDIED = "The trouble ends as if a rescue or a repair had acted, but this log lacks that event."
_ROUNDING_TOLERANCE = 0.01  # in a table that has been saved with few digits


@dataclass(frozen=True)
class FoundEvents:
    """A run's events, and what the reader should know about how complete they are."""

    events: list[Event]
    notes: list[str] = field(default_factory=list)  # on those that are not the monitor's own words
    gaps: list[str] = field(default_factory=list)  # why the log cannot show that the run is healthy
    doubts: list[str] = field(default_factory=list)  # why it may even hide a collapse


def find_events(run: RunLog) -> FoundEvents:
    """Return the logged events, and where the log may lack some, those that its scalars show too."""
    if run.has_all_events and all(event.message for event in run.events):
        return FoundEvents(run.events)
    redetected, notes = redetect(run), []
    messages = {(event.step, event.kind): event.message for event in redetected.events if event.message}
    logged = [
        replace(
            e, message=e.message or messages.get((e.step, e.kind), f"Step {e.step}: {_MESSAGE_NOT_LOGGED}")
        )
        for e in run.events
    ]
    if logged != run.events:
        notes.append("This log has the events without their messages. Those here were made from its scalars.")
    if run.has_all_events or not run.measured_steps:
        return FoundEvents(logged, notes)

    complete = _has_every_column(run)
    events = _add_missing_events(run, logged, redetected, complete=complete)
    doubts = []
    if _alarm_stands(events):
        with_guesses = redetect(run, guess_remedies=True)
        if complete and _alarm_stands(logged):
            # Where no statistic was left out, a guess does not end an alarm that the monitor raised.
            raised_at = max(event.step for event in logged if event.kind in ALARMS)
            if any(ending.step > raised_at for ending in with_guesses.guessed_endings):
                doubts.append(f"{_AS_IF_REMEDIED} So it cannot tell whether the alarm stands. {_EXPORT_ALL}")
        elif not _alarm_stands(remedied := _add_missing_events(run, logged, with_guesses, complete=complete)):
            return FoundEvents(remedied, notes, doubts=[f"{_AS_IF_REMEDIED} {_EXPORT_ALL}"])
    if events != logged:
        notes.append(
            "This log lacks some or all of the monitor's events, so its scalars were judged afterwards."
        )
    found = FoundEvents(events, notes, doubts=doubts)
    for incident in _unconfirmed_alarms(run, events, redetected):
        reasons = found.doubts if incident.ended is None else found.gaps
        reasons.append(
            f"The scalars suggest “{incident.kind}” at step {incident.step}, but this log has neither that "
            f"event nor {LOSS_NOISE}, so it cannot tell. {_EXPORT_ALL}"
        )
    if _alarm_stands(logged) and not _alarm_stands(events):
        found.doubts.append(f"The scalars show that an alarm has passed, but no event says so. {_EXPORT_ALL}")
    if not _has_every_layer(run, complete=complete):
        found.doubts.append(
            "This log lacks the normalised entropy or the max logit of some or all layers, without which a "
            f"collapse can go unseen. {_EXPORT_ALL}"
        )
    elif not complete:
        found.gaps.append(f"This log has only some of the monitor's columns. {_EXPORT_ALL}")
    return found


def _add_missing_events(
    run: RunLog, logged: list[Event], redetected: Redetection, *, complete: bool
) -> list[Event]:
    """Add to the logged events the redetected ones that they lack.

    ``complete`` says that the log seems to have all of the monitor's statistics.
    """
    # The first release logged neither signals nor events as scalars, and later ones log both.
    logs_event_scalars = complete and any(run.series_with_prefix(f"{signal}/") for signal in signal_names())
    # A remedy changes the monitor's history in a way that the scalars only approximate.
    remedied = _has_remedy(logged)
    may_end_logged = not (complete and remedied)
    # A log that seems whole is overruled by an approximate detection only on what attention alone shows.
    approximate = remedied or LOSS_NOISE not in run.series
    alarms = {"collapse", "non_finite"} if logs_event_scalars and approximate else set(ALARMS)
    logged_endings = {(event.step, event.kind) for event in logged if event.kind in ENDINGS}
    known, added = group_incidents(logged), list(redetected.guessed_endings)
    for incident in group_incidents(redetected.events):
        same = [other for other in known if _overlap_in_time(incident, other)]
        logged_severity = max(
            (ESCALATION.index(other.kind) for other in same if other.kind in ALARMS), default=-1
        )
        wanted = alarms.intersection(ESCALATION[logged_severity + 1 :])
        if not same and not logs_event_scalars:
            wanted.add("warning")
        new = [event for event in incident.events if event.kind in wanted]
        added += new
        ending = incident.events[-1]
        if incident.ended is None or (ending.step, ending.kind) in logged_endings or ending in added:
            continue
        if all(may_end_logged and _is_ended_by(other, incident) for other in same) and (new or same):
            added.append(replace(ending, layers=()) if same else ending)
    return merge_events(logged, added)


def _unconfirmed_alarms(run: RunLog, events: list[Event], redetected: Redetection) -> list[Incident]:
    """Return the redetected alarms that are not in ``events`` only because the loss's noise is unknown.

    Without it, a noisy loss can pass for a diverged one. That is too little for an alarm, but rules out
    calling the run healthy.
    """
    if LOSS_NOISE in run.series or _has_remedy(events):
        return []
    known = group_incidents(events)
    return [
        incident
        for incident in group_incidents(redetected.events)
        if incident.kind in ALARMS and not any(_overlap_in_time(incident, other) for other in known)
    ]


def _has_remedy(events: list[Event]) -> bool:
    return any(event.kind in ("rescued", "repaired") for event in events)


def _overlap_in_time(one: Incident, other: Incident) -> bool:
    ends = [math.inf if incident.ended is None else incident.ended for incident in (one, other)]
    return one.began <= ends[1] and other.began <= ends[0]


def _is_ended_by(logged: Incident, redetected: Incident) -> bool:
    """Tell whether the scalars show the logged incident ending. They cannot show non-finite weights."""
    unseen = {event.kind for event in logged.events} - {event.kind for event in redetected.events}
    said_later = redetected.ended is None or logged.events[-1].step >= redetected.ended
    return logged.ended is None and not said_later and unseen.isdisjoint(ALARMS)


def _alarm_stands(events: list[Event]) -> bool:
    return any(incident.kind in ALARMS and incident.ended is None for incident in group_incidents(events))


def _has_every_layer(run: RunLog, *, complete: bool) -> bool:
    """Tell whether every layer's normalised entropy and max logit are in the log.

    The whole model's values give a missing layer away.
    """
    entropies, logits = run.by_layer("normalized_entropy"), run.by_layer("max_logit")
    if complete:  # Monitors that share a log overwrite each other's mean, so only the maximum tells.
        # A layer whose queries see a single key has no entropy to normalise.
        single = [name for name, series in run.by_layer("entropy").items() if not any(series.values())]
        found = values_by_step(
            {name: series for name, series in logits.items() if name in (*entropies, *single)}
        )
        return not any(
            largest - max(found.get(step, [-math.inf])) > _ROUNDING_TOLERANCE * abs(largest)
            for step, largest in run.series.get(MAX_LOGIT, {}).items()
        )
    if not entropies or entropies.keys() != logits.keys():
        return False
    found = values_by_step(entropies)
    return not any(
        step not in found or abs(fmean(found[step]) - mean) > _ROUNDING_TOLERANCE
        for step, mean in run.series.get(MEAN_ENTROPY, {}).items()
    )


def _has_every_column(run: RunLog) -> bool:
    """Tell whether the log looks unfiltered: it has even the statistics that nobody would chart."""
    layers = [run.by_layer(name).keys() for name in ("normalized_entropy", "entropy", "effective_span")]
    return bool(layers[0]) and layers[0] <= layers[1] & layers[2] and MEAN_ENTROPY in run.series

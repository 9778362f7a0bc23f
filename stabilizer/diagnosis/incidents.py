"""A run's events, grouped into incidents."""

from dataclasses import dataclass

from ..detect.detector import ESCALATION
from ..records import ALARMS, ENDINGS, Event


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


def group_incidents(events: list[Event]) -> list[Incident]:
    """Group events, which are in the order of their steps, into incidents."""
    spells: list[list[Event]] = []
    for event in (event for event in events if event.kind in (*ALARMS, "warning", *ENDINGS)):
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

"""A run's events, grouped into incidents."""

from dataclasses import dataclass

from ..detect import ESCALATION
from ..records import ALARMS, ENDINGS, Event


@dataclass(frozen=True)
class Incident:
    """One period of trouble, from its first event to the one that ended it."""

    kind: str  # its latest alarm, or "warning" if it had none
    step: int  # of that event
    began: int  # the step of its first event
    ended: int | None  # None if it lasts to the end of the log
    outcome: str | None  # "recovered", "rescued" or "repaired"
    layers: tuple[str, ...]  # all that its alarms name, or else its warnings
    events: tuple[Event, ...]


def group_incidents(events: list[Event]) -> list[Incident]:
    """Group events, which are in the order of their steps, into incidents."""
    groups: list[list[Event]] = []
    for event in (event for event in events if event.kind in (*ALARMS, "warning", *ENDINGS)):
        standing = [group for group in groups if group[-1].kind not in ENDINGS]
        own = [group for group in standing if _share_a_layer(event, group[-1])]
        if own := own or [group for group in standing if _may_follow(event, group[-1])]:
            own[-1].append(event)
        elif event.kind not in ENDINGS:  # which comes first if the log begins within an incident
            groups.append([event])
    return [_incident_of(group) for group in groups]


def _incident_of(events: list[Event]) -> Incident:
    """Sum up the events of one incident, of which only the last can be an ending."""
    ending = events[-1] if events[-1].kind in ENDINGS else None
    alarms = [event for event in events if event.kind in ALARMS]
    worst = alarms or [event for event in events if event is not ending]
    kind = worst[-1].kind
    return Incident(
        kind=kind,
        step=next(event.step for event in worst if event.kind == kind),
        began=events[0].step,
        ended=None if ending is None else ending.step,
        outcome=None if ending is None else ending.kind,
        layers=tuple(dict.fromkeys(layer for event in worst for layer in event.layers)),
        events=tuple(events),
    )


def _share_a_layer(event: Event, other: Event) -> bool:
    return not set(event.layers).isdisjoint(other.layers)


def _may_follow(event: Event, last: Event) -> bool:
    """Tell whether one monitor could have raised both. Several may share a log, each with its own layers."""
    if not event.layers or not last.layers:
        return True
    if event.kind in ENDINGS or event.step == last.step:
        return False
    return last.kind == "warning" or event.kind in ESCALATION[ESCALATION.index(last.kind) + 1 :]

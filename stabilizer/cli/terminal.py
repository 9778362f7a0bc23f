"""The report in a few lines of text."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..diagnosis import Incident, Verdict
from ..diagnosis.style import status_tone

_INKS = {"bad": "bold red", "good": "green", "doubt": "yellow"}
_NAMED = 3  # layers of an incident


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    console = Console(soft_wrap=True)
    for verdict in verdicts:
        status = (verdict.status, _INKS[status_tone(verdict.status)])
        console.print(Text.assemble((verdict.name, "bold"), ": ", status, ". ", verdict.headline))
        incidents = [f"Incident {i}: {_story(one)}" for i, one in enumerate(verdict.incidents, 1)]
        for line in filter(None, [verdict.onset, *incidents, *verdict.advice, *verdict.notes]):
            console.print(Text(f"  {line}"))


def _story(incident: Incident) -> str:
    events = ", ".join(f"{event.kind} at step {event.step}" for event in incident.events)
    more = len(incident.layers) - _NAMED
    layers = ", ".join(incident.layers[:_NAMED]) + f" and {more} more" * (more > 0)
    return f"{events}{'; not over' * (incident.ended is None)}.{f' In {layers}.' * bool(layers)}"

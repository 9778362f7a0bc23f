"""The report in a few lines of text."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..diagnosis import Incident, Verdict
from ..diagnosis.style import status_tone

_STYLE_OF_TONE = {"bad": "bold red", "good": "green", "doubt": "yellow"}
_MAX_NAMED_LAYERS = 3  # for each incident; the page lists them all


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    """Print each run's status, incidents, advice and notes."""
    console = Console(soft_wrap=True)
    for verdict in verdicts:
        status = (verdict.status, _STYLE_OF_TONE[status_tone(verdict.status)])
        console.print(Text.assemble((verdict.name, "bold"), ": ", status, ". ", verdict.headline))
        incidents = [f"Incident {i}: {_describe_incident(one)}" for i, one in enumerate(verdict.incidents, 1)]
        for line in filter(None, [verdict.onset, *incidents, *verdict.advice, *verdict.notes]):
            console.print(Text(f"  {line}"))


def _describe_incident(incident: Incident) -> str:
    text = ", ".join(f"{event.kind} at step {event.step}" for event in incident.events)
    text += "; not over." if incident.ended is None else "."
    if not incident.layers:
        return text
    layers = ", ".join(incident.layers[:_MAX_NAMED_LAYERS])
    more = len(incident.layers) - _MAX_NAMED_LAYERS
    return f"{text} In {layers} and {more} more." if more > 0 else f"{text} In {layers}."

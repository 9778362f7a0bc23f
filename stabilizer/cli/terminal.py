"""The report in a few lines of text."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..diagnosis import Incident, Verdict
from ..diagnosis.style import status_tone

_STYLE_OF_TONE = {"bad": "bold red", "good": "green", "doubt": "yellow"}
_MAX_NAMED_LAYERS = 3  # for each incident; the page lists them all
_MAX_SPIKES = 5


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    """Print each run's status, incidents, spikes, advice, notes and conclusion."""
    console = Console(soft_wrap=True)
    for verdict in verdicts:
        status = (verdict.status, _STYLE_OF_TONE[status_tone(verdict.status)])
        console.print(Text.assemble((verdict.name, "bold"), ": ", status, ". ", verdict.headline))
        incidents = [f"Incident {i}: {_describe_incident(one)}" for i, one in enumerate(verdict.incidents, 1)]
        spikes = [f"{event.kind}: {event.message}" for event in verdict.spikes[:_MAX_SPIKES]]
        if more := len(verdict.spikes) - len(spikes):
            spikes.append(f"The page and --json have {more} more of these.")
        ending = f"Likely cause: {verdict.likely_cause}", f"Next step: {verdict.next_step}"
        for line in filter(
            None, [verdict.onset, *incidents, *spikes, *verdict.advice, *verdict.notes, *ending]
        ):
            console.print(Text(f"  {line}"))


def _describe_incident(incident: Incident) -> str:
    text = ", ".join(f"{event.kind} at step {event.step}" for event in incident.events)
    text += "; not over." if incident.ended is None else "."
    if not incident.layers:
        return text
    layers = ", ".join(incident.layers[:_MAX_NAMED_LAYERS])
    more = len(incident.layers) - _MAX_NAMED_LAYERS
    return f"{text} In {layers} and {more} more." if more > 0 else f"{text} In {layers}."

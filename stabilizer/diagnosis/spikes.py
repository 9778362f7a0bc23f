"""Words for the spikes and the skipped steps in a log."""

from dataclasses import replace

from ..loggers.scalars import SKIPPED_STEPS
from ..records import Event
from .runs import RunLog


def with_message(event: Event) -> Event:
    """Word a streak that a table has only as a scalar."""
    what = "steps were skipped from here on" if event.kind == "skipped" else "the loss was far out of line"
    cause = "" if event.cause is None else f" A replay gave the cause “{event.cause}”."
    return replace(event, message=event.message or f"Step {event.step}: {what}.{cause}")


def describe_spikes(spikes: list[Event], run: RunLog) -> str:
    count, streaks = (sum(event.kind == kind for event in spikes) for kind in ("spike", "skipped"))
    skipped = max(int(max(run.series.get(SKIPPED_STEPS, {}).values(), default=0)), streaks)
    sentences = [f"The loss had {count} spike{'s' * (count > 1)}."] * bool(count)
    return " ".join(
        sentences + [f"At least {skipped} step{'s were' if skipped > 1 else ' was'} skipped."] * bool(skipped)
    )

"""Reading a log in JSON: the Trainer's ``trainer_state.json``, or the rows of a history from wandb."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..segments import LogSegment, UnreadPart, event_from_json, merge_events
from .rows import RowCollector

_EXPECTED_FORMAT = (
    "Pass a trainer_state.json as the Trainer wrote it, or a list of rows that each have a step."
)


def read_json(path: Path, advance: Callable[[int], object]) -> list[LogSegment]:
    """Read a JSON or JSON Lines log. An invalid one gives an empty segment that says what is wrong."""
    data = path.read_bytes()
    advance(len(data))
    try:
        if path.suffix.lower() == ".jsonl":
            return _read_rows(path, [json.loads(line) for line in data.splitlines() if line.strip()])
        log = json.loads(data)
        return _read_trainer_state(path, log) if isinstance(log, dict) else _read_rows(path, log)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        problem = f"it is not valid JSON ({error})"
    except KeyError as error:
        problem = f"it has no entry {error}"
    except (AttributeError, TypeError):
        problem = "its entries are not those of a training log"
    unread = UnreadPart(f"{path.name} was not read: {problem}. {_EXPECTED_FORMAT}", damaged=True)
    return [LogSegment(path, math.inf, unread=[unread])]


def _read_rows(path: Path, entries: list[dict[str, Any]]) -> list[LogSegment]:
    rows = RowCollector(path, dict.fromkeys(tag for entry in entries for tag in entry.keys()))  # noqa: SIM118
    for number, entry in enumerate(entries, 1):
        rows.add(f"entry {number}", entry)
    return rows.finish()


def _read_trainer_state(path: Path, state: dict[str, Any]) -> list[LogSegment]:
    """Read the scalars from the Trainer's history, and the events from each callback's saved state."""
    segments = _read_rows(path, state["log_history"])
    callbacks = state.get("stateful_callbacks") or {}
    monitors = [saved for key, saved in callbacks.items() if key.partition("-")[0] == "stabilizer"]
    for event in (event_from_json(data) for saved in monitors for data in saved["events"]):
        begun = [segment for segment in segments if segment.steps and segment.steps[0] <= event.step]
        segment = begun[-1] if begun else segments[0]
        segment.events = merge_events(segment.events, [event])
    for segment in segments:
        segment.has_all_events = bool(monitors)
    return segments

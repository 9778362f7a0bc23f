"""A run's events, and their way with its samples to the loggers, the console and ``on_event``."""

from typing import Any

from ..distributed import is_first_rank
from ..loggers.console import Warnings, log_message
from ..loggers.writers import Writers
from ..records import Event, Sample
from .options import Options

_MAX_EVENTS = 1000


class Reporter:
    def __init__(self, writer: Any, options: Options, warnings: Warnings) -> None:
        self.events: list[Event] = []
        self._writers = Writers(writer, warnings, per_head=options.log_heads)
        self._on_event, self._warnings = options.on_event, warnings

    def report(self, step: int, events: list[Event], sample: Sample | None = None) -> None:
        self.events.extend(events)
        del self.events[:-_MAX_EVENTS]
        with self._warnings.guard("log its scalars"):
            self._writers.write(step, events, sample)
        for event in events if is_first_rank() else ():
            log_message(f"{event.kind}: {event.message}")
            if self._on_event is not None:
                with self._warnings.guard("call on_event"):
                    self._on_event(event)

    def flush(self) -> None:
        self._writers.flush()

"""The values in one log file, of any format, to the stretches of training that they record.

A logger may put a prefix before every tag, as in "x-stabilizer/loss" or "train/stabilizer/loss". The tags of
the whole model give it away, and the values under each prefix are a run of their own.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from ..records import ALARMS, ENDINGS, Event
from ..report.scalars import (
    EVENT_LAYERS,
    EVENT_MARK,
    HEADS,
    LOSS,
    LR,
    MAX_LOGIT,
    MEAN_ENTROPY,
    STATISTICS,
    label,
)
from ..stats.signals import SIGNALS

Series = dict[int, float]
"""Step -> value, in the order of the steps."""

OWN_LOSSES = ("train/loss", "train_loss", "train_loss_step", "loss", "Loss/train")  # what users call theirs
_WHOLE_MODEL = (MEAN_ENTROPY, MAX_LOGIT, LOSS, LR)
_BY_LAYER = (*(f"attention_{statistic}/" for statistic in STATISTICS), HEADS)
_BY_BLOCK = tuple(f"{signal}/" for signal in SIGNALS)
_KINDS = (*ALARMS, "warning", *ENDINGS)  # in the order in which they follow each other within a step
_MARKS = {EVENT_MARK.format(kind): kind for kind in _KINDS}
_FLAGGED = tuple(EVENT_LAYERS.format(kind) for kind in _KINDS)
_SAMPLED = (*_BY_LAYER, *_BY_BLOCK)


@dataclass(frozen=True)
class Unread:
    """The part of a file that could not be read."""

    note: str
    damaged: bool  # and not just a last record that is unfinished, as in a run that is still going


@dataclass(eq=False)
class Stretch:
    """What was logged while the steps went forward."""

    path: Path
    started: float  # seconds since the epoch; infinite where the format has no clock
    prefix: str = ""
    ended: float = 0.0
    series: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    events: list[Event] = field(default_factory=list)  # with an empty message if only marked as scalars
    steps: list[int] = field(default_factory=list)  # those at which the monitor logged
    keeps_events: bool = False  # so no event means that none was raised
    has_text: bool = False  # the monitor had TensorBoard's writer itself
    unread: Unread | None = None


class Collector:
    """Takes a file's values in the order in which they were written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stretches: list[Stretch] = []
        self._open: dict[str, Stretch] = {}  # by prefix
        self._latest = Stretch(path, 0.0)  # text has no prefix, and follows its run's scalars
        self._has_text = False

    def wants(self, tag: str) -> bool:
        return self._split(tag) is not None

    def add_scalar(self, tag: str, step: int, value: float, *, time: float) -> None:
        if (parts := self._split(tag)) is None:
            return
        prefix, tag = parts
        stretch = self._open.get(prefix)
        sampled = tag in _WHOLE_MODEL or tag.startswith(_SAMPLED)
        monitors = sampled or tag not in OWN_LOSSES
        if stretch is None or (monitors and stretch.steps and step < stretch.steps[-1]):
            stretch = self._open[prefix] = Stretch(self._path, time, prefix)
            self._stretches.append(stretch)
        if sampled and (not stretch.steps or step > stretch.steps[-1]):
            stretch.steps.append(step)
        self._latest = stretch if monitors else self._latest
        stretch.series[tag][step], stretch.ended = value, time

    def add_layout(self) -> None:
        self._has_text = True

    def add_prose(self, step: int, text: str) -> None:
        """All that the first release logged. Its layers are those that the message names, maybe not all."""
        kind, _, message = " ".join(text.split()).partition(": ")
        tags = (tag for tag in self._latest.series if tag.startswith(_BY_LAYER[:-1]))
        logged = dict.fromkeys(tag.partition("/")[2] for tag in tags)
        # Whole names only, so that blocks.1 is not found in blocks.12 or blocks.1.attn.
        named = [
            name for name in logged if re.search(rf"(?<![\w./]){re.escape(name)}(?![\w/]|\.\w)", message)
        ]
        self._latest.events.append(Event(step, kind, tuple(named), message))

    def add_data(self, text: str) -> None:
        """It follows the prose of the same event, and replaces it."""
        data = json.loads(text)
        event = Event(data["step"], data["kind"], tuple(map(label, data["layers"])), data["message"])
        self._latest.events[-1:] = [event]

    def finish(self, unread: Unread | None, *, time: float) -> list[Stretch]:
        """At least one stretch."""
        stretches = self._stretches or [Stretch(self._path, time)]
        for stretch in stretches:
            stretch.events = sorted([*stretch.events, *_only_marked(stretch)], key=_order)
            stretch.has_text = self._has_text
            # The first release logged neither signals nor marks, and later ones log both.
            marks = any(tag in _MARKS or tag.startswith(_BY_BLOCK) for tag in stretch.series)
            stretch.keeps_events = self._has_text or marks
        last = [stretch for stretch in self._open.values() if stretch.steps] or stretches[-1:]
        return [replace(stretch, unread=unread) if stretch in last else stretch for stretch in stretches]

    def _split(self, tag: str) -> tuple[str, str] | None:
        """(prefix, tag without it), for the tags that a report reads."""
        if (parts := _own_name(tag)) is not None:
            return parts
        for prefix in sorted({"", *self._open}, key=len, reverse=True):
            name = tag.removeprefix(prefix)
            if tag.startswith(prefix) and (name in OWN_LOSSES or name.startswith((*_SAMPLED, *_FLAGGED))):
                return prefix, name
        return None


def by_number(name: str) -> str:
    """A key that sorts blocks.10 after blocks.9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def names_the_run(tag: str) -> bool:
    """Whether it gives a prefix away. A reader that chooses the order of a step's values puts these first."""
    return _own_name(tag) is not None


@lru_cache(maxsize=65536)
def _own_name(tag: str) -> tuple[str, str] | None:
    names = (name for name in (*_WHOLE_MODEL, *_MARKS) if tag.endswith(name))
    return next(((tag.removesuffix(name), name) for name in names), None)


def _only_marked(stretch: Stretch) -> list[Event]:
    """The events that the log has as scalars, and not as text."""
    told = {(event.step, event.kind) for event in stretch.events}
    events = []
    for tag, kind in _MARKS.items():
        start = EVENT_LAYERS.format(kind)
        layers = {name.removeprefix(start): s for name, s in stretch.series.items() if name.startswith(start)}
        for step, value in stretch.series.get(tag, {}).items():
            if value == 1 and (step, kind) not in told:  # a table may have filled its gaps with 0 or NaN
                events.append(Event(step, kind, tuple(n for n, s in layers.items() if s.get(step) == 1), ""))
    return events


def _order(event: Event) -> tuple[int, bool]:
    """A remedy's answer comes after the alarm of its step."""
    return event.step, event.kind not in ALARMS

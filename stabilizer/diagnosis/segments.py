"""The values in one log file, of any format, to the segments of training that they record.

A logger may put a prefix before every tag, as in "x-stabilizer/loss" or "train/stabilizer/loss". The tags of
the whole model give it away, and the values under each prefix are a run of their own.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..loggers.scalars import (
    EVENT_LAYERS,
    EVENT_MARK,
    GRAD_NORM,
    HEADS,
    LOG_ID,
    LOG_Z,
    LOSS,
    LOSS_NOISE,
    LR,
    MAX_LOGIT,
    MEAN_ENTROPY,
    RESUMED_LOG_ID,
    SKIPPED_STEPS,
    STATISTICS,
    STREAK_START,
    UPDATE_SCALE,
    logged_name,
)
from ..records import ALARMS, CAUSES, ENDINGS, STREAKS, Event
from ..signals import WeightSignals, signal_names

Series = dict[int, float]
"""Step -> value, in the order of the steps."""

USER_LOSS_TAGS = (
    "train/loss",
    "train_loss",
    "train_loss_step",
    "train/loss_step",
    "loss",
    "Loss/train",
    "loss/train",
    "train_loss_epoch",
    "training_loss",
    "lm loss",
)
USER_NORM_TAGS = (
    "train/grad_norm",
    "grad_norm",
    "train_grad_norm",
    "gradient_norm",
    "grad-norm",
    "grad_2.0_norm_total",
)
USER_LR_TAGS = ("train/learning_rate", "learning_rate", "learning-rate", "train/lr", "lr")
USER_TAGS = (*USER_LOSS_TAGS, *USER_NORM_TAGS, *USER_LR_TAGS)
LAYER_ENTROPY = "attention_normalized_entropy/"
_ID_TAGS = (LOG_ID, RESUMED_LOG_ID)
_WHOLE_MODEL_TAGS = (
    MEAN_ENTROPY,
    MAX_LOGIT,
    LOSS,
    LOSS_NOISE,
    LR,
    UPDATE_SCALE,
    GRAD_NORM,
    LOG_Z,
    SKIPPED_STEPS,
)
_LAYER_PREFIXES = (*(f"attention_{statistic}/" for statistic in STATISTICS), HEADS)
_BLOCK_PREFIXES = tuple(f"{signal}/" for signal in WeightSignals.names)
# Users log under such names as "grad_norm/" too, so these do not show that a monitor has taken a sample.
_SHARED_PREFIXES = tuple(f"{name}/" for name in signal_names() if name not in WeightSignals.names)
_STREAK_OF_TAG = {
    STREAK_START.format(kind, cause or "unknown"): (kind, cause)
    for kind in STREAKS
    for cause in (*CAUSES, None)
}
_KINDS = ("limited", *ALARMS, "warning", *ENDINGS)  # as they follow each other within a step
_KIND_OF_EVENT_TAG = {EVENT_MARK.format(kind): kind for kind in _KINDS}
_EVENT_LAYER_PREFIXES = tuple(EVENT_LAYERS.format(kind) for kind in _KINDS)
_SAMPLED_PREFIXES = (*_LAYER_PREFIXES, *_BLOCK_PREFIXES)


@dataclass(frozen=True)
class UnreadPart:
    """The part of a file that could not be read."""

    note: str
    damaged: bool  # and not just a last record that is unfinished, as in a run that is still going


@dataclass(eq=False)
class LogSegment:
    """What was logged from one start or resume of training, while the steps went forward."""

    path: Path
    started: float  # seconds since the epoch; infinite where the format has no clock
    prefix: str = ""
    run_name: str = ""  # where the file gives one, as a chart of several runs does
    ended: float = 0.0
    series: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    events: list[Event] = field(default_factory=list)  # with an empty message if only marked as scalars
    steps: list[int] = field(default_factory=list)  # those at which the monitor logged
    log_ids: set[float] = field(default_factory=set)  # several where monitors share a log
    resumed_log_ids: set[float] = field(default_factory=set)
    has_all_events: bool = False  # the monitor wrote them itself, so nobody can have left one out
    unread: list[UnreadPart] = field(default_factory=list)


class SegmentCollector:
    """Splits one file's values into segments. Add them in the order in which they were written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._segments: list[LogSegment] = []
        self._open: dict[str, LogSegment] = {}  # by prefix
        self._prefixes = {""}
        self._ids: set[tuple[str, str, float]] = set()  # (prefix, tag, id) that have been seen
        self._latest = LogSegment(path, 0.0)  # text has no prefix, and follows its run's scalars
        self._has_layout = False

    def learn_prefixes(self, tags: Iterable[str]) -> None:
        """Learn the prefixes from a table's columns, among which the whole model's may be missing."""
        tags = list(tags)
        prefixes = {parts[0] for tag in tags if (parts := _split_whole_model_tag(tag))}
        self._prefixes |= prefixes or {
            tag.partition(LAYER_ENTROPY)[0] for tag in tags if LAYER_ENTROPY in tag
        }

    def reads_tag(self, tag: str) -> bool:
        """Tell whether a tag is one that a report reads."""
        return self.split_prefix(tag) is not None

    def split_prefix(self, tag: str) -> tuple[str, str] | None:
        """Return (prefix, tag without it), or None for a tag that a report does not read."""
        if (parts := _split_whole_model_tag(tag)) is not None:
            return parts
        for prefix in sorted(self._prefixes, key=len, reverse=True):
            name = tag.removeprefix(prefix)
            if tag.startswith(prefix) and (
                may_be_users(name) or name.startswith((*_SAMPLED_PREFIXES, *_EVENT_LAYER_PREFIXES))
            ):
                return prefix, name
        return None

    def add_scalar(self, tag: str, step: int, value: float, *, time: float) -> None:
        """Add one value, logged at ``time`` in seconds since the epoch. Unknown tags are ignored."""
        if (parts := self.split_prefix(tag)) is None:
            return
        prefix, tag = parts
        if tag in _ID_TAGS:
            if not value > 0 or (prefix, tag, value) in self._ids:  # a table may have filled its gaps with 0
                return
            self._ids.add((prefix, tag, value))
        segment = self._open.get(prefix)
        if segment is None or _starts_new_segment(segment, tag, step):
            segment = self._open[prefix] = LogSegment(self._path, time, prefix)
            self._segments.append(segment)
            self._prefixes.add(prefix)
        if is_sampled(tag) and (not segment.steps or step > segment.steps[-1]):
            segment.steps.append(step)
        if not may_be_users(tag):
            self._latest = segment
        if tag in _ID_TAGS:
            (segment.log_ids if tag == LOG_ID else segment.resumed_log_ids).add(value)
        else:
            segment.series[tag][step] = value
        segment.ended = time

    def add_layout(self) -> None:
        """Note the monitor's TensorBoard layout, which shows that it wrote every event to this file."""
        self._has_layout = True

    def add_event_text(self, step: int, text: str) -> None:
        """Add an event from its text, which is all that the oldest logs have.

        Its layers are those that the message names, which may not be all.
        """
        kind, _, message = " ".join(text.split()).partition(": ")
        tags = (tag for tag in self._latest.series if tag.startswith(_LAYER_PREFIXES[:-1]))
        logged = dict.fromkeys(tag.partition("/")[2] for tag in tags)
        # Whole names only, so that blocks.1 is not found in blocks.12 or blocks.1.attn.
        named = [
            name for name in logged if re.search(rf"(?<![\w./]){re.escape(name)}(?![\w/]|\.\w)", message)
        ]
        self._latest.events.append(Event(step, kind, tuple(named), message))

    def add_event_json(self, text: str) -> None:
        """Replace the latest event, which was read from its text, by the JSON that follows it."""
        self._latest.events[-1:] = [event_from_json(json.loads(text))]

    def finish(self, unread: UnreadPart | None, *, time: float) -> list[LogSegment]:
        """Return the file's segments, of which there is at least one."""
        segments = self._segments or [LogSegment(self._path, time)]
        for segment in segments:
            segment.events = merge_events(segment.events, _events_from_scalars(segment))
            segment.has_all_events = self._has_layout
        last = [segment for segment in self._open.values() if segment.steps] or segments[-1:]
        return [replace(one, unread=[unread]) if unread and one in last else one for one in segments]


def natural_sort_key(name: str) -> str:
    """Return a key that sorts blocks.10 after blocks.9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def values_by_step(layers: dict[str, Series]) -> dict[int, list[float]]:
    """Return the values that the layers have at each step."""
    values: dict[int, list[float]] = {}
    for series in layers.values():
        for step, value in series.items():
            values.setdefault(step, []).append(value)
    return values


def is_sampled(tag: str) -> bool:
    """Tell whether a tag, without its prefix, is one that the monitor logs at every sample."""
    return tag in _WHOLE_MODEL_TAGS or tag.startswith(_SAMPLED_PREFIXES)


def may_be_users(tag: str) -> bool:
    """Tell whether a tag, without its prefix, is one that a run may log without any monitor."""
    return tag in USER_TAGS or tag.startswith(_SHARED_PREFIXES)


def is_never_nan(tag: str) -> bool:
    """Tell whether a NaN under this tag, without its prefix, can only stand for an empty cell."""
    return tag in (*_ID_TAGS, *_KIND_OF_EVENT_TAG, *_STREAK_OF_TAG, LR, UPDATE_SCALE, SKIPPED_STEPS)


def event_from_json(data: dict[str, Any]) -> Event:
    """Make an event from the JSON that the monitor writes, with its layers named as in the tags."""
    return Event(
        data["step"],
        data["kind"],
        tuple(map(logged_name, data["layers"])),
        data["message"],
        data.get("cause"),
    )


def merge_events(events: list[Event], others: list[Event]) -> list[Event]:
    """Merge two records of one run's events: in order, each once, with its message if either has it."""

    def has(some: list[Event], event: Event) -> bool:
        return any((one.step, one.kind) == (event.step, event.kind) for one in some)

    with_message = [event for event in others if event.message]
    kept = [event for event in events if event.message or not has(with_message, event)]
    # Two monitors may each have an event of one kind at one step, which their messages tell apart.
    added = [event for event in others if (event not in kept if event.message else not has(kept, event))]
    # A remedy's answer comes after the alarm of its step.
    return sorted(kept + added, key=lambda event: (event.step, event.kind not in ALARMS))


def _starts_new_segment(segment: LogSegment, tag: str, step: int) -> bool:
    """Tell whether the steps go back, or a new monitor begins later than those of the segment."""
    if not segment.steps or may_be_users(tag):
        return False
    return step < segment.steps[-1] or (tag == LOG_ID and step > segment.steps[0])


@lru_cache(maxsize=65536)
def _split_whole_model_tag(tag: str) -> tuple[str, str] | None:
    """Return (prefix, tag without it) for a tag that ends in one of the ``stabilizer/`` names."""
    names = (
        name
        for name in (*_ID_TAGS, *_WHOLE_MODEL_TAGS, *_KIND_OF_EVENT_TAG, *_STREAK_OF_TAG)
        if tag.endswith(name)
    )
    return next(((tag.removesuffix(name), name) for name in names), None)


def _events_from_scalars(segment: LogSegment) -> list[Event]:
    """Return the events that the log has as scalars, which hold no message."""
    events = []
    for tag, kind in _KIND_OF_EVENT_TAG.items():
        start = EVENT_LAYERS.format(kind)
        layers = {name.removeprefix(start): s for name, s in segment.series.items() if name.startswith(start)}
        marks = [segment.series.get(tag, {}), *layers.values()]  # an export may have either without the other
        for step in {step for series in marks for step, value in series.items() if value == 1}:
            events.append(Event(step, kind, tuple(n for n, s in layers.items() if s.get(step) == 1), ""))
    for tag, (kind, cause) in _STREAK_OF_TAG.items():
        # A table may have filled its gaps with 0, and no streak begins at a run's first step.
        events += [
            Event(int(x), kind, (), "", cause)
            for x in segment.series.get(tag, {}).values()
            if 0 < x < math.inf
        ]
    return events

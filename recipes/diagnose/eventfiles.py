"""One TensorBoard event file to the stretches of training that it records."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto import event_pb2

from stabilizer.records import Event
from stabilizer.report.scalars import EVENT_DATA, EVENTS, LOSS, LR, MAX_LOGIT, MEAN_ENTROPY, STATISTICS, label

from ..errors import InputError

Series = dict[int, float]
"""Step -> value, in the order of the steps."""

OWN_LOSSES = ("train/loss", "train_loss", "train_loss_step", "loss", "Loss/train")  # what users call theirs
_WHOLE_MODEL = (LOSS, LR, MEAN_ENTROPY, MAX_LOGIT)
_BY_LAYER = tuple(f"attention_{statistic}/" for statistic in STATISTICS)
_LAYOUT = "custom_scalars__config__"
_FRAMING = 16  # bytes around each record


@dataclass(eq=False)
class Stretch:
    """What was logged while the steps went forward."""

    path: Path
    started: float  # seconds since the epoch
    series: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    events: list[Event] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # those at which the monitor logged
    keeps_events: bool = False  # the monitor had the writer itself, so no event means that none was raised
    unread: int = 0  # bytes at the end of the file that are cut short or damaged


def read_stretches(path: Path, advance: Callable[[int], None]) -> list[Stretch]:
    """At least one stretch. ``advance`` is told how many bytes have been read, for a progress bar."""
    try:
        with path.open("rb"):  # TensorBoard's reader would report any such error as something else
            unread = path.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    stretches: list[Stretch] = []
    # Not the accumulator: it thins the points, and on a restart it discards or mixes them without a word.
    for record in RawEventFileLoader(str(path)).Load():
        try:
            entry = event_pb2.Event.FromString(record)
        except DecodeError:
            break
        unread -= len(record) + _FRAMING
        advance(len(record) + _FRAMING)
        if not stretches:
            stretches.append(Stretch(path, entry.wall_time))
        stretch, step = stretches[-1], entry.step
        for value in entry.summary.value:
            tag = value.tag
            if tag in _WHOLE_MODEL or tag.startswith(_BY_LAYER):
                if stretch.steps and step < stretch.steps[-1]:
                    stretch = Stretch(path, entry.wall_time, keeps_events=stretch.keeps_events)
                    stretches.append(stretch)
                if not stretch.steps or step > stretch.steps[-1]:
                    stretch.steps.append(step)
            elif tag not in OWN_LOSSES:
                stretch.keeps_events |= tag == _LAYOUT
                if tag == f"{EVENTS}/text_summary":
                    stretch.events += [_from_prose(step, text, stretch) for text in value.tensor.string_val]
                elif tag == f"{EVENT_DATA}/text_summary":  # follows the prose of the same event
                    stretch.events[-1:] = [_from_data(text) for text in value.tensor.string_val]
                continue
            if value.HasField("simple_value"):
                stretch.series[tag][step] = value.simple_value
    stretches = stretches or [Stretch(path, path.stat().st_mtime)]
    stretches[-1].unread = max(unread, 0)  # a run that is still going may have added to the file
    return stretches


def _from_data(text: bytes) -> Event:
    data = json.loads(text)
    return Event(data["step"], data["kind"], tuple(map(label, data["layers"])), data["message"])


def _from_prose(step: int, text: bytes, stretch: Stretch) -> Event:
    """All that the first release logged. Its layers are those that the message names, which may be few."""
    kind, _, message = " ".join(text.decode(errors="replace").split()).partition(": ")
    logged = dict.fromkeys(tag.partition("/")[2] for tag in stretch.series if tag.startswith(_BY_LAYER))
    # Whole names only, so that blocks.1 is not found in blocks.12 or blocks.1.attn.
    layers = [name for name in logged if re.search(rf"(?<![\w./]){re.escape(name)}(?![\w/]|\.\w)", message)]
    return Event(step, kind, tuple(layers), message)

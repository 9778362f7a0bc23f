"""Reading one TensorBoard event file."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.util.tensor_util import make_ndarray

from ...loggers.scalars import EVENT_DATA, EVENTS
from ..segments import LogSegment, SegmentCollector, UnreadPart

_LAYOUT_TAG = "custom_scalars__config__"
_HEADER = struct.Struct("<QI")  # before each record: its length, and a checksum of that
_FRAMING = _HEADER.size + 4  # with the record's own checksum


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name


def read_event_file(path: Path, advance: Callable[[int], object]) -> list[LogSegment]:
    """Read an event file up to its end, or to the first damaged record.

    ``advance`` is called with each further number of bytes that has been read.
    """
    with path.open("rb") as file:  # first, as TensorBoard's reader would report an OSError as something else
        collector, size, read, began = SegmentCollector(path), path.stat().st_size, 0, None
        # Not the accumulator: it thins the points, and on a restart it discards or mixes them without a word.
        for record in RawEventFileLoader(str(path)).Load():
            try:
                entry = event_pb2.Event.FromString(record)
            except DecodeError:
                break
            read += len(record) + _FRAMING
            advance(len(record) + _FRAMING)
            began = entry.wall_time if began is None else began
            for value in entry.summary.value:
                _add_value(collector, entry, value)
        file.seek(read)
        # A run that is still going may have added to the file, so that more than `size` has been read.
        unread = _describe_unread(path, size - read, file.read(_HEADER.size)) if read < size else None
    if not size:
        unread = UnreadPart(
            f"{path.name} is empty: the run was killed or has only just begun.", damaged=False
        )
    segments = collector.finish(unread, time=path.stat().st_mtime)
    segments[0].started = began or segments[0].started
    return segments


def _add_value(collector: SegmentCollector, entry: Any, value: Any) -> None:
    """Pass one value of a record to the collector, as a scalar, an event or the layout."""
    if value.tag == _LAYOUT_TAG:
        collector.add_layout()
    elif value.tag == f"{EVENTS}/text_summary":
        collector.add_event_text(entry.step, b"".join(value.tensor.string_val).decode(errors="replace"))
    elif value.tag == f"{EVENT_DATA}/text_summary":
        collector.add_event_json(b"".join(value.tensor.string_val).decode())
    elif value.HasField("simple_value"):
        collector.add_scalar(value.tag, entry.step, value.simple_value, time=entry.wall_time)
    elif value.HasField("tensor") and collector.reads_tag(value.tag):
        # A scalar as new_style=True and tf.summary write it
        array = make_ndarray(value.tensor)
        if array.size == 1 and array.dtype.kind in "fiu":
            collector.add_scalar(value.tag, entry.step, float(array.item()), time=entry.wall_time)


def _describe_unread(path: Path, size: int, header: bytes) -> UnreadPart:
    """Say why the last ``size`` bytes, which begin with ``header``, could not be read."""
    unfinished = len(header) < _HEADER.size
    if not unfinished:
        length, checksum = _HEADER.unpack(header)
        unfinished = checksum == masked_crc32c(header[:8]) and length + _FRAMING > size
    why = "the run was killed or is still writing" if unfinished else "the file is damaged"
    return UnreadPart(
        f"The last {size:,} bytes of {path.name} could not be read: {why}.", damaged=not unfinished
    )

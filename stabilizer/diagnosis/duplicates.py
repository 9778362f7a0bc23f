"""Merge a segment of training that was logged several times: by two loggers, or in each checkpoint."""

import math
import re
from collections import defaultdict
from dataclasses import replace

from ..loggers.scalars import MAX_LOGIT, MEAN_ENTROPY
from .readers.event_files import is_event_file
from .readers.files import TRAINER_STATE, run_folder
from .segments import LAYER_ENTROPY, LogSegment, Series, merge_events

# As the Hugging Face Trainer names the folder of its own log
_TRAINER_LOG_FOLDER = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
_MAX_START_GAP = 120  # seconds between the starts of two logs of one run
_ROUNDING_TOLERANCE = 1e-5  # an event file has fp32, and a spreadsheet may keep fewer digits


def merge_duplicates(segments: list[LogSegment]) -> list[LogSegment]:
    """Merge the records of each segment into one, and leave out the files that only accompany a run."""
    merged: list[LogSegment] = []
    for segment in sorted(segments, key=lambda one: -len(one.steps)):
        same = [other for other in merged if _is_duplicate(segment, other)]
        # Equal values may be the beginning of several runs with one seed, which stay apart.
        same = [other for other in same if other.log_ids & segment.log_ids] or same[:1]
        merged = [other for other in merged if other not in same]
        merged.append(_merge([*same, segment]))
    for segment in sorted((one for one in merged if not one.steps), key=_last_step):
        if any(_adds_nothing(segment, other) for other in merged if other is not segment):
            merged.remove(segment)
    return merged


def _is_duplicate(segment: LogSegment, longer: LogSegment) -> bool:
    """Tell whether two segments share a monitor's id or, where one has no id, every sampled value."""
    if segment.path == longer.path:
        return False
    if segment.log_ids and longer.log_ids:
        shares_id = not segment.log_ids.isdisjoint(longer.log_ids)
        return shares_id and all(_equal(*pair) for pair in _shared_values(segment, longer))
    if not set(segment.steps) <= set(longer.steps) or not (pairs := _shared_values(segment, longer)):
        return False
    if segment.has_all_events and longer.has_all_events:
        during = [event for event in longer.events if segment.steps[0] <= event.step <= segment.steps[-1]]
        if [(e.step, e.kind) for e in during] != [(e.step, e.kind) for e in segment.events]:
            return False
    return all(_equal(*pair) for pair in pairs)


def _shared_values(one: LogSegment, other: LogSegment) -> list[tuple[float, float]]:
    """Pair up the values that both segments have at the same step.

    These are the layers' entropies if both have them, since monitors that share a log overwrite each other's
    whole-model values.
    """
    shared = one.series.keys() & other.series.keys()
    tags = [tag for tag in shared if tag.startswith(LAYER_ENTROPY)]
    if not tags and len(one.log_ids) < 2 and len(other.log_ids) < 2:
        tags = list(shared & {MEAN_ENTROPY, MAX_LOGIT})
    series = [(one.series[tag], other.series[tag]) for tag in tags]
    return [(ours[step], theirs[step]) for ours, theirs in series for step in ours.keys() & theirs.keys()]


def _equal(value: float, other: float) -> bool:
    both_nan = math.isnan(value) and math.isnan(other)
    return both_nan or math.isclose(value, other, rel_tol=_ROUNDING_TOLERANCE, abs_tol=_ROUNDING_TOLERANCE)


def _merge(copies: list[LogSegment]) -> LogSegment:
    """Join duplicates into one segment with all of their data, named after the one the monitor wrote."""
    if len(copies) == 1:
        return copies[0]
    best, *others = copies = sorted(
        copies, key=lambda one: (not is_event_file(one.path), not one.has_all_events)
    )
    series: defaultdict[str, Series] = defaultdict(dict)
    events = best.events
    for copy in copies:
        for tag, values in copy.series.items():
            series[tag] = dict(sorted((values | series[tag]).items()))
    for copy in others:
        events = merge_events(events, copy.events)
    steps = sorted({step for copy in copies for step in copy.steps})
    end = max(map(_last_step, copies))
    return replace(
        best,
        started=min(copy.started for copy in copies),
        ended=max(filter(math.isfinite, (copy.ended for copy in copies)), default=math.inf),
        series=series,
        events=events,
        steps=steps,
        log_ids=set().union(*(copy.log_ids for copy in copies)),
        resumed_log_ids=set().union(*(copy.resumed_log_ids for copy in copies)),
        has_all_events={step for copy in copies if copy.has_all_events for step in copy.steps} == set(steps),
        # An unfinished record is no loss if another copy goes on.
        unread=[part for copy in copies for part in copy.unread if part.damaged or _last_step(copy) == end],
    )


def _adds_nothing(side: LogSegment, other: LogSegment) -> bool:
    """Tell whether ``side``, a log without samples, only accompanies the run in ``other``."""
    folder, main = run_folder(side.path), run_folder(other.path)
    damaged = any(part.damaged for part in side.unread)
    if side.path.name == TRAINER_STATE:
        if damaged:  # by a kill while it was saved, which the run's event file has outlived
            return folder in main.parents and is_event_file(other.path) and bool(other.steps)
        known = {(event.step, event.kind) for event in other.events}
        adds_events = any((event.step, event.kind) not in known for event in side.events)
        return not adds_events and (not side.series or folder in (main, *main.parents))
    if not other.steps:
        return False
    if folder.parent == main.parent and _TRAINER_LOG_FOLDER.fullmatch(folder.name):
        return main.name.startswith("stabilizer-") and abs(side.started - other.started) < _MAX_START_GAP
    return main in folder.parents and not side.series and not damaged  # a subfolder as add_hparams makes


def _last_step(segment: LogSegment) -> int:
    return max((max(series) for series in segment.series.values() if series), default=-1)

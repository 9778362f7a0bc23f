"""One segment of training that is on record several times: in two loggers, or in each of its checkpoints."""

import math
import re
from collections import defaultdict
from dataclasses import replace

from ..loggers.scalars import MAX_LOGIT, MEAN_ENTROPY
from .readers.event_files import is_event_file
from .readers.files import TRAINER_STATE, run_folder
from .segments import LAYER_ENTROPY, LogSegment, Series, union_of_events

_TRAINERS_OWN = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")  # the Hugging Face Trainer's log
_TOGETHER = 120  # seconds between the starts of two logs of one run
_ROUNDING = 1e-5  # of a value; an event file has fp32, and a spreadsheet may keep fewer digits


def without_copies(segments: list[LogSegment]) -> list[LogSegment]:
    """Merge the records of each segment into one, and leave out the files that only accompany a run."""
    merged: list[LogSegment] = []
    for segment in sorted(segments, key=lambda one: -len(one.steps)):
        same = [other for other in merged if _is_same(segment, other)]
        # Equal values may be the beginning of several runs with one seed, which stay apart.
        same = [other for other in same if other.log_ids & segment.log_ids] or same[:1]
        merged = [other for other in merged if other not in same]
        merged.append(_merge([*same, segment]))
    for segment in sorted((one for one in merged if not one.steps), key=_last_step):
        if any(_accompanies(segment, other) for other in merged if other is not segment):
            merged.remove(segment)
    return merged


def _is_same(segment: LogSegment, longer: LogSegment) -> bool:
    """Whether they have one monitor's id, or, where one has no id, the same values at every sample."""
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
    """The layers' entropies if both have them, since monitors that share a log overwrite the others."""
    shared = one.series.keys() & other.series.keys()
    tags = [tag for tag in shared if tag.startswith(LAYER_ENTROPY)]
    if not tags and len(one.log_ids) < 2 and len(other.log_ids) < 2:
        tags = list(shared & {MEAN_ENTROPY, MAX_LOGIT})
    series = [(one.series[tag], other.series[tag]) for tag in tags]
    return [(ours[step], theirs[step]) for ours, theirs in series for step in ours.keys() & theirs.keys()]


def _equal(value: float, other: float) -> bool:
    both_nan = math.isnan(value) and math.isnan(other)
    return both_nan or math.isclose(value, other, rel_tol=_ROUNDING, abs_tol=_ROUNDING)


def _merge(copies: list[LogSegment]) -> LogSegment:
    """All that any of them has, under the name of the one that the monitor wrote itself."""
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
        events = union_of_events(events, copy.events)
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


def _accompanies(side: LogSegment, other: LogSegment) -> bool:
    """Whether a log without samples adds nothing to ``other``."""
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
    if folder.parent == main.parent and _TRAINERS_OWN.fullmatch(folder.name):
        return main.name.startswith("stabilizer-") and abs(side.started - other.started) < _TOGETHER
    return main in folder.parents and not side.series and not damaged  # a subfolder as add_hparams makes


def _last_step(segment: LogSegment) -> int:
    return max((max(series) for series in segment.series.values() if series), default=-1)

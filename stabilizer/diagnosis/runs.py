"""Segments of training to runs: which one resumes which, and what a resume abandoned.

A segment resumes another only if it names that one's log id. Nothing else in a log proves a resume.
"""

import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, pairwise, takewhile
from pathlib import Path
from statistics import median_high

from ..loggers.scalars import GRAD_NORM, HEADS, LOSS, LR, MEAN_ENTROPY
from ..records import ALARMS, Event
from .duplicates import merge_duplicates
from .readers.files import find_log_files, read_file, run_folder, run_path
from .segments import (
    USER_LOSS_TAGS,
    USER_LR_TAGS,
    USER_NORM_TAGS,
    LogSegment,
    Series,
    UnreadPart,
    merge_events,
    natural_sort_key,
)

MAX_FOLDERS = 100


@dataclass(eq=False)
class RunLog:
    """The log of one run, through all its resumes. Where steps were repeated, the later values stand."""

    name: str
    folder: Path  # where it was last written
    steps: list[int] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    abandoned: list["RunLog"] = field(default_factory=list)  # what each resume went back over
    notes: list[str] = field(default_factory=list)
    # Where a resume began much later: the last step before it, and its first
    unlogged_ranges: list[tuple[int, int]] = field(default_factory=list)
    unread: list[UnreadPart] = field(default_factory=list)
    has_all_events: bool = True  # as each of its segments has
    resumed: bool = False  # its first segment names an earlier log, which is not among those given
    prefix: str = ""  # of its tags
    ended: float = 0.0  # when the monitor last wrote
    unmonitored_until: int = 0  # the last step of a later part that had no monitor

    def series_with_prefix(self, start: str) -> dict[str, Series]:
        """Return the series whose tags begin with ``start``, keyed by the rest of the tag."""
        return {tag.removeprefix(start): s for tag, s in self.series.items() if tag.startswith(start) and s}

    def by_layer(self, statistic: str) -> dict[str, Series]:
        """Return one statistic, such as ``max_logit``, for each layer that has it."""
        return self.series_with_prefix(f"attention_{statistic}/")

    def by_head(self, layer: str) -> list[Series]:
        """Return the entropy in nats of each of a layer's heads, if the heads were logged."""
        heads = (self.series.get(f"{HEADS}{layer}/{head}", {}) for head in count())
        return list(takewhile(bool, heads))

    @property
    def loss(self) -> Series:
        """The loss that the monitor logged, or else the one that the user logged."""
        loss, norm = self._own_or_users(LOSS, USER_LOSS_TAGS), self.grad_norm
        # The Trainer logs a NaN loss as 0, which only its gradient norm gives away.
        return {step: math.nan if x == 0 and math.isnan(norm.get(step, 0)) else x for step, x in loss.items()}

    @property
    def grad_norm(self) -> Series:
        return self._own_or_users(GRAD_NORM, USER_NORM_TAGS)

    @property
    def learning_rate(self) -> Series:
        return {step: lr for step, lr in self._own_or_users(LR, USER_LR_TAGS).items() if math.isfinite(lr)}

    def _own_or_users(self, own: str, users: Sequence[str]) -> Series:
        """The longest of the user's counts, as the Trainer ends its log with the mean as ``train_loss``."""
        return self.series.get(own) or max((self.series.get(tag, {}) for tag in users), key=len)

    @property
    def last_loss(self) -> float | None:
        """The last value of ``loss``, unless the user logged a NaN or infinite loss after it."""
        ends = [max(one.items()) for one in (self.loss, *map(self.series.get, USER_LOSS_TAGS)) if one]
        if not ends:
            return None
        (step, loss), *own = ends
        return next((value for later, value in own if later > step and not math.isfinite(value)), loss)

    @property
    def measured_steps(self) -> list[int]:
        """The steps that have a normalised entropy, of a layer or of the whole model."""
        entropies = [self.series.get(MEAN_ENTROPY, {}), *self.by_layer("normalized_entropy").values()]
        return sorted(set(chain(*entropies)))

    @property
    def interval(self) -> int:
        """The usual number of steps between samples, or 0 if there are fewer than two."""
        return _sampling_interval(self.steps)


def read_runs(logdirs: Sequence[Path], progress: Callable[[float], object] = lambda _: None) -> list[RunLog]:
    """Read the runs below these folders, oldest first within each.

    ``progress`` is called with each further share of the bytes that has been read.
    """
    found: dict[Path, tuple[Path, int]] = {}  # by the real path, since the folders may overlap
    for place, logdir in enumerate(logdirs):
        for path in find_log_files(logdir):
            found.setdefault(path.resolve(), (path, place))
    places = dict(found.values())
    folders = {run_folder(path).absolute() for path in places}
    if len(folders) > MAX_FOLDERS:
        raise ValueError(
            f"Found logs in {len(folders)} folders, and one report takes {MAX_FOLDERS}. "
            "Pass the folders of the runs that you want."
        )
    total = max(sum(path.stat().st_size for path in places), 1)
    read = [segment for path in places for segment in read_file(path, lambda size: progress(size / total))]

    def age(segment: LogSegment) -> tuple[int, float, str]:
        """A table has no clock, and copying changes a file's times. There, version_10 follows version_9."""
        return places[segment.path], segment.started, natural_sort_key(str(segment.path))

    runs = _join_segments(sorted(merge_duplicates(read), key=age), Path(os.path.commonpath(list(folders))))
    if all(run.unread and not run.series and not run.events for run in runs):
        raise ValueError(runs[0].unread[0].note)
    starts = Counter[str]()
    for run in runs:
        shared = any(other.folder == run.folder and other.prefix != run.prefix for other in runs)
        run.name += f" ({run.prefix.rstrip('-/')})" if shared and run.prefix else ""
        starts[run.name] += 1
        run.name += f" (start {starts[run.name]})" if starts[run.name] > 1 else ""
    return runs


def _join_segments(segments: list[LogSegment], root: Path) -> list[RunLog]:
    """Make a run of each segment that none resumes. Two resumes of one segment are two runs."""
    monitored = [segment for segment in segments if segment.steps]
    origins = _resumed_segments(monitored)
    lineages = []
    for last in (segment for segment in monitored if segment not in origins.values()):
        lineage = [last]
        while lineage[0] in origins:
            lineage.insert(0, origins[lineage[0]])
        lineages.append(lineage)
    lineages.sort(key=lambda lineage: monitored.index(lineage[0]))
    # Files without the monitor's tags: a test pass, the user's own writer, or a run that was not monitored.
    for side in (segment for segment in segments if not segment.steps):
        beside = [
            lineage for lineage in lineages if any(_source(side) == _source(segment) for segment in lineage)
        ]
        if beside:
            beside[-1].append(side)
        else:
            lineages.append([side])
    return [_run_from_segments(lineage, root) for lineage in lineages]


def _resumed_segments(segments: list[LogSegment]) -> dict[LogSegment, LogSegment]:
    """Map each segment to the one that its log ids prove it to resume."""
    named = {}
    for segment in segments:
        found = [other for other in segments if other.log_ids & segment.resumed_log_ids]
        if len(found) == 1 and found[0].steps[0] < segment.steps[0]:
            named[segment] = found[0]
    origins = dict(named)
    # Monitors that share a log, and sample at different steps, each begin a segment of the same resume.
    for earlier, later in pairwise(sorted(named, key=lambda segment: (segment.path, segment.steps[0]))):
        together = earlier.path == later.path and named[earlier] is named[later]
        other_monitor = earlier.resumed_log_ids != later.resumed_log_ids
        if together and other_monitor and earlier.steps[0] < later.steps[0]:
            origins[later] = earlier
    return origins


def _source(segment: LogSegment) -> tuple[Path, str]:
    """Return what tells a segment's run from others in a report: its path, and its name in the file."""
    return run_path(segment.path), segment.run_name


def _run_from_segments(lineage: list[LogSegment], root: Path) -> RunLog:
    """Join segments, each of which resumes the one before, into a run named relative to ``root``."""
    first = lineage[0]
    run = RunLog(_run_name(first, root), run_folder(first.path), prefix=first.prefix)
    run.resumed = bool(first.resumed_log_ids)
    for segment in lineage:
        if run.steps and segment.steps:
            _rewind_to_resume(run, segment, root)
        _append_segment(run, segment)
    return run


def _run_name(segment: LogSegment, root: Path) -> str:
    path = run_path(segment.path).absolute()
    name = segment.run_name or (path.resolve().name if path == root else str(path.relative_to(root)))
    return name.encode(errors="replace").decode()  # a folder's name need not be valid UTF-8


def _sampling_interval(steps: list[int]) -> int:
    return median_high([later - earlier for earlier, later in pairwise(steps)] or [0])


def _rewind_to_resume(run: RunLog, segment: LogSegment, root: Path) -> None:
    """Note a resume, and move the steps that ``segment`` repeats to ``run.abandoned``."""
    first, last, name = segment.steps[0], run.steps[-1], _run_name(segment, root)
    note = f"Resumed at step {first}."
    if not run.name.endswith(Path(name).name):
        note = f"Resumed at step {first} in {name}."
        run.name, run.folder = f"{run.name} + {Path(name).name}", run_folder(segment.path)
    if first <= last:
        note += f" The earlier values for steps {first} to {last} are replaced, and drawn in grey."
    elif first > last + 2 * max(run.interval, _sampling_interval(segment.steps)) > last:
        run.unlogged_ranges.append((last, first))
    run.notes.append(note)
    # What the check at the earlier part's end found may lie after the checkpoint. If it does not, the
    # resumed monitor finds it again.
    cut = min([first, *(event.step for event in run.events if event.step > last and event.kind in ALARMS)])
    if first <= last or cut < first:
        run.abandoned.append(_slice_steps(run, range(cut, sys.maxsize)))
    kept = _slice_steps(run, range(cut))
    run.steps, run.series, run.events = kept.steps, kept.series, kept.events


def _slice_steps(run: RunLog, steps: range) -> RunLog:
    """Return the part of a run that lies in a range of steps."""
    return RunLog(
        run.name,
        run.folder,
        [step for step in run.steps if step in steps],
        {tag: {s: v for s, v in series.items() if s in steps} for tag, series in run.series.items()},
        [event for event in run.events if event.step in steps],
    )


def _append_segment(run: RunLog, segment: LogSegment) -> None:
    """Add a segment's values and events to the end of a run."""
    if segment.steps:
        run.ended, run.unmonitored_until = segment.ended, 0
        run.has_all_events &= segment.has_all_events
    elif run.steps and segment.started > run.ended:
        run.unmonitored_until = max([run.unmonitored_until, *chain(*segment.series.values())])
    run.steps += segment.steps
    run.events = merge_events(run.events, segment.events)
    for tag, series in segment.series.items():
        run.series[tag] = dict(sorted({**run.series.get(tag, {}), **series}.items()))
    run.unread += segment.unread

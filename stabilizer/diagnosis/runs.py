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

from ..loggers.scalars import HEADS, LOSS, MEAN_ENTROPY
from ..records import ALARMS, Event
from .duplicates import without_copies
from .readers.files import log_files, read_file, run_folder, run_path
from .segments import OWN_LOSSES, LogSegment, Series, Unread, by_number, union_of_events

MAX_FOLDERS = 100


@dataclass(eq=False)
class RunLog:
    """One line of training. Where a resume went over steps again, the later values stand."""

    name: str
    folder: Path  # where it was last written
    steps: list[int] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    abandoned: list["RunLog"] = field(default_factory=list)  # what each resume went back over
    notes: list[str] = field(default_factory=list)
    holes: list[tuple[int, int]] = field(default_factory=list)  # a part's last step, and the next's first
    unread: list[Unread] = field(default_factory=list)
    has_all_events: bool = True  # as each of its segments has
    resumed: bool = False  # its first segment names an earlier log, which is not among those given
    prefix: str = ""  # of its tags
    ended: float = 0.0  # when the monitor last wrote
    unwatched_until: int = 0  # the last step of a later part that had no monitor

    def below(self, start: str) -> dict[str, Series]:
        """The series whose tags start so, by the rest of the tag."""
        return {tag.removeprefix(start): s for tag, s in self.series.items() if tag.startswith(start) and s}

    def by_layer(self, statistic: str) -> dict[str, Series]:
        return self.below(f"attention_{statistic}/")

    def by_head(self, layer: str) -> list[Series]:
        """Each head's entropy in nats, if the heads were logged."""
        heads = (self.series.get(f"{HEADS}{layer}/{head}", {}) for head in count())
        return list(takewhile(bool, heads))

    @property
    def loss(self) -> Series:
        """The monitor's, or else the one that the user logged."""
        return next((self.series[tag] for tag in (LOSS, *OWN_LOSSES) if self.series.get(tag)), {})

    @property
    def last_loss(self) -> float | None:
        """The user's own if that is not finite, and came after the monitor's last one."""
        ends = [max(one.items()) for tag in (LOSS, *OWN_LOSSES) if (one := self.series.get(tag))]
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
        return _interval(self.steps)


def read_runs(logdirs: Sequence[Path], progress: Callable[[float], object] = lambda _: None) -> list[RunLog]:
    """The runs below these folders, oldest first within each.

    ``progress`` is told each further share of the bytes that has been read.
    """
    found: dict[Path, tuple[Path, int]] = {}  # by the real path, since the folders may overlap
    for place, logdir in enumerate(logdirs):
        for path in log_files(logdir):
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
        return places[segment.path], segment.started, by_number(str(segment.path))

    runs = _join(sorted(without_copies(read), key=age), Path(os.path.commonpath(list(folders))))
    if all(run.unread and not run.series and not run.events for run in runs):
        raise ValueError(runs[0].unread[0].note)
    starts = Counter[str]()
    for run in runs:
        shared = any(other.folder == run.folder and other.prefix != run.prefix for other in runs)
        run.name += f" ({run.prefix.rstrip('-/')})" if shared and run.prefix else ""
        starts[run.name] += 1
        run.name += f" (start {starts[run.name]})" if starts[run.name] > 1 else ""
    return runs


def _join(segments: list[LogSegment], root: Path) -> list[RunLog]:
    """A run for each segment that none resumes. Two resumes of one segment are two runs with one start."""
    watched = [segment for segment in segments if segment.steps]
    origins = _origins(watched)
    lines = []
    for last in (segment for segment in watched if segment not in origins.values()):
        line = [last]
        while line[0] in origins:
            line.insert(0, origins[line[0]])
        lines.append(line)
    lines.sort(key=lambda line: watched.index(line[0]))
    # Files without the monitor's tags: a test pass, the user's own writer, or a run that was not watched.
    for side in (segment for segment in segments if not segment.steps):
        beside = [line for line in lines if any(_source(side) == _source(segment) for segment in line)]
        if beside:
            beside[-1].append(side)
        else:
            lines.append([side])
    return [_run_of(line, root) for line in lines]


def _origins(segments: list[LogSegment]) -> dict[LogSegment, LogSegment]:
    """For each segment, the one that it is proven to resume."""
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
    return run_path(segment.path), segment.run_name


def _run_of(line: list[LogSegment], root: Path) -> RunLog:
    first = line[0]
    run = RunLog(_name(first, root), run_folder(first.path), prefix=first.prefix)
    run.resumed = bool(first.resumed_log_ids)
    for segment in line:
        if run.steps and segment.steps:
            _resume(run, segment, root)
        _extend(run, segment)
    return run


def _name(segment: LogSegment, root: Path) -> str:
    path = run_path(segment.path).absolute()
    name = segment.run_name or (path.resolve().name if path == root else str(path.relative_to(root)))
    return name.encode(errors="replace").decode()  # a folder's name need not be valid UTF-8


def _interval(steps: list[int]) -> int:
    return median_high([later - earlier for earlier, later in pairwise(steps)] or [0])


def _resume(run: RunLog, segment: LogSegment, root: Path) -> None:
    first, last, name = segment.steps[0], run.steps[-1], _name(segment, root)
    note = f"Resumed at step {first}."
    if not run.name.endswith(Path(name).name):
        note = f"Resumed at step {first} in {name}."
        run.name, run.folder = f"{run.name} + {Path(name).name}", run_folder(segment.path)
    if first <= last:
        note += f" The earlier values for steps {first} to {last} are replaced, and drawn in grey."
    elif first > last + 2 * max(run.interval, _interval(segment.steps)) > last:
        run.holes.append((last, first))
    run.notes.append(note)
    # What the check at the earlier part's end found may lie after the checkpoint. If it does not, the
    # resumed monitor finds it again.
    cut = min([first, *(event.step for event in run.events if event.step > last and event.kind in ALARMS)])
    if first <= last or cut < first:
        run.abandoned.append(_part(run, range(cut, sys.maxsize)))
    kept = _part(run, range(cut))
    run.steps, run.series, run.events = kept.steps, kept.series, kept.events


def _part(run: RunLog, steps: range) -> RunLog:
    return RunLog(
        run.name,
        run.folder,
        [step for step in run.steps if step in steps],
        {tag: {s: v for s, v in series.items() if s in steps} for tag, series in run.series.items()},
        [event for event in run.events if event.step in steps],
    )


def _extend(run: RunLog, segment: LogSegment) -> None:
    if segment.steps:
        run.ended, run.unwatched_until = segment.ended, 0
        run.has_all_events &= segment.has_all_events
    elif run.steps and segment.started > run.ended:
        run.unwatched_until = max([run.unwatched_until, *chain(*segment.series.values())])
    run.steps += segment.steps
    run.events = union_of_events(run.events, segment.events)
    for tag, series in segment.series.items():
        run.series[tag] = dict(sorted({**run.series.get(tag, {}), **series}.items()))
    run.unread += segment.unread

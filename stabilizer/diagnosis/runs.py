"""Stretches of training to runs: which one resumes which, and what a resume abandoned."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, pairwise, takewhile
from pathlib import Path
from statistics import median_high

from ..records import Event
from ..report.scalars import HEADS, LOSS, MEAN_ENTROPY
from .eventfiles import is_event_file, read_event_file
from .stretches import OWN_LOSSES, Series, Stretch, Unread, by_number
from .tables import is_table, read_table

MAX_FOLDERS = 100
# The folders that Lightning and EntropyTrainerCallback make afresh at every start, a resume included.
_RESTART = re.compile(r"version_\d+|stabilizer-\d{8}-\d{6}")
_TRAINERS_OWN = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")  # the Hugging Face Trainer's log
_UNLIKE, _BEYOND = 0.5, 100  # nats between a resume and its origin; what is added for steps never logged
_TOGETHER = 120  # seconds between the starts of two logs of one run


@dataclass(eq=False)
class Run:
    """One line of training. Where a resume went over steps again, the later values stand."""

    name: str
    folder: Path  # where it was last written
    steps: list[int] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    abandoned: list["Run"] = field(default_factory=list)  # what each resume went back over
    notes: list[str] = field(default_factory=list)
    holes: list[tuple[int, int]] = field(
        default_factory=list
    )  # between a part's last step and the next's first
    unread: list[Unread] = field(default_factory=list)
    keeps_events: bool = False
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
        """The user's own if that is not finite, since it may have come after the last sample."""
        found = [next(reversed(one.values())) for tag in (LOSS, *OWN_LOSSES) if (one := self.series.get(tag))]
        return min(found, key=math.isfinite, default=None)

    @property
    def interval(self) -> int:
        return _interval(self.steps)


def read_runs(logdirs: Sequence[Path], progress: Callable[[float], object] = lambda _: None) -> list[Run]:
    """The runs below these folders. Stretches are joined only within one of them.

    ``progress`` is told each further share of the bytes that has been read.
    """
    found, known = [], set[Path]()
    for logdir in logdirs:  # which may overlap
        found.append([path for path in _log_files(logdir) if path.resolve() not in known])
        known.update(path.resolve() for path in found[-1])
    files = [path for paths in found for path in paths]
    if (folders := len({path.parent for path in files})) > MAX_FOLDERS:
        raise ValueError(
            f"Found logs in {folders} folders, and one report takes {MAX_FOLDERS}. "
            "Pass the folders of the runs that you want."
        )
    root = Path(os.path.commonpath([path.absolute().parent for path in files]))
    total, runs = max(sum(path.stat().st_size for path in files), 1), []
    for paths in found:
        stretches = [s for path in paths for s in _read(path, lambda size: progress(size / total))]
        runs += _join(sorted(_without_copies(stretches), key=_when), root)
    if all(run.unread and not run.series for run in runs):
        raise ValueError(runs[0].unread[0].note)
    seen: dict[str, int] = {}
    for run in runs:
        shared = any(other.folder == run.folder and other.prefix != run.prefix for other in runs)
        run.name += f" ({run.prefix.rstrip('-/')})" if shared and run.prefix else ""
        seen[run.name] = starts = seen.get(run.name, 0) + 1
        run.name += f" (start {starts})" if starts > 1 else ""
    return runs


def _log_files(logdir: Path) -> list[Path]:
    if not logdir.exists():
        raise ValueError(f"There is no folder {logdir}. Pass the one that your logger writes to.")
    named = logdir.is_file()
    paths = [logdir] if named else sorted(_files_below(logdir))
    paths = [path for path in paths if is_event_file(path) or is_table(path, named=named)]
    # A copy made on a Mac has a "._" file beside each real one.
    paths = [path for path in paths if path.is_file() and not path.name.startswith("._")]
    if not paths:
        raise ValueError(
            f"{logdir} holds no TensorBoard event files (events.out.tfevents.*) and no metrics.csv. Train "
            "with a TensorBoardLogger or a CSVLogger, or give the monitor a SummaryWriter. Pass its folder."
        )
    return paths


def _read(path: Path, advance: Callable[[int], object]) -> list[Stretch]:
    try:
        return (read_event_file if is_event_file(path) else read_table)(path, advance)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _when(stretch: Stretch) -> tuple[float, str]:
    """A table has no clock, and copying changes a file's times. There, version_10 follows version_9."""
    return stretch.started, by_number(str(stretch.path))


def _without_copies(stretches: list[Stretch]) -> list[Stretch]:
    """A run with two kinds of logger is there twice. The richer log stands for both, if it is whole."""

    def richness(stretch: Stretch) -> tuple[bool, bool]:
        return stretch.has_text, is_event_file(stretch.path)

    return [s for s in stretches if not any(richness(o) > richness(s) and _is_copy(s, o) for o in stretches)]


def _is_copy(stretch: Stretch, original: Stretch) -> bool:
    ours, theirs = (one.series.get(MEAN_ENTROPY, {}) for one in (stretch, original))
    return bool(ours) and all(
        step in theirs and not abs(value - theirs[step]) > 1e-6  # an event file has fp32, and NaN is NaN
        for step, value in ours.items()
    )


def _files_below(logdir: Path) -> Iterator[Path]:
    """Links are followed, as people gather runs that way, but a folder reached twice is read once."""
    seen = set()
    for folder, subfolders, files in os.walk(logdir, followlinks=True):
        subfolders.sort(key=lambda name: Path(folder, name).is_symlink())
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            yield from (Path(folder, name) for name in files)


def _join(stretches: list[Stretch], root: Path) -> list[Run]:
    runs: list[Run] = []
    home: dict[Path, Run] = {}
    for stretch in (stretch for stretch in stretches if stretch.steps):
        folder = stretch.path.parent
        earlier = [run for run in runs if _could_resume(stretch, run)]
        if earlier:
            # Newest first, so that it wins a tie.
            run = min(reversed(earlier), key=lambda run: (run.folder != folder, _distance(stretch, run)))
            _resume(run, stretch, _name(folder, root))
        else:
            runs.append(run := Run(_name(folder, root), folder, prefix=stretch.prefix))
        _extend(run, stretch)
        home[folder] = run
    # Files without the monitor's tags: a test pass, the user's own writer, or a run that was not watched.
    for stretch in (stretch for stretch in stretches if not stretch.steps):
        folder = stretch.path.parent
        if folder not in home:
            if any(_belongs_to(stretch, other) for other in stretches if other.steps):
                continue
            runs.append(home.setdefault(folder, Run(_name(folder, root), folder)))
        _extend(home[folder], stretch)
    return runs


def _belongs_to(side: Stretch, watched: Stretch) -> bool:
    """Whether a log is the Trainer's beside the monitor's, or a subfolder as ``add_hparams`` makes."""
    folder, main = side.path.parent, watched.path.parent
    if folder.parent == main.parent and _TRAINERS_OWN.fullmatch(folder.name):
        return main.name.startswith("stabilizer-") and abs(side.started - watched.started) < _TOGETHER
    return main in folder.parents and not side.series and not (side.unread and side.unread.damaged)


def _name(folder: Path, root: Path) -> str:
    name = folder.resolve().name if folder.absolute() == root else str(folder.absolute().relative_to(root))
    return name.encode(errors="replace").decode()  # a folder's name need not be valid UTF-8


def _interval(steps: list[int]) -> int:
    return median_high([later - earlier for earlier, later in pairwise(steps)] or [0])


def _could_resume(stretch: Stretch, run: Run) -> bool:
    folder, first = stretch.path.parent, stretch.steps[0]
    siblings = folder.parent == run.folder.parent and all(
        _RESTART.fullmatch(f.name) for f in (folder, run.folder)
    )
    # A loop that counts from 1 takes its first sample one interval in.
    afresh = first <= run.steps[0] or 0 < run.steps[0] < first <= _interval(stretch.steps)
    near = (folder == run.folder or siblings) and stretch.prefix == run.prefix
    if not near or afresh:
        return False
    distance = _distance(stretch, run)
    return distance < math.inf and (folder == run.folder or not _UNLIKE < distance < _BEYOND)


def _distance(stretch: Stretch, run: Run) -> float:
    """How unlike the run's attention is where the stretch begins. Nothing in a log names its checkpoint."""
    first = stretch.steps[0]
    nearest = min(run.steps, key=lambda step: abs(step - first))
    tags = [tag for tag in stretch.series if tag.startswith("attention_entropy/")]
    shared = [tag for tag in tags if nearest in run.series.get(tag, {}) and first in stretch.series[tag]]
    if not shared:
        return math.inf if tags and run.by_layer("entropy") and not set(tags) & set(run.series) else 1e9
    gaps = [abs(stretch.series[tag][first] - run.series[tag][nearest]) for tag in shared]
    beyond = first > run.steps[-1] + 2 * run.interval  # possible, since a killed run loses its last records
    return sum(gap if math.isfinite(gap) else 10 for gap in gaps) / len(gaps) + _BEYOND * beyond


def _resume(run: Run, stretch: Stretch, name: str) -> None:
    first, last = stretch.steps[0], run.steps[-1]
    place = "" if stretch.path.parent == run.folder else f" in {name}"
    note = f"Resumed at step {first}{place}."
    if first <= last:
        note += f" The earlier values for steps {first} to {last} are replaced, and drawn in grey."
        run.abandoned.append(_part(run, range(first, sys.maxsize)))
    elif first > last + 2 * max(run.interval, _interval(stretch.steps)) > last:
        run.holes.append((last, first))
    run.notes.append(note)
    kept = _part(run, range(first))
    run.steps, run.series, run.events = kept.steps, kept.series, kept.events
    if place:
        run.name, run.folder = f"{run.name} + {stretch.path.parent.name}", stretch.path.parent


def _part(run: Run, steps: range) -> Run:
    return Run(
        run.name,
        run.folder,
        [step for step in run.steps if step in steps],
        {tag: {s: v for s, v in series.items() if s in steps} for tag, series in run.series.items()},
        [event for event in run.events if event.step in steps],
    )


def _extend(run: Run, stretch: Stretch) -> None:
    if stretch.steps:
        run.ended, run.unwatched_until = stretch.ended, 0
    elif run.steps and stretch.started > run.ended:
        run.unwatched_until = max([run.unwatched_until, *chain(*stretch.series.values())])
    run.steps += stretch.steps
    run.events += stretch.events
    run.keeps_events |= stretch.keeps_events and bool(stretch.steps)
    for tag, series in stretch.series.items():
        run.series[tag] = dict(sorted({**run.series.get(tag, {}), **series}.items()))
    run.unread += [stretch.unread] if stretch.unread else []

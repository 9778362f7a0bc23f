"""Finding the log files below a folder, and choosing the reader of each."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..segments import LogSegment
from .event_files import is_event_file, read_event_file
from .json_logs import read_json
from .tables import read_table

TRAINER_STATE = "trainer_state.json"
_USUAL_NAMES = ("metrics.csv", TRAINER_STATE)  # found in a folder; a file of any other name must be passed
_READERS = {".csv": read_table, ".tsv": read_table, ".json": read_json, ".jsonl": read_json}
_CHECKPOINT = re.compile(r"checkpoint-\d+|.*-step=\d+\.ckpt")  # the Trainer's, and that of a stop


def find_log_files(logdir: Path) -> list[Path]:
    """Return the logs below a folder, or the file itself. Raises ``ValueError`` if there is none."""
    if not logdir.exists():
        raise ValueError(f"There is no folder {logdir}. Pass the one that your logger writes to.")
    if logdir.is_file():
        if not is_event_file(logdir) and logdir.suffix.lower() not in _READERS:
            raise ValueError(
                f"{logdir} is no TensorBoard event file, and its name does not end in one of "
                f"{', '.join(_READERS)}. Save or export the log as CSV."
            )
        return [logdir]
    # A copy made on a Mac has a "._" file beside each real one.
    paths = [path for path in sorted(_files_below(logdir)) if not path.name.startswith("._")]
    if not (paths := [path for path in paths if _has_usual_name(path) and path.is_file()]):
        raise ValueError(
            f"{logdir} holds no TensorBoard event files (events.out.tfevents.*), no metrics.csv and no "
            f"{TRAINER_STATE}. Train with a TensorBoardLogger or a CSVLogger, or give the monitor a "
            "SummaryWriter, and pass its folder. For an export from wandb, pass the file itself."
        )
    return paths


def read_file(path: Path, advance: Callable[[int], object]) -> list[LogSegment]:
    """Read a log with the reader for its format.

    ``advance`` is called with each further number of bytes that has been read.
    """
    try:
        return (read_event_file if is_event_file(path) else _READERS[path.suffix.lower()])(path, advance)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def run_folder(path: Path) -> Path:
    """Return the folder of the run that wrote a log: for a checkpoint, the Trainer's output folder."""
    folder = path.parent
    while path.name == TRAINER_STATE and _CHECKPOINT.fullmatch(folder.name):
        folder = folder.parent
    return folder


def run_path(path: Path) -> Path:
    """Return what a run is named after: its folder, or the file if the user chose that file's name."""
    return run_folder(path) if _has_usual_name(path) else path


def _has_usual_name(path: Path) -> bool:
    return is_event_file(path) or path.name.lower() in _USUAL_NAMES


def _files_below(logdir: Path) -> Iterator[Path]:
    """Yield every file below a folder, once. Links are followed, as people gather runs that way."""
    seen = set()
    for folder, subfolders, files in os.walk(logdir, followlinks=True):
        subfolders.sort(key=lambda name: Path(folder, name).is_symlink())
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            yield from (Path(folder, name) for name in files)

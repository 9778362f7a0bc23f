"""Reading logs for the command line: with a progress bar, and errors as one line."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from stabilizer.diagnosis import runs

from ..errors import InputError


def read_runs(logdirs: Sequence[Path]) -> list[runs.Run]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Reading", total=1)
        try:
            return runs.read_runs(logdirs, lambda share: progress.advance(task, share))
        except ValueError as error:
            raise InputError(str(error)) from error

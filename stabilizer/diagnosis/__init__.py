"""A run's logs to findings: files to stretches of training, stretches to runs, and runs to verdicts."""

import os
from pathlib import Path

from .runs import read_runs
from .verdict import Incident, Layer, Verdict, judge

__all__ = ["Incident", "Layer", "Verdict", "diagnose"]


def diagnose(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> list[Verdict]:
    """What ``stabilizer report`` finds: one ``Verdict`` for each run below these folders, oldest first.

    It reads TensorBoard's event files and Lightning's ``metrics.csv``, and prints and writes nothing. A
    resumed run's parts are joined if they lie below the same path. Raises ``ValueError`` if there is no log.
    """
    return [judge(run) for run in read_runs([Path(one).expanduser() for one in (path, *more)])]

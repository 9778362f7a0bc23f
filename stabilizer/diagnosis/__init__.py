"""A run's logs to findings: files to segments of training, segments to runs, and runs to verdicts."""

import os
from pathlib import Path

from .incidents import Incident
from .runs import read_runs
from .verdict import Layer, Verdict, judge

__all__ = ["Incident", "Layer", "Verdict", "diagnose"]


def diagnose(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> list[Verdict]:
    """What ``stabilizer report`` finds: one ``Verdict`` for each run below these folders, oldest first.

    It reads TensorBoard's event files, Lightning's ``metrics.csv``, the Trainer's ``trainer_state.json``, and
    a wandb export that is passed by name. It prints and writes nothing. A resumed run's parts are joined
    where their log ids prove the resume. Raises ``ValueError`` if there is no log.
    """
    return [judge(run) for run in read_runs([Path(one).expanduser() for one in (path, *more)])]

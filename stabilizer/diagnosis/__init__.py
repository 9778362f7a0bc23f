"""Diagnosis after the fact: from logs and checkpoints to findings, and from findings to a page.

Logs go through ``readers`` (files to segments of training), ``runs`` (segments to runs), ``events`` and
``incidents`` (what happened), and ``verdict``. ``page`` draws the result, and ``checkpoints`` inspects saved
models. Those two and ``style`` need matplotlib, so this file does not import them.
"""

import os
from collections.abc import Callable
from pathlib import Path

from .incidents import Incident
from .runs import read_runs
from .verdict import Findings, Layer, Verdict

__all__ = ["Findings", "Incident", "Layer", "Verdict", "diagnose"]


def diagnose(
    path: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    progress: Callable[[float], object] = lambda share: None,
) -> Findings:
    """Return what ``stabilizer report`` finds: a ``Verdict`` for each run below these folders, oldest first.

    It reads TensorBoard's event files, Lightning's ``metrics.csv``, the Trainer's ``trainer_state.json``, and
    a wandb export that is passed by name. It prints and writes nothing. A resumed run's parts are joined
    where their log ids prove the resume. ``progress`` is called with each further share of the bytes that has
    been read. Raises ``ValueError`` if there is no log.
    """
    return Findings(read_runs([Path(os.path.expanduser(one)) for one in (path, *more)], progress))

"""Train a run that raised an alarm again, with each remedy, which changes nothing until that alarm."""

import hashlib
import json
import math
from functools import cache
from pathlib import Path
from typing import Any

import stabilizer
from stabilizer.cli.output import write_summary
from stabilizer.errors import InputError

from .families import FAMILIES
from .scores import REMEDIES, Row, first_alarm

_STEPS_BEFORE_MONITORING = 30  # steps after the alarm, before a monitor first meets the run


class _LateCallback(stabilizer.EntropyCallback):
    """Sees nothing before ``step``, like a callback added to a run whose only checkpoint has collapsed."""

    def __init__(self, step: int) -> None:
        super().__init__(on_collapse="repair")
        self.begins = step

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        pass

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == self.begins:
            super().on_train_start(trainer, pl_module)
        if batch_idx >= self.begins:
            super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx >= self.begins:
            super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)


def train_with_remedy(row: Row, remedy: str, store: Path) -> Row:
    """Return a run's final loss under one of the ``REMEDIES``, and the steps at which that acted.

    The run is trained again only if it raised an alarm, and its result is not yet in ``store``.
    """
    name, lr, seed, alarm = row["family"], row["lr"], row["seed"], first_alarm(row)
    loss_key, steps_key = REMEDIES[remedy]
    if alarm is None:
        return {} if remedy == "repair_when_sick" else {loss_key: row["final_loss"]}
    if row["label"] == "between":
        return {}
    path = store / f"{name}_{lr:g}_{seed}.{remedy}-{_version()}.json"
    if not path.exists():
        is_late = remedy == "repair_when_sick"
        monitor = (
            _LateCallback(alarm + _STEPS_BEFORE_MONITORING)
            if is_late
            else stabilizer.EntropyCallback(on_collapse=remedy)
        )
        trained = FAMILIES[name].train(lr, seed, monitor)
        steps = [event.step for event in trained.events if event.kind in ("rescued", "repaired")]
        write_summary(path, {"final_loss": trained.final_loss, "steps": steps})
    try:
        stored = json.loads(path.read_bytes())
        loss = math.inf if stored["final_loss"] is None else round(stored["final_loss"], 5)
        return {loss_key: loss, steps_key: stored["steps"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Delete it to train it again.") from error


@cache
def _version() -> str:
    """Hash the code that decides a remedy, since a change to it makes the stored results stale."""
    root, parts = Path(stabilizer.__file__).parent, ("detect", "remedies", "reparam", "monitor")
    files = sorted(file for part in parts for file in root.glob(f"{part}/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]

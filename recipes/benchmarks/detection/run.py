"""Train what is not yet stored, and score everything."""

import hashlib
import json
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

import stabilizer

from ...errors import InputError
from ...output import write_summary
from .families import FAMILIES, HELD_OUT
from .scores import Row, first_alarm, score, totals
from .traces import FORMAT, INTERVAL, Trace


def run(names: Sequence[str], store: Path, *, rescue: bool) -> dict[str, Any]:
    """Each run is stored as it ends, so an interrupted benchmark goes on from there."""
    rows: list[Row] = []
    groups = [(name, seed) for name in names for seed in FAMILIES[name].seeds]
    for name, seed in tqdm(groups, unit="group", disable=None):
        family = FAMILIES[name]
        for row in score([_trace(name, lr, seed, store) for lr in family.rates]):
            row |= {"held_out": name in HELD_OUT, "raised_at": family.raised_at}
            if rescue:
                row |= _rescued(row, store)
            rows.append(row)
    parts = {"held_out": True, "tuning": False}
    return {
        **{part: totals([row for row in rows if row["held_out"] == held]) for part, held in parts.items()},
        "runs": rows,
    }


def _trace(name: str, lr: float, seed: int, store: Path) -> Trace:
    path = store / f"{name}_{lr:g}_{seed}.format-{FORMAT}.json"
    if not path.exists():
        trained = FAMILIES[name].train(lr, seed, stabilizer.EntropyCallback(INTERVAL))
        Trace.of(trained, family=name, lr=lr, seed=seed).save(path)
    return Trace.load(path)


def _rescued(row: Row, store: Path) -> Row:
    """The same run with ``on_collapse="rescue"``, which changes nothing until there is an alarm."""
    name, lr, seed = row["family"], row["lr"], row["seed"]
    if first_alarm(row) is None:
        return {"rescued_loss": row["final_loss"]}
    if row["label"] == "between":
        return {}
    path = store / f"{name}_{lr:g}_{seed}.rescued-{_rescue_version()}.json"
    if not path.exists():
        trained = FAMILIES[name].train(lr, seed, stabilizer.EntropyCallback(on_collapse="rescue"))
        steps = [event.step for event in trained.events if event.kind == "rescued"]
        write_summary(path, {"final_loss": trained.final_loss, "rescues": steps})
    try:
        stored = json.loads(path.read_bytes())
        loss = math.inf if stored["final_loss"] is None else round(stored["final_loss"], 5)
        return {"rescued_loss": loss, "rescues": stored["rescues"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Delete it to train it again.") from error


@cache
def _rescue_version() -> str:
    """A digest of the code that decides a rescue, since a change to it makes rescued runs stale."""
    root = Path(stabilizer.__file__).parent
    files = sorted(file for part in ("detect", "remedies", "monitor") for file in root.glob(f"{part}/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]

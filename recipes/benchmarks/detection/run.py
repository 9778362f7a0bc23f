"""Train what is not yet stored, and score everything."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import stabilizer

from .families import FAMILIES, HELD_OUT
from .remedies import treated
from .scores import REMEDIES, Row, score, totals
from .traces import FORMAT, INTERVAL, Trace


def run(names: Sequence[str], store: Path, *, rescue: bool) -> dict[str, Any]:
    """Each run is stored as it ends, so an interrupted benchmark goes on from there."""
    rows: list[Row] = []
    groups = [(name, seed) for name in names for seed in FAMILIES[name].seeds]
    for name, seed in tqdm(groups, unit="group", disable=None):
        family = FAMILIES[name]
        for row in score([_trace(name, lr, seed, store) for lr in family.rates]):
            row |= {"held_out": name in HELD_OUT, "raised_at": family.raised_at, "onset": family.onset}
            for remedy in REMEDIES if rescue else ():
                row |= treated(row, remedy, store)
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

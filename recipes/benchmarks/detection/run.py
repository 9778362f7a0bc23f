"""Train what is not yet stored, and score everything."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import stabilizer

from .families import FAMILIES, TUNING
from .remedies import treated, under_faults
from .scores import Row, score, totals
from .traces import FORMAT, INTERVAL, Trace


def run(names: Sequence[str], store: Path, *, rescue: bool, jobs: int = 1) -> dict[str, Any]:
    """Train and score these families. Each run is stored as it ends, so an interrupted benchmark goes on."""
    rows: list[Row] = []
    groups = [(name, seed) for name in names for seed in FAMILIES[name].seeds]
    if jobs > 1:
        _train_in_parallel(
            [(name, lr, seed) for name, seed in groups for lr in FAMILIES[name].rates], store, jobs
        )
    for name, seed in tqdm(groups, unit="group", disable=None):
        family = FAMILIES[name]
        for row in score([_trace(name, lr, seed, store) for lr in family.rates]):
            row |= {"held_out": name not in TUNING, "raised_at": family.raised_at, "onset": family.onset}
            rows.append(row | treated(row, store) if rescue else row)
    faults = [row for name in names if rescue for row in under_faults(name, store)]
    parts = {"held_out": True, "tuning": False}
    return {
        **{
            part: totals([row for row in rows if row["held_out"] == held], faults if held else [])
            for part, held in parts.items()
        },
        "runs": rows,
        "faults": faults,
    }


def _train_in_parallel(runs: list[tuple[str, float, int]], store: Path, jobs: int) -> None:
    """Train the missing runs in ``jobs`` processes: spawned ones, since a forked one cannot use CUDA."""
    missing = [run for run in runs if not _path(*run, store).exists()]
    with ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        try:
            for future in tqdm(
                [pool.submit(_train, *run, store) for run in missing], unit="run", disable=None
            ):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _trace(name: str, lr: float, seed: int, store: Path) -> Trace:
    if not (path := _path(name, lr, seed, store)).exists():
        _train(name, lr, seed, store)
    return Trace.load(path)


def _train(name: str, lr: float, seed: int, store: Path) -> None:
    trained = FAMILIES[name].train(lr, seed, stabilizer.EntropyCallback(INTERVAL))
    Trace.of(trained, family=name, lr=lr, seed=seed).save(_path(name, lr, seed, store))


def _path(name: str, lr: float, seed: int, store: Path) -> Path:
    return store / f"{name}_{lr:g}_{seed}.format-{FORMAT}.json"

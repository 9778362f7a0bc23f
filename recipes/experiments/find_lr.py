"""Find a learning rate at which a model trains well, and at twice which it does not."""

import math
from collections.abc import Callable
from functools import partial

from stabilizer.errors import InputError
from stabilizer.records import ALARMS

from ..runner import TrainingResult
from .harm import classify_harm

MAX_RUNS = 12


def find_stable_lr(
    train: Callable[[float], TrainingResult], start: float
) -> tuple[float, dict[float, TrainingResult]]:
    """Return half the lowest harmful learning rate, and every run that the search made.

    The search doubles the learning rate from ``start``, or first halves it if that already fails.
    """
    runs = {start: train(start)}
    while True:
        lowest = min(runs)
        if _failed(runs[lowest]):
            lr = lowest / 2
        elif harmful := _harmful_lrs(runs):
            return min(harmful) / 2, runs
        else:
            lr = max(runs) * 2
        if len(runs) == MAX_RUNS:
            raise InputError(
                f"Found no stable rate next to a harmful one from {lowest:g} to {max(runs):g}. "
                "Start elsewhere with --lr, or train for longer with --steps."
            )
        runs[lr] = train(lr)


def _failed(run: TrainingResult) -> bool:
    return math.isinf(run.final_loss) or any(event.kind in ALARMS for event in run.events)


def _harmful_lrs(runs: dict[float, TrainingResult]) -> list[float]:
    best_lr, best = min(runs.items(), key=lambda item: item[1].final_loss)
    classify = partial(classify_harm, best=best.final_loss, best_lr=best_lr)
    return [lr for lr, run in runs.items() if classify(run.final_loss, lr) == "harmed"]

"""Find the learning rate that a model bears, and whose double it does not."""

import math
from collections.abc import Callable
from functools import partial

from stabilizer.errors import InputError
from stabilizer.records import ALARMS

from ..runner import Run
from .harm import label

MAX_RUNS = 12


def find_pair(train: Callable[[float], Run], start: float) -> tuple[float, dict[float, Run]]:
    """The rate below the lowest harmful one, and every run. A start that already fails is halved first."""
    runs = {start: train(start)}
    while True:
        lowest = min(runs)
        if _failed(runs[lowest]):
            lr = lowest / 2
        elif harmful := _harmful(runs):
            return min(harmful) / 2, runs
        else:
            lr = max(runs) * 2
        if len(runs) == MAX_RUNS:
            raise InputError(
                f"Found no stable rate next to a harmful one from {lowest:g} to {max(runs):g}. "
                "Start elsewhere with --lr, or train for longer with --steps."
            )
        runs[lr] = train(lr)


def _failed(run: Run) -> bool:
    return math.isinf(run.final_loss) or any(event.kind in ALARMS for event in run.events)


def _harmful(runs: dict[float, Run]) -> list[float]:
    best_rate, best = min(runs.items(), key=lambda item: item[1].final_loss)
    judge = partial(label, best=best.final_loss, best_lr=best_rate)
    return [lr for lr, run in runs.items() if judge(run.final_loss, lr) == "harmed"]

"""Whether a learning rate harmed a run, judged by final loss alone."""

from typing import Literal

HARMED, FINE = 0.1, 0.02  # above the best loss, both as a share of it and in nats


def label(loss: float, lr: float, *, best: float, best_lr: float) -> Literal["harmed", "fine", "between"]:
    """``best`` is the lowest final loss at any rate, with everything else the same."""
    if lr <= best_lr or loss - best <= FINE * max(best, 1):
        return "fine"
    return "harmed" if loss - best >= HARMED * max(best, 1) else "between"

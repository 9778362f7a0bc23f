"""Whether a learning rate harmed a run, judged by final loss alone."""

from typing import Literal

# How far a final loss is above the best one, both as a share of it and in nats
MIN_HARMED_GAP = 0.1
MAX_FINE_GAP = 0.02


def classify_harm(
    loss: float, lr: float, *, best: float, best_lr: float
) -> Literal["harmed", "fine", "between"]:
    """Class a run with this final ``loss`` and ``lr`` as harmed by its learning rate, fine, or between.

    ``best`` is the lowest final loss at any learning rate, with everything else the same.
    """
    if lr <= best_lr or loss - best <= MAX_FINE_GAP * max(best, 1):
        return "fine"
    return "harmed" if loss - best >= MIN_HARMED_GAP * max(best, 1) else "between"

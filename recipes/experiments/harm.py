"""Whether a learning rate harmed a run, judged by final loss alone."""

HARMED, FINE = 0.15, 0.05


def share_lost(final: float, *, best: float, initial: float) -> float | None:
    """The share of the best run's loss reduction that a run gave up. None if the best learned nothing."""
    return (final - best) / (initial - best) if best < initial else None

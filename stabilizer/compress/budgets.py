"""Sharing a cache budget among layers."""

from collections.abc import Sequence


def layer_budgets(similarity: Sequence[float], mean: int, available: Sequence[int]) -> list[int]:
    """Keys for each layer, ``mean`` on average, in proportion to 1 − q-similarity and at most ``available``.

    A layer whose queries are alike will go on looking where it has looked, and so needs fewer keys.

    >>> layer_budgets([0.9, 0.8, 0.6, 0.4], 96, [968] * 4)
    [30, 59, 118, 177]
    """
    preference = [max(1 - value, 1e-12) for value in similarity]  # all equal where every similarity is 1
    total, whole = mean * len(preference), sum(preference)
    wanted = [int(total * part / whole) for part in preference]
    budgets = [min(pair) for pair in zip(wanted, available, strict=True)]
    _share(sum(wanted) - sum(budgets), budgets, available)
    _share(total - sum(budgets), budgets, available)
    return budgets


def _share(extra: int, budgets: list[int], available: Sequence[int]) -> None:
    """Add ``extra`` equally to the layers with room, the remainder to the earliest."""
    while extra and (roomy := [i for i, budget in enumerate(budgets) if budget < available[i]]):
        each, remainder = divmod(extra, len(roomy))
        for rank, layer in enumerate(roomy):
            given = min(each + (rank < remainder), available[layer] - budgets[layer])
            budgets[layer] += given
            extra -= given

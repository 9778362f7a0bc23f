"""``kv_budget``: after each prompt, every layer keeps the keys that its share of the budget allows.

The budget is shared among layers by q-similarity, for each sequence on its own. Within a layer, each KV head
keeps its best-scored keys, which are copied so that the old memory is freed.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import cast

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from .cache import EvictedLayer, bytes_held
from .decoder_hooks import watch_prompts
from .key_scores import KeyScores

WINDOW = 32  # the last tokens, which always stay and whose queries score the rest


@dataclass(frozen=True)
class Eviction:
    """What one prompt's eviction did."""

    kept: Tensor  # [sequences, layers]: tokens held by each KV head
    q_similarity: Tensor  # [sequences, layers]; NaN for a sequence too short to measure
    bytes_before: int
    bytes_after: int


@contextmanager
def kv_budget(model: nn.Module, tokens: int, *, window: int = WINDOW) -> Iterator[Sequence[Eviction]]:
    """Shrink the KV cache to a mean of ``tokens`` a layer after each prompt that runs inside the block.

    Every layer keeps the last ``window`` tokens, whose queries decide the rest: a layer's share grows with
    1 − q-similarity, and each KV head spends it on the keys they attended to most. A sequence of up to
    ``tokens + window`` is left whole, and generated tokens are added on top of the budget.

    Yields a list that gains an ``Eviction`` each time the cache shrinks.
    """
    for name, value in (("tokens", tokens), ("window", window)):
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} is a whole number of tokens, such as 128, got {name}={value!r}.")
    if window < 2:
        raise ValueError(f"q-similarity takes at least two queries, got window={window}. Raise window.")
    if tokens <= window:
        raise ValueError(
            f"A budget of tokens={tokens} is too small: every layer keeps its last window={window} tokens, "
            f"which leaves nothing to share. Pass tokens above {window}, or a smaller window."
        )
    evictions: list[Eviction] = []

    def evict(cache: DynamicCache, scored: list[list[KeyScores]]) -> None:
        sequences = list(zip(*scored, strict=True))
        budgets = [sequence_budgets(layers, tokens, window) for layers in sequences]
        if budgets == [_older_key_counts(layers) for layers in sequences]:
            return
        before = bytes_held(cache)
        kept = shrink(cache, scored, budgets)
        similarity = torch.tensor([[layer.q_similarity for layer in layers] for layers in sequences])
        evictions.append(Eviction(kept, similarity, before, bytes_held(cache)))

    with watch_prompts(model, evict, window=window, longer_than=tokens + window):
        yield evictions


def sequence_budgets(layers: Sequence[KeyScores], tokens: int, window: int) -> list[int]:
    """Return how many of its older keys each layer keeps for one sequence."""
    available = _older_key_counts(layers)
    if sum(available) <= tokens * len(layers) or any(layer.scores is None for layer in layers):
        return available
    for index, layer in enumerate(layers):
        if not math.isfinite(layer.q_similarity):
            raise ValueError(
                f"The queries of layer {index} are not finite, so kv_budget evicted nothing. "
                "Check the weights, or run the model in bfloat16 or float32."
            )
    return layer_budgets([layer.q_similarity for layer in layers], tokens - window, available)


def shrink(cache: DynamicCache, scored: list[list[KeyScores]], budgets: list[list[int]]) -> Tensor:
    """Evict in place, given scores [layer][sequence] and budgets [sequence][layer].

    Returns the tokens that are kept, [sequences, layers].
    """
    kept = []
    for index, sequences in enumerate(scored):
        slots = [found.best(budget[index]) for found, budget in zip(sequences, budgets, strict=True)]
        # A layer at a time, so that the old and the new cache are never both whole.
        cache.layers[index] = EvictedLayer(cast(DynamicLayer, cache.layers[index]), slots)
        kept.append([row.shape[1] for row in slots])
    return torch.tensor(kept).T


def _older_key_counts(layers: Sequence[KeyScores]) -> list[int]:
    return [len(layer.older) for layer in layers]


def layer_budgets(similarity: Sequence[float], mean: int, available: Sequence[int]) -> list[int]:
    """Share out keys, ``mean`` a layer, in proportion to 1 − q-similarity and at most ``available``.

    A layer whose queries are alike will go on looking where it has looked, and so needs fewer keys.

    >>> layer_budgets([0.9, 0.8, 0.6, 0.4], 96, [968] * 4)
    [30, 59, 118, 177]
    """
    preference = [max(1 - value, 1e-12) for value in similarity]  # all equal where every similarity is 1
    total, whole = mean * len(preference), sum(preference)
    wanted = [int(total * part / whole) for part in preference]
    budgets = [min(pair) for pair in zip(wanted, available, strict=True)]
    _distribute(sum(wanted) - sum(budgets), budgets, available)
    _distribute(total - sum(budgets), budgets, available)
    return budgets


def _distribute(extra: int, budgets: list[int], available: Sequence[int]) -> None:
    """Add ``extra`` equally to the layers with room, the remainder to the earliest."""
    while extra and (roomy := [i for i, budget in enumerate(budgets) if budget < available[i]]):
        each, remainder = divmod(extra, len(roomy))
        for rank, layer in enumerate(roomy):
            given = min(each + (rank < remainder), available[layer] - budgets[layer])
            budgets[layer] += given
            extra -= given

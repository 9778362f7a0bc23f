"""Three ways to choose the layers that go."""

import copy
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from stabilizer.compress import prune_layers, rank_layers

from .passages import perplexity, perplexity_change

UNPRUNED = "unpruned"
COMBINED = "influence + q-similarity"
INFLUENCE = "influence alone"
EVEN = "evenly spaced"

BETA = 0.2  # the middle of the values in the TAPPA paper


def evenly_spaced(count: int, layers: int) -> list[int]:
    """``count`` layers that split the stack into equal runs, and so spare its two ends.

    >>> evenly_spaced(4, 30)
    [6, 12, 18, 24]
    """
    return [(index + 1) * layers // (count + 1) for index in range(count)]


def compare_pruning(model: Any, calibration: Tensor, passages: Tensor) -> dict[str, Any]:
    """Rank layers on ``calibration``, and measure perplexity on ``passages`` with up to a fifth removed."""
    ranked = rank_layers(model, calibration, beta=BETA)
    layers = len(ranked.order)
    by_influence = ranked.block_influence.argsort(stable=True).tolist()
    choices: list[tuple[str, list[int]]] = [(UNPRUNED, [])]
    for count in sorted({max(1, round(layers * part / 15)) for part in (1, 2, 3)} - {layers}):
        choices += [
            (COMBINED, sorted(ranked.order[:count])),
            (INFLUENCE, sorted(by_influence[:count])),
            (EVEN, evenly_spaced(count, layers)),
        ]

    @cache  # methods often agree
    @torch.no_grad()
    def losses(*removed: int) -> list[float]:
        same_weights = {id(parameter): parameter for parameter in model.parameters()}
        pruned = prune_layers(copy.deepcopy(model, same_weights), removed)
        return [
            float(F.cross_entropy(pruned(ids[None, :-1], use_cache=False).logits[0].float(), ids[1:]))
            for ids in passages.to(model.device)
        ]

    rows = [
        {
            "method": method,
            "removed": removed,
            "perplexity": perplexity(losses(*removed)),
            "against_influence": perplexity_change(
                losses(*removed), losses(*sorted(by_influence[: len(removed)]))
            ),
            "losses": [round(value, 4) for value in losses(*removed)],
        }
        for method, removed in tqdm(choices, desc="Pruned models", disable=None)
    ]
    return {
        "block_influence": ranked.block_influence.round(decimals=5).tolist(),
        "q_similarity": ranked.q_similarity.round(decimals=5).tolist(),
        "rows": rows,
    }

"""What the last queries of a prompt say about the keys before them.

Decoding is likely to look where the end of the prompt looked. So a key scores the mean of the attention that
those queries paid it, plus a multiple of its variance, and shares that score with its neighbours.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import AttentionCall
from ..stats.logits import attention_map
from ..stats.similarity import pair_similarity

_VARIANCE_WEIGHT = 200.0  # CAKE's, which TAPPA keeps
# A key passes its score on to its neighbours. Mostly to the later ones, because a head that copies from the
# prompt reads on from where it looked last.
_EARLIER_KEYS = 2
_EARLIER_DECAY = 0.5  # for each key of distance
_LATER_KEYS = 47
_LATER_DECAY = 0.9


@dataclass(frozen=True)
class KeyScores:
    """One sequence's keys in one layer. A slot is an index along the cache's tokens; padding has none."""

    recent: Tensor  # slots that always stay
    older: Tensor  # slots that compete
    scores: Tensor | None = None  # [KV heads, older]; None where there is nothing to judge them by
    q_similarity: float = math.nan

    def best(self, count: int) -> Tensor:
        """Return the slots [KV heads or 1, count + recent] that stay, in their order."""
        if self.scores is None:
            return torch.cat([self.older, self.recent])[None]
        chosen = self.older[self.scores.topk(count).indices.sort().values]
        return torch.cat([chosen, self.recent.expand(len(chosen), -1)], dim=1)


def score_keys(call: AttentionCall, real: Tensor, *, kv_heads: int, window: int) -> list[KeyScores]:
    """Score each sequence's keys. ``real`` [B, slots] is False at padding, and ends with the queries."""
    if call.query is None:
        raise ValueError("its queries cannot be told apart by head")
    if call.packing is not None:
        raise ValueError("its sequences are packed, and so cannot be matched with the cache's slots")
    past = real.shape[1] - call.query.shape[2]
    found = []
    for row, flags in enumerate(real):
        slots = flags.nonzero().squeeze(1)
        older, recent = slots[:-window], slots[-window:]
        queries = recent[recent >= past] - past
        if len(queries) < 2 or not len(older):
            found.append(KeyScores(recent, older))
            continue
        with torch.autocast(real.device.type, enabled=False):
            similarity = float(pair_similarity(call.query[row][:, queries]).mean())
            scores = key_scores(attention_map(call, row, None, queries)[..., older], kv_heads)
        found.append(KeyScores(recent, older, scores, similarity))
    return found


def key_scores(weights: Tensor, kv_heads: int) -> Tensor:
    """Return how much each key matters [KV heads, keys], from the attention on it [heads, queries, keys]."""
    variance, mean = torch.var_mean(weights, dim=1)
    own = (mean + _VARIANCE_WEIGHT * variance).unflatten(0, (kv_heads, -1)).mean(1)
    offsets = torch.arange(-_LATER_KEYS, _EARLIER_KEYS + 1, device=own.device)
    shares = torch.where(offsets < 0, _LATER_DECAY, _EARLIER_DECAY) ** offsets.abs()
    return F.conv1d(F.pad(own, (_LATER_KEYS, _EARLIER_KEYS))[:, None], shares.to(own.dtype)[None, None])[:, 0]

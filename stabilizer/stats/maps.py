"""Whole attention maps, one head of one sequence at a time."""

import math

import torch
from torch import Tensor

from ..records import HIDDEN, AttentionCall


def attention_map(call: AttentionCall, sequence: int, head: int, rows: Tensor) -> Tensor:
    """The weights [len(rows), S] that these queries give to the keys, in fp32, before dropout."""
    _, heads, _, keys = call.shape
    b, h = (rows.new_full((1, 1, 1, 1), number) for number in (sequence, head))
    index = b, h, rows.view(1, 1, -1, 1), torch.arange(keys, device=rows.device).view(1, 1, 1, -1)
    mask = None if call.mask is None else call.mask.expand(call.shape)[sequence, head, rows]
    if call.scores is not None:
        logits = call.scores[sequence, head, rows].float()[None, None]
    else:
        assert call.query is not None and call.key is not None
        key = call.key[sequence, head // (heads // call.key.shape[1])]
        logits = (call.query[sequence, head, rows].float() * call.scale @ key.float().T)[None, None]
        if mask is not None and mask.dtype != torch.bool:
            logits = logits + mask
        if call.score_mod is not None:
            logits = call.score_mod(logits, *index).float().expand_as(logits)
    if mask is not None:
        logits = logits.masked_fill(~mask if mask.dtype == torch.bool else mask <= HIDDEN, -math.inf)
    if call.causal:
        logits = logits.masked_fill(index[3] > index[2], -math.inf)
    if call.mask_mod is not None:
        logits = logits.where(call.mask_mod(*index), -math.inf)
    return logits[0, 0].softmax(-1)

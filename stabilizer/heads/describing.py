"""``describe``: capture joined to labels, similarities and RoPE channels.

A label needs a head's whole map, so it looks at one sequence and builds one map at a time. RoPE is undone
before neighbours are compared, or the rotation would pass for a change of content.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..capture import intercept
from ..module_names import module_names
from ..patterns import Patterns
from ..records import AttentionCall
from ..stats.logits import attention_map
from ..stats.masks import real_queries, scores_or_queries
from ..stats.packing import one_sequence, sequence_count
from ..stats.similarity import adjacent_similarity, pair_similarity
from .labels import MIN_TOKENS, Pattern, classify
from .rope import Rope, channel_weights, find_rope, periods, unrotate

MAX_TOKENS = 4096  # one head's map is held whole
_WINDOW = 32  # the last queries, for ``window_similarity``
_THUMBNAIL = 128  # the most rows and columns of a map that is kept


@dataclass(frozen=True)
class LayerHeads:
    """One layer's heads, on the CPU. Each field has an entry per head, or is None where not measured."""

    labels: tuple[str | None, ...] | None = None  # None for a head whose attention is not finite
    share: Tensor | None = None  # of attention that the strongest pattern accounts for
    spacing: tuple[float | None, ...] | None = None  # tokens, as seen in a periodic or seasonal map
    stripe_key: tuple[int | None, ...] | None = None  # the token that a re-access head returns to most
    window_similarity: Tensor | None = None  # all pairs of the last 32 queries, as attention receives them
    adjacent_similarity: Tensor | None = None  # each query and the next, with any known RoPE undone
    key_similarity: Tensor | None = None  # each key and the next, likewise
    dominant_channel: Tensor | None = None
    channel_weight: Tensor | None = None  # the dominant channel's share
    period: Tensor | None = None  # tokens between the diagonals that it predicts
    maps: Tensor | None = None  # [heads, ≤128, ≤128]: the largest weight in each tile of the map


@contextmanager
def describe(
    model: nn.Module,
    *,
    sequence: int = 0,
    rope: Rope | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Iterator[Mapping[str, LayerHeads]]:
    """Say what kind each head is, from the first time its layer runs inside the block.

    Yields a mapping from module name to ``LayerHeads``, in call order. Labels need self-attention over
    at least 32 tokens; padding is left out, and so is whatever follows the first 4,096.

    Args:
        sequence: Which of the batch to describe, or of the packed sequences.
        rope: The model's rotary embedding. By default a model with ``inv_freq`` buffers is run once
            beforehand, on 16 token ids, to find each layer's.
        include, exclude: Globs on module names.
    """
    module_names(model, include, exclude)
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope, such as Rope.from_base(10_000, 64), got {rope!r}.")
    if not isinstance(sequence, int) or sequence < 0:
        raise ValueError(f"sequence must be a position in the batch, from 0, got {sequence!r}.")
    layers: dict[str, LayerHeads] = {}
    problems: dict[str, str] = {}
    ropes: dict[str, Rope] = {}
    if rope is None:
        try:
            ropes = find_rope(model)
        except Exception as error:  # the model takes something other than token ids
            warnings.warn(
                f"stabilizer could not find this model's RoPE ({error!r}). Pass rope=.", stacklevel=3
            )

    def observe(layer: str, call: AttentionCall) -> None:
        if layer not in layers:
            device = scores_or_queries(call).device
            with torch.autocast(device.type, enabled=False):
                layers[layer] = _describe(call, sequence, rope or ropes.get(layer), device)

    def miss(layer: str, reason: str) -> None:
        if layer not in layers:
            layers[layer] = LayerHeads()
            problems.setdefault(reason, layer)

    with intercept(model, include=include, exclude=exclude, observe=observe, miss=miss):
        yield layers
    if not layers:
        warnings.warn(f"stabilizer found no attention in {type(model).__name__} to describe.", stacklevel=3)
    for reason, layer in problems.items():
        warnings.warn(
            f"stabilizer cannot describe {layer or type(model).__name__!r}: {reason}.", stacklevel=3
        )


def _describe(call: AttentionCall, sequence: int, rope: Rope | None, device: torch.device) -> LayerHeads:
    if sequence >= sequence_count(call):
        raise ValueError(f"sequence={sequence} is beyond the batch of {sequence_count(call)}")
    if call.packing is not None or call.lengths is not None:
        call, sequence = one_sequence(call, sequence), 0
    _, heads, queries, keys = call.shape
    real = real_queries(call)
    rows = torch.arange(queries, device=device) if real is None else real[sequence].any(0).nonzero()[:, 0]
    rows = rows[:MAX_TOKENS]
    if len(rows) < 2:
        return LayerHeads()
    same_tokens = queries == keys or bool(call.self_attention)
    query = None if call.query is None else call.query[sequence][:, rows]
    key = call.key[sequence][:, rows] if call.key is not None and same_tokens else None

    found = LayerHeads()
    if query is not None:
        found = replace(found, window_similarity=pair_similarity(query[:, -_WINDOW:]).cpu())
        if rope is not None:
            query, key = unrotate(query, rope), None if key is None else unrotate(key, rope)
        found = replace(found, adjacent_similarity=adjacent_similarity(query).cpu())
    if key is not None:
        found = replace(
            found, key_similarity=adjacent_similarity(key).repeat_interleave(heads // len(key)).cpu()
        )
    if query is not None and key is not None and rope is not None:
        weight, channel = channel_weights(query, key, rope).cpu().max(-1)
        if weight.isfinite().all():
            found = replace(
                found, dominant_channel=channel, channel_weight=weight, period=periods(rope)[channel]
            )
    if not same_tokens or len(rows) < MIN_TOKENS:
        return found

    patterns: list[Pattern | None] = []
    maps = []
    for head in range(heads):
        weights = attention_map(call, sequence, head, rows)[:, rows]
        finite = bool(weights.sum().isfinite())
        patterns.append(classify(weights, None if query is None else query[head]) if finite else None)
        maps.append(F.max_pool2d(weights[None], math.ceil(len(rows) / _THUMBNAIL), ceil_mode=True)[0].cpu())
    return replace(
        found,
        labels=tuple(None if pattern is None else pattern.label for pattern in patterns),
        share=torch.tensor([math.nan if pattern is None else pattern.share for pattern in patterns]),
        spacing=tuple(None if pattern is None else pattern.spacing for pattern in patterns),
        stripe_key=tuple(None if pattern is None else pattern.stripe_key for pattern in patterns),
        maps=torch.stack(maps),
    )

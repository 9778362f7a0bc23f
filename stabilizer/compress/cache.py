"""A cache layer that holds fewer tokens than it has seen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer


class EvictedLayer(DynamicLayer):
    """The keys and values that survived an eviction, followed by every token since.

    Its length is the number of tokens seen, so the model numbers positions as it would with the whole
    cache, and keys keep the rotation of their own position. The model's one mask then fits no layer:
    ``mask`` makes this layer's, and must be asked before each update.
    """

    def __init__(self, source: DynamicLayer, slots: Sequence[Tensor]) -> None:
        """Copy from ``source`` each sequence's ``slots`` [KV heads or 1, kept]."""
        super().__init__()
        keys, values = source.keys, source.values
        assert keys is not None and values is not None
        width = max(row.shape[1] for row in slots)
        index = torch.full((*keys.shape[:2], width), -1, device=keys.device)
        for target, row in zip(index, slots, strict=True):
            target[:, width - row.shape[1] :] = row
        self.lazy_initialization(keys, values)
        self.keys, self.values = (
            torch.take_along_dim(x, index.clamp(min=0)[..., None], 2) for x in (keys, values)
        )
        # Sequences keep different numbers of tokens, and the shorter ones are filled up on the left.
        self.kept = index[:, 0] >= 0
        self.has_filler = any(row.shape[1] < width for row in slots)
        self.seen_at_eviction = source.get_seq_length()
        self._masked = False

    def get_seq_length(self) -> int:
        return super().get_seq_length() + self.seen_at_eviction - self.kept.shape[1]

    def real_slots(self, real: Tensor) -> Tensor:
        """Mark the slots [B, slots] that are not padding, given booleans [B, tokens] for all tokens."""
        if len(real) != len(self.kept):
            raise ValueError(
                f"This cache holds a batch of {len(self.kept)}, and the input is a batch of {len(real)}. "
                "For num_beams or num_return_sequences, call cache.batch_repeat_interleave(n) first."
            )
        return torch.cat([self.kept, real[:, self.seen_at_eviction :].to(self.kept.device)], dim=1)

    def mask(self, shared: Tensor | None, real: Tensor) -> Tensor | None:
        """Return what replaces the model's mask [B, 1, queries, tokens], in the same form."""
        self._masked = True
        queries = real.shape[1] - self.get_seq_length()
        if shared is None and queries == 1 and not self.has_filler:
            return None
        seen = self.real_slots(real)[:, None, None]
        if queries > 1:
            seen = seen.expand(-1, -1, queries, -1).tril(seen.shape[-1] - queries)
        if shared is None or shared.dtype == torch.bool:
            return seen
        return torch.zeros_like(seen, dtype=shared.dtype).masked_fill_(~seen, torch.finfo(shared.dtype).min)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.seen_at_eviction and not self._masked:
            raise ValueError(
                "This cache was shrunk by kv_budget, and each layer now needs its own attention mask. "
                "Continue from it inside `with stabilizer.compress.kv_budget(model, tokens):`."
            )
        self._masked = False
        return super().update(key_states, value_states, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        # Older transformers take a positive number as the length to keep.
        length = tokens_to_remove if tokens_to_remove > 0 else self.get_seq_length() + tokens_to_remove
        if length < self.seen_at_eviction:
            raise ValueError(
                f"kv_budget shrank this cache at {self.seen_at_eviction} tokens, so it cannot be rolled back "
                f"to {length}. Generate without assistant_model and prompt_lookup_num_tokens."
            )
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized = self.has_filler = False
        self.kept, self.seen_at_eviction = self.kept[:, :0], 0

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx.to(self.kept.device))

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self.kept = self.kept[indices]

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self.kept = self.kept.repeat_interleave(repeats, dim=0)


def evicted_layer(cache: DynamicCache, index: int) -> EvictedLayer | None:
    """Return layer ``index`` if tokens are missing from it. A cache made without a config starts empty."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    return layer if isinstance(layer, EvictedLayer) and layer.seen_at_eviction else None


def other_layers(cache: DynamicCache) -> list[str]:
    """Name the classes of the layers that are not a plain list of keys and values."""
    return sorted({type(x).__name__ for x in cache.layers if type(x) not in (DynamicLayer, EvictedLayer)})


def require_dynamic(cache: Any) -> None:
    """Raise unless it is a plain ``DynamicCache``, the only kind that can be shrunk."""
    if cache is None:
        raise ValueError(
            "kv_budget has no cache to shrink. Pass use_cache=True, and call model.eval() if gradient "
            "checkpointing is on."
        )
    if type(cache) is not DynamicCache:
        kind = f"a {type(cache).__name__}"
    elif cache.offloading:
        kind = "an offloaded cache"
    elif others := other_layers(cache):
        kind = f"a cache with {' and '.join(others)}"
    else:
        return
    raise ValueError(
        f"kv_budget cannot shrink {kind}. Use the default DynamicCache: pass no cache of your own, and "
        "set cache_implementation=None."
    )


def bytes_held(cache: DynamicCache) -> int:
    """Return the bytes of storage behind the keys and values. A view counts as all that it keeps alive."""
    return sum(x.untyped_storage().nbytes() for keys, values, *_ in cache for x in (keys, values))

"""Three ways to shrink a KV cache, each applied to the same prefill."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import DynamicCache

from stabilizer.compress import kv_budget
from stabilizer.compress.cache import bytes_held
from stabilizer.compress.decoder_hooks import watch_prompts
from stabilizer.compress.eviction import WINDOW, sequence_budgets, shrink
from stabilizer.compress.key_scores import KeyScores

from .passages import perplexity, perplexity_change

FULL = "full cache"
SIMILARITY = "q-similarity"
EQUAL = "equal budgets"
RECENT = "sink + recent"
_SINKS = 4  # as in StreamingLLM
Setting = tuple[str, int]  # (method, mean tokens a layer)


def budgets_for(prompt_tokens: int) -> list[int]:
    """A half, a quarter, an eighth and a sixteenth of the prompt, where that exceeds the window."""
    return [tokens for tokens in (prompt_tokens // 2**i for i in range(1, 5)) if tokens > WINDOW]


def compare_caches(
    model: Any, passages: Tensor, keys: Sequence[tuple[Tensor, Tensor]], *, prompt_tokens: int
) -> list[dict[str, Any]]:
    """A row for each method and budget: perplexity after the prompt, pass keys found, and bytes held."""
    losses, held, found = (defaultdict[Setting, list[Any]](list) for _ in range(3))
    for passage in tqdm(passages, desc="Continuations", disable=None):
        prompt, rest = passage[:prompt_tokens], passage[prompt_tokens:]
        for setting, size, logits in predictions(model, prompt, rest):
            # The first prediction is made before anything is evicted, so it would flatter every method.
            losses[setting].append(float(F.cross_entropy(logits[1:].float(), rest[1:])))
            held[setting].append(size)
    for prompt, answer in tqdm(keys, desc="Pass keys", disable=None):
        for setting, _, logits in predictions(model, prompt, answer):
            # Greedy decoding gives the answer exactly when each of its tokens ranks first in turn.
            found[setting].append(torch.equal(logits.argmax(-1), answer))
    return [
        {
            "method": method,
            "tokens": tokens,
            "bytes": max(held[method, tokens]),
            "perplexity": perplexity(values),
            "against_full": perplexity_change(values, losses[FULL, prompt_tokens]),
            "against_equal": perplexity_change(values, losses[EQUAL, tokens])
            if method == SIMILARITY
            else None,
            "keys_found": sum(found[method, tokens]),
            "keys_by_depth": "".join(str(int(hit)) for hit in found[method, tokens]),
            "losses": [round(value, 4) for value in values],
        }
        for (method, tokens), values in losses.items()
    ]


@torch.no_grad()
def predictions(model: Any, prompt: Tensor, rest: Tensor) -> Iterator[tuple[Setting, int, Tensor]]:
    """For each setting, the bytes held after ``prompt``, and the logits that predict ``rest``."""
    prefills: list[tuple[DynamicCache, list[list[KeyScores]]]] = []
    with watch_prompts(model, lambda *prefill: prefills.append(prefill), window=WINDOW, longer_than=0):
        first = model(prompt[None].to(model.device), use_cache=True, logits_to_keep=1).logits[0, -1:]
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for setting, cache in _shrunk(*prefills[0]):
        size, logits = bytes_held(cache), first
        if len(rest) > 1:
            with kv_budget(model, len(prompt) + len(rest)):  # supplies the masks, and evicts no more
                later = model(rest[None, :-1].to(model.device), **{keyword: cache}).logits[0]
            logits = torch.cat([first, later])
        yield setting, size, logits.cpu()


def _shrunk(whole: DynamicCache, evidence: list[list[KeyScores]]) -> Iterator[tuple[Setting, DynamicCache]]:
    length, layers = whole.get_seq_length(), [layer for (layer,) in evidence]
    by_position = [[replace(layer, scores=_sinks_then_newest(layer.older))] for layer in layers]
    yield (FULL, length), copy.deepcopy(whole)
    for tokens in budgets_for(length):
        equal = [tokens - WINDOW] * len(layers)
        for method, basis, budgets in (
            (SIMILARITY, evidence, sequence_budgets(layers, tokens, WINDOW)),
            (EQUAL, evidence, equal),
            (RECENT, by_position, equal),
        ):
            cache = copy.copy(whole)
            cache.layers = list(whole.layers)  # eviction replaces layers and leaves the old ones as they are
            shrink(cache, basis, [budgets])
            yield (method, tokens), cache


def _sinks_then_newest(slots: Tensor) -> Tensor:
    return slots.float().masked_fill(slots < _SINKS, torch.inf)[None]

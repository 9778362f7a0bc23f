"""Passages of a text, pass keys hidden in them, and perplexity over them."""

import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stabilizer.errors import InputError

_NEEDLE = "\n\nThe pass key is {0}. Remember it. {0} is the pass key.\n\n"
_QUESTION = "\n\nWhat is the pass key? The pass key is"


def token_ids(tokenizer: Any, text: str) -> Tensor:
    return torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids, dtype=torch.long)


def start_tokens(tokenizer: Any) -> Tensor:
    """Return the start token [1] of a tokenizer that puts one before every text, or an empty tensor."""
    return torch.tensor([i for i in tokenizer("a").input_ids[:1] if i == tokenizer.bos_token_id]).long()


def cut_passages(ids: Tensor, start: Tensor, *, count: int, length: int) -> Tensor:
    """Return passages [count, length] that begin with ``start``, spread over ``ids`` with no overlap."""
    if len(ids) < count * length:
        raise InputError(
            f"The text has {len(ids):,} tokens, and {count} passages of {length:,} take {count * length:,}. "
            "Pass a longer --text, or lower --passages or --prompt-tokens."
        )
    step = len(ids) // count
    return torch.stack([torch.cat([start, ids[i * step :][: length - len(start)]]) for i in range(count)])


def pass_keys(
    tokenizer: Any, passages: Tensor, *, count: int, length: int, seed: int
) -> list[tuple[Tensor, Tensor]]:
    """Make prompts of ``length`` tokens that hide five digits at evenly spaced depths, with the answers."""
    draw, question, cases = random.Random(seed), token_ids(tokenizer, _QUESTION), []
    for index in range(count):
        key = draw.randrange(10_000, 100_000)
        needle = token_ids(tokenizer, _NEEDLE.format(key))
        filler = passages[index % len(passages), : length - len(needle) - len(question)]
        depth = math.ceil((index + 0.5) / count * len(filler))
        answer = token_ids(tokenizer, f"{_QUESTION} {key}")[len(question) :]
        cases.append((torch.cat([filler[:depth], needle, filler[depth:], question]), answer))
    return cases


def perplexity(losses: Sequence[float]) -> float:
    """Return the perplexity of equally long passages, from their mean losses in nats."""
    return math.exp(statistics.fmean(losses))


def perplexity_change(losses: Sequence[float], baseline: Sequence[float]) -> dict[str, float | None]:
    """Return the relative change in perplexity on the same passages, and its standard error over them."""
    differences = [loss - base for loss, base in zip(losses, baseline, strict=True)]
    ratio = perplexity(differences)
    measurable = len(differences) > 1 and math.isfinite(ratio)
    error = ratio * statistics.stdev(differences) / math.sqrt(len(differences)) if measurable else None
    return {"change": ratio - 1, "standard_error": error}

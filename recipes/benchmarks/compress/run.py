"""The whole benchmark: check the inputs, then measure."""

import hashlib
import platform
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from stabilizer.compress import kv_budget
from stabilizer.errors import InputError

from .caches import compare_caches
from .layers import compare_pruning
from .passages import cut_passages, pass_keys, start_tokens, token_ids

CONTINUATION = 128  # tokens scored after each prompt
PRUNING_TOKENS = 256  # scored in each passage by each pruned model
_CHARACTERS = 2_000_000  # of the text that are used


@dataclass(frozen=True)
class Workload:
    """The token ids that the benchmark runs on."""

    prompt_tokens: int
    passages: Tensor  # [passages, prompt and continuation]
    calibration: Tensor  # other passages, which rank the layers
    keys: list[tuple[Tensor, Tensor]]


def prepare(
    model: Any, tokenizer: Any, text: str, *, prompt_tokens: int, passages: int, keys: int, seed: int
) -> Workload:
    """Cut the text into a workload. Whatever can be refused is refused here, before any output exists."""
    try:
        with kv_budget(model, prompt_tokens):
            pass
    except ValueError as error:
        raise InputError(f"{error} Pass another --model.") from error
    extra = CONTINUATION + 1
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit is not None and prompt_tokens + extra > limit:
        raise InputError(
            f"The model reads {limit:,} tokens at most, and the continuation takes {extra}. "
            f"Pass --prompt-tokens {limit - extra} or less, or another --model."
        )
    count = passages + -(-passages // 4)
    ids = token_ids(tokenizer, text[:_CHARACTERS])
    pieces = cut_passages(ids, start_tokens(tokenizer), count=count, length=prompt_tokens + extra)
    calibrates = torch.arange(count) % 5 == 0
    scored = pieces[~calibrates]
    hidden = pass_keys(tokenizer, scored, count=keys, length=prompt_tokens, seed=seed)
    return Workload(prompt_tokens, scored, pieces[calibrates, :prompt_tokens], hidden)


def run(model: Any, work: Workload, *, caches: bool = True) -> dict[str, Any]:
    """Compare the ways to shrink the cache and to prune layers, and return the summary."""
    return {
        "device": model.device.type,
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
        "passages": len(work.passages),
        "passages_sha256": hashlib.sha256(str(work.passages.tolist()).encode()).hexdigest()[:16],
        "calibration_passages": len(work.calibration),
        "prompt_tokens": work.prompt_tokens,
        "continuation_tokens": CONTINUATION,
        "pruning_tokens": PRUNING_TOKENS,
        "keys": len(work.keys),
        "caches": compare_caches(model, work.passages, work.keys, prompt_tokens=work.prompt_tokens)
        if caches
        else [],
        "pruning": compare_pruning(model, work.calibration, work.passages[:, : PRUNING_TOKENS + 1]),
    }

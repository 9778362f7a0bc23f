"""What attention entropy responds to, and a model whose sharp heads are healthy."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stabilizer
from stabilizer.cli.output import write_summary

from ..data.tokens import Copy
from ..model import GPT, Architecture
from ..runner import train, warmup_cosine
from .explain_report import draw_copy, draw_entropy

LOGITS = (3.0, 2.1, 1.5, 0.4, -0.2, 1.8, -0.8, 0.9)
TEMPERATURES = (0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20)
HEAD_SIZES = (4, 8, 16, 32, 64, 128, 256)
LENGTHS = (4, 16, 64, 256, 1024, 4096)
KEYS = 16
COPY_STEPS = 400


class _Attention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, scale: float | None) -> Tensor:
        return F.scaled_dot_product_attention(query, key, key, scale=scale)


def explain(folder: Path, *, seed: int, steps: int) -> dict[str, Any]:
    """Write both figures and the summary. Every number comes from ``stabilizer.measure``."""
    torch.manual_seed(seed)
    one, keys = torch.ones(1, 1, 1, 1), torch.tensor(LOGITS).view(1, 1, -1, 1)
    summary: dict[str, Any] = {
        "seed": seed,
        "temperature": {
            "logits": LOGITS,
            "values": TEMPERATURES,
            "entropy": [_entropy(one, keys, 1 / tau) for tau in TEMPERATURES],
        },
        "head_size": {
            "keys": KEYS,
            "values": HEAD_SIZES,
            "scaled": [_entropy(*_random(KEYS, size), None) for size in HEAD_SIZES],
            "unscaled": [_entropy(*_random(KEYS, size), 1.0) for size in HEAD_SIZES],
        },
        "length": {"values": LENGTHS, "entropy": [_entropy(*_random(n, 64), None) for n in LENGTHS]},
        "copy": _copy(seed, steps),
    }
    write_summary(folder / "summary.json", summary)
    draw_entropy(summary, folder / "entropy.png")
    draw_copy(summary["copy"], folder / "copy.png")
    return summary


@torch.no_grad()
def spans_by_position(model: nn.Module, tokens: Tensor) -> Tensor:
    """Return the effective span [layers, heads, positions] of a causal model.

    A longer prefix leaves the earlier queries as they were, so its total entropy grows by the new query's.
    """
    totals = []
    for length in range(1, tokens.shape[1] + 1):
        with stabilizer.measure(model) as layers:
            model(tokens[:, :length])
        totals.append(length * _stack(layers, "entropy").double())
    return torch.stack(totals, -1).diff(prepend=torch.zeros_like(totals[0])[..., None]).exp()


def _random(keys: int, size: int) -> tuple[Tensor, Tensor]:
    """Standard normal queries and keys: fewer draws of longer sequences, whose entropy varies less."""
    draws = math.ceil(8192 / keys)
    return torch.randn(draws, 1, 32, size), torch.randn(draws, 1, keys, size)


def _entropy(query: Tensor, key: Tensor, scale: float | None) -> float:
    attention = _Attention()
    with stabilizer.measure(attention) as layers:
        attention(query, key, scale)
    return _stack(layers, "entropy").item()


def _stack(layers: Any, statistic: str) -> Tensor:
    return torch.stack([getattr(stats, statistic) for stats in layers.values()])


def _copy(seed: int, steps: int) -> dict[str, Any]:
    task = Copy()
    torch.manual_seed(seed)
    model = GPT(Architecture(layers=2), vocab=task.vocab, length=task.length)
    schedule, monitor = warmup_cosine(steps, warmup=steps // 10), stabilizer.EntropyCallback()
    run = train(
        model,
        task,
        lr=0.008,
        steps=steps,
        seed=seed,
        schedule=schedule,
        monitor=monitor,
        progress="Copy task",
    )
    tokens = torch.randint(task.vocab, (64, task.length))
    with torch.no_grad(), stabilizer.measure(model) as layers:
        predicted = model(tokens).argmax(-1)
    return {
        "back": task.back,
        "steps": steps,
        "final_loss": run.final_loss,
        "accuracy": (predicted[:, task.back :] == tokens[:, : -task.back]).float().mean().item(),
        "events": [{"step": event.step, "kind": event.kind} for event in run.events],
        "normalized_entropy": _stack(layers, "normalized_entropy").double().round(decimals=4).tolist(),
        "span_by_position": spans_by_position(model, tokens).round(decimals=2).tolist(),
    }

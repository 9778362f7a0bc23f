"""Does a temperature help a pretrained model whose demonstrations are noisy? Choose on one split, score
on another."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from stabilizer import temperature
from stabilizer.cli.output import write_summary
from stabilizer.errors import InputError

from .temperature_llm_report import draw
from .word_sorting import QUERIES, Prompt, Scorer, sample_prompts

RESAMPLES = 10_000
MOMENT_PROMPTS = 4  # each gives every head dozens of queries


def compare(
    scorer: Scorer, folder: Path, *, name: str, levels: list[float], prompts: int, seed: int
) -> dict[str, Any]:
    """At each noise level, search for a temperature and score it against 1. Writes a figure and summary."""
    choosing, shots = math.ceil(prompts / 3), scorer.shots
    clean = sample_prompts("choose", min(choosing, MOMENT_PROMPTS), shots=shots, noise=0, seed=seed)
    results = []
    for noise in tqdm(levels, desc="Noise levels", disable=None):
        choose = sample_prompts("choose", choosing, shots=shots, noise=noise, seed=seed)
        score = sample_prompts("score", prompts, shots=shots, noise=noise, seed=seed)
        try:
            found = temperature.search(scorer.model, choose, loss=lambda p: _loss_and_accuracy(scorer, p)[0])
        except ValueError as error:
            raise InputError(f"Cannot search {name}'s temperature: {error}") from error
        plain = torch.stack([_loss_and_accuracy(scorer, prompt) for prompt in score])
        with temperature.attention_temperature(scorer.model, found.tau):
            tuned = torch.stack([_loss_and_accuracy(scorer, prompt) for prompt in score])
        results.append(
            {
                "noise": noise,
                "tau": found.tau,
                "moment_estimate": _moment_estimate(scorer, choose[:MOMENT_PROMPTS], clean),
                "trials": [[tau, loss] for tau, loss in found.trials.items()],
                **{
                    metric: {
                        "at_1": bootstrap_interval(plain[:, i]),
                        "tuned": bootstrap_interval(tuned[:, i]),
                        "change": bootstrap_interval(tuned[:, i] - plain[:, i]),
                    }
                    for i, metric in enumerate(("loss", "accuracy"))
                },
            }
        )
    summary = {
        "model": name,
        "seed": seed,
        "shots": shots,
        "prompts": {"choose": choosing, "score": prompts},
        "queries_per_prompt": QUERIES,
        "levels": results,
    }
    write_summary(folder / "summary.json", summary)
    draw(summary, folder / "llm.png")
    return summary


def bootstrap_interval(values: Tensor) -> dict[str, float]:
    """Return the mean and its 95% interval. Pass one value a prompt, whose queries are not independent."""
    generator = torch.Generator().manual_seed(0)
    means = [
        values[torch.randint(len(values), (RESAMPLES // 100, len(values)), generator=generator)].mean(1)
        for _ in range(100)
    ]
    low, high = torch.cat(means).quantile(torch.tensor([0.025, 0.975])).tolist()
    return {"mean": float(values.mean()), "low": low, "high": high}


def _loss_and_accuracy(scorer: Scorer, prompt: Prompt) -> Tensor:
    """Return [cross-entropy, accuracy] over the prompt's queries."""
    scores, labels = scorer(prompt), torch.tensor([label for _, label in prompt.queries])
    return torch.stack([F.nll_loss(scores, labels), (scores.argmax(-1) == labels).float().mean()])


def _moment_estimate(scorer: Scorer, prompts: list[Prompt], clean: list[Prompt]) -> float | None:
    try:
        return temperature.moment_estimate(
            scorer.model,
            [scorer.sequence(prompt) for prompt in prompts],
            reference=[scorer.sequence(prompt) for prompt in clean],
            run=lambda ids: scorer.model.base_model(ids, use_cache=False),
        )
    except ValueError:  # this model's queries do not favour their own keys
        return None

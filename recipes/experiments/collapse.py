"""Train at a stable learning rate, at twice that rate, and at twice that rate with σReparam."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import stabilizer

from ..hardware import Hardware
from ..output import write_summary
from ..runner import Run, train, warmup_cosine
from ..setups import Setup
from .collapse_report import TITLES, draw


def compare(setup: Setup, folder: Path, *, lr: float, seed: int, hardware: Hardware) -> dict[str, Any]:
    """Run all three from the same weights and batches. Write event files, a figure and the summary."""
    runs, results = {}, {}
    for name, rate in [("baseline", lr), ("doubled", 2 * lr), ("doubled_reparam", 2 * lr)]:
        torch.manual_seed(seed)
        model = setup.model()
        if name == "doubled_reparam":
            stabilizer.sigma_reparam(model, gamma=1.0)
        run = runs[name] = train(
            model,
            setup.task,
            lr=rate,
            steps=setup.steps,
            seed=seed,
            schedule=warmup_cosine(setup.steps, warmup=setup.warmup),
            monitor=stabilizer.EntropyCallback(),
            logdir=folder / name,
            progress=TITLES[name],
            hardware=hardware,
        )
        results[name] = {"lr": rate, **_outcome(run)}
    summary = {**setup.description, "seed": seed, "runs": results}
    write_summary(folder / "summary.json", summary)
    draw(runs, results, folder / "collapse.png")
    return summary


def _outcome(run: Run) -> dict[str, Any]:
    entropy = run.samples[-1].layer_means("normalized_entropy") if run.samples else {}
    logits = run.samples[-1].layer_means("max_logit") if run.samples else {}
    return {
        "final_loss": run.final_loss,
        "normalized_entropy": fmean(entropy.values()) if entropy else None,
        "max_logit": max(logits.values(), default=None),
        "events": [asdict(event) for event in run.events],
    }

"""Train at a stable learning rate, at twice that rate, and at twice that rate with σReparam."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import stabilizer

from ..hardware import Hardware, is_first_rank
from ..output import write_summary
from ..runner import Run
from ..setups import Setup
from .collapse_report import TITLES, draw
from .find_lr import find_pair


def compare(
    setup: Setup, folder: Path, *, lr: float, search: bool, seed: int, hardware: Hardware
) -> dict[str, Any]:
    """Run all three from the same weights and batches. Write event files, a figure and the summary.

    With ``search``, ``lr`` is only where the search for the stable rate starts.
    """

    def train(rate: float, name: str | None = None) -> Run:
        return setup.train(
            setup.build(seed, reparam=name == "doubled_reparam"),
            lr=rate,
            seed=seed,
            monitor=stabilizer.EntropyCallback(min(10, max(setup.steps // 10, 1))),
            logdir=folder / (name or f"lr={rate:g}"),
            progress=TITLES[name] if name else f"Trying {rate:g}",
            hardware=hardware,
        )

    summary = {**setup.description, "seed": seed, "hardware": hardware.describe()}
    if search:
        lr, tried = find_pair(train, lr)
        summary["search"] = [{"lr": rate, **_outcome(tried[rate])} for rate in sorted(tried)]
    rates = {"baseline": lr, "doubled": 2 * lr, "doubled_reparam": 2 * lr}
    runs = {}
    for name, rate in rates.items():
        if search and name != "doubled_reparam":
            runs[name] = tried[rate]
            if is_first_rank():
                (folder / f"lr={rate:g}").rename(folder / name)
        else:
            runs[name] = train(rate, name)
    summary["runs"] = {name: {"lr": rates[name], **_outcome(run)} for name, run in runs.items()}
    if is_first_rank():
        write_summary(folder / "summary.json", summary)
        draw(runs, summary["runs"], folder / "collapse.png")
    return summary


def _outcome(run: Run) -> dict[str, Any]:
    entropy = run.samples[-1].layer_means("normalized_entropy") if run.samples else {}
    logits = run.samples[-1].layer_means("max_logit") if run.samples else {}
    return {
        "final_loss": run.final_loss,
        **({} if run.accuracy is None else {"accuracy": run.accuracy}),
        "normalized_entropy": fmean(entropy.values()) if entropy else None,
        "max_logit": max(logits.values(), default=None),
        "events": [asdict(event) for event in run.events],
    }

"""Train at a good learning rate, and at twice that rate: untreated, with a repair, and with σReparam."""

import time
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import stabilizer
from stabilizer.cli.output import write_summary

from ..hardware import Hardware, is_first_rank
from ..runner import Run
from ..setups import Setup
from .collapse_figures import draw, draw_ladder
from .collapse_report import TITLES, alarms
from .find_lr import find_pair

# The further rates of a ladder, as multiples of the baseline's, by whether the model has σReparam.
LADDER = {False: (2**-2, 2**-1, 2**-0.5, 2**0.5), True: (1, 4)}


def compare(
    setup: Setup,
    folder: Path,
    *,
    lr: float,
    search: bool,
    seed: int,
    hardware: Hardware,
    ladder: bool = False,
) -> dict[str, Any]:
    """Run all four from the same weights and batches. Write event files, a figure and the summary.

    With ``search``, ``lr`` is only where the search for the stable rate starts. ``ladder`` adds the rates
    that show how far the baseline, and σReparam, are from the best plain run.
    """

    def train(rate: float, name: str | None = None, *, reparam: bool = False, action: str = "warn") -> Run:
        title, began = (
            TITLES.get(name or "", f"{'σReparam' if reparam else 'Plain'} at {rate:g}"),
            time.time(),
        )
        run = setup.train(
            setup.build(seed, reparam=reparam),
            lr=rate,
            seed=seed,
            monitor=stabilizer.EntropyCallback(min(10, max(setup.steps // 10, 1)), action),
            logdir=folder / (name or f"{'reparam_' * reparam}lr={rate:g}"),
            progress=title,
            hardware=hardware,
        )
        if is_first_rank():
            said = ", ".join(alarms(_outcome(run, setup))) or "no alarm"
            print(f"{title}: loss {run.final_loss:.3f}, {said} ({time.time() - began:.0f} s)", flush=True)
        return run

    summary = {**setup.description, "seed": seed, "hardware": hardware.describe()}
    plain: dict[float, Run] = {}
    if search:
        lr, plain = find_pair(train, lr)
        summary["search"] = [{"lr": rate, **_outcome(plain[rate], setup)} for rate in sorted(plain)]
    for name, rate in (("baseline", lr), ("doubled", 2 * lr)):
        if rate not in plain:
            plain[rate] = train(rate, name)
        elif is_first_rank():
            (folder / f"lr={rate:g}").rename(folder / name)
    runs = {"baseline": plain[lr], "doubled": plain[2 * lr]}
    runs["doubled_repaired"] = train(2 * lr, "doubled_repaired", action="repair")
    runs["doubled_reparam"] = train(2 * lr, "doubled_reparam", reparam=True)
    summary["runs"] = {
        name: {"lr": lr if name == "baseline" else 2 * lr, **_outcome(run, setup)}
        for name, run in runs.items()
    }
    if is_first_rank():
        write_summary(folder / "summary.json", summary)
        draw(runs, summary["runs"], folder / "collapse.png")
    if not ladder:
        return summary
    summary["ladder"] = []
    for reparam, done in ((False, plain), (True, {2 * lr: runs["doubled_reparam"]})):
        for rate in sorted({*done, *(lr * times for times in LADDER[reparam])}):
            run = done.get(rate) or train(rate, reparam=reparam)
            summary["ladder"].append({"reparam": reparam, "lr": rate, **_outcome(run, setup)})
    if is_first_rank():
        write_summary(folder / "summary.json", summary)
        draw_ladder([summary], folder / "ladder.png")
    return summary


def _outcome(run: Run, setup: Setup) -> dict[str, Any]:
    entropy = run.samples[-1].layer_means("normalized_entropy") if run.samples else {}
    logits = run.samples[-1].layer_means("max_logit") if run.samples else {}
    return {
        "final_loss": run.final_loss,
        **({} if run.accuracy is None else {"accuracy": run.accuracy}),
        **({"stopped_at": len(run.losses)} if len(run.losses) < setup.steps else {}),  # a repair gave up
        "normalized_entropy": fmean(entropy.values()) if entropy else None,
        "max_logit": max(logits.values(), default=None),
        "events": [asdict(event) for event in run.events],
    }

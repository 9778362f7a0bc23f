"""Train at a good learning rate, and at twice that rate: untreated, and under each remedy."""

import time
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import stabilizer
from stabilizer.cli.output import write_summary

from ..hardware import Hardware, is_first_rank
from ..runner import TrainingResult
from ..setups import Setup
from .collapse_figures import draw, draw_lr_sweep
from .collapse_report import ALL_TITLES, TITLES, alarms
from .find_lr import find_stable_lr

# The further learning rates of --ladder, as multiples of the baseline's, by whether the model has σReparam.
SWEEP_LR_FACTORS = {False: (2**-2, 2**-1, 2**-0.5, 2**0.5), True: (1, 4)}
_REMEDIES: dict[str, dict[str, Any]] = {
    "doubled_limited": {"limit_updates": True},
    "doubled_repaired": {"on_collapse": "repair"},
    "doubled_reparam": {"reparam": True},
    "doubled_rescued": {"on_collapse": "rescue"},
    "doubled_clipped": {"qk_clip": 100.0},
}


def compare(
    setup: Setup,
    folder: Path,
    *,
    lr: float,
    search: bool,
    seed: int,
    hardware: Hardware,
    lr_sweep: bool = False,
    all_remedies: bool = False,
) -> dict[str, Any]:
    """Train all runs from the same weights and batches. Write event files, a figure and the summary.

    With ``search``, ``lr`` is only where the search for the stable learning rate starts. ``lr_sweep`` adds
    the learning rates that show how far the baseline, and σReparam, are from the best plain run.
    """

    def train(
        run_lr: float, name: str | None = None, *, reparam: bool = False, **options: Any
    ) -> TrainingResult:
        title = ALL_TITLES.get(name or "", f"{'σReparam' if reparam else 'Plain'} at {run_lr:g}")
        began = time.time()
        run = setup.train(
            setup.build(seed, reparam=reparam),
            lr=run_lr,
            seed=seed,
            monitor=stabilizer.EntropyCallback(min(10, max(setup.steps // 10, 1)), **options),
            logdir=folder / (name or f"{'reparam_' * reparam}lr={run_lr:g}"),
            progress=title,
            hardware=hardware,
        )
        if is_first_rank():
            raised = ", ".join(alarms(_outcome(run, setup))) or "no alarm"
            print(f"{title}: loss {run.final_loss:.3f}, {raised} ({time.time() - began:.0f} s)", flush=True)
        return run

    summary = {**setup.description, "seed": seed, "hardware": hardware.describe()}
    plain: dict[float, TrainingResult] = {}
    if search:
        lr, plain = find_stable_lr(train, lr)
        summary["search"] = [{"lr": run_lr, **_outcome(plain[run_lr], setup)} for run_lr in sorted(plain)]
    for name, run_lr in (("baseline", lr), ("doubled", 2 * lr)):
        if run_lr not in plain:
            plain[run_lr] = train(run_lr, name)
        elif is_first_rank():
            (folder / f"lr={run_lr:g}").rename(folder / name)
    runs = {"baseline": plain[lr], "doubled": plain[2 * lr]}
    summary["runs"] = {}
    for name in ALL_TITLES if all_remedies else TITLES:
        run_lr = lr if name == "baseline" else 2 * lr
        runs[name] = runs.get(name) or train(run_lr, name, **_REMEDIES[name])
        summary["runs"][name] = {"lr": run_lr, **_outcome(runs[name], setup)}
        if is_first_rank():  # each time, so that an interruption keeps the runs that are done
            write_summary(folder / "summary.json", summary)
    if is_first_rank():
        draw(runs, summary["runs"], folder / "collapse.png")
    if not lr_sweep:
        return summary
    summary["ladder"] = []
    for reparam, done in ((False, plain), (True, {2 * lr: runs["doubled_reparam"]})):
        for run_lr in sorted({*done, *(lr * times for times in SWEEP_LR_FACTORS[reparam])}):
            run = done.get(run_lr) or train(run_lr, reparam=reparam)
            summary["ladder"].append({"reparam": reparam, "lr": run_lr, **_outcome(run, setup)})
    if is_first_rank():
        write_summary(folder / "summary.json", summary)
        draw_lr_sweep([summary], folder / "ladder.png")
    return summary


def _outcome(run: TrainingResult, setup: Setup) -> dict[str, Any]:
    """Return a run's entry in the summary."""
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

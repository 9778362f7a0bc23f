"""Is low entropy a cause of bad training? Force it, as Zhai et al. did, by dropping the temperature."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import lightning
from rich import box
from rich.table import Table
from torch import nn

import stabilizer
from stabilizer.cli.output import write_summary
from stabilizer.diagnosis import style
from stabilizer.records import Sample
from stabilizer.temperature import attention_temperature

from ..runner import TrainingResult
from ..setups import Setup
from .run_curves import plot_entropy, smooth_loss

TITLES = {"control": "No drop", "during_warmup": "During warm-up", "after_warmup": "After warm-up"}
COLOURS = {"control": style.BLUE, "during_warmup": style.RED, "after_warmup": style.ORANGE}
_WINDOW = 10  # steps of loss to average, few enough to show a spike


class TemperatureDrop(lightning.Callback):
    """Holds the model at temperature ``tau`` from ``step`` until the run ends."""

    def __init__(self, model: nn.Module, *, tau: float, step: int) -> None:
        self.model, self.tau, self.step = model, tau, step
        self.held = ExitStack()

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == self.step:
            self.held.enter_context(attention_temperature(self.model, self.tau))


def compare(setup: Setup, folder: Path, *, tau: float, seed: int) -> dict[str, Any]:
    """Train three runs from the same weights and batches. Write event files, a figure and the summary.

    One has no drop, one drops halfway through the warm-up, and one halfway through the run.
    """
    runs, results = {}, {}
    for name, step in zip(TITLES, (None, setup.warmup // 2, setup.steps // 2), strict=True):
        model = setup.build(seed)
        drop = TemperatureDrop(model, tau=tau, step=setup.steps if step is None else step)
        with drop.held:
            run = runs[name] = setup.train(
                model,
                lr=setup.lr,
                seed=seed,
                monitor=stabilizer.EntropyCallback(),
                callbacks=[drop],
                logdir=folder / name,
                progress=TITLES[name],
            )
        results[name] = {
            "drop_step": step,
            "final_loss": run.final_loss,
            "normalized_entropy": _entropy(run.samples[-1]) if run.samples else None,
            "events": [asdict(event) for event in run.events],
        }
    summary = {**setup.description, "lr": setup.lr, "tau": tau, "seed": seed, "runs": results}
    write_summary(folder / "summary.json", summary)
    _draw(runs, summary, folder / "drop.png")
    return summary


def table(summary: dict[str, Any]) -> Table:
    drawn = Table(
        "Drop", "At step", "Final loss", "Norm. entropy", "Events", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for name, result in summary["runs"].items():
        entropy = result["normalized_entropy"]
        drawn.add_row(
            TITLES[name],
            "" if result["drop_step"] is None else str(result["drop_step"]),
            f"{result['final_loss']:.3f}",
            "not measured" if entropy is None else f"{entropy:.2f}",
            "\n".join(f"{event['kind']} at step {event['step']}" for event in result["events"]) or "none",
        )
    return drawn


def _entropy(sample: Sample) -> float | None:
    layers = sample.layer_means("normalized_entropy")
    return fmean(layers.values()) if layers else None


def _draw(runs: dict[str, TrainingResult], summary: dict[str, Any], path: Path) -> None:
    """Draw the loss above and each layer's entropy below, one column a run, with drop and events marked."""
    with style.figure(path, width=11, height=5.4) as figure:
        axes = figure.subplots(2, len(runs), sharex=True, sharey="row")
        for (name, run), above, below in zip(runs.items(), *axes, strict=True):
            step = summary["runs"][name]["drop_step"]
            drop = "" if step is None else f"τ = {summary['tau']:g} from step {step}, "
            above.set_title(f"{TITLES[name]}\n{drop}final loss {run.final_loss:.2f}")
            above.plot(*smooth_loss(run, _WINDOW), color=COLOURS[name], lw=1.5)
            if step is not None:
                above.plot(
                    *smooth_loss(runs["control"], _WINDOW), color=style.GREY, lw=1, ls=":", label="no drop"
                )
                above.legend(loc="upper right")
                for axis in (above, below):
                    axis.axvline(step, color="black", lw=0.8)
            plot_entropy(below, run, run.events)
        axes[0, 0].set_ylabel("Training loss")

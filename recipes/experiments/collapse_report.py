"""The collapse experiment's table and figure."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.table import Table

from stabilizer.records import ALARMS

from .. import style
from ..runner import FINAL_STEPS, Run

TITLES = {"baseline": "Baseline", "doubled": "Doubled rate", "doubled_reparam": "Doubled rate + σReparam"}
COLOURS = {"baseline": style.BLUE, "doubled": style.RED, "doubled_reparam": style.GREEN}


def table(results: dict[str, dict[str, Any]]) -> Table:
    """One row per run of a summary."""
    columns = [
        ("lr", "Rate", "{:g}"),
        ("final_loss", "Final loss", "{:.3f}"),
        ("accuracy", "Held-out accuracy", "{:.1%}"),
        ("normalized_entropy", "Norm. entropy", "{:.2f}"),
        ("max_logit", "Max logit", "{:,.0f}"),
    ]
    columns = [column for column in columns if column[0] in results["baseline"]]
    drawn = Table("Run", *(header for _, header, _ in columns), "Alarms", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, result in results.items():
        cells = [
            "not measured" if result[key] is None else form.format(result[key]) for key, _, form in columns
        ]
        alarms = [f"{e['kind']} at step {e['step']}" for e in result["events"] if e["kind"] in ALARMS]
        drawn.add_row(TITLES[name], *cells, "[bold red]" + "\n".join(alarms) if alarms else "none")
    return drawn


def draw(runs: dict[str, Run], results: dict[str, dict[str, Any]], path: Path) -> None:
    """Loss above and each layer's normalised entropy below, one column per run, alarms marked."""
    with style.figure(path, width=11, height=5.4) as figure:
        axes = figure.subplots(2, len(runs), sharex=True, sharey="row")
        for (name, run), above, below in zip(runs.items(), *axes, strict=True):
            above.set_title(f"{TITLES[name]}\nrate {results[name]['lr']:g}, final loss {run.final_loss:.2f}")
            if name != "baseline":
                above.plot(*_smooth(runs["baseline"]), color=style.GREY, lw=1, ls=":", label="baseline")
                above.legend(loc="upper right")
            above.plot(*_smooth(run), color=COLOURS[name], lw=2)

            means = [sample.layer_means("normalized_entropy") for sample in run.samples]
            layers = list(run.samples[0].layers) if run.samples else []
            steps = [sample.step for sample in run.samples]
            for i, (layer, colour) in enumerate(zip(layers, style.layer_colours(len(layers)), strict=True)):
                below.plot(steps, [m.get(layer, math.nan) for m in means], color=colour, label=f"layer {i}")
            below.set(xlabel="Step", ylim=(0, 1.03))

            alarms = [event for event in run.events if event.kind in ALARMS]
            for i, event in enumerate(alarms):
                above.axvline(event.step, color=style.RED, ls="--", lw=1.2)
                below.axvline(event.step, color=style.RED, ls="--", lw=1.2)
                label = f" {event.kind} alarm, step {event.step}"
                below.text(event.step, 0.92 - 0.1 * i, label, color=style.RED, weight="bold", clip_on=True)
        axes[0, 0].set_ylabel("Training loss")
        axes[1, 0].set_ylabel("Attention entropy\n(1 = uniform, 0 = one key)")
        axes[1, 0].legend(loc="upper right", ncols=2)


def _smooth(run: Run) -> tuple[range, list[float]]:
    """Trailing means, over a window that grows to the final loss's so that the early fall is not delayed."""
    steps = range(1, len(run.losses) + 1)
    return steps, [fmean(run.losses[step - min(FINAL_STEPS, step // 4 + 1) : step]) for step in steps]

"""The collapse experiment's tables and figure."""

import math
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table

from stabilizer.records import ALARMS

from .. import style
from ..runner import FINAL_STEPS, Run
from .run_curves import plot_entropy, smooth_loss

TITLES = {"baseline": "Baseline", "doubled": "Doubled rate", "doubled_reparam": "Doubled + σReparam"}
COLOURS = {"baseline": style.BLUE, "doubled": style.RED, "doubled_reparam": style.GREEN}
_COLUMNS = [
    ("lr", "Rate", "{:g}"),
    ("final_loss", "Final loss", "{:.3f}"),
    ("accuracy", "Held-out accuracy", "{:.1%}"),
    ("normalized_entropy", "Norm. entropy", "{:.2f}"),
    ("max_logit", "Max logit", "{:,.0f}"),
]
Result = dict[str, Any]


def table(results: dict[str, Result]) -> Table:
    """One row per run of a summary."""
    return _table([(TITLES[name], result) for name, result in results.items()])


def search_table(results: list[Result]) -> Table:
    return _table([("Search", result) for result in results])


def images_found(about: dict[str, Any]) -> str:
    text, skipped = (
        "{images:,} images to train on, {held_out:,} held out, {classes} classes.",
        about["skipped"],
    )
    lines = [text.format(**about)]
    if skipped:
        lines += [
            "Skipped, as they are not images in a class's subfolder:",
            *(f"  {n}" for n in skipped[:10]),
        ]
    if len(skipped) > 10:
        lines.append(f"  and {len(skipped) - 10:,} more, which the summary lists")
    return "\n".join(lines)


def conclusion(results: dict[str, Result], *, searched: bool) -> str:
    baseline, doubled, fixed = (results[name]["final_loss"] for name in TITLES)
    if not 0 < baseline < math.inf:
        return "The baseline's final loss gives nothing to compare with. --find-lr looks for a stable rate."
    plain, wrapped = (
        "diverged" if math.isinf(x) else f"ends at {x / baseline - 1:+.0%}" for x in (doubled, fixed)
    )
    text = f"Beside the baseline's loss, the doubled run {plain}; with σReparam it {wrapped}."
    if not searched and (_alarms(results["baseline"]) or not _alarms(results["doubled"])):
        text += "\nThe limit of stability is not between these two rates. --find-lr looks for it."
    return text


def draw(runs: dict[str, Run], results: dict[str, Result], path: Path) -> None:
    """Loss above and each layer's normalised entropy below, one column per run, alarms marked."""
    with style.figure(path, width=11, height=5.4) as figure:
        axes = figure.subplots(2, len(runs), sharex=True, sharey="row")
        for (name, run), above, below in zip(runs.items(), *axes, strict=True):
            above.set_title(f"{TITLES[name]}\nrate {results[name]['lr']:g}, final loss {run.final_loss:.2f}")
            if name != "baseline":
                baseline = smooth_loss(runs["baseline"], FINAL_STEPS)
                above.plot(*baseline, color=style.GREY, lw=1, ls=":", label="baseline")
                above.legend(loc="upper right")
            above.plot(*smooth_loss(run, FINAL_STEPS), color=COLOURS[name], lw=2)
            alarms = [event for event in run.events if event.kind in ALARMS]
            for event in alarms:
                above.axvline(event.step, color=style.RED, ls="--", lw=1.2)
            plot_entropy(below, run, alarms)
        axes[0, 0].set_ylabel("Training loss")


def _table(rows: list[tuple[str, Result]]) -> Table:
    columns = [column for column in _COLUMNS if column[0] in rows[0][1]]
    numbers = [Column(header.replace(" ", "\n"), justify="right") for _, header, _ in columns]
    drawn = Table(
        Column("Run", no_wrap=True),
        *numbers,
        "Alarms",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for title, result in rows:
        cells = ["unknown" if result[key] is None else form.format(result[key]) for key, _, form in columns]
        alarms = _alarms(result)
        drawn.add_row(title, *cells, "[bold red]" + "\n".join(alarms) if alarms else "none")
    return drawn


def _alarms(result: Result) -> list[str]:
    return [f"{event['kind']} at {event['step']}" for event in result["events"] if event["kind"] in ALARMS]

"""The few-shot temperature experiment's table and figure."""

from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from stabilizer.diagnosis import style


def table(summary: dict[str, Any]) -> Table:
    headers = ("Noise", "τ", "Loss at 1", "Change", "Accuracy at 1", "Change, points")
    caption = "On held-out words and prompts, with 95% intervals"
    drawn = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, caption=caption)
    for level in summary["levels"]:
        loss, accuracy = level["loss"], level["accuracy"]
        drawn.add_row(
            f"{level['noise']:.0%}",
            f"{level['tau']:.2f}",
            f"{loss['at_1']['mean']:.3f}",
            "{mean:+.3f}\n({low:+.3f}, {high:+.3f})".format(**loss["change"]),
            f"{accuracy['at_1']['mean']:.1%}",
            "{:+.1f}\n({:+.1f}, {:+.1f})".format(*(100 * x for x in accuracy["change"].values())),
        )
    return drawn


def draw(summary: dict[str, Any], path: Path) -> None:
    """Draw the search on the left, and held-out loss and accuracy against noise on the right."""
    levels = summary["levels"]
    noise = [100 * level["noise"] for level in levels]
    with style.figure(path, width=11, height=3.8) as figure:
        figure.suptitle(f"{summary['model']}, {summary['shots']} demonstrations")
        searched, *scored = figure.subplots(1, 3)
        for level, colour in zip(levels, style.layer_colours(len(levels)), strict=True):
            searched.plot(
                *zip(*level["trials"], strict=True), ".-", color=colour, label=f"{level['noise']:.0%} wrong"
            )
            searched.plot(
                level["tau"], dict(level["trials"])[level["tau"]], "o", color=colour, ms=8, mfc="none"
            )
        searched.set(title="Search, on the choosing split", xlabel="Temperature", ylabel="Cross-entropy")
        searched.legend()
        for axis, metric, label in zip(
            scored, ("loss", "accuracy"), ("Cross-entropy", "Accuracy"), strict=True
        ):
            for key, name, ink, shift in (
                ("at_1", "Temperature 1", style.GREY, -0.7),
                ("tuned", "Chosen temperature", style.BLUE, 0.7),
            ):
                values = [level[metric][key] for level in levels]
                x = [share + shift for share in noise]
                axis.plot(x, [v["mean"] for v in values], "o-", color=ink, label=name)
                axis.vlines(x, [v["low"] for v in values], [v["high"] for v in values], color=ink)
            axis.set(title="Held out, with 95% intervals", xlabel="Wrong demonstrations (%)", ylabel=label)
            axis.set_xticks(noise)
        scored[0].legend()

"""The collapse experiment's tables and conclusion."""

import math
from typing import Any

from rich import box
from rich.table import Column, Table

from stabilizer.records import ALARMS

TITLES = {
    "baseline": "Baseline",
    "doubled": "Doubled rate",
    "doubled_limited": "Doubled + limit_updates",
    "doubled_repaired": "Doubled + repair",
    "doubled_reparam": "Doubled + σReparam",
}
# --all-remedies adds these. They are left out of the figure and the table of seeds.
ALL_TITLES = TITLES | {"doubled_rescued": "Doubled + rescue", "doubled_clipped": "Doubled + QK-clip"}
_COLUMNS = [
    ("lr", "Rate", "{:.3g}"),
    ("final_loss", "Final loss", "{:.3f}"),
    ("accuracy", "Held-out accuracy", "{:.1%}"),
    ("normalized_entropy", "Norm. entropy", "{:.2f}"),
    ("max_logit", "Max logit", "{:,.0f}"),
]
Result = dict[str, Any]


def table(summary: dict[str, Any]) -> Table:
    """Make a table with a row for each run, after those of any learning-rate sweep or search."""
    further = summary.get("ladder") or summary.get("search", [])
    rows = [("σReparam" if result.get("reparam") else "Plain", result) for result in further]
    return _table(rows + [(ALL_TITLES[name], result) for name, result in summary["runs"].items()], len(rows))


def seeds_table(summaries: list[dict[str, Any]]) -> Table:
    """Make a table of each seed's final losses, relative to its best plain run."""
    headers = ["Best plain", *TITLES.values(), "Alarm at"]
    columns = [Column(header.replace(" ", "\n", 1), justify="right") for header in headers]
    drawn = Table("Seed", *columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for summary in summaries:
        best, runs = best_plain(summary), summary["runs"]
        cells = [_relative_loss(runs[name], best) + "!" * bool(alarms(runs[name])) for name in TITLES]
        step = next((str(e["step"]) for e in runs["doubled"]["events"] if e["kind"] in ALARMS), "none")
        drawn.add_row(str(summary["seed"]), f"{best['final_loss']:.3f} at {best['lr']:.2g}", *cells, step)
    drawn.caption = "! marks a run with an alarm."
    return drawn


def best_plain(summary: dict[str, Any]) -> Result:
    """Return the run without a remedy that has the lowest final loss."""
    tried = [*summary.get("search", []), *summary.get("ladder", [])]
    plain = [
        summary["runs"]["baseline"],
        summary["runs"]["doubled"],
        *(r for r in tried if not r.get("reparam")),
    ]
    return min(plain, key=lambda result: result["final_loss"])


def images_found(about: dict[str, Any]) -> str:
    """Say how many images were read, and which files were skipped."""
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


def conclusion(summary: dict[str, Any]) -> str:
    """Compare the doubled runs with the best plain one in words, and suggest what to try next."""
    best, runs = best_plain(summary), summary["runs"]
    if not 0 < best["final_loss"] < math.inf:
        return "No plain run's final loss gives anything to compare with. --find-lr looks for a stable rate."
    _, doubled, limited, repaired, wrapped = (_relative_loss(runs[name], best) for name in TITLES)
    lines = [
        f"Against the best plain run here (rate {best['lr']:.3g}), the doubled rate ends at {doubled}, "
        f"with limit_updates at {limited}, with a repair at {repaired}, and with σReparam at {wrapped}."
    ]
    if "search" not in summary and (alarms(runs["baseline"]) or not alarms(runs["doubled"])):
        lines.append("The limit of stability is not between these two rates. --find-lr looks for it.")
    elif "ladder" not in summary:
        lines.append("--ladder trains at more rates, to check that no plain run does much better.")
    return "\n".join(lines)


def _relative_loss(result: Result, best: Result) -> str:
    if math.isinf(result["final_loss"]) or not best["final_loss"]:
        return "no finite ratio"
    stopped = f" (stopped at step {result['stopped_at']})" if "stopped_at" in result else ""
    return f"{result['final_loss'] / best['final_loss'] - 1:+.1%}{stopped}"


def _table(rows: list[tuple[str, Result]], first_section: int) -> Table:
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
    for number, (title, result) in enumerate(rows, 1):
        cells = ["unknown" if result[key] is None else form.format(result[key]) for key, _, form in columns]
        raised = "[bold red]" + "\n".join(alarms(result)) if alarms(result) else "none"
        drawn.add_row(title, *cells, raised, end_section=number == first_section)
    return drawn


def alarms(result: Result) -> list[str]:
    """List a run's alarms, such as "collapse at 120"."""
    return [f"{event['kind']} at {event['step']}" for event in result["events"] if event["kind"] in ALARMS]

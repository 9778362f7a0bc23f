"""The benchmark's summary as tables."""

from typing import Any

from rich.table import Table

from .scores import ONSETS, first_alarm

_PARTS = {"held_out": "Held out", "tuning": "Tuning"}


def rule_table(summary: dict[str, Any]) -> Table:
    table = Table("Rule", title="Runs with an alarm")
    columns = [(part, label) for part in _PARTS for label in ("harmed", "fine")]
    for part, label in columns:
        table.add_column(f"{_PARTS[part]}:\n{summary[part]['runs'][label]} {label}", justify="right")
    for rule in summary["tuning"]["rules"]:
        table.add_row(rule, *(str(summary[part]["rules"][rule][label]) for part, label in columns))
    return table


def outcome_table(summary: dict[str, Any]) -> Table:
    table = Table("Median (range), runs", *_PARTS.values(), title="Timing")
    for title, key, style in [
        ("Share of the run before the alarm", "share_of_run", ".0%"),
        ("Steps from a raised rate to the alarm", "steps_after_raise", ".0f"),
        ("Steps from the warning to the alarm", "steps_after_warning", ".0f"),
    ]:
        table.add_row(title, *(_spread(summary[part]["timing"][key], style) for part in _PARTS))
    return table


def remedy_table(summary: dict[str, Any]) -> Table:
    table = Table("Median (range), runs", *_PARTS.values(), title="Lost loss won back")
    lines = [
        ("all harmed runs", "won_back", ".0%"),
        *((f"  {onset}", onset, ".0%") for onset in ONSETS),
        ("cost after a false alarm", "cost_to_fine_runs_with_an_alarm", "+.1%"),
        ("cost to a fine run with any event", "cost_to_fine_runs_with_an_event", "+.1%"),
    ]
    for remedy in ("rescue", "repair"):
        table.add_row(remedy.capitalize(), style="bold")
        for title, key, style in lines:
            table.add_row(f"  {title}", *(_spread(summary[part][remedy][key], style) for part in _PARTS))
    return table


def recommended_table(summary: dict[str, Any]) -> Table:
    table = Table(
        "Runs", "Loss above the best: median (range), runs", "Within 2%", title="The recommended setting"
    )
    for part, title in _PARTS.items():
        for name, spread in summary[part]["recommended"].items():
            table.add_row(f"{title}: {name}", _spread(spread, "+.1%"), str(spread["within_2_percent"]))
    return table


def mistake_table(summary: dict[str, Any]) -> Table:
    table = Table("Family", "Rate", "Seed", "Label", "Events", title="Runs that stabilizer gets wrong")
    for row in summary["runs"]:
        if row["label"] == ("harmed" if first_alarm(row) is None else "fine"):
            events = ", ".join(f"{kind} at {step}" for step, kind in row["events"]) or "none"
            table.add_row(row["family"], f"{row['lr']:g}", str(row["seed"]), row["label"], events)
    return table


def _spread(spread: dict[str, float] | None, style: str) -> str:
    if spread is None:
        return "no runs"
    low, middle, high = (format(spread[key], style) for key in ("min", "median", "max"))
    return f"{middle} ({low} to {high}), {spread['runs']}"

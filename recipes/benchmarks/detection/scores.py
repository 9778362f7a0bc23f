"""Labels from final loss alone, and how each rule and each remedy does against them."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from stabilizer.records import ALARMS

from ...experiments.harm import MAX_FINE_GAP, classify_harm
from .rules import RULES, stabilizer_rule
from .traces import Trace

INTERVALS = (5, 10, 20, 50)
Row = dict[str, Any]
REMEDIES = {  # a row's keys for the final loss, and for the events
    "rescue": ("rescued_loss", "rescue_events"),
    "repair": ("repaired_loss", "repair_events"),
    "recommended": ("recommended_loss", "recommended_events"),
}
ONSETS = ("early", "late", "pretrained")


def score(traces: Sequence[Trace]) -> list[Row]:
    """Return a row for each run of one family and seed: its label, events and each rule's first alarm."""
    best = min(traces, key=lambda trace: trace.final_loss)
    rows = []
    for trace in traces:
        rows.append(
            {
                "family": trace.family,
                "lr": trace.lr,
                "seed": trace.seed,
                "steps": len(trace.losses),
                "final_loss": round(trace.final_loss, 5),
                "best_loss": round(best.final_loss, 5),
                "best_lr": best.lr,
                "label": classify_harm(trace.final_loss, trace.lr, best=best.final_loss, best_lr=best.lr),
                "events": [[event.step, event.kind] for event in trace.events()],
                "alarms": {rule: step for rule, first in RULES.items() if (step := first(trace)) is not None},
                "alarm_by_interval": [stabilizer_rule(trace, every=every) for every in INTERVALS],
            }
        )
    return rows


def totals(rows: Sequence[Row], faults: Sequence[Row]) -> dict[str, Any]:
    """Count the runs, and those with an alarm, by label, and sum up the timing and the remedies."""

    def count(flagged: Sequence[Row]) -> dict[str, int]:
        return {name: sum(row["label"] == name for row in flagged) for name in ("harmed", "fine", "between")}

    return {
        "runs": count(rows),
        "rules": {rule: count([row for row in rows if rule in row["alarms"]]) for rule in RULES},
        "any_event": count([row for row in rows if row["events"]]),
        "by_interval": {
            str(every): count([row for row in rows if row["alarm_by_interval"][i] is not None])
            for i, every in enumerate(INTERVALS)
        },
        "timing": _timing([row for row in rows if row["label"] == "harmed" and first_alarm(row) is not None]),
        **{remedy: _remedy(rows, remedy) for remedy in ("rescue", "repair")},
        "recommended": _recommended(rows, faults),
    }


def first_alarm(row: Row, *, since: int = 0) -> int | None:
    """Return the step of a run's first alarm, if it had one."""
    return next((step for step, kind in row["events"] if kind in ALARMS and step >= since), None)


def loss_recovered(row: Row, remedy: str = "rescue") -> float | None:
    """Return the share of the gap to the best run that a remedy closed, or None if the gap is infinite."""
    gap = row["final_loss"] - row["best_loss"]
    return (row["final_loss"] - row[REMEDIES[remedy][0]]) / gap if math.isfinite(gap) else None


def _timing(caught: Sequence[Row]) -> dict[str, Any]:
    shares = [first_alarm(row) / row["steps"] for row in caught if row["raised_at"] is None]
    raised = [(row["raised_at"], row) for row in caught if row["raised_at"] is not None]
    delays = [step - at for at, row in raised if (step := first_alarm(row, since=at)) is not None]
    leads = [first_alarm(row) - row["events"][0][0] for row in caught if row["events"][0][1] == "warning"]
    return {
        "in_first_quarter": sum(share <= 0.25 for share in shares),
        "share_of_run": _spread(shares),
        "steps_after_raise": _spread(delays),
        "steps_after_warning": _spread(leads),
    }


def _remedy(rows: Sequence[Row], remedy: str) -> dict[str, Any]:
    """Sum up a remedy over all harmed runs, also those that it left alone, and over the fine ones."""
    loss, events = REMEDIES[remedy]
    harmed, fine = (
        [row for row in rows if loss in row and row["label"] == label] for label in ("harmed", "fine")
    )

    def shares(chosen: Sequence[Row]) -> dict[str, float] | None:
        return _spread([share for row in chosen if (share := loss_recovered(row, remedy)) is not None])

    def costs(chosen: Sequence[Row]) -> dict[str, float] | None:
        return _spread([_excess(row[loss], row["final_loss"]) for row in chosen])

    alarmed = [row for row in fine if first_alarm(row) or any(kind in ALARMS for _, kind in row[events])]
    return {
        "won_back": shares(harmed),
        **{onset: shares([row for row in harmed if row["onset"] == onset]) for onset in ONSETS},
        "ended_worse": sum(row[loss] > row["final_loss"] for row in harmed),
        "cost_to_fine_runs_with_an_alarm": costs(alarmed),
        "cost_to_fine_runs_with_an_event": costs([row for row in fine if row[events]]),
        "fine_runs_unchanged": sum(not row[events] for row in fine),
    }


def _recommended(rows: Sequence[Row], faults: Sequence[Row]) -> dict[str, Any]:
    """Compare each run with the best plain one or, below the best learning rate, with its own plain run."""
    groups: dict[str, list[float]] = {}
    for row in (row for row in rows if "recommended_loss" in row):
        is_low = row["lr"] <= row["best_lr"]
        excess = _excess(row["recommended_loss"], row["final_loss"] if is_low else row["best_loss"])
        groups.setdefault("good rate" if is_low else f"too high, {row['onset']}", []).append(excess)
    for row in faults:
        groups.setdefault("jump" if "jump" in row["fault"] else "bad batches and NaN", []).append(
            row["excess"]
        )
    groups["all"] = [excess for group in groups.values() for excess in group]
    return {
        name: {**spread, "within_2_percent": sum(excess <= MAX_FINE_GAP for excess in group)}
        for name, group in groups.items()
        if (spread := _spread(group))
    }


def _excess(loss: float, reference: float) -> float:
    """Return how much higher a loss is: as a share, or in nats for a reference below 1, as the labels are."""
    return (loss - reference) / max(reference, 1)


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    ends = {"min": min(values), "median": median(values), "max": max(values)}
    return {"runs": len(values), **{name: round(value, 3) for name, value in ends.items()}}

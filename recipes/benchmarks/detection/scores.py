"""Labels from final loss alone, and how each rule and the rescue do against them."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from stabilizer.records import ALARMS

from ...experiments.harm import label
from .rules import RULES, ours
from .traces import Trace

INTERVALS = (5, 10, 20, 50)
Row = dict[str, Any]


def score(traces: Sequence[Trace]) -> list[Row]:
    """A row for each run of one family and seed."""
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
                "label": label(trace.final_loss, trace.lr, best=best.final_loss, best_lr=best.lr),
                "events": [[event.step, event.kind] for event in trace.events()],
                "alarms": {rule: step for rule, first in RULES.items() if (step := first(trace)) is not None},
                "alarm_by_interval": [ours(trace, every=every) for every in INTERVALS],
            }
        )
    return rows


def totals(rows: Sequence[Row]) -> dict[str, Any]:
    """Counts of runs, and of runs with an alarm, by label."""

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
        "rescue": _rescue(rows),
    }


def first_alarm(row: Row) -> int | None:
    return next((step for step, kind in row["events"] if kind in ALARMS), None)


def won_back(row: Row) -> float | None:
    """The share of the gap to the best run that rescue closed. None where that gap is infinite."""
    gap = row["final_loss"] - row["best_loss"]
    return (row["final_loss"] - row["rescued_loss"]) / gap if math.isfinite(gap) else None


def _timing(caught: Sequence[Row]) -> dict[str, Any]:
    shares = [first_alarm(row) / row["steps"] for row in caught if row["raised_at"] is None]
    delays = [first_alarm(row) - row["raised_at"] for row in caught if row["raised_at"] is not None]
    leads = [first_alarm(row) - row["events"][0][0] for row in caught if row["events"][0][1] == "warning"]
    return {
        "in_first_quarter": sum(share <= 0.25 for share in shares),
        "share_of_run": _spread(shares),
        "steps_after_raise": _spread(delays),
        "steps_after_warning": _spread(leads),
    }


def _rescue(rows: Sequence[Row]) -> dict[str, Any]:
    """Over all runs: one without an alarm is one that rescue leaves as it is."""
    known = [row for row in rows if "rescued_loss" in row]
    shares = [won_back(row) for row in known if row["label"] == "harmed"]
    costs = [
        row["rescued_loss"] / row["final_loss"] - 1
        for row in known
        if row["label"] == "fine" and first_alarm(row) is not None and row["final_loss"]
    ]
    return {
        "won_back": _spread([share for share in shares if share is not None]),
        "cost_to_fine_runs_with_an_alarm": _spread(costs),
    }


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    ends = {"min": min(values), "median": median(values), "max": max(values)}
    return {"runs": len(values), **{name: round(value, 3) for name, value in ends.items()}}

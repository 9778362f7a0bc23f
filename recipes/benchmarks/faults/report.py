"""The benchmark's summary as tables."""

import math
from typing import Any

from rich import box
from rich.table import Column, Table

from stabilizer.records import CAUSES

from .training import METHODS


def tables(summary: dict[str, Any]) -> list[Table | str]:
    columns = summary["bad_batches"]["skip"]
    losses = _table(
        "Held-out loss over a clean run with as many good batches: median (worst)", "Method", *columns
    )
    for method, spreads in summary["bad_batches"].items():
        losses.add_row(METHODS[method], *map(_spread, spreads.values()))
    others = _table(
        "skip_bad_steps over doing nothing, or for a flipped bit over a clean run", "Fault", "Median (worst)"
    )
    for kind, spread in summary["other_faults"].items():
        others.add_row(kind, _spread(spread))
    causes = _table("Spikes, by the cause that they were given", "Method", "True cause", *CAUSES, "none")
    for method, by_truth in summary["causes"].items():
        for truth, given in by_truth.items():
            counts = (str(given.get(cause, 0)) for cause in (*CAUSES, "None"))
            causes.add_row(METHODS[method], "unknown" if truth == "None" else truth, *counts)
    return [
        losses,
        others,
        causes,
        "Clean runs skipped {skipped} of {steps:,} steps.".format(**summary["clean"]),
    ]


def _spread(spread: dict[str, float] | None) -> str:
    if spread is None:
        return ""
    return "{} ({})".format(
        *(f"{x:+.1%}" if math.isfinite(x) else "NaN" for x in (spread["median"], spread["worst"]))
    )


def _table(title: str, first: str, *others: str) -> Table:
    columns = (Column(name, justify="right") for name in others)
    return Table(first, *columns, title=title, box=box.SIMPLE_HEAD, pad_edge=False)

"""Rows of named values, from a CSV or a JSON file, to segments: which run, tag and step each value has.

A wandb chart's export names its columns "<run> - <tag>", and has each again with "__MIN" and "__MAX".
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...loggers.scalars import LOG_ID
from ..segments import (
    LAYER_ENTROPY,
    USER_TAGS,
    LogSegment,
    SegmentCollector,
    UnreadPart,
    is_never_nan,
    is_sampled,
    may_be_users,
    natural_sort_key,
)

# Best first. Under Lightning and the Trainer, wandb's own "Step" and "_step" count the calls of wandb.log.
STEP_COLUMNS = (
    "trainer/global_step",
    "train/global_step",
    "step",
    "_step",
    "global_step",
    "iteration",
    "iter",
)
_BOUND_SUFFIXES = ("__min", "__max")
_EMPTY_CELLS = ("", "na", "n/a", "#n/a", "null", "none", "-")
_USER_TAGS = {
    form: name for name in reversed(USER_TAGS) for form in (name.lower(), name.lower().replace("_", " "))
}


@dataclass(frozen=True)
class _Row:
    place: str  # such as "line 4"
    steps: dict[str, float]  # by step column
    values: dict[str, float]  # by tag


class RowCollector:
    """Turns a file's rows into segments. A cell that cannot be read is left out, and reported."""

    def __init__(self, path: Path, columns: Iterable[str], to_number: Callable[[Any], float] = float) -> None:
        self.faults: list[str] = []
        self._path, self._to_number = path, to_number
        self._averaged: set[str] = set()  # runs
        headings: dict[str, dict[str, str]] = defaultdict(dict)  # run -> column -> what follows the run
        for column in columns:
            run, _, heading = column.rpartition(" - ")
            headings[run][column] = heading
        shared = _step_columns(headings.get("", {}))
        self._runs = {
            run: _RunColumns(path, own, _step_columns(own) | shared) for run, own in headings.items()
        }
        # Beside a chart's runs, the columns without a run's name are only its axis.
        self._runs = {run: one for run, one in self._runs.items() if one.tags} or {
            "": _RunColumns(path, {}, {})
        }

    def add(self, place: str, cells: Mapping[str, Any]) -> None:
        """Add a row. ``place``, such as "line 4", names it in the report of a fault."""
        for run, columns in self._runs.items():
            if not (values := self._numbers(place, cells, columns.tags)):
                continue
            columns.rows.append(_Row(place, self._numbers(place, cells, columns.steps), values))
            low, high = ([cells.get(column) for column in bound] for bound in columns.bounds)
            if low != high:
                self._averaged.add(run)

    def finish(self, unread: UnreadPart | None = None) -> list[LogSegment]:
        """Return the segments of every run. ``unread`` is what to report if no row had a fault."""
        for columns in self._runs.values():
            self.faults += columns.collect()
        if self.faults:
            rest = f", and there are {len(self.faults) - 1:,} more faults" * (len(self.faults) > 1)
            unread = UnreadPart(f"Part of {self._path.name} could not be read: {self.faults[0]}{rest}.", True)
        segments = []
        for run, columns in self._runs.items():
            for segment in columns.collector.finish(unread, time=math.inf):
                segment.run_name = run
                if run in self._averaged:
                    note = f"{self._path.name} holds means over several runs or steps, as its MIN and MAX "
                    note += "columns differ. Export the chart without grouping, or the run's whole history."
                    segment.unread.append(UnreadPart(note, damaged=True))
                segments.append(segment)
        return segments

    def _numbers(self, place: str, cells: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, float]:
        """Parse the non-empty cells of the columns in ``names``, which maps each to its key in the result."""
        numbers = {}
        for column, name in names.items():
            cell = cells.get(column)
            if cell is None or (isinstance(cell, str) and cell.lower() in _EMPTY_CELLS):
                continue
            try:
                numbers[name] = self._to_number(cell)
            except (TypeError, ValueError):
                self.faults.append(f"{place} has {str(cell)[:40]!r} in place of a number")
        return numbers


class _RunColumns:
    """The columns of one run, and their rows."""

    def __init__(self, path: Path, headings: Mapping[str, str], steps: dict[str, str]) -> None:
        self.collector, self.steps = SegmentCollector(path), steps
        self.rows: list[_Row] = []
        own = {
            column: name for column, name in headings.items() if not name.lower().endswith(_BOUND_SUFFIXES)
        }
        self.collector.learn_prefixes(own.values())
        if not any(self.collector.reads_tag(name) and not may_be_users(name) for name in own.values()):
            self.collector.learn_prefixes(name.lower() for name in own.values())
        tags = {column: tag for column, name in own.items() if (tag := self._tag(name))}
        # The id comes first, as it begins a new segment. Layers come in the order of their numbers.
        order = sorted(
            tags, key=lambda column: (not tags[column].endswith(LOG_ID), natural_sort_key(tags[column]))
        )
        self.tags = {column: tags[column] for column in order}
        self._names = {tag: parts[1] for tag in tags.values() if (parts := self.collector.split_prefix(tag))}
        by_case = {column.lower(): column for column in headings}
        bounded = [c.lower() for c in tags if is_sampled(self._names[tags[c]])]
        bounded = [
            column for column in bounded if all(column + bound in by_case for bound in _BOUND_SUFFIXES)
        ]
        self.bounds = [[by_case[column + bound] for column in bounded] for bound in _BOUND_SUFFIXES]

    def collect(self) -> list[str]:
        """Hand the rows to the collector, and return their faults."""
        rows, faults = self._rows_without_filler(), []
        monitored = [row for row in rows if any(not may_be_users(self._names[tag]) for tag in row.values)]
        axis = max(STEP_COLUMNS, key=lambda name: sum(name in row.steps for row in monitored or rows))
        for row in monitored:
            if not row.steps.get(axis, math.nan).is_integer():
                faults.append(f"{row.place} has no whole number as its step")
        rows = [row for row in rows if row.steps.get(axis, math.nan).is_integer()]
        # wandb numbers the rows as it receives them. Numbers that come again are another run's.
        if len({row.steps["_step"] for row in rows if "_step" in row.steps}) == len(rows):
            rows.sort(key=lambda row: row.steps["_step"])
        # Unless a step was sampled twice, as after a restart, any other order is a spreadsheet's.
        sampled = [
            (tag, row.steps[axis]) for row in rows for tag in row.values if is_sampled(self._names[tag])
        ]
        if len(set(sampled)) == len(sampled):
            rows.sort(key=lambda row: row.steps[axis])
        for row in rows:
            for tag, value in row.values.items():
                self.collector.add_scalar(tag, int(row.steps[axis]), value, time=math.inf)
        return faults + _interleaving_faults(rows, axis)

    def _tag(self, heading: str) -> str | None:
        """Return the tag that a heading stands for, if any. A changed case loses that of the layer's name."""
        lower = heading.lower()
        spellings = (heading, _USER_TAGS.get(lower, lower))
        return next((tag for tag in spellings if self.collector.reads_tag(tag)), None)

    def _rows_without_filler(self) -> list[_Row]:
        """Return the rows without the NaN or 0 that a data frame may have put into its empty cells."""
        never_nan = [tag for tag, name in self._names.items() if is_never_nan(name)]
        filled = any(math.isnan(row.values.get(tag, 0)) for row in self.rows for tag in never_nan)
        rows = []
        for row in self.rows:
            values = {tag: value for tag, value in row.values.items() if not (filled and math.isnan(value))}
            sampled = [tag for tag in values if is_sampled(self._names[tag])]
            if len(sampled) > 1 and not any(values[tag] for tag in sampled):
                values = {tag: value for tag, value in values.items() if value}
            rows.append(_Row(row.place, row.steps, values))
        return rows


def _interleaving_faults(rows: list[_Row], axis: str) -> list[str]:
    """List the rows that give a layer a second value at one step, and so overwrite another run's."""
    return [
        f"{row.place} has other values for the step of the row before, as if of another run"
        for before, row in pairwise(rows)
        if before.steps[axis] == row.steps[axis]
        and any(
            LAYER_ENTROPY in tag and abs(before.values.get(tag, x) - x) > 0 for tag, x in row.values.items()
        )
    ]


def _step_columns(headings: Mapping[str, str]) -> dict[str, str]:
    """Map the columns that hold a step to their names in ``STEP_COLUMNS``."""
    return {column: name.lower() for column, name in headings.items() if name.lower() in STEP_COLUMNS}

"""Reading the table that Lightning's ``CSVLogger`` writes: a column for each tag, and a row for each call.

It may have been through a spreadsheet since, which changes the separator and the decimal mark, and can add
a title or empty rows. A row is read up to its first fault, which is reported.
"""

import csv
import math
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from .stretches import Collector, Stretch, Unread, by_number, names_the_run

_SEPARATORS = ",;\t|"
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "-")
_TITLE_LINES = 20  # at most, above the header


def is_table(path: Path, *, named: bool) -> bool:
    """``named`` is whether the user gave this very file."""
    return path.suffix.lower() in (".csv", ".tsv") if named else path.name == "metrics.csv"


def read_table(path: Path, advance: Callable[[int], object]) -> list[Stretch]:
    collector = Collector(path)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            unread = _read(path, file, collector)
        except csv.Error as error:
            unread = Unread(f"{path.name} could not be read to its end: {error}.", damaged=True)
    advance(path.stat().st_size)
    return collector.finish(unread, time=math.inf)


def _read(path: Path, lines: Iterator[str], collector: Collector) -> Unread | None:
    above: list[str] = []
    if (header := _find_header(lines, above)) is None:
        is_ours = "stabilizer" in "".join(above).replace("\0", "").lower()
        advice = "If it is a Lightning log, save it as CSV in UTF-8."
        return Unread(f'{path.name} has no column "step", so it was not read. {advice}', damaged=is_ours)
    separator, tags = header
    columns = sorted(range(len(tags)), key=lambda i: (not names_the_run(tags[i]), by_number(tags[i])))
    faults: list[str] = []
    last, cut = "", False

    def remembered() -> Iterator[str]:
        nonlocal last
        for last in lines:  # noqa: UP028
            yield last

    rows = csv.reader(remembered(), delimiter=separator)
    for row in rows:
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells == tags:
            continue
        if len(cells) < len(tags) and not last.endswith(("\n", "\r", "\0")):  # a crash can leave zeros
            cut = True
            break
        try:
            if "\0" in last:
                raise ValueError("zero bytes")
            if any(cells[len(tags) :]) or len(cells) <= tags.index("step"):
                raise ValueError(f"{len(cells)} cells under {len(tags)} headings")
            if not (step := _number(cells[tags.index("step")], separator)).is_integer():
                raise ValueError(f"the step {step}")
            for column in columns:
                if (
                    column < len(cells)
                    and cells[column].lower() not in _MISSING
                    and collector.wants(tags[column])
                ):
                    value = _number(cells[column], separator)
                    collector.add_scalar(tags[column], int(step), value, time=math.inf)
        except ValueError as error:
            faults.append(f"line {len(above) + rows.line_num} has {error}")
    if faults:
        rest = f", and {len(faults) - 1:,} more rows have faults" * (len(faults) > 1)
        return Unread(f"Part of {path.name} could not be read: {faults[0]}{rest}.", damaged=True)
    why = "the run was killed or is still writing"
    return Unread(f"The last row of {path.name} could not be read: {why}.", damaged=False) if cut else None


def _find_header(lines: Iterator[str], read: list[str]) -> tuple[str, list[str]] | None:
    """Its separator and the tags. The lines up to it are added to ``read``."""
    for line in islice(lines, _TITLE_LINES + 1):
        read.append(line)
        for separator in _SEPARATORS:
            tags = [tag.strip() for tag in next(csv.reader([line], delimiter=separator), [])]
            tags = ["step" if tag.lower() == "step" else tag for tag in tags]
            if "step" in tags:
                return separator, tags
    return None


def _number(cell: str, separator: str) -> float:
    try:
        return float(cell if separator == "," else cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"{cell[:40]!r} in place of a number") from None

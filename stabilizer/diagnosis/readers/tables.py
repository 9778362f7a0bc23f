"""Reading a CSV file with a column for each tag: Lightning's ``metrics.csv``, or an export from wandb.

It may have been through a spreadsheet since, which changes the separator and the decimal mark, and can add
a title or empty rows.
"""

import csv
import math
import re
from collections.abc import Callable
from pathlib import Path

from ..segments import LogSegment, UnreadPart
from .rows import STEP_COLUMNS, RowCollector

_SEPARATORS = ",;\t|"
# The header is the first line with a step column, since a title may stand above it.
_HEADER = re.compile(rf"(^|[{_SEPARATORS}])[\s\"]*({'|'.join(STEP_COLUMNS)})[\s\"]*([{_SEPARATORS}]|$)", re.I)
_OUR_TAGS = re.compile("stabilizer|attention.*(entropy|logit)", re.I)
_RENAMED_TAGS = re.compile("normali[sz]ed entropy|max logit", re.I)
_SNIFFED_CHARACTERS = 2000  # of the header; the sniffer is slow on thousands of columns


def read_table(path: Path, advance: Callable[[int], object]) -> list[LogSegment]:
    """Read a CSV log. An unusable one gives an empty segment that says what is wrong."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = file.readlines()
    advance(path.stat().st_size)
    start = next((number for number, line in enumerate(lines) if _HEADER.search(line)), None)
    if start is None:
        problem = 'it has no column "step". Save it as CSV in UTF-8, with the step as a chart\'s x-axis'
        return _unreadable(path, problem, lines)
    try:
        segments = _read_rows(path, lines, start)
    except csv.Error as error:
        return _unreadable(path, f"{error}. Save it as CSV in UTF-8", lines)
    found = any(one.steps or one.events or one.unread for one in segments)
    if _OUR_TAGS.search(lines[start]) and (not found or _RENAMED_TAGS.search(lines[start])):
        problem = (
            "it has no values under headings such as stabilizer/normalized_entropy. Keep the tags' names"
        )
        return _unreadable(path, problem, lines)
    return segments


def _read_rows(path: Path, lines: list[str], start: int) -> list[LogSegment]:
    """Parse the lines from the header on, which is at index ``start``."""
    separator = csv.Sniffer().sniff(lines[start][:_SNIFFED_CHARACTERS], _SEPARATORS).delimiter
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    header = [heading.strip() for heading in next(reader)]
    decimal_comma = separator != "," and any(re.search(r"\d,\d", line) for line in lines[start + 1 :])
    rows = RowCollector(path, header, _parse_decimal_comma if decimal_comma else float)
    for row in reader:
        cells, number = [cell.strip() for cell in row], start + reader.line_num
        if not any(cells) or cells == header:
            continue
        if "\0" in lines[number - 1]:  # as a crash can leave
            rows.faults.append(f"line {number} has zero bytes")
        elif len(cells) < len(header) and not lines[number - 1].endswith(("\n", "\r")):
            note = f"The last row of {path.name} could not be read: the run was killed or is still writing."
            return rows.finish(UnreadPart(note, damaged=False))
        elif any(cells[len(header) :]):
            rows.faults.append(f"line {number} has {len(cells)} cells under {len(header)} headings")
        else:
            rows.add(f"line {number}", dict(zip(header, cells, strict=False)))
    return rows.finish()


def _parse_decimal_comma(cell: str) -> float:
    if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell):
        raise ValueError("beside decimal commas, 1.000 may be one or a thousand")
    return float(cell.replace(",", "."))


def _unreadable(path: Path, problem: str, lines: list[str]) -> list[LogSegment]:
    """Return an empty segment that names the problem. It counts as damage only if the table is ours."""
    # In UTF-16, our own tags have zero bytes in them.
    is_ours = any(_OUR_TAGS.search(line.replace("\0", "")) for line in lines)
    return [LogSegment(path, math.inf, unread=[UnreadPart(f"{path.name} was not read: {problem}.", is_ours)])]

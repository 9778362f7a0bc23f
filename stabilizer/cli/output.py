"""Output folders and summaries. Earlier output is never overwritten or mixed with new."""

import json
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import InputError

FORMAT = 1


def new_folder(out: Path | None, *, name: str) -> Path:
    """Create ``out``, which must be new or empty; by default the first free of logs/name, logs/name-2..."""
    try:
        if out is None:
            return _first_free(Path("logs"), name)
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"{out} already holds files. Pass a new or empty folder to --out.")
    except OSError as error:
        raise InputError(
            f"Cannot create {out or 'logs'}: {error.strerror}. Pass another folder to --out."
        ) from error
    return out


def _first_free(parent: Path, name: str) -> Path:
    parent.mkdir(exist_ok=True)
    numbers = count(2)
    folder = parent / name
    while True:
        try:
            folder.mkdir()  # atomic, so two commands started together get different folders
        except FileExistsError:
            folder = parent / f"{name}-{next(numbers)}"
        else:
            return folder


def as_json(summary: dict[str, Any], *, ascii_only: bool = False) -> str:
    """Serialize a summary as strict JSON with a format number. NaN and infinity become null."""
    plain = json.loads(json.dumps({"format": FORMAT, **summary}), parse_constant=lambda _: None)
    return json.dumps(plain, indent=1, ensure_ascii=ascii_only)


def write_summary(path: Path, summary: dict[str, Any]) -> None:
    """Write a summary as JSON, atomically, so that an interruption leaves the earlier one whole."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(as_json(summary) + "\n", encoding="utf-8")
    partial.replace(path)

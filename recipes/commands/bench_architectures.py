"""stabilizer bench architectures"""

import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from stabilizer.cli.options import Out
from stabilizer.errors import InputError


def architectures(
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="A name or glob, such as llama or 'timm/*'. Repeat it for more.", show_default="all"
        ),
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(help="The folder of an earlier run, to check only what it lacks.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds to build a model, or for one run.")] = 20,
    out: Out = None,
) -> None:
    """Check the measured entropy of every architecture in transformers and timm against its own maps."""
    import rich
    from rich.table import Table

    from stabilizer.cli.output import new_folder, write_summary

    from ..benchmarks.architectures import building
    from ..benchmarks.architectures.run import VERDICTS, check_in_subprocess, summarize

    if sys.platform == "win32":
        raise InputError("This benchmark forks a process for each model. Run it on Linux or macOS.")
    if resume and out:
        raise InputError("--resume writes to the folder that it is given. Leave out --out.")
    names = _chosen(building.architectures(), only)
    try:
        results = json.loads((resume / "summary.json").read_bytes())["architectures"] if resume else {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{resume} holds no summary of this benchmark. Pass --resume its folder.") from error
    path = (resume or new_folder(out, name="bench-architectures")) / "summary.json"
    for number, name in enumerate(names, 1):
        if name not in results:
            result = results[name] = check_in_subprocess(name, seconds=timeout)
            write_summary(path, summarize(results))
            detail = result.get("reason") or result.get("check")
            print(
                f"{number}/{len(names)} {name}: {result['verdict']}" + f" ({detail})" * bool(detail),
                flush=True,
            )
    counts = summarize(results)["counts"]
    table = Table("", *VERDICTS)
    for library, row in counts.items():
        table.add_row(library, *map(str, row.values()))
    rich.print(table)
    print(f"Summary: {path}")
    if counts["all"]["wrong"]:
        sys.exit(1)


def _chosen(names: list[str], patterns: list[str] | None) -> list[str]:
    if not names:
        raise InputError("There is nothing to check. Install transformers, timm or both.")
    chosen = set()
    for pattern in patterns or ["*"]:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")}
        if not found:
            raise InputError(f"--only {pattern} matches no architecture. They have names like {names[0]}.")
        chosen |= found
    return sorted(chosen, key=names.index)

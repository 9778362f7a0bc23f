"""stabilizer report"""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError


def report(
    logdirs: Annotated[
        list[Path],
        typer.Argument(metavar="LOGDIR...", help="Folders with TensorBoard event files.", readable=False),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A new .html file, or a new or empty folder.", show_default="a folder under logs/"),
    ] = None,
) -> None:
    """Write one HTML page about your own runs: the verdict, the onset, the layers and what to try."""
    from rich.console import Console
    from rich.text import Text

    from ..diagnose.page import render, tone
    from ..diagnose.runs import read_runs
    from ..diagnose.verdict import judge
    from ..output import new_folder

    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        out = new_folder(out, name="report") / "report.html"
    if out is not None and out.exists():
        raise InputError(f"{out} already exists. Pass a new name to --out.")
    runs = read_runs(logdirs)
    verdicts = [judge(run) for run in runs]
    page = render(runs, verdicts).encode(errors="replace")
    out = out or new_folder(None, name="report") / "report.html"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("xb") as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Pass another path to --out.") from error

    console, inks = Console(soft_wrap=True), {"bad": "bold red", "good": "green", "doubt": "yellow"}
    for run, verdict in zip(runs, verdicts, strict=True):
        status = (verdict.status, inks[tone(verdict.status)])
        console.print(Text.assemble((run.name, "bold"), ": ", status, ". ", verdict.headline))
        for line in filter(None, [verdict.onset, *verdict.advice, *verdict.notes]):
            console.print(Text(f"  {line}"))
    console.print(Text(f"Report: {out}"))

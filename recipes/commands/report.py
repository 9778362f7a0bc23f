"""stabilizer report"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from ..output import as_json, new_folder


def report(
    logdirs: Annotated[
        list[Path],
        typer.Argument(
            metavar="LOGDIR...", help="Folders with TensorBoard event files or metrics.csv.", readable=False
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A new .html file, or a new or empty folder.", show_default="a folder under logs/"),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if an alarm stands, and 2 if the logs cannot tell.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Judge your own runs, and write one HTML page. With --check or --json, only --out writes one."""
    from stabilizer.diagnosis.verdict import judge

    from ..diagnose.page import render
    from ..diagnose.runs import read_runs
    from ..diagnose.terminal import show

    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        out = new_folder(out, name="report") / "report.html"
    if out is not None and out.exists():
        raise InputError(f"{out} already exists. Pass a new name to --out.")
    runs = read_runs(logdirs)
    verdicts = [judge(run) for run in runs]
    if out is not None or not (check or json):
        out = _write(render(runs, verdicts), out)
    if json:
        print(as_json({"runs": [asdict(verdict) for verdict in verdicts]}, ascii_only=True))
    else:
        show(verdicts)
        print(f"Report: {out}\n" if out else "", end="")
    if check and any(verdict.alarm for verdict in verdicts):
        raise typer.Exit(1)
    if check and (damaged := [verdict.name for verdict in verdicts if verdict.damaged]):
        raise InputError(
            f"The log of {damaged[0]} is damaged, and the part that could not be read may hold an alarm. "
            "Fetch it again, or pass only the other runs' folders."
        )
    if check and all(verdict.status == "not measured" for verdict in verdicts):
        raise InputError("Attention was not measured in these runs. Pass the log of a monitored run.")


def _write(page: str, out: Path | None) -> Path:
    out = out or new_folder(None, name="report") / "report.html"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("xb") as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Pass another path to --out.") from error
    return out

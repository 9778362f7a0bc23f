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
            metavar="LOGDIR...",
            help="Folders with TensorBoard logs, metrics.csv or trainer_state.json, or wandb exports.",
            readable=False,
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

    is_folder = out is not None and out.suffix.lower() not in (".html", ".htm")
    if out is not None and out.exists():
        if not is_folder:
            raise InputError(f"{out} already exists. Pass a new name to --out.")
        new_folder(out, name="report")  # refused now, not after the work
    runs = read_runs(logdirs)
    verdicts = [judge(run) for run in runs]
    if out is not None or not (check or json):
        page = render(runs, verdicts)
        out = new_folder(out, name="report") / "report.html" if out is None or is_folder else out
        _write(page, out)
    if json:
        print(as_json({"runs": [asdict(verdict) for verdict in verdicts]}, ascii_only=True))
    else:
        show(verdicts)
        print(f"Report: {out}\n" if out else "", end="")
    if check and any(verdict.alarm for verdict in verdicts):
        raise typer.Exit(1)
    if check and (doubtful := next((verdict for verdict in verdicts if verdict.inconclusive), None)):
        raise InputError(
            f"The log of {doubtful.name} may hide an alarm. {doubtful.notes[0]} Look at that run, or pass "
            "only the other runs' folders."
        )
    if check and all(verdict.status == "not measured" for verdict in verdicts):
        raise InputError("Attention was not measured in these runs. Pass the log of a monitored run.")


def _write(page: str, out: Path) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("xb") as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Pass another path to --out.") from error

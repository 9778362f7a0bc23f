"""``stabilizer report``: verdicts on a user's logs, in the terminal, as JSON and as a page."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import InputError
from .output import as_json, new_folder

if TYPE_CHECKING:
    from ..diagnosis import Findings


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
    from ..diagnosis.page.rendering import render_page
    from .terminal import print_verdicts

    is_folder = out is not None and out.suffix.lower() not in (".html", ".htm")
    if out is not None and out.exists():
        if not is_folder:
            raise InputError(f"{out} already exists. Pass a new name to --out.")
        new_folder(out, name="report")  # refused now, not after the work
    verdicts = _diagnose(logdirs)
    if out is not None or not (check or json):
        page = render_page(verdicts)
        if out is None or is_folder:
            out = new_folder(out, name="report") / "report.html"
        _write_page(page, out)
    if json:
        print(as_json({"runs": [asdict(verdict) for verdict in verdicts]}, ascii_only=True))
    else:
        print_verdicts(verdicts)
        if out is not None:
            print(f"Report: {out}")
    if check:
        _check(verdicts)


def _diagnose(logdirs: list[Path]) -> "Findings":
    """Call ``stabilizer.diagnose``, with a progress bar in a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    from ..diagnosis import diagnose

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Reading", total=1)
        try:
            return diagnose(*logdirs, progress=lambda share: progress.advance(task, share))
        except ValueError as error:
            raise InputError(str(error)) from error


def _check(verdicts: "Findings") -> None:
    """Exit with status 1 if an alarm stands, and raise ``InputError`` if the logs cannot tell."""
    if any(verdict.alarm for verdict in verdicts):
        raise typer.Exit(1)
    for verdict in verdicts:
        if verdict.inconclusive:
            raise InputError(
                f"The log of {verdict.name} may hide an alarm. {verdict.notes[0]} Look at that run, or pass "
                "only the other runs' folders."
            )
    if all(verdict.status == "not measured" for verdict in verdicts):
        raise InputError("Attention was not measured in these runs. Pass the log of a monitored run.")


def _write_page(page: str, out: Path) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("xb") as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Pass another path to --out.") from error

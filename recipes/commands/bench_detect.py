"""stabilizer bench detect"""

from pathlib import Path
from typing import Annotated

import typer

from stabilizer.cli.options import Out

from .stored_runs import checked_families, prepare_store


def detect(
    family: Annotated[
        list[str] | None,
        typer.Option(help="Only this family of runs. Can be repeated.", show_default="the held-out ones"),
    ] = None,
    traces: Annotated[
        Path, typer.Option(help="Where runs are stored. Those already there are replayed, not trained.")
    ] = Path("logs/detect-traces"),
    rescue: Annotated[
        bool, typer.Option(help="Train the runs again with rescue, repair and the recommended setting.")
    ] = True,
    faults: Annotated[
        bool, typer.Option("--faults", help="Inject bad batches and other faults, and score skip_bad_steps.")
    ] = False,
    out: Out = None,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Untreated runs to train side by side.")] = 1,
) -> None:
    """Train runs that fail and runs that do not. Score the alarm beside simpler rules, and the remedies."""
    if faults:
        return _inject_faults(family, traces, out, jobs)
    import rich

    from stabilizer.cli.output import new_folder, write_summary

    from ..benchmarks.detection import report
    from ..benchmarks.detection.families import FAMILIES, HELD_OUT
    from ..benchmarks.detection.run import run

    names = checked_families(family or HELD_OUT, FAMILIES)
    prepare_store(traces, out, option="--traces")
    folder = new_folder(out, name="bench-detect")
    summary = run(names, traces, rescue=rescue, jobs=jobs)
    write_summary(folder / "summary.json", summary)
    treated = [report.remedy_table, report.recommended_table] if rescue else []
    for table in (report.rule_table, report.outcome_table, *treated, report.mistake_table):
        rich.print(table(summary), "")
    print(f"Summary: {folder / 'summary.json'}")


def _inject_faults(family: list[str] | None, store: Path, out: Path | None, jobs: int) -> None:
    import rich

    from stabilizer.cli.output import new_folder, write_summary

    from ..benchmarks.faults.report import tables
    from ..benchmarks.faults.run import run
    from ..benchmarks.faults.scenarios import FAMILIES, HELD_OUT

    names = checked_families(family or HELD_OUT, FAMILIES)
    prepare_store(store, out, option="--traces")
    folder = new_folder(out, name="bench-faults")
    summary = run(names, store, jobs=jobs)
    write_summary(folder / "summary.json", summary)
    rich.print(*tables(summary))
    print(f"Summary: {folder / 'summary.json'}")

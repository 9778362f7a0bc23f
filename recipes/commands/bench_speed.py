"""stabilizer bench speed"""

from enum import StrEnum
from typing import Annotated

import typer

from stabilizer.cli.options import Out

Part = StrEnum(
    "Part", ["step", "callback", "measure", "memory", "counts", "limit", "skip", "reparam", "import"]
)


def speed(
    only: Annotated[list[Part] | None, typer.Option(help="Run just this part. Can be repeated.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Tiny sizes, to see that it runs. The figures mean little.")
    ] = False,
    out: Out = None,
) -> None:
    """Time the monitor, limit_updates, skip_bad_steps and σReparam. About 20 minutes on two idle cores."""
    from stabilizer.cli.output import new_folder

    from ..benchmarks.speed.plan import choose_plan
    from ..benchmarks.speed.report import run

    path = new_folder(out, name="speed") / "summary.json"
    parts = [str(part) for part in Part if not only or part in only]
    run(parts, choose_plan(quick=quick), path, targets=not quick)
    print(f"Summary: {path}")

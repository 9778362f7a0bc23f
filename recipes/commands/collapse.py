"""stabilizer collapse"""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Model(StrEnum):
    gpt = "gpt"


def collapse(
    model: Annotated[Model, typer.Argument(help="What to train.")],
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the weights and the batches.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder.", show_default="a new one under logs/")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A text file.", show_default="the Python manual", readable=False)
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps in each run.")] = None,
) -> None:
    """Double the learning rate, see the collapse flagged, and see σReparam prevent it."""
    from dataclasses import replace

    import rich

    from .. import setups
    from ..experiments.collapse import compare
    from ..experiments.collapse_report import table
    from ..hardware import Hardware
    from ..output import new_folder

    setup = setups.gpt(data=data)
    setup = replace(setup, steps=steps or setup.steps)
    folder = new_folder(out, name=f"collapse-{model}")
    summary = compare(setup, folder, lr=setup.lr, seed=seed, hardware=Hardware())
    rich.print(table(summary["runs"]))
    print(f"Figure:  {folder / 'collapse.png'}")
    print(f"Summary: {folder / 'summary.json'}")
    print(f"Curves:  tensorboard --logdir {shlex.quote(str(folder))}")

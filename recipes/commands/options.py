"""The options that several of the recipes' commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from stabilizer.errors import InputError

Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes everything random.")]
Text = Annotated[
    Path | None, typer.Option(help="A text file.", show_default="the Python manual", readable=False)
]
Steps = Annotated[int | None, typer.Option(min=4, help="Steps in each run.", show_default="the recipe's")]


def check_lr(lr: float | None) -> None:
    """Raise ``InputError`` unless a given ``--lr`` is positive and finite."""
    if lr is not None and not 0 < lr < math.inf:
        raise InputError(f"--lr must be positive and finite, such as 0.008; got {lr}.")

"""The options that commands share, those of the recipes included."""

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[
    Path | None, typer.Option(help="A new or empty folder.", show_default="a new one under logs/")
]

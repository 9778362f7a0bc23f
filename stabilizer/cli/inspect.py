"""``stabilizer inspect``: every attention head of Hugging Face checkpoints."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from .options import Out
from .output import new_folder, write_summary


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def inspect(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Hugging Face names or checkpoint folders.")
    ],
    text: Annotated[Path, typer.Option(help="A UTF-8 text like the model's data.", readable=False)],
    tokens: Annotated[int, typer.Option(min=2, max=4096, help="How much of the text to use.")] = 512,
    tokenizer: Annotated[
        str | None, typer.Option(help="A name or folder.", show_default="each model's own, or another's")
    ] = None,
    out: Out = None,
    device: Annotated[str, typer.Option(help="Such as cuda.")] = "cpu",
    dtype: Annotated[Precision, typer.Option(help="Of the model; statistics are fp32.")] = Precision.float32,
) -> None:
    """Show every attention head of a model, or of a run's checkpoints side by side."""
    from rich.console import Console
    from rich.text import Text

    from ..diagnosis.checkpoints.figures import draw_gallery, draw_heat_maps
    from ..diagnosis.checkpoints.inspection import inspect_all
    from ..diagnosis.checkpoints.tables import (
        describe_findings,
        sharpest_heads_tables,
        summarize,
        summary_table,
        write_heads,
    )

    folder = out and new_folder(out, name="inspect")  # refused now, not after the work
    results, failures = inspect_all(
        models, text, tokens=tokens, tokenizer=tokenizer, device=device, dtype=dtype
    )
    folder = folder or new_folder(None, name="inspect")
    write_heads(results, folder / "heads.csv")
    write_summary(
        folder / "summary.json", {"models": [summarize(r) for r in results], "not_measured": failures}
    )
    draw_heat_maps(results, folder / "heads.png")

    console = Console()
    console.print(summary_table(results), *sharpest_heads_tables(results))
    lines = [
        *describe_findings(results),
        f"Every head: {folder / 'heads.csv'}",
        f"Heat map:   {folder / 'heads.png'}",
    ]
    if draw_gallery(results, folder / "gallery.png"):
        lines.append(f"Gallery:    {folder / 'gallery.png'}")
    console.print(Text("\n".join(lines)), soft_wrap=True)
    if failures:
        raise InputError(
            f"{len(failures)} of the models could not be measured. {' '.join(failures.values())}"
        )

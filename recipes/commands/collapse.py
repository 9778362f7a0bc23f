"""stabilizer collapse"""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .options import Out, Seed, Steps, check_rate

Model = StrEnum("Model", ["gpt", "vit"])
Size = StrEnum("Size", ["small", "large"])


def collapse(
    model: Annotated[Model, typer.Argument(help="What to train.")],
    seed: Seed = 0,
    out: Out = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="gpt: a text file. vit: a folder of IDX files, CIFAR-10 .bin files or class subfolders.",
            show_default="the Python manual, or scikit-learn's digits",
            readable=False,
        ),
    ] = None,
    lr: Annotated[
        float | None, typer.Option(help="The baseline rate, or where --find-lr starts.", show_default=False)
    ] = None,
    find_lr: Annotated[
        bool, typer.Option("--find-lr", help="Double the rate until a run is harmed, and use that pair.")
    ] = False,
    size: Annotated[
        Size, typer.Option(help="large: 10 million parameters, for a GPU. Finds its rate unless given --lr.")
    ] = Size.small,
    steps: Steps = None,
    devices: Annotated[str, typer.Option(help="Lightning's devices, such as 2 or 0,1.")] = "1",
    strategy: Annotated[str, typer.Option(help="Lightning's strategy, such as ddp.")] = "auto",
) -> None:
    """Double the learning rate, see the collapse flagged, and see σReparam prevent it."""
    check_rate(lr)

    import rich

    from .. import setups
    from ..experiments.collapse import compare
    from ..experiments.collapse_report import conclusion, images_found, search_table, table
    from ..hardware import Hardware, is_first_rank
    from ..output import new_folder

    large = size == Size.large
    setup = (setups.gpt if model == Model.gpt else setups.vit)(data=data, large=large).lasting(steps)
    hardware = Hardware(devices=devices, strategy=strategy)
    hardware.check()
    search = find_lr or (large and lr is None)
    folder = new_folder(out, name=f"collapse-{model}") if is_first_rank() else Path()
    if data and model == Model.vit and is_first_rank():
        print(images_found(setup.about))
    lr = lr or (setup.lr / 4 if search else setup.lr)
    summary = compare(setup, folder, lr=lr, search=search, seed=seed, hardware=hardware)
    if is_first_rank():
        if search:
            rich.print(search_table(summary["search"]))
        rich.print(table(summary["runs"]))
        print(conclusion(summary["runs"], searched=search), end="\n\n")
        print(f"Figure:  {folder / 'collapse.png'}")
        print(f"Summary: {folder / 'summary.json'}")
        print(f"Curves:  tensorboard --logdir {shlex.quote(str(folder))}")

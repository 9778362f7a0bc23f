"""stabilizer collapse"""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stabilizer.cli.options import Out

from .options import Seed, Steps, check_lr

Model = StrEnum("Model", ["gpt", "vit"])
Norm = StrEnum("Norm", ["pre", "post"])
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
    lr_sweep: Annotated[
        bool, typer.Option("--ladder", help="Also train at six more rates, to find the best plain one.")
    ] = False,
    all_remedies: Annotated[
        bool, typer.Option("--all-remedies", help="Also train the doubled rate with rescue and with QK-clip.")
    ] = False,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="How many seeds, counted up from --seed.")] = 1,
    norm: Annotated[
        Norm | None,
        typer.Option(help="Where LayerNorm goes.", show_default="post in the small GPT, else pre"),
    ] = None,
) -> None:
    """Double the learning rate, and see the collapse flagged, repaired, and prevented."""
    check_lr(lr)

    import rich

    from stabilizer.cli.output import new_folder

    from .. import setups
    from ..experiments.collapse import compare
    from ..experiments.collapse_figures import draw_lr_sweep
    from ..experiments.collapse_report import conclusion, images_found, seeds_table, table
    from ..hardware import Hardware, is_first_rank

    large = size == Size.large
    if model == Model.gpt and not large and norm != Norm.pre:
        setup = setups.post_norm_gpt(data=data)
    else:
        setup = (setups.gpt if model == Model.gpt else setups.vit)(data=data, large=large)
        setup = setup.with_architecture(norm="post") if norm == Norm.post else setup
    setup, hardware = setup.with_steps(steps), Hardware(devices=devices, strategy=strategy)
    hardware.check()
    search = find_lr or (large and lr is None)
    folder = new_folder(out, name=f"collapse-{model}") if is_first_rank() else Path()
    if data and model == Model.vit and is_first_rank():
        print(images_found(setup.about))
    lr, summaries = lr or (setup.lr / 4 if search else setup.lr), []
    for run_seed in range(seed, seed + seeds):
        seed_folder = folder / f"seed-{run_seed}" if seeds > 1 else folder
        summaries.append(
            compare(
                setup,
                seed_folder,
                lr=lr,
                search=search,
                seed=run_seed,
                hardware=hardware,
                lr_sweep=lr_sweep,
                all_remedies=all_remedies,
            )
        )
    if not is_first_rank():
        return
    if seeds > 1:
        rich.print(seeds_table(summaries))
        if lr_sweep:
            draw_lr_sweep(summaries, folder / "ladder.png")
    else:
        rich.print(table(summaries[0]))
        print(conclusion(summaries[0]), end="\n\n")
    print(f"Figure:  {seed_folder / 'collapse.png'}")
    if lr_sweep:
        print(f"Ladder:  {folder / 'ladder.png'}")
    print(f"Summary: {seed_folder / 'summary.json'}")
    print(f"Curves:  tensorboard --logdir {shlex.quote(str(folder))}")

"""stabilizer temperature"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from stabilizer.cli.options import Out
from stabilizer.errors import InputError

from .options import Seed, Steps, Text, check_lr

app = typer.Typer(no_args_is_help=True, help="Experiments on attention temperature.")


@app.command()
def icl(
    dim: Annotated[int, typer.Option(min=2, max=512, help="Dimensions of the regression.")] = 50,
    length: Annotated[int, typer.Option(min=2, max=10_000, help="Labelled pairs, plus the query.")] = 100,
    prompts: Annotated[int, typer.Option(min=1, max=10**6, help="Simulated for each shift.")] = 6000,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Error against temperature for in-context linear regression under distribution shift."""
    import rich

    from stabilizer.cli.output import new_folder

    from ..experiments.temperature_icl import compare, table

    folder = new_folder(out, name="temperature-icl")
    rich.print(table(compare(folder, dim=dim, length=length, prompts=prompts, seed=seed)))
    _say_where(folder, "icl.png")


@app.command()
def llm(
    model: Annotated[
        str, typer.Option(help="A causal language model: a Hugging Face name or a folder.")
    ] = "openai-community/gpt2",
    noise: Annotated[
        list[float] | None,
        typer.Option(
            help="Share of demonstrations with a wrong label; repeatable.", show_default="0 to 0.75"
        ),
    ] = None,
    shots: Annotated[int, typer.Option(min=4, max=48, help="Demonstrations in a prompt.")] = 16,
    prompts: Annotated[
        int, typer.Option(min=4, max=10_000, help="Prompts to score on; a third as many choose.")
    ] = 36,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Choose a pretrained model's temperature on noisy few-shot prompts, and score it on others."""
    levels = sorted(set(noise or [0.0, 0.25, 0.5, 0.75]))
    if not all(0 <= level <= 1 for level in levels):
        raise InputError(f"--noise is a share between 0 and 1, such as 0.25; got {noise}.")

    import rich

    from stabilizer.cli.output import new_folder
    from stabilizer.diagnosis.checkpoints.loading import load_model, load_tokenizer

    from ..experiments.temperature_llm import compare
    from ..experiments.temperature_llm_report import table
    from ..experiments.word_sorting import Scorer

    scorer = Scorer(load_model(model, causal=True), load_tokenizer(model), shots=shots)
    folder = new_folder(out, name="temperature-llm")
    name = Path(model).resolve().name if Path(model).is_dir() else model
    rich.print(table(compare(scorer, folder, name=name, levels=levels, prompts=prompts, seed=seed)))
    _say_where(folder, "llm.png")


@app.command()
def drop(
    tau: Annotated[float, typer.Option(help="The temperature to drop to.")] = 0.1,
    lr: Annotated[
        float | None, typer.Option(help="Peak learning rate.", show_default="the GPT recipe's baseline")
    ] = None,
    steps: Steps = None,
    data: Text = None,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Force entropy down while a GPT trains: drop the temperature during warm-up, and after it."""
    if not 1e-6 <= tau <= 1e6:
        raise InputError(f"--tau must be between 1e-6 and 1e6, such as 0.1; got {tau}.")
    check_lr(lr)

    from dataclasses import replace

    import rich

    from stabilizer.cli.output import new_folder

    from .. import setups
    from ..experiments.temperature_drop import compare, table

    setup = setups.gpt(data=data)
    setup = replace(setup, lr=lr or setup.lr, warmup=100).with_steps(steps)  # long enough to intervene in
    folder = new_folder(out, name="temperature-drop")
    rich.print(table(compare(setup, folder, tau=tau, seed=seed)))
    _say_where(folder, "drop.png")
    print(f"Curves:  tensorboard --logdir {shlex.quote(str(folder))}")


def _say_where(folder: Path, figure: str) -> None:
    print(f"Figure:  {folder / figure}")
    print(f"Summary: {folder / 'summary.json'}")

"""stabilizer sweep"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .options import Steps, Text, check_rate

Setting = StrEnum("Setting", ["standard", "no-warmup", "no-norm"])
_RATES = [0.008 * 2**i for i in range(7)]


def sweep(
    setting: Annotated[
        list[Setting] | None, typer.Option(help="Only this setting. Can be repeated.", show_default="all")
    ] = None,
    lr: Annotated[
        list[float] | None, typer.Option(help="A peak rate. Can be repeated.", show_default="0.008 to 0.512")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Seeds at each rate.")] = 3,
    steps: Steps = None,
    data: Text = None,
    out: Annotated[Path, typer.Option(help="A new folder, or that of a sweep to go on with.")] = Path(
        "logs/sweep"
    ),
) -> None:
    """Final loss against learning rate, with σReparam, QK-norm, both and neither. Run it again to resume."""
    for rate in lr or []:
        check_rate(rate)

    import rich

    from .. import setups
    from ..experiments.sweep import sweep
    from ..experiments.sweep_report import draw, table

    summary = sweep(
        setups.sweep_gpt(data=data).lasting(steps),
        out,
        settings=[str(name) for name in Setting if not setting or name in setting],
        rates=sorted(set(lr or _RATES)),
        seeds=seeds,
    )
    draw(summary, out / "sweep.png")
    rich.print(table(summary))
    print(f"Figure:  {out / 'sweep.png'}")
    print(f"Summary: {out / 'summary.json'}")

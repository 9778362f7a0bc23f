"""Error against temperature for in-context linear regression, when the test data differs from training."""

from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table
from torch import Tensor

from stabilizer.cli.output import write_summary
from stabilizer.diagnosis import style
from stabilizer.temperature import theory

# Key -> (title, how the test distribution differs from zero means, identity covariances and noise 0.1).
SHIFTS: dict[str, tuple[str, dict[str, Any]]] = {
    "none": ("No shift", {}),
    "small_input_mean": ("Input mean 0.1", {"x_mean": 0.1}),
    "input_mean": ("Input mean 1", {"x_mean": 1.0}),
    "input_covariance": ("Input covariance 2I", {"x_cov": 2.0}),
    "task": ("Task: mean 0.5, covariance 3I", {"w_mean": 0.5, "w_cov": 3.0}),
    "noise": ("Label noise 10", {"noise": 10.0}),
}


def compare(folder: Path, *, dim: int, length: int, prompts: int, seed: int) -> dict[str, Any]:
    """Compute each shift's error by closed form, simulation and Bayes. Write a figure and the summary."""
    layer = theory.ridge_layer(theory.Regression(dim), length)
    results, curves = {}, {}
    for name, (_, shift) in SHIFTS.items():
        test = theory.Regression(dim, **shift)
        best = theory.optimal_temperature(layer, test, length)
        grid = torch.linspace(-1.2, 1.8, 601, dtype=torch.float64).exp() * best  # steps of 0.5%
        taus = torch.cat([torch.tensor([1.0, best], dtype=torch.float64), grid])
        errors = {
            "closed_form": theory.error(layer, test, length, taus),
            "simulation": theory.simulated_error(layer, test, length, taus, prompts=prompts, seed=seed),
            "linear": theory.simulated_error(
                layer, test, length, taus, linear=True, prompts=prompts, seed=seed
            ),
        }
        results[name] = {
            "shift": shift,
            "optimal_tau": best,
            "grid_tau": float(grid[errors["simulation"][2:].argmin()]),
            **{kind: {"at_1": float(e[0]), "at_optimum": float(e[1])} for kind, e in errors.items()},
            "bayes": theory.bayes_error(test, length, prompts=min(prompts, 500), seed=seed),
        }
        curves[name] = grid, {kind: e[2:] for kind, e in errors.items()}
    summary = {"dim": dim, "length": length, "prompts": prompts, "seed": seed, "shifts": results}
    write_summary(folder / "summary.json", summary)
    _draw(results, curves, folder / "icl.png")
    return summary


def table(summary: dict[str, Any]) -> Table:
    headers = ("Shift", "Best τ", "Error at 1", "Error at best", "Bayes")
    drawn = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, caption="Closed form (simulation)")
    for name, result in summary["shifts"].items():
        drawn.add_row(
            SHIFTS[name][0].partition(":")[0],
            f"{result['optimal_tau']:.2f} ({result['grid_tau']:.2f})",
            *(
                f"{result['closed_form'][at]:.1f} ({result['simulation'][at]:.1f})"
                for at in ("at_1", "at_optimum")
            ),
            f"{result['bayes']:.4g}",
        )
    return drawn


def _draw(results: dict[str, Any], curves: dict[str, tuple[Tensor, dict[str, Tensor]]], path: Path) -> None:
    with style.figure(path, width=11, height=6.2) as figure:
        axes = figure.subplots(2, 3)
        for (name, (grid, errors)), axis in zip(curves.items(), axes.flat, strict=True):
            result = results[name]
            axis.plot(grid, errors["closed_form"], color=style.BLUE, lw=2, label="Closed form")
            axis.plot(grid[::40], errors["simulation"][::40], "o", color=style.RED, ms=4, label="Simulation")
            axis.plot(
                grid, errors["linear"], color=style.ORANGE, ls="--", label="Linear attention, simulated"
            )
            axis.axvline(result["optimal_tau"], color=style.GREY, ls=":", label="Optimal temperature")
            axis.axhline(result["bayes"], color=style.GREEN, label="Bayes-optimal")
            axis.set(title=SHIFTS[name][0], xscale="log", yscale="log")
            ticks = [2.0**power for power in range(-4, 16) if grid[0] <= 2.0**power <= grid[-1]]
            axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axis.set_xticks([], minor=True)
            low, high = axis.get_ylim()
            axis.yaxis.set_major_formatter("{x:,.9g}")
            axis.yaxis.set_minor_formatter("{x:,.9g}" if high < 10 * low else "")
        for axis in axes[1]:
            axis.set_xlabel("Temperature")
        for axis in axes[:, 0]:
            axis.set_ylabel("Mean squared error")
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)

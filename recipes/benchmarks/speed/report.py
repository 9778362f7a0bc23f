"""Run the parts, and print and save their figures."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from stabilizer.cli.output import write_summary

from . import callback, counts, exact, imports, reparam
from .plan import Plan
from .timing import Figure

PARTS = {
    "callback": ("EntropyCallback: time added to a training step", callback.figures),
    "measure": ("Exact measure: time beside one fused attention forward", exact.time_figures),
    "memory": ("Exact measure: extra memory", exact.memory_figures),
    "counts": ("One sampled step on a GPU: launches, waits and memory, counted", counts.figures),
    "reparam": ("σReparam: time and memory added to a training step", reparam.figures),
    "import": ("Import: time added to torch's", imports.figures),
}
_FORMATS = {"": "{:,}", "%": "{:+.2f}%", "×": "{:.2f}×", "ms": "{:,.1f} ms", "MB": "{:,.1f} MB"}


def run(parts: Sequence[str], plan: Plan, path: Path, *, targets: bool) -> None:
    """The summary is written after each part, so an interrupted run keeps what it had finished."""
    console = Console(markup=False, highlight=False)
    machine = _machine(plan)
    summary: dict[str, Any] = {"machine": machine, "plan": asdict(plan), "parts": {}}
    console.print(f"{machine['device']}, {machine['threads']} threads, torch {machine['torch']}")
    for part in parts:
        title, measure = PARTS[part]
        console.print(f"\n{title}", style="bold")  # no spinner: its thread would disturb the timings
        figures = list(measure(plan))
        summary["parts"][part] = [asdict(figure) for figure in figures]
        write_summary(path, summary)
        console.print(table(figures, targets=targets))


def table(figures: Sequence[Figure], *, targets: bool) -> Table:
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("Median", "Quartiles", "Rounds")]
    drawn = Table("", *numbers, Column("Target", no_wrap=True), box=box.SIMPLE_HEAD, pad_edge=False)
    case = None
    for figure in figures:
        if figure.case != case:
            case = figure.case
            drawn.add_row(case, style="bold")
        show = _FORMATS[figure.unit].format
        verdict = ""
        if targets and figure.target is not None and figure.value is not None:
            verdict = f"{figure.target:g}: {_verdict(figure)}"
        drawn.add_row(
            f"  {figure.what}",
            "not measured" if figure.value is None else show(figure.value),
            "" if figure.quartiles is None else "{:.2f} to {:.2f}".format(*figure.quartiles),
            str(figure.rounds or ""),
            verdict,
        )
    return drawn


def _verdict(figure: Figure) -> str:
    assert figure.value is not None and figure.target is not None
    low, high = figure.quartiles or (figure.value, figure.value)
    return "met" if high <= figure.target else "missed" if low > figure.target else "in noise"


def _machine(plan: Plan) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if plan.device == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "triton_kernel": plan.device == "cuda" and os.environ.get("STABILIZER_TRITON") == "1",
    }

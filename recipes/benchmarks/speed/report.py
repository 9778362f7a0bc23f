"""Run the parts, and print and save their measurements."""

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
from stabilizer.stats import triton_launch

from . import callback, counts, exact, imports, reparam, skipping, step, update_limit
from .plan import Plan
from .timing import Measurement

PARTS = {
    "step": ("Each option: time added to whole training steps", step.measurements),
    "callback": ("EntropyCallback: time added to a training step", callback.measurements),
    "measure": ("Exact measure: time beside one fused attention forward", exact.time_measurements),
    "memory": ("Exact measure: extra memory", exact.memory_measurements),
    "counts": ("Steps on a GPU: launches, waits and memory, counted", counts.measurements),
    "limit": ("limit_updates: time and memory added to a training step", update_limit.measurements),
    "skip": ("skip_bad_steps: time added to a training step", skipping.measurements),
    "reparam": ("σReparam: time and memory added to a training step", reparam.measurements),
    "import": ("Import: time added to torch's", imports.measurements),
}
_FORMATS = {"": "{:,}", "%": "{:+.2f}%", "×": "{:.2f}×", "ms": "{:,.1f} ms", "MB": "{:,.1f} MB"}


def run(parts: Sequence[str], plan: Plan, path: Path, *, targets: bool) -> None:
    """Run and print each part. Each figure is saved as it comes, so an interruption keeps those done."""
    console = Console(markup=False, highlight=False)
    machine = _machine(plan)
    summary: dict[str, Any] = {"machine": machine, "plan": asdict(plan), "parts": {}}
    console.print(f"{machine['device']}, {machine['threads']} threads, torch {machine['torch']}")
    for part in parts:
        title, measure = PARTS[part]
        console.print(f"\n{title}", style="bold")  # no spinner: its thread would disturb the timings
        measurements = []
        for measurement in measure(plan):
            measurements.append(measurement)
            summary["parts"].setdefault(part, []).append(asdict(measurement))
            write_summary(path, summary)
        console.print(table(measurements, targets=targets))


def table(measurements: Sequence[Measurement], *, targets: bool) -> Table:
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("Median", "Quartiles", "Rounds")]
    drawn = Table("", *numbers, Column("Target", no_wrap=True), box=box.SIMPLE_HEAD, pad_edge=False)
    case = None
    for measurement in measurements:
        if measurement.case != case:
            case = measurement.case
            drawn.add_row(case, style="bold")
        show = _FORMATS[measurement.unit].format
        verdict = ""
        if targets and measurement.target is not None and measurement.value is not None:
            verdict = f"{measurement.target:g}: {_verdict(measurement)}"
        drawn.add_row(
            f"  {measurement.what}",
            "not measured" if measurement.value is None else show(measurement.value),
            "" if measurement.quartiles is None else "{:.2f} to {:.2f}".format(*measurement.quartiles),
            str(measurement.rounds or ""),
            verdict,
        )
    return drawn


def _verdict(measurement: Measurement) -> str:
    assert measurement.value is not None and measurement.target is not None
    low, high = measurement.quartiles or (measurement.value, measurement.value)
    return "met" if high <= measurement.target else "missed" if low > measurement.target else "in noise"


def _machine(plan: Plan) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if plan.device == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "triton_kernel": triton_launch.is_available(torch.device(plan.device)),
    }

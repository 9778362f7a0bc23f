"""Curves of one training run, for the experiments' figures."""

import math
from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes

from stabilizer import Event
from stabilizer.diagnosis import style
from stabilizer.records import ALARMS

from ..runner import TrainingResult


def smooth_loss(run: TrainingResult, window: int) -> tuple[range, list[float]]:
    """Return steps and trailing mean losses. The window starts small, so the early fall is not delayed."""
    steps = range(1, len(run.losses) + 1)
    return steps, [fmean(run.losses[step - min(window, step // 4 + 1) : step]) for step in steps]


def plot_entropy(axes: Axes, run: TrainingResult, events: Sequence[Event]) -> None:
    """Plot each layer's normalised entropy, with ``events`` marked."""
    means = [sample.layer_means("normalized_entropy") for sample in run.samples]
    layers = list(run.samples[0].layers) if run.samples else []
    steps = [sample.step for sample in run.samples]
    for i, (layer, colour) in enumerate(zip(layers, style.layer_colours(len(layers)), strict=True)):
        axes.plot(steps, [m.get(layer, math.nan) for m in means], color=colour, label=f"layer {i}")
    for i, event in enumerate(events):
        ink = style.RED if event.kind in ALARMS else style.GREY
        late = event.step > len(run.losses) / 2
        axes.axvline(event.step, color=ink, ls="--", lw=1.2)
        label, height = f" {event.kind}, step {event.step} ", 0.92 - 0.09 * (i % 8)
        axes.text(event.step, height, label, color=ink, weight="bold", ha="right" if late else "left")
    axes.set(xlabel="Step", ylim=(0, 1.03))
    if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        axes.set_ylabel("Attention entropy\n(1 = uniform, 0 = one key)")
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=8)

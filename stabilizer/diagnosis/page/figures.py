"""The report's figures. Users' names are left to the page, where any script can be shown and searched."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_hex
from matplotlib.ticker import MaxNLocator

from ...loggers.scalars import LOG_Z, MAX_LOGIT, MEAN_ENTROPY, UPDATE_SCALE
from ...records import ALARMS
from .. import style
from ..runs import RunLog
from ..segments import Series
from ..verdict import Verdict

_ENTROPY_TITLE = "Normalised entropy (1 = uniform, 0 = one key)"
_EVENT_COLOURS = {**dict.fromkeys(ALARMS, style.RED), "warning": style.ORANGE}
_CAUSE_COLOURS: dict[str | None, str] = {
    "data": style.ORANGE,
    "weights": style.RED,
    "not_reproducible": style.PURPLE,
}


def run_colours(count: int) -> list[str]:
    """Return a colour for each of ``count`` runs."""
    palette = [style.BLUE, style.RED, style.GREEN, style.ORANGE, style.PURPLE, style.GREY]
    if count <= len(palette):
        return palette[:count]
    return [to_hex(matplotlib.colormaps["turbo"](place)) for place in np.linspace(0.05, 0.95, count)]


def draw_comparison(runs: Sequence[RunLog], verdicts: Sequence[Verdict], path: Path) -> None:
    """Draw the whole-model curves of every run, with a cross at each alarm."""
    with style.figure(path, width=11, height=3.3) as figure:
        loss, entropy, logit = figure.subplots(1, 3, sharex=True)
        for run, verdict, colour in zip(runs, verdicts, run_colours(len(runs)), strict=True):
            alarms = [event.step for event in verdict.events if event.kind in ALARMS]
            curves = (run.loss, run.series.get(MEAN_ENTROPY, {}), run.series.get(MAX_LOGIT, {}))
            for axes, series in zip((loss, entropy, logit), curves, strict=True):
                _plot_series(axes, series, colour)
                marked = {step: series[step] for step in alarms if step in series}
                axes.plot(list(marked), list(marked.values()), "X", color=colour, ms=10, mec="white")
        _label_axes(loss, "Loss")
        _label_axes(entropy, "Mean normalised entropy", ylim=(0, 1.03))
        _label_axes(logit, "Max logit", log=True)


def draw_run(run: RunLog, verdict: Verdict, path: Path) -> None:
    """Draw a run's loss, learning rate and each layer's statistics, with the events marked."""
    names = [layer.name for layer in verdict.layers]
    colours = dict(zip(names, style.layer_colours(len(names)), strict=True))
    routers = run.series_with_prefix("router_entropy/")
    has_signals = bool(run.grad_norm or routers)
    rows = 1 + has_signals + 2 * bool(names)
    with style.figure(path, width=11, height=0.45 + 2.35 * rows) as figure:
        grid = figure.subplots(rows, 2, sharex=True, squeeze=False)
        loss, learning_rate, *by_layer = grid.flat
        if has_signals:
            _draw_signals(by_layer.pop(0), by_layer.pop(0), run, routers)
        for part in [*run.abandoned, run]:
            grey = None if part is run else "#cccccc"
            _plot_series(loss, part.loss, grey or style.BLUE)
            _plot_series(learning_rate, part.learning_rate, grey or style.BLUE)
            for axes, statistic in zip(
                by_layer, ("normalized_entropy", "max_logit", "q_similarity"), strict=False
            ):
                for name, series in part.by_layer(statistic).items():
                    _plot_series(axes, series, grey or colours.get(name, style.GREY))
        _label_axes(loss, "Loss")
        _mark_spikes(loss, run.loss, verdict)
        rates, scales = run.learning_rate, run.series.get(UPDATE_SCALE, {})
        limited = {step: rates[step] * scale for step, scale in scales.items() if step in rates}
        _plot_series(learning_rate, limited, style.GREEN)
        _label_axes(learning_rate, "Learning rate" + " (green: after limit_updates)" * bool(limited))
        if names:
            _label_axes(by_layer[0], _ENTROPY_TITLE, ylim=(0, 1.03))
            _label_axes(by_layer[1], "Max logit", log=True)
            _label_axes(by_layer[2], "q-similarity (1 = all queries alike)")
            entropy = run.by_layer("normalized_entropy")
            mesh = _draw_heat_map(by_layer[3], run, [entropy.get(name, {}) for name in names], top=1)
            by_layer[3].set(title="Normalised entropy by layer", ylabel="Layer")
            figure.colorbar(mesh, ax=by_layer[3], pad=0.01)
            key = ScalarMappable(Normalize(-0.5, len(names) - 0.5), ListedColormap(list(colours.values())))
            bar = figure.colorbar(key, ax=by_layer[1], pad=0.01, ticks=_integer_ticks(), label="Layer")
            bar.ax.invert_yaxis()  # as in the map below it
        for axes in grid.flat:
            axes.set_xlabel("Step" if axes in grid[-1] else "")
            _mark_events(axes, verdict)


def draw_heads(run: RunLog, verdict: Verdict, layers: Sequence[int], path: Path) -> None:
    """Draw a heat map of heads and steps for each of ``layers``, which index ``verdict.layers``."""
    heads = [run.by_head(verdict.layers[layer].name) for layer in layers]
    top = max((x for one in heads for head in one for x in head.values() if math.isfinite(x)), default=1)
    columns = min(len(layers), 4)
    rows = math.ceil(len(layers) / columns)
    with style.figure(path, width=11, height=0.4 + 2.2 * rows) as figure:
        panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(layers))]
        for axes, layer, series in zip(panels, layers, heads, strict=True):
            mesh = _draw_heat_map(axes, run, series, top=top)
            axes.set(title=f"Layer {layer}", xlabel="Step", ylabel="Head")
            _mark_events(axes, verdict, "black")
        figure.colorbar(mesh, ax=panels, pad=0.01, label="Entropy in nats")


def _draw_signals(left: Axes, right: Axes, run: RunLog, routers: dict[str, Series]) -> None:
    """Draw the gradient norm, and beside it the routers' entropies or else the output's log Z."""
    norms = {step: norm for step, norm in run.grad_norm.items() if 0 < norm < math.inf}
    _plot_series(left, norms, style.BLUE)
    _label_axes(left, "Gradient norm")
    if norms and max(norms.values()) > 20 * min(norms.values()):
        left.set_yscale("log")
        left.yaxis.set_major_formatter("{x:g}")
    for series, colour in zip(routers.values(), style.layer_colours(len(routers)), strict=True):
        _plot_series(right, series, colour)
    if routers:
        _label_axes(right, "Entropy of each router's load (1 = even)", ylim=(0, 1.03))
    else:
        _plot_series(right, run.series.get(LOG_Z, {}), style.BLUE)
        _label_axes(right, "Output log Z")


def _mark_spikes(axes: Axes, loss: Series, verdict: Verdict) -> None:
    """Mark each spike and each streak of skipped steps on the loss curve, in the colour of its cause."""
    finite = {step: value for step, value in loss.items() if math.isfinite(value)}
    marks = defaultdict(list)
    for event in verdict.spikes:
        marks[event.kind, event.cause].append(event.step)
    for (kind, cause), steps in marks.items() if finite else ():
        label = f"{kind}: {(cause or 'cause unknown').replace('_', ' ')}"
        heights = np.interp(steps, list(finite), list(finite.values()))
        marker, colour = "^" if kind == "spike" else "o", _CAUSE_COLOURS.get(cause, style.GREY)
        axes.plot(steps, heights, marker, color=colour, ms=8, mec="white", label=label)
    if marks and finite:
        axes.legend()


def _draw_heat_map(axes: Axes, run: RunLog, rows: list[Series], *, top: float) -> ScalarMappable:
    """Draw one row for each series, coloured from 0 to ``top``."""
    values = [[series.get(step, math.nan) for step in run.steps] for series in rows]
    edges = [*run.steps, run.steps[-1] + max(run.interval, 1)]
    mesh = axes.pcolormesh(
        edges, np.arange(len(rows) + 1) - 0.5, values, cmap=style.ENTROPY_COLOURS, vmin=0, vmax=top
    )
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.yaxis.set_major_locator(_integer_ticks())
    axes.grid(False)
    return mesh


def _integer_ticks() -> MaxNLocator:
    return MaxNLocator(integer=True, min_n_ticks=1)


def _mark_events(axes: Axes, verdict: Verdict, ink: str | None = None) -> None:
    events = [event for incident in verdict.incidents for event in incident.events]
    for event in reversed(events):  # so that an alarm lies over the answer at its step
        axes.axvline(event.step, color=ink or _EVENT_COLOURS.get(event.kind, style.GREEN), ls="--", lw=1.2)


def _plot_series(axes: Axes, series: Series, colour: Any) -> None:
    if series:
        axes.plot(list(series), list(series.values()), color=colour, lw=1.4, marker="." * (len(series) < 3))


def _label_axes(axes: Axes, title: str, *, log: bool = False, **settings: Any) -> None:
    """Set the title and scale, and write "not measured" on empty axes."""
    axes.set(title=title, xlabel="Step", **settings)
    if not any(np.size(line.get_xydata()) for line in axes.lines):
        axes.text(0.5, 0.5, "not measured", color=style.GREY, ha="center", transform=axes.transAxes)
        axes.set_yticks([])
    elif log and axes.dataLim.y1 > 20 * max(axes.dataLim.y0, 1):  # a narrower range would get no ticks
        axes.set_yscale("symlog", linthresh=1, linscale=0.7)  # a max logit can be negative
        axes.autoscale(axis="y")
        axes.yaxis.set_major_formatter("{x:g}")

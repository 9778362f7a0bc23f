"""Inspections as pictures: the layer × head heat maps, and a gallery of attention maps."""

import math
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

from ...heads.labels import LABELS
from .. import style
from ..style import format_number
from .inspection import Head, Inspection
from .tables import sorted_by_entropy

_LETTERS = dict(zip(LABELS, "RSPZU", strict=True))
_MAPS_PER_ROW = 4
_CELL_INCHES = 0.22


def draw_heat_maps(results: Sequence[Inspection], path: Path) -> None:
    """Draw normalised entropy by layer and head, on one scale for all models, with labels as letters."""
    across, down = min(len(results), _MAPS_PER_ROW), math.ceil(len(results) / _MAPS_PER_ROW)
    heads = max(len(heads) for result in results for heads in result.layers.values())
    layers = max(len(result.layers) for result in results)
    one_family = len({tuple(result.layers) for result in results}) == 1
    margin = 0.07 * max(len(layer) for result in results for layer in result.short_names.values())
    width = across * max(heads * _CELL_INCHES + 0.4, 2.4) + margin * (1 if one_family else across) + 1.2
    with style.figure(
        path, width=max(width, 7), height=down * (max(layers * _CELL_INCHES, 1.8) + 0.8) + 0.4
    ) as figure:
        grid = figure.subplots(down, across, squeeze=False)
        for axes in grid.flat[len(results) :]:
            axes.axis("off")
        for place, (result, axes) in enumerate(zip(results, grid.flat, strict=False)):
            _heat_map(axes, result, named=not one_family or place % across == 0)
        figure.colorbar(grid[0, 0].images[0], ax=grid, label="Normalised entropy", aspect=30)
        figure.supxlabel("   ".join(f"{letter} {label}" for label, letter in _LETTERS.items()), size=9)


def _heat_map(axes: Axes, result: Inspection, *, named: bool) -> None:
    values = np.full((len(result.layers), max(map(len, result.layers.values()))), math.nan)
    for row, heads in enumerate(result.layers.values()):
        for head in heads:
            value = values[row, head.head] = (
                math.nan if head.normalized_entropy is None else head.normalized_entropy
            )
            if head.label is not None:
                ink = "white" if value < 0.2 or value > 0.85 else "black"
                axes.text(
                    head.head, row, _LETTERS[head.label], color=ink, size=8, ha="center", va="center_baseline"
                ).set_in_layout(False)
        if np.isnan(values[row]).all():
            axes.text(-0.4, row, "not finite" if heads else "not measured", size=8, va="center")
    axes.imshow(values, cmap=style.ENTROPY_COLOURS, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.set_yticks(range(len(values)), [name * named for name in result.short_names.values()], size=8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title=_truncated(result.name), xlabel="Head", ylabel="Layer" * named)
    axes.grid(False)


def draw_gallery(results: Sequence[Inspection], path: Path) -> bool:
    """Draw the attention maps of each model's sharpest head, and of the clearest head of each label.

    Returns False, and writes nothing, if no head has a label.
    """
    rows = [(result, examples) for result in results if (examples := _examples(result))]
    if not rows:
        return False
    across = max(len(examples) for _, examples in rows)
    with style.figure(path, width=max(2.7 * across, 7), height=3.4 * len(rows) + 0.3) as figure:
        strips = figure.subfigures(len(rows), squeeze=False)[:, 0]
        for strip, (result, examples) in zip(strips, rows, strict=True):
            strip.suptitle(_truncated(result.name, 70), x=0.01, ha="left", weight="bold")
            panels = strip.subplots(1, across, squeeze=False)[0]
            for axes in panels[len(examples) :]:
                axes.axis("off")
            for axes, (title, head) in zip(panels, examples.items(), strict=False):
                # The margin keeps a stripe on the first key from hiding under the frame.
                span, edge = result.tokens, 0.02 * result.tokens
                tiles = result.maps[head.layer][head.head].numpy()
                axes.imshow(tiles, cmap="Blues", norm=PowerNorm(0.5, 0, 1), extent=(0, span, span, 0))
                axes.set(xlim=(-edge, span), ylim=(span + edge, 0), xlabel="Key", ylabel="Query")
                entropy, logit = (
                    format_number(head.normalized_entropy, ".2f"),
                    format_number(head.max_logit, ",.0f"),
                )
                place = f"layer {_truncated(result.short_names[head.layer], 40)}, head {head.head}"
                axes.set_title(f"{title}\n{fill(place, 36)}\nentropy {entropy}, max logit {logit}", size=9)
                axes.tick_params(labelsize=8)
                axes.grid(False)
    return True


def _examples(result: Inspection) -> dict[str, Head]:
    """Choose a model's heads for the gallery, keyed by their titles."""
    ranked = sorted_by_entropy(head for head in result.heads if head.label is not None)
    examples = {f"sharpest ({ranked[0].label})": ranked[0]} if ranked else {}
    for label in LABELS:
        if heads := [head for head in ranked[1:] if head.label == label]:
            # No share speaks for an unpredictable head; the sharpest shows the jumps best.
            examples[label] = heads[0] if label == LABELS[-1] else max(heads, key=lambda h: h.share or 0.0)
    return examples


def _truncated(name: str, length: int = 30) -> str:
    return name if len(name) <= length else "…" + name[1 - length :]

"""The look of the recipes' figures. Nothing here touches pyplot or matplotlib's global settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, RED, GREEN, ORANGE, PURPLE = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7"
GREY = "#777777"


@contextmanager
def figure(path: Path, *, width: float, height: float) -> Iterator[Figure]:
    """A figure of this size in inches, saved to ``path`` when the block ends."""
    with matplotlib.rc_context(
        {
            "axes.prop_cycle": cycler(color=[BLUE, RED, GREEN, ORANGE, PURPLE, GREY]),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.titlesize": 11.5,
            "grid.color": "#ececec",
            "legend.frameon": False,
            "legend.fontsize": 9,
            "font.size": 10,
            "text.parse_math": False,  # names from users may hold dollar signs
        }
    ):
        drawing = Figure(figsize=(width, height), layout="constrained")
        yield drawing
        drawing.savefig(path, dpi=130)


def layer_colours(layers: int) -> list[tuple[float, ...]]:
    """Dark for the first layer to light for the last."""
    return [matplotlib.colormaps["viridis"](0.85 * i / max(layers - 1, 1)) for i in range(layers)]

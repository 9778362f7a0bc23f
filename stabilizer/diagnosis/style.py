"""The look of figures and numbers. Nothing here touches pyplot or matplotlib's global settings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from ..records import ALARMS, ENDINGS

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE = "#0072B2"
RED = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
PURPLE = "#CC79A7"
GREY = "#777777"
ENTROPY_COLOURS = matplotlib.colormaps["RdYlBu"].with_extremes(bad="#c8c8c8")  # grey where not measured
_SCIENTIFIC_FROM = 1e7  # a longer number would widen its column


@contextmanager
def figure(path: Path, *, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this size in inches, and save it to ``path`` when the block ends."""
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
    """Return an RGBA colour for each layer, from dark for the first to light for the last."""
    return [matplotlib.colormaps["viridis"](0.85 * i / max(layers - 1, 1)) for i in range(layers)]


def format_number(value: float | None, spec: str) -> str:
    """Format a number by a format ``spec``, a huge one in scientific notation, and None as "not measured"."""
    if value is None:
        return "not measured"
    if math.isnan(value):
        return "NaN"
    return format(value, ".2e" if abs(value) >= _SCIENTIFIC_FROM else spec)


def status_tone(status: str) -> str:
    """Class a verdict's status or an event's kind as "bad", "good" or "doubt", which decides its colour."""
    if status in ALARMS:
        return "bad"
    return "good" if status in ("healthy", *ENDINGS) else "doubt"

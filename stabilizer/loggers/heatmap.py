"""The layer × head picture. Drawn with Pillow, because a plotting library would slow the training step."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..records import Sample
from .scalars import logged_name

# TensorBoard shrinks images without smoothing, which drops the strokes of smaller digits.
_FONT_SIZE = 22  # pixels, as are the next four
_CELL_WIDTH = 64
_ROW_HEIGHT = 36
_MARGIN = 12
_KEY_RIGHT = 492  # where the colour key ends
_MAX_NUMBERED_CELLS = 256  # beyond this the numbers cost more time than they are worth
_COLOUR_STOPS = np.array([(140, 20, 30), (238, 120, 60), (250, 235, 190), (130, 185, 215), (40, 90, 160)])
_UNMEASURED = (200, 200, 200)


def heat_map(sample: Sample) -> np.ndarray:
    """Draw normalised entropy as an RGB image [height, width, 3], from red at 0 to blue at 1."""
    rows = {
        logged_name(name): [] if stats.normalized_entropy is None else stats.normalized_entropy.tolist()
        for name, stats in sample.layers.items()
    }
    font = ImageFont.load_default(_FONT_SIZE)
    title = f"Normalised entropy by head, step {sample.step}"
    heads = max([1, *map(len, rows.values())])
    left = 2 * _MARGIN + int(max(map(font.getlength, rows), default=0))
    width = max(left + heads * _CELL_WIDTH, _MARGIN + int(font.getlength(title)), _KEY_RIGHT) + _MARGIN
    cell = (width - _MARGIN - left) // heads
    image = Image.new("RGB", (width, (len(rows) + 4) * _ROW_HEIGHT + _MARGIN), "white")
    draw = ImageDraw.Draw(image)
    draw.text((_MARGIN, _ROW_HEIGHT // 2), title, "black", font, "lm")
    for head in range(heads):
        draw.text((left + (head + 0.5) * cell, 1.5 * _ROW_HEIGHT), str(head), "black", font, "mm")
    numbered = len(rows) * heads <= _MAX_NUMBERED_CELLS
    for row, (name, values) in enumerate(rows.items(), start=2):
        top = row * _ROW_HEIGHT
        draw.text((_MARGIN, top + _ROW_HEIGHT // 2), name, "black", font, "lm")
        if not values:
            draw.text((left + 2, top + _ROW_HEIGHT // 2), "not measured", "gray", font, "lm")
        for head, value in enumerate(values):
            x = left + head * cell
            draw.rectangle((x, top, x + cell - 2, top + _ROW_HEIGHT - 2), _colour(value))
            if numbered:
                ink = "white" if value < 0.2 or value > 0.85 else "black"
                draw.text((x + cell // 2, top + _ROW_HEIGHT // 2), f"{value:.2f}", ink, font, "mm")
    _draw_key(draw, font, top=(len(rows) + 2) * _ROW_HEIGHT + _MARGIN)
    return np.asarray(image)


def _draw_key(draw: ImageDraw.ImageDraw, font: Any, *, top: int) -> None:
    for x in range(_MARGIN, _KEY_RIGHT, 4):
        draw.rectangle(
            (x, top, x + 3, top + _ROW_HEIGHT // 2), _colour((x - _MARGIN) / (_KEY_RIGHT - _MARGIN - 4))
        )
    marks = [
        (_MARGIN, "0 saturated", "lm"),
        ((_MARGIN + _KEY_RIGHT) // 2, "0.5", "mm"),
        (_KEY_RIGHT, "1 uniform", "rm"),
    ]
    for x, text, anchor in marks:
        draw.text((x, top + _ROW_HEIGHT), text, "black", font, anchor)


def _colour(value: float) -> tuple[int, ...]:
    """Return the RGB colour of a normalised entropy, or grey for NaN."""
    if not math.isfinite(value):
        return _UNMEASURED
    place = min(max(value, 0.0), 1.0) * (len(_COLOUR_STOPS) - 1)
    low = min(int(place), len(_COLOUR_STOPS) - 2)
    return tuple(
        int(c) for c in _COLOUR_STOPS[low] + (_COLOUR_STOPS[low + 1] - _COLOUR_STOPS[low]) * (place - low)
    )

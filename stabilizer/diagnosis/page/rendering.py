"""The report as one HTML file, with no script and nothing to fetch."""

import base64
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2
from matplotlib.colors import to_hex

from ...loggers.scalars import MAX_LOGIT, MEAN_ENTROPY
from .. import style
from ..runs import RunLog
from ..verdict import LOW_ENTROPY, Findings, Verdict, last_value
from .figures import draw_comparison, draw_heads, draw_run, run_colours

_MAX_HEAD_MAPS = 12  # for one run


def render_page(verdicts: Findings) -> str:
    """Return the HTML of the page, with its figures embedded."""
    runs = verdicts.logs
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters.update(
        format_number=style.format_number, status_tone=style.status_tone, last_value=last_value
    )
    sections = [
        (
            run,
            verdict,
            colour,
            [to_hex((r, g, b)) for r, g, b, _ in style.layer_colours(len(verdict.layers))],
            _as_data_url(partial(draw_run, run, verdict)) if run.steps or run.loss else None,
            _heads_picture(run, verdict),
        )
        for run, verdict, colour in zip(runs, verdicts, run_colours(len(runs)), strict=True)
    ]
    template = files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        sections=sections,
        comparison=_as_data_url(partial(draw_comparison, runs, verdicts)) if len(runs) > 1 else None,
        MEAN_ENTROPY=MEAN_ENTROPY,
        MAX_LOGIT=MAX_LOGIT,
        LOW_ENTROPY=LOW_ENTROPY,
        MAX_HEAD_MAPS=_MAX_HEAD_MAPS,
    )


def _heads_picture(run: RunLog, verdict: Verdict) -> str | None:
    """Draw the heads of the flagged layers with the lowest entropy. None if no heads were logged."""
    lowest = {
        i: one.lowest or 0 for i, one in enumerate(verdict.layers) if one.flagged and one.head_entropies
    }
    shown = sorted(sorted(lowest, key=lowest.__getitem__)[:_MAX_HEAD_MAPS])
    return _as_data_url(partial(draw_heads, run, verdict, shown)) if shown else None


def _as_data_url(draw: Callable[[Path], None]) -> str:
    """Call ``draw`` with a temporary path, and return the PNG that it writes as a data URL."""
    with TemporaryDirectory() as folder:
        draw(path := Path(folder, "figure.png"))
        return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()

"""The report as one HTML file, with no script and nothing to fetch."""

import base64
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2
from matplotlib.colors import to_hex

from ...loggers.scalars import LR, MAX_LOGIT, MEAN_ENTROPY
from .. import style
from ..runs import RunLog
from ..verdict import SHARP, Findings, Verdict, last
from .figures import draw_comparison, draw_heads, draw_run, run_colours

_HEAD_MAPS = 12  # for one run


def render_page(verdicts: Findings) -> str:
    """Return the HTML of the page, with its figures embedded."""
    runs = verdicts.logs
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters.update(format_number=style.format_number, status_tone=style.status_tone, last=last)
    sections = [
        (
            run,
            verdict,
            colour,
            [to_hex((r, g, b)) for r, g, b, _ in style.layer_colours(len(verdict.layers))],
            _picture(partial(draw_run, run, verdict)) if run.steps or run.loss else None,
            _heads(run, verdict),
        )
        for run, verdict, colour in zip(runs, verdicts, run_colours(len(runs)), strict=True)
    ]
    template = files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        sections=sections,
        comparison=_picture(partial(draw_comparison, runs, verdicts)) if len(runs) > 1 else None,
        LR=LR,
        MEAN_ENTROPY=MEAN_ENTROPY,
        MAX_LOGIT=MAX_LOGIT,
        SHARP=SHARP,
        HEAD_MAPS=_HEAD_MAPS,
    )


def _heads(run: RunLog, verdict: Verdict) -> str | None:
    lowest = {
        i: one.lowest or 0 for i, one in enumerate(verdict.layers) if one.flagged and one.head_entropies
    }
    shown = sorted(sorted(lowest, key=lowest.__getitem__)[:_HEAD_MAPS])
    return _picture(partial(draw_heads, run, verdict, shown)) if shown else None


def _picture(draw: Callable[[Path], None]) -> str:
    with TemporaryDirectory() as folder:
        draw(path := Path(folder, "figure.png"))
        return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()

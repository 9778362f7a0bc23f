"""The report as one HTML file, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2
from matplotlib.colors import to_hex

from stabilizer.diagnosis.runs import Run
from stabilizer.diagnosis.verdict import SHARP, Verdict, last
from stabilizer.loggers.scalars import LR, MAX_LOGIT, MEAN_ENTROPY
from stabilizer.records import ALARMS, ENDINGS

from .. import style
from .curves import draw_comparison, draw_heads, draw_run, run_colours

_HEAD_MAPS = 12  # for one run

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Attention report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2127; max-width: 70rem; margin: auto; padding: 1rem; }
h2 { border-top: 1px solid #ddd; margin-top: 2.5rem; padding-top: 1.5rem; }
h2, p, li, .name { overflow-wrap: anywhere; }
img { width: 100%; }
.scroll { overflow-x: auto; margin-bottom: 1rem; }
table { border-collapse: collapse; width: 100%; font-size: .92rem; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #e4e4e4; padding: .3rem .6rem; text-align: right; vertical-align: top; }
.name, .words { text-align: left; }
.name { min-width: 19rem; }
.key { display: inline-block; width: 1.1em; height: .3em; margin-right: .5em; vertical-align: middle; }
.tag { background: var(--ink); color: white; border-radius: .3em; padding: .1em .5em; white-space: nowrap; }
.verdict { border-left: .35rem solid var(--ink); background: var(--paper); padding: .1rem 1rem; }
.bad { --ink: #b3261e; --paper: #fdf0ee; }
.good { --ink: #14713d; --paper: #eef8f1; }
.doubt { --ink: #8a5a00; --paper: #fdf6e6; }
.aside { color: #59616b; font-size: .92rem; }
</style>
{% macro tag(kind) %}<span class="tag {{ kind | tone }}">{{ kind }}</span>{% endmacro %}
{% macro key(colour) %}<span class="key" style="background: {{ colour }}"></span>{% endmacro %}
<h1>Attention report</h1>
<div class="scroll"><table>
<tr><th class="name">Run<th class="words">Verdict<th>Flagged at<th>Steps<th>Peak rate<th>Last loss
<th>Last entropy<th>Last max logit
{% for run, verdict, colour, _, _, _ in sections %}
<tr><td class="name">{{ key(colour) if comparison }}<a href="#run-{{ loop.index }}">{{ run.name }}</a>
<td class="words">{{ tag(verdict.status) }}<td>{{ verdict.incident.step if verdict.incident else "–" }}
<td>{{ "%d–%d" % (run.steps[0], run.steps[-1]) if run.steps else "–" }}
<td>{{ run.series.get(LR, {}).values() | max | default(none) | number(".3g") }}
<td>{{ run.loss | last | number(".4g") }}
<td>{{ run.series.get(MEAN_ENTROPY) | last | number(".2f") }}
<td>{{ run.series.get(MAX_LOGIT) | last | number(",.1f") }}
{% endfor %}
</table></div>
{% if comparison %}
<img alt="Loss, entropy and max logit of each run" src="{{ comparison }}">
<p class="aside">A cross marks an alarm.</p>
{% endif %}

{% for run, verdict, _, colours, picture, heads in sections %}
<h2 id="run-{{ loop.index }}">{{ run.name }}</h2>
<div class="verdict {{ verdict.status | tone }}">
<p>{{ tag(verdict.status) }} <strong>{{ verdict.headline }}</strong> {{ verdict.onset }}</p>
{% for message in verdict.advice %}<p>{{ message }}</p>{% endfor %}
</div>
{% if verdict.notes %}<ul>{% for note in verdict.notes %}<li>{{ note }}</li>{% endfor %}</ul>{% endif %}
{% if picture %}<p><img alt="The curves of this run" src="{{ picture }}"></p>{% endif %}
{% if verdict.layers %}
<h3>Layers</h3>
<div class="scroll"><table>
<tr><th>Layer<th class="name">Name
{% if verdict.incident %}<th>Entropy at step {{ verdict.incident.step }}{% endif %}
<th>Lowest entropy<th>Last entropy<th>Below {{ SHARP }} since step<th>Last max logit<th>Last q-similarity
{% for layer in verdict.layers %}
<tr><td>{{ loop.index0 }}<td class="name">{{ key(colours[loop.index0]) }}{{ layer.name }}
{{ tag(verdict.incident.kind) if layer.flagged }}
{% if verdict.incident %}<td>{{ layer.at_incident | number(".2f") }}{% endif %}
<td>{{ layer.lowest | number(".2f") }}<td>{{ layer.last | number(".2f") }}
<td>{{ "–" if layer.sharp_since is none else layer.sharp_since }}
<td>{{ layer.max_logit | number(",.1f") }}<td>{{ layer.q_similarity | number(".2f") }}
{% endfor %}
</table></div>
<p class="aside">Entropy is normalised: 1 is uniform, and 0 is all attention on one key. A sharp layer alone
is no fault: some tasks need one.
{% set flagged = verdict.layers | selectattr("flagged") | list %}
{% if flagged %}
A tag marks the layers of the incident that was flagged at step {{ verdict.incident.step }}.
{{ "Pass log_heads=True to the monitor to see their heads here." if not heads }}
{% endif %}
</p>
{% if heads %}
<h3>Heads of the affected layers</h3>
<p><img alt="The entropy of each head" src="{{ heads }}"></p>
{% if flagged | length > HEAD_MAPS %}
<p class="aside">These are the {{ HEAD_MAPS }} with the lowest entropy, of {{ flagged | length }}.</p>
{% endif %}
{% endif %}
{% endif %}
{% if verdict.events %}
<h3>Events</h3>
<table>
<tr><th>Step<th class="words">Kind<th class="name">Message
{% for event in verdict.events %}
<tr><td>{{ event.step }}<td class="words">{{ tag(event.kind) }}<td class="name">{{ event.message }}
{% endfor %}
</table>
<p class="aside">The dashed lines in the curves are these events.</p>
{% endif %}
{% endfor %}
</html>
"""


def number(value: float | None, form: str) -> str:
    if value is None:
        return "not measured"
    return "NaN" if math.isnan(value) else format(value, ".2e" if abs(value) >= 1e7 else form)


def tone(status: str) -> str:
    return "bad" if status in ALARMS else "good" if status in ("healthy", *ENDINGS) else "doubt"


def render(runs: Sequence[Run], verdicts: Sequence[Verdict]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters.update(number=number, tone=tone, last=last)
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
    return environment.from_string(_PAGE).render(
        sections=sections,
        comparison=_picture(partial(draw_comparison, runs, verdicts)) if len(runs) > 1 else None,
        LR=LR,
        MEAN_ENTROPY=MEAN_ENTROPY,
        MAX_LOGIT=MAX_LOGIT,
        SHARP=SHARP,
        HEAD_MAPS=_HEAD_MAPS,
    )


def _heads(run: Run, verdict: Verdict) -> str | None:
    lowest = {
        i: one.lowest or 0 for i, one in enumerate(verdict.layers) if one.flagged and one.head_entropies
    }
    shown = sorted(sorted(lowest, key=lowest.__getitem__)[:_HEAD_MAPS])
    return _picture(partial(draw_heads, run, verdict, shown)) if shown else None


def _picture(draw: Callable[[Path], None]) -> str:
    with TemporaryDirectory() as folder:
        draw(path := Path(folder, "figure.png"))
        return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()

"""TensorBoard, which takes more than scalars: an overview, the heat map, and events as text and as data."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from ..records import Event, Sample
from .heatmap import heat_map
from .scalars import EVENT_DATA, EVENTS, GRAD_NORM, LOG_ID, LOSS, LR, RESUMED_LOG_ID

_CHARTS = {
    "Loss": f"{LOSS}$",
    "Learning rate": f"{LR}$",
    "Gradient norm": f"{GRAD_NORM}$",
    "Normalised entropy, all layers": "attention_normalized_entropy/",
    "Entropy in nats, all layers": "attention_entropy/",
    "Max logit, all layers": "attention_max_logit/",
    "Update ratio, all blocks": "update_ratio/",
}
# Lightning joins a logger's prefix to each tag with a hyphen.
_LAYOUT = {"Overview": {title: ["Multiline", [f"^(.*-)?{tag}"]] for title, tag in _CHARTS.items()}}
_STEPS_BETWEEN_MAPS = 100  # a picture costs far more time and space than the scalars
_MAX_PAUSE = 255  # samples to skip after a failed write


class TensorBoardWriter:
    """Writes to a ``SummaryWriter``, or to Lightning's ``TensorBoardLogger``."""

    def __init__(self, target: Any) -> None:
        self._logger = None if hasattr(target, "add_scalar") else target
        self._target = target
        self._wrote_layout = False
        self._ids: dict[str, float] = {}
        self._last_map_step: int | None = None
        self._pause = self._next_pause = 0

    def write(
        self, step: int, values: dict[str, float], events: Sequence[Event], sample: Sample | None
    ) -> None:
        """Write a step's scalars and events, and the sample's heat map if one is due."""
        # A writer that was closed, or has failed, goes on in a new file, which must name its run too.
        self._ids |= {tag: values[tag] for tag in (LOG_ID, RESUMED_LOG_ID) if tag in values}
        values = self._ids | values
        if self._pause and not events:
            self._pause -= 1
            return
        with self._writer() as writer:
            if self._logger is not None:
                self._logger.log_metrics(dict(values), step=step)
            else:
                for tag, value in values.items():
                    writer.add_scalar(tag, value, step)
            if not hasattr(writer, "add_custom_scalars"):  # a stand-in that takes only scalars
                return
            if not self._wrote_layout:
                writer.add_custom_scalars(_LAYOUT)
                self._wrote_layout = True
            for event in events:
                text = f"{event.kind}: {event.message}"
                lines = textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)
                # Indented, TensorBoard shows it as it is instead of reading module names as Markdown or HTML.
                writer.add_text(EVENTS, "\n".join(f"    {line}" for line in lines), step)
                writer.add_text(EVENT_DATA, f"    {json.dumps(asdict(event))}", step)
                writer.flush()  # the run may be about to die
        due = self._last_map_step is None or abs(step - self._last_map_step) >= _STEPS_BETWEEN_MAPS
        if sample is not None and sample.layers and (due or events):
            picture, self._last_map_step = heat_map(sample), step
            with self._writer() as writer:
                writer.add_image("stabilizer/heads", picture, step, dataformats="HWC")

    def flush(self) -> None:
        if self._wrote_layout:
            with self._writer() as writer:
                writer.flush()

    @contextmanager
    def _writer(self) -> Iterator[Any]:
        """Yield the ``SummaryWriter``, and close it if the block fails.

        After one failed write it would fail for good, also in the user's own calls. Once closed, its next use
        starts a new file. We wait ever longer before that, or a full disk would fill with empty files.
        """
        writer = self._target if self._logger is None else self._logger.experiment
        try:
            yield writer
        except Exception:
            with suppress(Exception):
                writer.close()
            writer.file_writer = writer.all_writers = None
            self._wrote_layout = False
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _MAX_PAUSE)
            raise

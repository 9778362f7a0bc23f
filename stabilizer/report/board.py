"""What only TensorBoard can show: the overview, the heat map and events as text."""

import textwrap
from typing import Any

from ..records import Event, Sample
from .heatmap import heat_map
from .scalars import EVENTS, LOSS, LR

_LAYOUT = {
    "Overview": {
        "Loss": ["Multiline", [f"^{LOSS}$"]],
        "Learning rate": ["Multiline", [f"^{LR}$"]],
        "Normalised entropy, all layers": ["Multiline", ["^attention_normalized_entropy/"]],
        "Entropy in nats, all layers": ["Multiline", ["^attention_entropy/"]],
        "Max logit, all layers": ["Multiline", ["^attention_max_logit/"]],
    }
}
_STEPS_BETWEEN_MAPS = 100


class Board:
    """Writes to one ``SummaryWriter``."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._mapped: int | None = None
        writer.add_custom_scalars(_LAYOUT)

    def write_map(self, sample: Sample, *, now: bool) -> None:
        due = self._mapped is None or abs(sample.step - self._mapped) >= _STEPS_BETWEEN_MAPS
        if sample.layers and (due or now):
            self._writer.add_image("stabilizer/heads", heat_map(sample), sample.step, dataformats="HWC")
            self._mapped = sample.step

    def write_event(self, event: Event) -> None:
        # Indented, TensorBoard shows it as it is instead of reading module names as Markdown or HTML.
        lines = textwrap.wrap(
            f"{event.kind}: {event.message}", 100, break_long_words=False, break_on_hyphens=False
        )
        self._writer.add_text(EVENTS, "\n".join(f"    {line}" for line in lines), event.step)
        self._writer.flush()  # the run may be about to die

"""What the detector remembers of a run: a fixed number of values for each layer."""

import math
from dataclasses import dataclass, field

from ..records import Sample
from .levels import Level


@dataclass
class History:
    first_step: int | None = None
    age: int = 0  # steps since then
    now: Level = field(default_factory=Level)  # with the last known loss, if this sample had none
    usual: Level = field(default_factory=Level)  # the running average, up to the sample before
    before: Level = field(default_factory=Level)  # the running average at the last safe sample
    weight: float = 1.0  # of ``now`` in the running average
    first_loss: float | None = None
    highest_entropy: float | None = None
    lowest_saturation: float | None = None
    lowest_similarities: dict[str, float] = field(default_factory=dict)
    rises: int = 0  # loss readings in a row that were far above ``before``
    non_finite_losses: int = 0  # in a row

    def add(self, sample: Sample) -> None:
        self.usual = self.usual.towards(self.now, self.weight)
        self.highest_entropy = max(_known(self.highest_entropy, self.usual.entropy), default=None)
        self.lowest_saturation = min(_known(self.lowest_saturation, self.usual.saturation), default=None)
        lowest = self.lowest_similarities
        self.lowest_similarities = {n: min(x, lowest.get(n, x)) for n, x in self.usual.similarities.items()}

        if self.first_step is None:
            self.first_step = sample.step
        # Each step counts in proportion to its age, so the average looks back a third of the run so far,
        # whatever the run's length and the sampling interval.
        age = max(sample.step - self.first_step, self.age)
        self.weight, self.age = 1 - ((self.age + 1) / (age + 1)) ** 2 if age else 1.0, age

        loss, noise = self.now.loss, self.now.noise
        if sample.loss is not None:
            self.non_finite_losses = 0 if math.isfinite(sample.loss) else self.non_finite_losses + 1
            if not self.non_finite_losses:
                loss, noise = sample.loss, None if loss is None else abs(sample.loss - loss)
                self.first_loss = loss if self.first_loss is None else self.first_loss
                self.rises = self.rises + 1 if self._far_above(loss) else 0
        self.now = Level.of(sample, loss=loss, noise=noise)

    def mark_safe(self) -> None:
        self.before = self.usual.towards(self.now, self.weight)

    def _far_above(self, loss: float) -> bool:
        earlier = self.first_loss if self.before.loss is None else self.before.loss
        assert earlier is not None and self.first_loss is not None
        noise = self.before.noise or 0.0
        return loss - earlier > max(0.25 * abs(earlier), 0.1 * abs(self.first_loss), 2 * noise)


def _known(*values: float | None) -> list[float]:
    return [value for value in values if value is not None]

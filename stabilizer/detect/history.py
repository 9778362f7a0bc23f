"""What the detector remembers of a run: a fixed number of values for each layer."""

import math
from dataclasses import dataclass, field
from statistics import fmean, median_low
from typing import Self

from ..records import Sample


@dataclass(frozen=True)
class Level:
    """One sample, or an average of samples: finite values by layer, where measured, and the loss."""

    entropies: dict[str, float] = field(default_factory=dict)  # normalised
    logits: dict[str, float] = field(default_factory=dict)  # the largest
    similarities: dict[str, float] = field(default_factory=dict)  # between queries
    loss: float | None = None
    noise: float | None = None  # how far the loss moves from one reading to the next

    @classmethod
    def of(cls, sample: Sample, *, loss: float | None, noise: float | None) -> Self:
        entropies, logits, similarities = (
            {name: value for name, value in sample.layer_means(statistic).items() if math.isfinite(value)}
            for statistic in ("normalized_entropy", "max_logit", "q_similarity")
        )
        return cls(entropies, logits, similarities, loss, noise)

    @property
    def entropy(self) -> float | None:
        return fmean(self.entropies.values()) if self.entropies else None

    @property
    def logit(self) -> float | None:
        """The median layer's, since healthy models have single layers with huge logits."""
        return median_low(self.logits.values()) if self.logits else None

    @property
    def similarity(self) -> float | None:
        return fmean(self.similarities.values()) if self.similarities else None

    def towards(self, other: Self, weight: float) -> Self:
        """The weighted mean with ``other``. What only one of them has is kept."""

        def layers(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
            return old | {name: x + (1 - weight) * (old.get(name, x) - x) for name, x in new.items()}

        def number(old: float | None, new: float | None) -> float | None:
            return new if old is None else old if new is None else old + weight * (new - old)

        return type(self)(
            layers(self.entropies, other.entropies),
            layers(self.logits, other.logits),
            layers(self.similarities, other.similarities),
            number(self.loss, other.loss),
            number(self.noise, other.noise),
        )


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
    lowest_saturation: float | None = None  # kept by ``rule.remember``, like ``rises``
    lowest_similarities: dict[str, float] = field(default_factory=dict)
    rises: int = 0  # loss readings in a row that were far above ``before``
    non_finite_losses: int = 0  # in a row

    def add(self, sample: Sample) -> None:
        self.usual = self.usual.towards(self.now, self.weight)
        entropy, highest = self.usual.entropy, self.highest_entropy
        if entropy is not None:
            self.highest_entropy = max(entropy, entropy if highest is None else highest)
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
        self.now = Level.of(sample, loss=loss, noise=noise)

    def mark_safe(self) -> None:
        self.before = self.usual.towards(self.now, self.weight)

"""The few numbers that the rule looks at, for one sample or averaged over a run."""

import math
from dataclasses import dataclass, field
from statistics import fmean, median_low
from typing import Self

from ..records import Sample

_LOWEST_ENTROPY = 0.1  # below this, a lower entropy adds nothing to the saturation


@dataclass(frozen=True)
class Level:
    """Finite values by layer, where they were measured, and the loss."""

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

    @property
    def saturation(self) -> float | None:
        """Logit over entropy. A head that is sharp by design gets there with small logits."""
        entropy, logit = self.entropy, self.logit
        if entropy is None or logit is None:
            return None
        return max(logit, 1.0) / max(entropy, _LOWEST_ENTROPY)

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


def non_finite_layers(sample: Sample) -> list[str]:
    """In call order. A max logit of -inf only means that a head saw no key."""
    return [
        name
        for name, stats in sample.layers.items()
        if any(
            heads is not None and bool((heads.isnan() | heads.isposinf()).any())
            for heads in (stats.entropy, stats.normalized_entropy, stats.max_logit)
        )
    ]

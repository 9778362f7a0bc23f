"""What the detector remembers of a run: a few sets of statistics, each with a few numbers for every layer."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, median, median_low
from typing import Any, Self

from ..records import Sample
from . import thresholds

_STORED_AS = {"recent": "usual", "baseline": "before"}  # the fields that checkpoints know by another name


@dataclass(frozen=True)
class RunStats:
    """One sample or an average of several, by layer. Only finite values are kept."""

    entropies: dict[str, float] = field(default_factory=dict)  # normalised
    logits: dict[str, float] = field(default_factory=dict)  # the largest
    similarities: dict[str, float] = field(default_factory=dict)  # between queries
    loss: float | None = None
    noise: float | None = None  # how far the loss moves from one reading to the next
    step_noise: float | None = None  # and from one step to the next
    lr: float | None = None
    signals: dict[str, dict[str, float]] = field(default_factory=dict)  # by name, then by block

    @classmethod
    def of(cls, sample: Sample, *, loss: float | None, noise: float | None) -> Self:
        entropies, logits, similarities = (
            _finite(sample.layer_means(statistic))
            for statistic in ("normalized_entropy", "max_logit", "q_similarity")
        )
        signals = {name: _finite(blocks) for name, blocks in sample.signals.items()}
        step_noise = sample.loss_noise if math.isfinite(sample.loss_noise or 0) else None
        return cls(entropies, logits, similarities, loss, noise, step_noise, sample.lr, signals)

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

    def blocks(self, signal: str) -> dict[str, float]:
        """Return a signal in the numbered blocks, if there are any. Embeddings and heads behave apart."""
        values = self.signals.get(signal, {})
        return {block: value for block, value in values.items() if block[-1:].isdigit()} or values

    def ratios(self, signal: str, earlier: "RunStats") -> dict[str, float]:
        """Return, by block, how many times its earlier value a signal is."""
        old = earlier.signals.get(signal, {})
        return {block: value / old[block] for block, value in self.blocks(signal).items() if old.get(block)}

    def blend(self, other: Self, weight: float) -> Self:
        """Return the weighted mean with ``other``. What only one of them has is kept."""

        def mean(old: Any, new: Any) -> Any:
            if isinstance(new, dict):
                return (old or {}) | {name: mean((old or {}).get(name), x) for name, x in new.items()}
            return new if old is None else old if new is None else old + weight * (new - old)

        return type(self)(**mean(vars(self), vars(other)))


@dataclass
class History:
    """A run's first, latest and average statistics, and the counters that the rule keeps."""

    first_step: int | None = None
    age: int = 0  # steps since then
    interval: int = 0  # steps since the sample before
    safe_age: int | None = None  # at the last safe sample
    first: RunStats = field(default_factory=RunStats)  # the first value of everything
    now: RunStats = field(default_factory=RunStats)  # with the last known loss, if this sample had none
    recent: RunStats = field(default_factory=RunStats)  # the running average, up to the sample before
    baseline: RunStats = field(default_factory=RunStats)  # the running average at the last safe sample
    weight: float = 1.0  # of ``now`` in the running average
    lowest_similarities: dict[str, float] = field(default_factory=dict)
    non_finite_losses: int = 0  # in a row
    safe_lr: float = 0.0  # the highest running average at a safe sample
    stuck_loss: float | None = None  # at an alarm for a lack of progress, while it stands
    # Kept by ``rule.add_sample``
    plateau: RunStats = field(default_factory=RunStats)  # the sample at which the loss last made progress
    rises: int = 0  # loss readings in a row that were well above ``baseline``
    rise_cause: str | None = None  # what says that training, and not the data, made it rise

    @classmethod
    def load(cls, state: dict[str, Any]) -> Self:
        """Read what `state_dict` gave."""
        names = {stored: name for name, stored in _STORED_AS.items()}
        fields = {names.get(key, key): value for key, value in state.items()}
        stats = ("first", "now", "recent", "baseline", "plateau")
        fields.update({name: RunStats(**fields[name]) for name in stats if name in fields})
        return cls(**fields)

    def state_dict(self) -> dict[str, Any]:
        return {_STORED_AS.get(name, name): value for name, value in asdict(self).items()}

    @property
    def began_new(self) -> bool:
        """Whether the run has been watched from initialisation, where attention is nearly uniform."""
        return exceeds(self.first.entropy, thresholds.FLAT_ENTROPY)

    def add(self, sample: Sample) -> None:
        """Make the sample the latest, and move the one before into the running average."""
        self.recent = self.recent.blend(self.now, self.weight)
        lowest = self.lowest_similarities
        self.lowest_similarities = {n: min(x, lowest.get(n, x)) for n, x in self.recent.similarities.items()}

        if self.first_step is None:
            self.first_step = sample.step
        # Each step counts in proportion to its age, so the average looks back a third of the run so far,
        # whatever the run's length and the sampling interval.
        age = max(sample.step - self.first_step, self.age)
        self.weight = 1 - ((self.age + 1) / (age + 1)) ** 2 if age else 1.0
        self.interval, self.age = age - self.age, age

        loss, noise = self.now.loss, self.now.noise
        if sample.loss is not None:
            self.non_finite_losses = 0 if math.isfinite(sample.loss) else self.non_finite_losses + 1
            if not self.non_finite_losses:
                # The first reading is of one step, and the others of many.
                noise = None if loss is None or self.interval == age else abs(sample.loss - loss)
                loss = sample.loss
        self.now = RunStats.of(sample, loss=loss, noise=noise)
        if 1 < self.interval == age and self.now.step_noise and self.first.loss:
            # A blow-up in the first steps would pass for noise, and excuse itself.
            self.now = replace(self.now, step_noise=min(self.now.step_noise, abs(self.first.loss) / 2))
        self.first = self.first.blend(self.now, 0)

    def mark_safe(self) -> None:
        """Take the running average, with the latest sample, as the baseline for what follows."""
        self.baseline, self.safe_age = self.recent.blend(self.now, self.weight), self.age
        self.safe_lr = max(self.safe_lr, self.baseline.lr or 0)


def exceeds(value: float | None, other: float | None, *, times: float = 1, plus: float = 0) -> bool:
    """Return whether ``value > times * other + plus``, and False if either was not measured."""
    return value is not None and other is not None and value > times * other + plus


def median_block(blocks: Mapping[str, float]) -> float:
    """Return the blocks' median, or NaN, which passes no threshold, if none was measured."""
    return median(blocks.values()) if blocks else math.nan


def _finite(values: Any) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}

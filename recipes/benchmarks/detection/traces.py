"""What is kept of a run, so that any rule can be replayed on it without training again."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch

from stabilizer import Event, LayerStats
from stabilizer.detect import Detector
from stabilizer.errors import InputError
from stabilizer.records import Sample, loss_noise

from ...runner import TrainingResult, final_loss

FORMAT = 2  # which added `signals` and `held_out_loss`
INTERVAL = 5  # steps between stored samples
_STATISTICS = ("entropy", "normalized_entropy", "max_logit", "q_similarity")


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One run's losses and samples, rounded, in a form that is stored as JSON."""

    family: str
    lr: float
    seed: int
    losses: list[float]  # of every step
    samples: list[dict[str, Any]]  # step, lr, signals, and layer -> statistic -> one value for each head
    held_out_loss: float | None = None

    @classmethod
    def of(cls, run: TrainingResult, *, family: str, lr: float, seed: int) -> Self:
        samples = [
            {
                "step": sample.step,
                "lr": sample.lr and _rounded(sample.lr),
                "layers": {name: _heads(stats) for name, stats in sample.layers.items()},
                "signals": {
                    name: {block: _rounded(value) for block, value in blocks.items()}
                    for name, blocks in sample.signals.items()
                },
            }
            for sample in run.samples
        ]
        losses = [_rounded(loss) for loss in run.losses]
        return cls(
            family=family, lr=lr, seed=seed, losses=losses, samples=samples, held_out_loss=run.held_out_loss
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format") not in (1, FORMAT):
                raise ValueError(f"its format is newer than {FORMAT}")
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot read the trace {path} ({error}). Delete it to train it again."
            ) from error

    def save(self, path: Path) -> None:
        """Write atomically. NaN and infinity are kept, since they are what some runs are about."""
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps({"format": FORMAT, **asdict(self)}, separators=(",", ":")) + "\n")
        partial.replace(path)

    @property
    def final_loss(self) -> float:
        return final_loss(self.losses, self.held_out_loss)

    def replay(self, *, every: int = 10) -> Iterator[Sample]:
        """Yield the samples of a monitor with ``every_n_steps=every``, a multiple of ``INTERVAL``."""
        for sample in self.samples:
            step = sample["step"]
            if step % every == 0:
                layers = {
                    name: LayerStats(**{key: torch.tensor(heads) for key, heads in stats.items()})
                    for name, stats in sample["layers"].items()
                }
                loss = fmean(self.losses[max(step - every + 1, 0) : step + 1])
                noise = loss_noise(self.losses[max(step - every, 0) : step + 1])
                yield Sample(
                    step=step,
                    layers=layers,
                    loss=loss,
                    lr=sample["lr"],
                    signals=sample.get("signals", {}),
                    loss_noise=noise,
                )

    def events(self, *, every: int = 10) -> list[Event]:
        """Return the events that the detector raises on those samples."""
        detector = Detector()
        return [event for sample in self.replay(every=every) for event in detector.update(sample)]


def _heads(stats: LayerStats) -> dict[str, list[float]]:
    measured = {key: getattr(stats, key) for key in _STATISTICS}
    return {
        key: [_rounded(x) for x in heads.tolist()] for key, heads in measured.items() if heads is not None
    }


def _rounded(value: float) -> float:
    """Round to four digits, and to more just below 1, where the distance to 1 is what matters."""
    return round(value, 7) if 0.99 < value < 1 else float(f"{value:.4g}")

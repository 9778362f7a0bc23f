"""Our rule and seven others. Each gives the step of its first alarm on a trace, or None."""

import math
from collections.abc import Callable
from statistics import fmean

import torch

from stabilizer.records import ALARMS, Sample

from .traces import Trace

Rule = Callable[[Trace], int | None]


def stabilizer_rule(trace: Trace, *, every: int = 10) -> int | None:
    """Return the step of the detector's first alarm, with a sample every ``every`` steps."""
    return next((event.step for event in trace.events(every=every) if event.kind in ALARMS), None)


def lightning_spike(trace: Trace) -> int | None:
    """What ``SpikeDetection()`` does: a rising loss, three times the mean of the last ten, or not finite."""
    losses = trace.losses
    for step, loss in enumerate(losses[1:], 1):
        mean = fmean(losses[max(step - 10, 0) : step])
        if not math.isfinite(loss) or (loss > losses[step - 1] and abs(loss - mean) >= abs(2 * mean)):
            return step
    return None


def six_sigma(trace: Trace) -> int | None:
    """The loss is six standard deviations above the mean of the 128 steps before."""
    if len(trace.losses) <= 128:
        return None
    windows = torch.tensor(trace.losses, dtype=torch.float64).unfold(0, 129, 1)
    deviation, mean = torch.std_mean(windows[:, :-1], 1)
    spikes = (windows[:, -1] > mean + 6 * deviation).nonzero()
    return int(spikes[0]) + 128 if len(spikes) else None


def _threshold(crossed: Callable[[Sample], bool], *, running: int = 1) -> Rule:
    """Make a rule that fires once ``crossed`` has held for ``running`` samples in a row."""

    def rule(trace: Trace) -> int | None:
        count = 0
        for sample in trace.replay():
            count = count + 1 if crossed(sample) else 0
            if count == running:
                return sample.step
        return None

    return rule


def _lowest_head(sample: Sample) -> float:
    heads = [stats.normalized_entropy for stats in sample.layers.values()]
    return min(float(entropy.min()) for entropy in heads if entropy is not None)


RULES: dict[str, Rule] = {
    "stabilizer": stabilizer_rule,
    "Lightning's SpikeDetection": lightning_spike,
    "Loss 6σ above its window": six_sigma,
    "Any logit above 100": _threshold(lambda s: max(s.layer_means("max_logit").values()) > 100),
    "Max logit above 10,000": _threshold(lambda s: max(s.layer_means("max_logit").values()) > 10_000),
    "Any head below 0.1": _threshold(lambda s: _lowest_head(s) < 0.1),
    "Any layer below 0.1": _threshold(lambda s: min(s.layer_means("normalized_entropy").values()) < 0.1),
    "Mean below 0.2, three times": _threshold(
        lambda s: fmean(s.layer_means("normalized_entropy").values()) < 0.2, running=3
    ),
}

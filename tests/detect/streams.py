"""Made-up runs, as functions from a step to what each layer shows."""

import torch

from stabilizer.detect import Detector
from stabilizer.records import LayerStats, Sample
from stabilizer.signals import signal_names


def ramp(step, start, end, first, last):
    """Geometric from ``first`` to ``last`` between two steps, and flat outside them."""
    return first * (last / first) ** min(max((step - start) / (end - start), 0), 1)


def sample(step, *, entropy=0.6, logit=20.0, similarity=0.3, loss=3.0, lr=0.001, layers=4, **more):
    """Each statistic or signal is None, a number, or a list by layer of numbers or of lists by head."""

    def heads(value, layer):
        value = value[layer] if isinstance(value, list) else value
        return None if value is None else torch.tensor(value, dtype=torch.float32).expand(4)

    stats = {
        f"blocks.{i}": LayerStats(
            normalized_entropy=heads(entropy, i),
            max_logit=heads(logit, i),
            q_similarity=heads(similarity, i),
        )
        for i in range(layers)
    }
    signals = {
        name: {block: value[i] if isinstance(value, list) else value for i, block in enumerate(stats)}
        for name in signal_names()
        if (value := more.pop(name, None)) is not None
    }
    return Sample(step, stats, loss, lr, signals=signals, **more)


def healthy(step):
    return {
        "entropy": ramp(step, 0, 300, 1, 0.5),
        "logit": ramp(step, 0, 300, 0.1, 30),
        "loss": ramp(step, 0, 300, 6, 2.5),
    }


def collapsing(step):
    """Healthy until step 1,000; then attention saturates, with no spike in the loss."""
    if step < 1000:
        return healthy(step)
    return {
        "entropy": ramp(step, 1000, 1400, 0.5, 0.04),
        "logit": ramp(step, 1000, 1400, 30, 2000),
        "loss": 2.6,
    }


def play(run, steps=range(0, 2000, 10), detector=None, **overrides):
    detector = detector or Detector()
    return [event for step in steps for event in detector.update(sample(step, **run(step) | overrides))]


def kinds(events):
    return [event.kind for event in events]

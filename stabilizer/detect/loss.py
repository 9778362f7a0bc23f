"""What the loss is doing: whether it has risen, is falling, or shows that little has been learned."""

import math

from . import thresholds
from .history import History, exceeds


def baseline(history: History) -> float:
    """Return the loss against which a rise is judged: that of the last safe sample, or else the first."""
    return (history.first.loss if history.baseline.loss is None else history.baseline.loss) or 0


def rise(history: History) -> float:
    """Return how far the latest loss is above the `baseline`."""
    return (history.now.loss or 0) - baseline(history)


def least_rise(history: History) -> float:
    """Return what counts as a rise where the loss has no noise. It is less for a loss that is not in nats."""
    absolute = min(thresholds.MIN_RISE_NATS, thresholds.MIN_RELATIVE_RISE * abs(history.first.loss or 0))
    return max(thresholds.MIN_RELATIVE_RISE * abs(baseline(history)), absolute)


def rise_limit(history: History) -> float:
    """Return what counts as a rise, given the noise of the loss.

    Early on, the baseline is the mean of a few batches, or of one, which may have been easy. A rise has to
    outweigh that doubt only until it counts as one. A blow-up's noise outlasts its peak.
    """
    step_noise = history.recent.blend(history.now, history.weight).step_noise or 0
    doubt = 0 if has_risen(history) else 1 / max(history.safe_age or 0, 1)
    standard_error = math.sqrt(doubt + 1 / max(history.interval, 1))
    return max(
        least_rise(history),
        thresholds.RISE_OVER_NOISE * (history.baseline.noise or 0),
        thresholds.RISE_OVER_NOISE * step_noise * standard_error,
    )


def has_risen(history: History) -> bool:
    """Return whether enough samples in a row have been above the `rise_limit`."""
    return history.rises >= thresholds.RISEN_SAMPLES


def is_rising(history: History) -> bool:
    """Return whether the loss has just risen, or is NaN. A rise that lasts is the data's new level."""
    return 0 < history.rises <= thresholds.RISEN_SAMPLES or history.non_finite_losses > 0


def is_rise_large(history: History) -> bool:
    """Return whether the latest loss is so high that it is worth a warning by itself."""
    return rise(history) > thresholds.LARGE_RELATIVE_RISE * abs(baseline(history))


def is_falling(history: History, share: float = thresholds.FALL_SHARE) -> bool:
    """Return whether the latest loss is below this share of its recent mean."""
    return _is_below(history.now.loss, history.recent.loss, share)


def is_improving(history: History) -> bool:
    """Return whether the loss is falling, and not merely coming down from a spike."""
    return is_falling(history) and _is_below(history.now.loss, baseline(history), thresholds.FALL_SHARE)


def is_far_below_baseline(history: History) -> bool:
    """Return whether the model has become much better since the last safe sample."""
    return _is_below(history.now.loss, history.baseline.loss, thresholds.FAST_FALL_SHARE)


def is_task_solved(history: History) -> bool:
    """Return whether the loss has nearly vanished, and is not rising."""
    return not history.rises and _is_below(history.now.loss, history.first.loss, thresholds.SOLVED_LOSS_SHARE)


def has_learned_little(history: History) -> bool:
    """Return whether a model that was watched from initialisation is still near its first loss."""
    is_high = exceeds(history.now.loss, history.first.loss, times=thresholds.UNTRAINED_LOSS_SHARE)
    return history.began_new and is_high


def _is_below(loss: float | None, earlier: float | None, share: float) -> bool:
    return loss is not None and earlier is not None and 0 <= loss < share * earlier

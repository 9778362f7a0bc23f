"""The symptoms that a sample can show, each found by comparing it with the run's own history."""

from dataclasses import dataclass

from . import loss, thresholds
from .history import History, RunStats, exceeds, median_block

# The kind of alarm for each cause. Only the first symptom in this order is reported.
ALARM_KINDS = {
    "saturation": "collapse",
    "alike": "uniform",
    "loss": "diverged",
    "growth": "diverged",
    "logit_growth": "diverged",
    "stall": "diverged",
    "non_finite_loss": "warning",
}
# These fade by themselves, so only progress ends their alarm.
NO_PROGRESS_CAUSES = ("growth", "logit_growth", "stall")


@dataclass(frozen=True)
class Symptom:
    """Something wrong that the latest sample shows."""

    cause: str  # a key of ALARM_KINDS
    layers: tuple[str, ...] = ()
    is_severe: bool = False  # worth an alarm if it lasts, and not only a warning


def find_symptoms(history: History, *, slack: float = 1) -> list[Symptom]:
    """Return what the latest sample shows, in the order of ``ALARM_KINDS``. A ``slack`` lowers the bars."""
    found = [
        _entropy_fall(history) or _saturated_attention(history, slack),
        _alike_tokens(history, slack),
        _risen_loss(history),
        _no_progress(history),
        Symptom("non_finite_loss") if history.non_finite_losses >= thresholds.NAN_LOSS_SAMPLES else None,
    ]
    return [symptom for symptom in found if symptom is not None]


def saturation(logit: float | None, entropy: float | None) -> float | None:
    """Return the max logit over the normalised entropy, or None if either was not measured."""
    if entropy is None or logit is None:
        return None
    return max(logit, thresholds.LOGIT_FLOOR) / max(entropy, thresholds.ENTROPY_FLOOR)


def update_slowdown(history: History) -> dict[str, float]:
    """Return, by block, how many times smaller an untrained model's updates have become.

    It is empty where a falling learning rate explains them, or the weights' size has no effect.
    """
    has_same_lr = exceeds(history.now.lr, history.recent.lr, times=thresholds.KEPT_LR_SHARE)
    if has_same_lr and history.now.blocks("weight_rms") and loss.has_learned_little(history):
        return history.recent.ratios("update_ratio", history.now)
    return {}


def _entropy_fall(history: History) -> Symptom | None:
    """Find the layers that have lost most of their entropy while the loss rose."""
    limits = {
        name: min(entropy / thresholds.ENTROPY_FALL_FACTOR, entropy - thresholds.MIN_ENTROPY_FALL)
        for name, entropy in history.baseline.entropies.items()
    }
    fallen = tuple(
        name for name, entropy in history.now.entropies.items() if exceeds(limits.get(name), entropy)
    )
    return Symptom("saturation", fallen, is_severe=True) if fallen and loss.has_risen(history) else None


def _saturated_attention(history: History, slack: float) -> Symptom | None:
    """Find the layers whose saturation is near its limit, alone or as part of the whole model."""
    now, first, mean_entropy = history.now, history.first, history.now.entropy
    if mean_entropy is None or loss.is_task_solved(history):
        return None

    layer_shares = {}  # of the limit
    for name, entropy in now.entropies.items():
        new = _new_saturation(
            now.logits.get(name), entropy, first.logits.get(name), first.entropies[name], slack
        )
        layer_shares[name] = new / thresholds.MAX_LAYER_SATURATION
    model = _model_saturation(now, first, slack)

    warning_share = thresholds.WARNING_SHARE / slack
    is_model_near = (
        model * slack > thresholds.MODEL_SATURATION_WARNING
        or mean_entropy * warning_share < thresholds.ONE_HOT_ENTROPY
    )
    is_model_past = model > thresholds.MAX_MODEL_SATURATION or mean_entropy < thresholds.ONE_HOT_ENTROPY
    named_entropy = max(mean_entropy, thresholds.COLLAPSED_ENTROPY)
    named = tuple(
        name
        for name, entropy in now.entropies.items()
        if layer_shares[name] > warning_share or (is_model_near and entropy <= named_entropy)
    )
    # A model can do without single layers, so those count only once the loss has stopped falling.
    is_severe = (is_model_past and not loss.is_falling(history, thresholds.FAST_FALL_SHARE)) or (
        max(layer_shares.values()) > 1 and not loss.is_falling(history)
    )
    return Symptom("saturation", named, is_severe) if named else None


def _model_saturation(now: RunStats, first: RunStats, slack: float) -> float:
    """Return the whole model's saturation, or 0 unless it is new or the entropy is very low."""
    assert now.entropy is not None
    if now.entropy < thresholds.COLLAPSED_ENTROPY * slack:
        return saturation(now.logit, now.entropy) or 0
    return _new_saturation(now.logit, now.entropy, first.logit, first.entropy or 0, slack)


def _new_saturation(
    logit: float | None, entropy: float, first_logit: float | None, first_entropy: float, slack: float
) -> float:
    """Return the saturation, or 0 unless it is new. A pretrained model may have started that sharp."""
    latest, first = saturation(logit, entropy) or 0, saturation(first_logit, first_entropy) or 0
    has_grown = latest * slack > thresholds.MIN_SATURATION_GROWTH * first
    has_sharpened = entropy < min(
        thresholds.SHARP_ENTROPY * slack, first_entropy - thresholds.MIN_ENTROPY_FALL
    )
    return latest if has_grown and has_sharpened else 0


def _alike_tokens(history: History, slack: float) -> Symptom | None:
    """Find the layers whose queries once differed, and have become the same."""
    now, lowest = history.now, history.lowest_similarities
    once_distinct = [
        name for name in now.similarities if lowest.get(name, 1) < thresholds.DISTINCT_SIMILARITY
    ]
    if not once_distinct or loss.is_task_solved(history):
        return None

    def is_above(name: str, similarity: float) -> bool:
        return name in once_distinct and 1 - now.similarities[name] < (1 - similarity) * slack

    def is_active(name: str) -> bool:
        """A layer that the model has merely switched off has constant queries too, but no logits."""
        return abs(now.logits.get(name, 0)) > thresholds.ACTIVE_MAX_LOGIT

    def is_identical(name: str, least_entropy: float) -> bool:
        return is_above(name, thresholds.IDENTICAL_SIMILARITY) and now.entropies.get(name, 1) > least_entropy

    def is_alike(name: str) -> bool:
        is_close = is_above(name, thresholds.ALIKE_SIMILARITY) and is_active(name)
        return is_close or is_identical(name, thresholds.FLAT_ENTROPY)

    layers = tuple(filter(is_alike, once_distinct))
    are_most_alike = len(layers) > thresholds.ALIKE_LAYER_SHARE * len(now.similarities)
    last = next(reversed(now.similarities))  # tokens merge with depth, so this layer alone can tell
    if are_most_alike or (is_identical(last, thresholds.UNIFORM_ENTROPY) and is_active(last)):
        return Symptom("alike", layers, is_severe=not loss.is_falling(history))
    return None


def _risen_loss(history: History) -> Symptom | None:
    """Find a rise of the loss. It is severe if something shows that training, and not the data, caused it."""
    if not loss.has_risen(history):
        return None
    if history.rise_cause is None:
        return Symptom("loss") if loss.is_rise_large(history) else None
    speedups = history.now.ratios("update_ratio", history.baseline) or history.now.blocks("update_ratio")
    return Symptom("loss", _upper_half(speedups), is_severe=True)


def _no_progress(history: History) -> Symptom | None:
    """Find a new model that has learned little, and that keeps growing or has stopped moving."""
    if not loss.has_learned_little(history):
        return None
    now, plateau = history.now, history.plateau
    growth, slowdown = now.ratios("weight_rms", history.first), update_slowdown(history)
    is_moving = median_block(now.blocks("update_ratio")) > thresholds.MOVING_UPDATE_RATIO
    if (
        is_moving
        and median_block(growth) > thresholds.MAX_WEIGHT_GROWTH
        and median_block(now.ratios("weight_rms", plateau)) > thresholds.MAX_GROWTH_WITHOUT_PROGRESS
    ):
        return Symptom("growth", _upper_half(growth), is_severe=True)
    if loss.is_falling(history):
        return None
    if (
        is_moving
        and exceeds(now.logit, thresholds.MAX_UNTRAINED_LOGIT)
        and exceeds(now.logit, plateau.logit, times=thresholds.MIN_SATURATION_GROWTH)
    ):
        return Symptom("logit_growth", _upper_half(now.logits), is_severe=True)
    if median_block(slowdown) > 1 / thresholds.STALLED_UPDATE_SHARE:
        return Symptom("stall", _upper_half(slowdown), is_severe=True)
    return None


def _upper_half(blocks: dict[str, float]) -> tuple[str, ...]:
    """Return the blocks whose value is at least the median."""
    middle = median_block(blocks)
    return tuple(block for block, value in blocks.items() if value >= middle)

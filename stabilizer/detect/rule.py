"""The rule: when a symptom is reported, when trouble is over, and when a state is safe.

Each sample is compared with the run's own history, so the rule counts no steps. A symptom earns a warning. A
severe one earns its alarm if it lasts for two samples. NaN is an alarm at once.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median_low

from ..records import Sample
from . import loss, thresholds
from .history import History, exceeds, median_block
from .symptoms import Symptom, find_symptoms, saturation, update_slowdown


def add_sample(history: History, sample: Sample) -> None:
    """Add a sample to the history, with the entries that depend on a threshold."""
    history.add(sample)
    if sample.loss is None or not math.isfinite(sample.loss):
        return
    if history.plateau.loss is None or sample.loss < thresholds.PROGRESS_SHARE * history.plateau.loss:
        history.plateau = history.now
    history.rises = history.rises + 1 if loss.rise(history) > loss.rise_limit(history) else 0
    if not history.rises:
        history.rise_cause = None
    elif history.rises <= thresholds.RISEN_SAMPLES and loss.rise(history) > thresholds.MIN_RISE_NATS:
        history.rise_cause = _rise_cause(history)


def _rise_cause(history: History) -> str | None:
    """Return what shows that training has made the loss rise, if anything does.

    Harder data raises the loss too. It does not speed up the weights, nor come with the first steps.
    """
    speedup = median_block(history.now.ratios("update_ratio", history.baseline))
    if speedup > thresholds.UPDATE_SPEEDUP * _warm_restart_factor(history):
        return "updates"
    is_pretrained = bool(history.first.entropies) and not history.began_new
    if is_pretrained and 2 * (history.safe_age or 0) <= history.age:
        return history.rise_cause or "start"
    return history.rise_cause


def _warm_restart_factor(history: History) -> float:
    """Return how many times faster the weights may move, as the learning rate is back at a safe level."""
    earlier = history.baseline.lr
    return max(min(history.now.lr or 0, history.safe_lr) / earlier, 1) if earlier else 1


def is_alarm(symptom: Symptom, history: History, since: Mapping[str, int], severe: Collection[str]) -> bool:
    """Return whether the symptom has been severe for long enough.

    ``since`` has the run's age when each cause appeared, and ``severe`` the causes of the sample before.
    """
    if not symptom.is_severe or symptom.cause not in severe:
        return False
    return symptom.cause != "alike" or _has_outlasted_plateau(history, since, thresholds.ALIKE_ALARM_AGE)


def is_warning(symptom: Symptom, history: History, since: Mapping[str, int]) -> bool:
    """Return whether the symptom is worth a warning. All are at once, but for alike tokens."""
    if symptom.cause != "alike":
        return True
    return symptom.is_severe and _has_outlasted_plateau(history, since, thresholds.ALIKE_WARNING_AGE)


def _has_outlasted_plateau(history: History, since: Mapping[str, int], factor: float) -> bool:
    """Return whether alike tokens are more than the first plateau that many healthy runs pass through.

    They are once the run is ``factor`` times as old as when they began, or if they undo something: the loss
    has risen, or attention had already learned to select.
    """
    undoes = history.rises > 0 or exceeds(thresholds.FLAT_ENTROPY, history.baseline.entropy)
    return undoes or history.age >= factor * since["alike"]


def is_clear(history: History) -> bool:
    """Return whether the sample counts towards recovery. One in which attention went unmeasured does not."""
    was_measured = bool(history.now.entropies) or not history.recent.entropies
    is_stuck = exceeds(history.now.loss, history.stuck_loss, times=thresholds.PROGRESS_SHARE)
    return was_measured and not is_stuck and not find_symptoms(history, slack=thresholds.INCIDENT_SLACK)


def has_recovered(clear_samples: int, *, clear_steps: int, troubled_steps: int) -> bool:
    """Return whether the run has been clear for long enough to end its incident."""
    is_long_enough = clear_steps >= thresholds.RECOVERY_SHARE * troubled_steps
    return is_long_enough and clear_samples >= thresholds.RECOVERY_SAMPLES


def has_outlived_alarm(history: History, loss_at_alarm: float | None) -> bool:
    """Return whether the run has gone on improving since an alarm that still stands, and may be false.

    The baseline then follows the loss down. Otherwise a real failure, weeks later, would be no rise.
    """
    recent = history.recent.loss
    has_progressed = recent is not None and recent < thresholds.FALL_SHARE * (loss_at_alarm or -math.inf)
    return has_progressed and not history.rises and loss.rise(history) < 0


def is_steady(history: History) -> bool:
    """Return whether the sample is close to the recent past."""
    now, recent = history.now, history.recent
    saturation_has_jumped = exceeds(
        saturation(now.logit, now.entropy),
        saturation(recent.logit, recent.entropy),
        times=thresholds.MAX_SATURATION_JUMP_FACTOR,
        plus=thresholds.MAX_SATURATION_JUMP,
    )
    return not (
        loss.is_rising(history)
        or saturation_has_jumped
        or exceeds(recent.entropy, now.entropy, plus=thresholds.MAX_DRIFT)
        or exceeds(now.similarity, recent.similarity, plus=thresholds.MAX_DRIFT)
        or median_block(update_slowdown(history)) > thresholds.MAX_UPDATE_SLOWDOWN
    )


def lr_jump(history: History) -> float | None:
    """Return the learning rate over its recent level, if that is far more than a warm-up explains."""
    if not history.recent.lr or history.now.lr is None:
        return None
    factor = history.now.lr / history.recent.lr
    linear_warmup = (history.age + 1) / (history.age - history.interval + 1)
    return factor if factor > thresholds.MAX_LR_JUMP * linear_warmup else None


def has_lr_step(lrs: Sequence[float]) -> bool:
    """Return whether the learning rate jumped from one of these steps to the next."""
    return any(later > thresholds.MAX_LR_JUMP * earlier for earlier, later in pairwise(lrs))


def ends_diverged(history: History, *, has_other_evidence: bool) -> bool:
    """Return whether a run's last reading is an alarm by itself, since no second one will come to confirm it.

    That takes a large rise of the loss, and evidence that training caused it, and not the data.
    """
    is_large = loss.is_rise_large(history) and loss.rise(history) > thresholds.MIN_RISE_NATS
    return history.rises > 0 and is_large and (has_other_evidence or history.rise_cause is not None)


def looks_new(sample: Sample) -> bool:
    """Return whether attention is as it is at initialisation: nearly uniform, with small logits."""
    logits = sample.layer_means("max_logit").values()
    has_small_logits = all(logit < thresholds.NEW_MODEL_MAX_LOGIT for logit in logits)
    return has_small_logits and _mean_entropy(sample) > thresholds.FLAT_ENTROPY


def is_near_collapse(sample: Sample) -> bool:
    """Return whether the whole model is so saturated that a run which starts there may be harmed already."""
    entropy, logit = _mean_entropy(sample), median_low(sample.layer_means("max_logit").values() or [0])
    return entropy < thresholds.SHARP_ENTROPY and logit > thresholds.SUSPECT_START_SATURATION * entropy


def has_lost_selectivity(sample: Sample) -> bool:
    """Return whether attention is sharper or flatter than that of any healthy pretrained model."""
    entropy = _mean_entropy(sample)
    return entropy < thresholds.SHARP_ENTROPY or entropy > thresholds.UNSELECTIVE_ENTROPY


def _mean_entropy(sample: Sample) -> float:
    """Return the layers' mean, or NaN, which fails every comparison, if none was measured."""
    return fmean(sample.layer_means("normalized_entropy").values() or [math.nan])

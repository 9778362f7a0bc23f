"""The rule, with every threshold: what counts as trouble, when to say so, and when it is over.

Each sample is compared with the run's own history, so the rule counts no steps. It looks for the signs in
``KINDS``. A sign earns a warning. A grave one earns its alarm if it lasts for two samples. NaN in attention
or in the weights is an alarm at once. Entropy here is always normalised.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import median

from ..records import Sample
from .history import History

# Each sign's alarm. Only the first sign is told, and an incident's alarms only go up this list.
KINDS = {"saturation": "collapse", "alike": "uniform", "loss": "diverged", "growth": "diverged"}
KINDS |= {"stall": "diverged", "non_finite_loss": "warning"}
STUCK = ("growth", "stall")  # these fade by themselves, so only progress ends their alarm

# The loss
_RISE, _NATS, _LARGE_RISE = 0.1, 0.1, 0.25  # a rise exceeds the first two, and the noise; see `_rise_limit`
_READING_NOISES, _STEP_NOISES = 2, 3
_RISEN, _NON_FINITE = 2, 3  # readings in a row
_SOLVED, _UNTRAINED = 0.15, 0.5  # of the first loss
_RACING, _FALLING = 0.75, 0.97  # of the loss's recent mean
_PROGRESS = 0.9  # of the loss when it last made progress
FRESH = 0.8  # mean entropy at initialisation
# Saturation: max logit / entropy
_LOGIT_FLOOR, _ENTROPY_FLOOR = 1.0, 0.1  # lower values no longer move it
_ONE_LAYER, _ALL_LAYERS, _SHARP = 1000, 350, 0.3  # its limits, which hold below this entropy
_GROWN, _SICK = 4, 0.2  # times its first value, unless mean entropy is this low
_ONE_HOT = 0.05  # mean entropy that is a collapse whatever the logits
_NEAR = 0.75  # of a limit, for a warning
_FALL_FACTOR, _FALL = 3, 0.1  # of one layer's entropy: grave, if the loss has risen too
NAMED_ENTROPY = 0.2  # a layer or head is named if its entropy is at most this, or at most the mean
# Alike tokens
_IDENTICAL, _DIVERGED, _ALIKE, _DISTINCT = 0.9995, 0.99, 0.97, 0.9  # q-similarity; dropout keeps it from 1
_FLAT, _UNIFORM, _SELECTIVE = 0.8, 0.99, 0.8  # entropy
_IDLE, _MOST = 3, 0.5  # a max logit, and a share of the layers
_ALARM_AGE, _WARNING_AGE = 2, 1.5  # times the run's age when the sign appeared
# The weights, in the median block
_FASTER, _VANISHED, _RATE_KEPT = 2, 0.15, 0.5  # times the earlier update ratio, and learning rate
_GROWTH, _GROWTH_IN_VAIN, _CHURN = 8, 2, 0.005  # since the start, since the last progress; an update ratio
# Recovery, and safe states
_SLACK = 2  # lowers the bar for a warning during an incident, so that a run hovering at it has only one
_CLEAR_SAMPLES, _CLEAR_SHARE = 3, 0.25  # without a sign, and as a share of the trouble's length
_DRIFT, _JUMP_FACTOR, _JUMP = 0.1, 2, 5  # from the recent mean: of entropy or q-similarity; of saturation
_SLOWED = 3  # of the update ratio, in a new model that has learned little
_LR_JUMP = 5  # times the recent learning rate: one such step can ruin the weights before any loss shows it


@dataclass(frozen=True)
class Sign:
    cause: str  # one of KINDS
    layers: tuple[str, ...] = ()
    grave: bool = False  # worth an alarm if it lasts, and not only a warning


def remember(history: History, sample: Sample) -> None:
    """Add a sample to the history, with the entries that depend on a threshold."""
    history.add(sample)
    if sample.loss is None or not math.isfinite(sample.loss):
        return
    if history.plateau.loss is None or sample.loss < _PROGRESS * history.plateau.loss:
        history.plateau = history.now
    history.rises = history.rises + 1 if _rise(history) > _rise_limit(history) else 0
    if not history.rises:
        history.rise_cause = None
    elif history.rises <= _RISEN and _rise(history) > _NATS:
        # Harder data raises the loss too. It does not speed up the weights, nor come with the first steps.
        if _median(history.now.factors("update_ratio", history.before)) > _FASTER * _restart(history):
            history.rise_cause = "updates"
        elif history.first.entropies and not is_fresh(history) and 2 * (history.safe_age or 0) <= history.age:
            history.rise_cause = history.rise_cause or "start"


def read_signs(history: History, *, slack: float = 1) -> list[Sign]:
    """What the latest sample shows, in the order of ``KINDS``."""
    risen = history.rises >= _RISEN
    signs = [
        _saturated(history, risen, slack),
        _alike(history, risen, slack),
        _diverging(history) if risen else None,
        _stuck(history),
        Sign("non_finite_loss") if history.non_finite_losses >= _NON_FINITE else None,
    ]
    return [sign for sign in signs if sign is not None]


def is_alarm(sign: Sign, history: History, since: Mapping[str, int], grave: Collection[str]) -> bool:
    """``since`` has the run's age when each cause appeared, and ``grave`` the sample before's grave ones."""
    lasting = sign.grave and sign.cause in grave
    return lasting and (sign.cause != "alike" or _outlasted(history, since, _ALARM_AGE))


def is_warning(sign: Sign, history: History, since: Mapping[str, int]) -> bool:
    return sign.cause != "alike" or (sign.grave and _outlasted(history, since, _WARNING_AGE))


def is_clear(history: History) -> bool:
    """Whether the sample counts towards recovery. One in which attention went unmeasured does not."""
    measured = bool(history.now.entropies) or not history.usual.entropies
    stuck = _exceeds(history.now.loss, history.stuck_loss, times=_PROGRESS)
    return measured and not stuck and not read_signs(history, slack=_SLACK)


def has_recovered(clear_samples: int, *, clear_steps: int, troubled_steps: int) -> bool:
    return clear_samples >= _CLEAR_SAMPLES and clear_steps >= _CLEAR_SHARE * troubled_steps


def is_steady(history: History) -> bool:
    """Whether the sample is close to the recent past. Trouble begins as a drift, well before a sign."""
    now, usual = history.now, history.usual
    saturations = (_saturation(level.logit, level.entropy) for level in (now, usual))
    return not (
        is_loss_rising(history)
        or _exceeds(usual.entropy, now.entropy, plus=_DRIFT)
        or _exceeds(now.similarity, usual.similarity, plus=_DRIFT)
        or _exceeds(*saturations, times=_JUMP_FACTOR, plus=_JUMP)
        or _median(_slowing(history)) > _SLOWED
    )


def lr_jump(history: History) -> float | None:
    """How many times its recent level the learning rate is, if that is far more than a warm-up explains."""
    if not history.usual.lr or history.now.lr is None:
        return None
    factor = history.now.lr / history.usual.lr
    linear_warmup = (history.age + 1) / (history.age - history.interval + 1)
    return factor if factor > _LR_JUMP * linear_warmup else None


def is_loss_rising(history: History) -> bool:
    """Whether the loss has just risen, or is NaN. A rise that lasts with no sign is the data's new level."""
    return 0 < history.rises <= _RISEN or history.non_finite_losses > 0


def has_far_lower_loss(history: History) -> bool:
    """Whether the model has become much better since the last safe sample, however its attention drifts."""
    loss, earlier = history.now.loss, history.before.loss
    return loss is not None and earlier is not None and 0 <= loss < _RACING * earlier


def acceptable_loss(history: History) -> float | None:
    """The highest loss that does not count as a rise from the last safe level."""
    return None if history.before.loss is None else history.before.loss + _least_rise(history)


def ends_diverged(history: History, grave: Collection[str]) -> bool:
    """Whether a run's last reading is an alarm by itself, since no second one will come to confirm it.

    That takes a large rise of the loss, and evidence that training caused it, and not the data.
    """
    large = history.rises > 0 and _rise(history) > max(_NATS, _LARGE_RISE * abs(_earlier_loss(history)))
    return large and bool(grave or history.rise_cause or lr_jump(history))


def is_fresh(history: History) -> bool:
    """Whether the run has been watched from initialisation, where attention is nearly uniform."""
    return _exceeds(history.first.entropy, FRESH)


def _saturation(logit: float | None, entropy: float | None) -> float | None:
    """A head that is sharp by design gets there with small logits."""
    if entropy is None or logit is None:
        return None
    return max(logit, _LOGIT_FLOOR) / max(entropy, _ENTROPY_FLOOR)


def _saturated(history: History, risen: bool, slack: float) -> Sign | None:
    now, first, mean = history.now, history.first, history.now.entropy
    limits = {name: min(x / _FALL_FACTOR, x - _FALL) for name, x in history.before.entropies.items()}
    fallen = tuple(name for name, value in now.entropies.items() if _exceeds(limits.get(name), value))
    if risen and fallen:
        return Sign("saturation", fallen, grave=True)
    if mean is None or _solved(history):
        return None

    def sharpened(logit: float | None, entropy: float, first_logit: float | None, began: float) -> float:
        """The saturation, if it is new. A pretrained model may have started that sharp."""
        saturation = _saturation(logit, entropy) or 0
        grown = saturation * slack > _GROWN * (_saturation(first_logit, began) or 0)
        return saturation if grown and entropy < min(_SHARP * slack, began - _FALL) else 0

    layers = {  # here and below, as shares of the limit
        name: sharpened(now.logits.get(name), x, first.logits.get(name), first.entropies[name]) / _ONE_LAYER
        for name, x in now.entropies.items()
    }
    whole = max(
        sharpened(now.logit, mean, first.logit, first.entropy or 0) / _ALL_LAYERS,
        (_saturation(now.logit, mean) or 0) / _ALL_LAYERS if mean < _SICK * slack else 0,
        _ONE_HOT / max(mean, 1e-9),
    )
    near = _NEAR / slack
    named = [
        name
        for name, entropy in now.entropies.items()
        if layers[name] > near or (whole > near and entropy <= max(mean, NAMED_ENTROPY))
    ]
    grave = max(whole, *layers.values()) > 1 and not _falling(history, _RACING)
    return Sign("saturation", tuple(named), grave) if named else None


def _alike(history: History, risen: bool, slack: float) -> Sign | None:
    now = history.now
    differed = [name for name in now.similarities if history.lowest_similarities.get(name, 1) < _DISTINCT]
    if not differed or _solved(history):
        return None

    def above(name: str, similarity: float) -> bool:
        return name in differed and 1 - now.similarities[name] < (1 - similarity) * slack

    def active(name: str) -> bool:
        """A layer that the model has merely switched off has constant queries too, but no logits."""
        return abs(now.logits.get(name, 0)) > _IDLE

    def identical(name: str, *, entropy: float) -> bool:
        return above(name, _DIVERGED if risen else _IDENTICAL) and now.entropies.get(name, 1) > entropy

    layers = tuple(n for n in differed if identical(n, entropy=_FLAT) or (above(n, _ALIKE) and active(n)))
    last = next(reversed(now.similarities))  # tokens merge with depth, so this layer alone can tell
    if len(layers) > _MOST * len(now.similarities) or (identical(last, entropy=_UNIFORM) and active(last)):
        return Sign("alike", layers, grave=not _falling(history, _FALLING))
    return None


def _outlasted(history: History, since: Mapping[str, int], factor: float) -> bool:
    """Tokens are alike for a while early in many healthy runs, during the loss's first plateau.

    So that counts only once the run is ``factor`` times as old as when it began, or if it undoes
    something: the loss has risen, or attention had already learned to select.
    """
    undoes = history.rises > 0 or _exceeds(_SELECTIVE, history.before.entropy)
    return undoes or history.age >= factor * since["alike"]


def _diverging(history: History) -> Sign | None:
    if history.rise_cause is None:
        return Sign("loss") if _rise(history) > _LARGE_RISE * abs(_earlier_loss(history)) else None
    blocks = history.now.factors("update_ratio", history.before) or history.now.blocks("update_ratio")
    return Sign("loss", _leading(blocks), grave=True)


def _stuck(history: History) -> Sign | None:
    """A new model that has learned little, whose weights grow in vain or have stopped moving."""
    if not _untrained(history):
        return None
    now = history.now
    growth, slowing = now.factors("weight_rms", history.first), _slowing(history)
    in_vain = _median(now.factors("weight_rms", history.plateau)) > _GROWTH_IN_VAIN
    if in_vain and _median(growth) > _GROWTH and _median(now.blocks("update_ratio")) > _CHURN:
        return Sign("growth", _leading(growth), grave=True)
    if _median(slowing) > 1 / _VANISHED and not _falling(history, _FALLING):
        return Sign("stall", _leading(slowing), grave=True)
    return None


def _untrained(history: History) -> bool:
    return is_fresh(history) and _exceeds(history.now.loss, history.first.loss, times=_UNTRAINED)


def _slowing(history: History) -> dict[str, float]:
    """By block, how many times smaller an untrained model's updates have become at much the same rate."""
    at_speed = _exceeds(history.now.lr, history.usual.lr, times=_RATE_KEPT)
    return history.usual.factors("update_ratio", history.now) if at_speed and _untrained(history) else {}


def _restart(history: History) -> float:
    """How many times faster the weights may move because the schedule is back at a rate that was safe."""
    earlier = history.before.lr
    return max(min(history.now.lr or 0, history.safe_lr) / earlier, 1) if earlier else 1


def _earlier_loss(history: History) -> float:
    return (history.first.loss if history.before.loss is None else history.before.loss) or 0


def _rise(history: History) -> float:
    return (history.now.loss or 0) - _earlier_loss(history)


def _least_rise(history: History) -> float:
    """What counts as a rise where the loss has no noise. It is less for a loss that is not in nats."""
    return max(_RISE * abs(_earlier_loss(history)), min(_NATS, _RISE * abs(history.first.loss or 0)))


def _rise_limit(history: History) -> float:
    """Early on, the earlier level is the mean of a few batches, or of one, which may have been easy.

    A rise has to outweigh that doubt only until it counts as one. A blow-up's noise outlasts its peak.
    """
    noise = history.usual.towards(history.now, history.weight)
    doubt = 0 if history.rises >= _RISEN else 1 / max(history.safe_age or 0, 1)
    error = math.sqrt(doubt + 1 / max(history.interval, 1))
    return max(
        _least_rise(history),
        _READING_NOISES * (history.before.noise or 0),
        _STEP_NOISES * (noise.step_noise or 0) * error,
    )


def _falling(history: History, share: float) -> bool:
    loss, usual = history.now.loss, history.usual.loss
    return loss is not None and usual is not None and 0 <= loss < share * usual


def _solved(history: History) -> bool:
    loss, first = history.now.loss, history.first.loss
    return loss is not None and first is not None and not history.rises and 0 <= loss < _SOLVED * first


def _median(blocks: Mapping[str, float]) -> float:
    """NaN, which passes no threshold, if nothing was measured."""
    return median(blocks.values()) if blocks else math.nan


def _leading(blocks: Mapping[str, float]) -> tuple[str, ...]:
    middle = _median(blocks)
    return tuple(block for block, value in blocks.items() if value >= middle)


def _exceeds(value: float | None, other: float | None, *, times: float = 1, plus: float = 0) -> bool:
    return value is not None and other is not None and value > times * other + plus

"""The rule, with every threshold: what counts as trouble, when to say so, and when it is over.

Each sample is compared with the run's own history, so the rule counts no steps. It looks for four signs:
attention that saturates (logits grow while entropy falls), tokens that become alike, a loss that diverges,
and a loss that stays NaN. A sign earns a warning. The first two can also be grave, and then earn an alarm
if they last for two samples. NaN attention is an alarm at once. Entropy here is always normalised.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from ..records import LayerStats, Sample
from .history import History, Level

# The loss
_RISE, _RISE_OF_FIRST, _RISE_OVER_NOISE = 0.25, 0.1, 2  # a rise exceeds all three; see `remember`
_DIVERGED_READINGS, _NON_FINITE_READINGS = 2, 3  # in a row
_SOLVED, _UNTRAINED = 0.15, 0.9  # of the first loss
_FALLING, _STALLED = 0.95, 0.97  # of the loss's recent mean
# Saturation: the median layer's max logit / mean entropy
_LOGIT_FLOOR, _ENTROPY_FLOOR = 1.0, 0.1  # lower values no longer move it
_SATURATED, _SATURATING = 1000, 600  # grave, and a warning
_WHILE_LEARNING, _NEVER_LEARNED = 2, 0.2  # factors on those two
_FRESH = 5  # saturation at initialisation
_GROWTH, _ENTROPY_KEPT = 4, 0.75  # of the lowest saturation and highest entropy: a model may start sharp
_SHARP, _SHARPENING = 0.12, 0.16  # mean entropy: grave, and a warning, where no logit is measured
_FALL_FACTOR, _FALL = 3, 0.1  # of one layer's entropy: grave, if the loss diverges too
NAMED_ENTROPY = 0.2  # a layer or head is named if its entropy is at most this, or at most the mean
# Alike tokens
_IDENTICAL, _DIVERGED, _ALIKE, _DISTINCT = 0.9995, 0.99, 0.97, 0.9  # q-similarity; dropout keeps it from 1
_FLAT, _UNIFORM, _SELECTIVE = 0.8, 0.99, 0.8  # entropy
_IDLE, _MOST = 3, 0.5  # a max logit, and a share of the layers
_ALARM_AGE, _WARNING_AGE = 2, 1.5  # times the run's age when the sign appeared
# Recovery, and safe states
_SLACK = 2  # lowers the bar for a warning during an incident, so that a run hovering at it has only one
_CLEAR_SAMPLES, _CLEAR_SHARE = 3, 0.25  # without a sign, and as a share of the trouble's length
_DRIFT, _JUMP_FACTOR, _JUMP = 0.1, 2, 5  # from the recent mean: of entropy or q-similarity; of saturation


@dataclass(frozen=True)
class Sign:
    cause: Literal["saturation", "alike", "loss", "non_finite_loss"]
    layers: tuple[str, ...] = ()
    grave: bool = False  # worth an alarm if it lasts, and not only a warning


def remember(history: History, sample: Sample) -> None:
    """Add a sample to the history, with the two entries that depend on a threshold."""
    history.add(sample)
    if (usual := _saturation(history.usual)) is not None:
        history.lowest_saturation = min(usual, history.lowest_saturation or usual)
    before, first = history.before, history.first_loss
    if sample.loss is not None and math.isfinite(sample.loss) and first is not None:
        earlier = first if before.loss is None else before.loss
        rise = max(_RISE * abs(earlier), _RISE_OF_FIRST * abs(first), _RISE_OVER_NOISE * (before.noise or 0))
        history.rises = history.rises + 1 if sample.loss - earlier > rise else 0


def non_finite_heads(stats: LayerStats) -> list[int]:
    """A max logit of -inf only means that a head saw no key."""
    measured = [x for x in (stats.entropy, stats.normalized_entropy, stats.max_logit) if x is not None]
    return sorted({i for x in measured for i in (x.isnan() | x.isposinf()).nonzero().flatten().tolist()})


def read_signs(history: History, *, slack: float = 1) -> list[Sign]:
    """What the latest sample shows, with the signs of attention first."""
    diverged = history.rises >= _DIVERGED_READINGS
    signs = [
        _saturated(history, diverged, slack),
        _alike(history, diverged, slack),
        Sign("loss") if diverged else None,
        Sign("non_finite_loss") if history.non_finite_losses >= _NON_FINITE_READINGS else None,
    ]
    return [sign for sign in signs if sign is not None]


def is_alarm(signs: list[Sign], history: History, since: Mapping[str, int], grave: Collection[str]) -> bool:
    """``since`` has the run's age when each cause appeared, and ``grave`` the sample before's grave ones."""
    lasting = {sign.cause for sign in signs if sign.grave and sign.cause in grave}
    return "saturation" in lasting or ("alike" in lasting and _outlasted(history, since, _ALARM_AGE))


def is_warning(sign: Sign, history: History, since: Mapping[str, int]) -> bool:
    return sign.cause != "alike" or (sign.grave and _outlasted(history, since, _WARNING_AGE))


def is_clear(history: History) -> bool:
    """Whether the sample counts towards recovery. One in which attention went unmeasured does not."""
    measured = bool(history.now.entropies) or not history.usual.entropies
    return measured and not read_signs(history, slack=_SLACK)


def has_recovered(clear_samples: int, *, clear_steps: int, troubled_steps: int) -> bool:
    return clear_samples >= _CLEAR_SAMPLES and clear_steps >= _CLEAR_SHARE * troubled_steps


def is_steady(history: History) -> bool:
    """Whether the sample is close to the recent past. Trouble begins as a drift, well before a sign."""
    now, usual = history.now, history.usual
    return not (
        history.rises
        or history.non_finite_losses
        or _exceeds(usual.entropy, now.entropy, plus=_DRIFT)
        or _exceeds(now.similarity, usual.similarity, plus=_DRIFT)
        or _exceeds(_saturation(now), _saturation(usual), times=_JUMP_FACTOR, plus=_JUMP)
    )


def _saturation(level: Level) -> float | None:
    """Logit over entropy. A head that is sharp by design gets there with small logits."""
    if level.entropy is None or level.logit is None:
        return None
    return max(level.logit, _LOGIT_FLOOR) / max(level.entropy, _ENTROPY_FLOOR)


def _saturated(history: History, diverged: bool, slack: float) -> Sign | None:
    now, before = history.now, history.before.entropies
    limits = {name: min(value / _FALL_FACTOR, value - _FALL) for name, value in before.items()}
    fallen = tuple(name for name, value in now.entropies.items() if _exceeds(limits.get(name), value))
    if diverged and fallen:
        return Sign("saturation", fallen, grave=True)
    entropy, highest, saturation = now.entropy, history.highest_entropy, _saturation(now)
    if entropy is None or _solved(history) or not _exceeds(highest, entropy / _ENTROPY_KEPT / slack):
        return None
    if slack > 1 and entropy < _SHARPENING:  # the logits swing widely in a collapsed model
        seen, grave = True, False
    elif saturation is None:
        seen, grave = entropy < _SHARPENING * slack, entropy < _SHARP
    else:
        grown = _exceeds(saturation * slack, history.lowest_saturation, times=_GROWTH)
        judged = saturation / _tolerance(history, slack)
        seen, grave = grown and judged * slack > _SATURATING, judged > _SATURATED
    layers = tuple(name for name, value in now.entropies.items() if value <= max(entropy, NAMED_ENTROPY))
    return Sign("saturation", layers, grave) if seen else None


def _tolerance(history: History, slack: float) -> float:
    """The factor on the thresholds: a run that still learns may saturate more, one that never did less."""
    if _falling(history, _FALLING):
        return _WHILE_LEARNING if slack == 1 else 1
    loss, first = history.now.loss, history.first_loss
    fresh = _exceeds(_FRESH, history.lowest_saturation)
    untrained = loss is not None and first is not None and loss > _UNTRAINED * first > 0
    return _NEVER_LEARNED if fresh and untrained and not _falling(history, _STALLED) else 1


def _alike(history: History, diverged: bool, slack: float) -> Sign | None:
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
        return above(name, _DIVERGED if diverged else _IDENTICAL) and now.entropies.get(name, 1) > entropy

    layers = tuple(n for n in differed if identical(n, entropy=_FLAT) or (above(n, _ALIKE) and active(n)))
    last = next(reversed(now.similarities))  # tokens merge with depth, so this layer alone can tell
    if len(layers) > _MOST * len(now.similarities) or (identical(last, entropy=_UNIFORM) and active(last)):
        return Sign("alike", layers, grave=not _falling(history, _STALLED))
    return None


def _outlasted(history: History, since: Mapping[str, int], factor: float) -> bool:
    """Tokens are alike for a while early in many healthy runs, during the loss's first plateau.

    So that counts only once the run is ``factor`` times as old as when it began, or if it undoes
    something: the loss has risen, or attention had already learned to select.
    """
    undoes = history.rises > 0 or _exceeds(_SELECTIVE, history.before.entropy)
    return undoes or history.age >= factor * since["alike"]


def _falling(history: History, share: float) -> bool:
    loss, usual = history.now.loss, history.usual.loss
    return loss is not None and usual is not None and 0 <= loss < share * usual


def _solved(history: History) -> bool:
    loss, first = history.now.loss, history.first_loss
    return loss is not None and first is not None and not history.rises and 0 <= loss < _SOLVED * first


def _exceeds(value: float | None, other: float | None, *, times: float = 1, plus: float = 0) -> bool:
    return value is not None and other is not None and value > times * other + plus

"""The rule: what the latest sample shows, given the run's history. Every threshold is here."""

from dataclasses import dataclass
from typing import Literal

from .history import History

Cause = Literal["saturation", "alike", "loss", "non_finite_loss"]

_SATURATED, _SATURATING = 1000, 600  # median max logit / mean normalised entropy
_GROWTH = 4  # of that, since its lowest: a pretrained model may start above it
_ENTROPY_KEPT = 0.75  # of its highest
_SHARP, _SHARPENING = 0.12, 0.16  # mean normalised entropy, where no logit is measured
_SOLVED, _UNTRAINED = 0.15, 0.9  # of the first loss
_FALLING, _STALLED = 0.95, 0.97  # of the loss's recent mean
_FRESH = 5  # saturation at initialisation
_IDENTICAL, _DIVERGED, _ALIKE, _DISTINCT = 0.9995, 0.99, 0.97, 0.9  # q-similarity; dropout keeps it from 1
_FLAT, _UNIFORM = 0.8, 0.99  # normalised entropy
_IDLE = 3  # max logit
_READINGS = 2  # of the loss, in a row


@dataclass(frozen=True)
class Sign:
    cause: Cause
    layers: tuple[str, ...] = ()
    grave: bool = False  # worth an alarm if it lasts, and not only a warning


def read_signs(history: History, *, slack: float = 1) -> list[Sign]:
    """``slack`` above 1 lowers the bar for a warning, so that a run hovering at it is one incident."""
    diverged = history.rises >= _READINGS
    signs = [_saturation(history, diverged, slack), _alike(history, diverged, slack)]
    if diverged:
        signs.append(Sign("loss"))
    if history.non_finite_losses > _READINGS:
        signs.append(Sign("non_finite_loss"))
    return [sign for sign in signs if sign is not None]


def is_steady(history: History) -> bool:
    """Whether the sample is close to the recent past. Trouble begins as a drift, well before a sign."""
    now, usual = history.now, history.usual
    return not (
        history.rises
        or history.non_finite_losses
        or _exceeds(usual.entropy, now.entropy, plus=0.1)
        or _exceeds(now.similarity, usual.similarity, plus=0.1)
        or _exceeds(now.saturation, usual.saturation, times=2, plus=5)
    )


def _saturation(history: History, diverged: bool, slack: float) -> Sign | None:
    now = history.now
    if diverged and (fallen := _fallen(history)):
        return Sign("saturation", fallen, grave=True)
    if now.entropy is None or not _exceeds(history.highest_entropy, now.entropy / _ENTROPY_KEPT / slack):
        return None
    if now.saturation is None:
        level = (now.entropy < _SHARPENING * slack) + (now.entropy < _SHARP)
    elif _exceeds(now.saturation * slack, history.lowest_saturation, times=_GROWTH):
        judged = now.saturation / _tolerance(history, slack)
        level = (judged * slack > _SATURATING) + (judged > _SATURATED)
    else:
        level = 0
    if slack > 1 and now.entropy < _SHARPENING:  # the logits swing widely in a collapsed model
        level = 1
    if _solved(history):
        return None
    layers = tuple(name for name, value in now.entropies.items() if value <= max(now.entropy, 0.2))
    return Sign("saturation", layers, grave=level == 2) if level else None


def _fallen(history: History) -> tuple[str, ...]:
    """The layers that have lost most of their entropy since the last safe sample."""
    before = history.before.entropies
    return tuple(
        name
        for name, value in history.now.entropies.items()
        if name in before and value < min(before[name] / 3, before[name] - 0.1)
    )


def _tolerance(history: History, slack: float) -> float:
    """The factor on the thresholds: a run that still learns may saturate more, one that never did less."""
    if _falling(history, _FALLING):
        return 2 if slack == 1 else 1
    loss, first = history.now.loss, history.first_loss
    fresh = _exceeds(_FRESH, history.lowest_saturation)
    untrained = loss is not None and first is not None and loss > _UNTRAINED * first > 0
    return 0.2 if fresh and untrained and not _falling(history, _STALLED) else 1


def _falling(history: History, share: float) -> bool:
    loss, usual = history.now.loss, history.usual.loss
    return loss is not None and usual is not None and 0 <= loss < share * usual


def _solved(history: History) -> bool:
    loss, first = history.now.loss, history.first_loss
    return loss is not None and first is not None and not history.rises and 0 <= loss < _SOLVED * first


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
    if 2 * len(layers) <= len(now.similarities) and not (identical(last, entropy=_UNIFORM) and active(last)):
        return None
    return Sign("alike", layers, grave=not _falling(history, _STALLED))


def _exceeds(value: float | None, other: float | None, *, times: float = 1, plus: float = 0) -> bool:
    return value is not None and other is not None and value > times * other + plus

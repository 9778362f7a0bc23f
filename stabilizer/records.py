"""The values that pass between capture, statistics, detection and reporting."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALARMS = ("collapse", "uniform", "non_finite", "diverged")
ENDINGS = ("recovered", "rescued", "repaired")  # of an incident
STREAKS = ("skipped", "spike")  # Their events come at a later sample than their own step.
CAUSES = ("data", "weights", "not_reproducible")
DATA_CAUSES = ("data", "not_reproducible")  # to which a lower learning rate is no answer
WHOLE_MODEL = "*"  # the block under which a signal has its value for the whole model
SUGGESTED_LR_CUT = 8  # Events suggest a learning rate this many times lower than the one that failed.
LR_JUMP = 2  # times the highest learning rate so far. No schedule gets there in one step.

# The bound of limit_updates starts low, since a new model's first steps all point one way, and so add up.
BOUND_RAMP_STEPS = 200
BOUND_RAMP_START = 0.25  # of the bound
LIMITED_FACTOR = 4  # by which the bound cuts the steps. At a good learning rate it stays below this.

# An additive mask hides a key at or below this value. It takes in -inf, every dtype's minimum, and the
# -1e9 and -10,000 (-9,984 in bf16) of older code, and leaves position biases visible.
HIDDEN = -9000.0


@dataclass(frozen=True)
class Packing:
    """Where N sequences lie along one axis of tokens. Tokens outside them are padding."""

    starts: Tensor  # [N]
    lengths: Tensor  # [N]
    longest: int  # no length exceeds it


@dataclass(frozen=True)
class AttentionCall:
    """One attention, as the model ran it: B sequences, H heads, T queries, S keys of size D.

    The logits are ``scores`` where the model built them itself, else ``scale * query @ key.mT``, capped,
    plus ALiBi and an additive ``mask``, passed through ``score_mod``. ``causal``, ``window`` and ``slopes``
    count from a query's own key, which for query i is key i, or with ``from_end`` key i + S - T.
    """

    query: Tensor | None  # [B, H, T, D]
    key: Tensor | None  # [B, H / groups, S, D]
    scale: float = 1.0
    causal: bool = False  # a query sees no key after its own
    mask: Tensor | None = None  # [B or 1, H or 1, T or 1, S or 1]: True or above HIDDEN where visible
    scores: Tensor | None = None  # [B, H, T, S]
    score_mod: Callable[..., Tensor] | None = None  # (score, b, h, i, j), on broadcast indices
    mask_mod: Callable[..., Tensor] | None = None  # (b, h, i, j) -> visible
    # Whether query i and key i are the same token. A 0-d tensor where deciding would wait for the device.
    self_attention: bool | Tensor = False
    from_end: bool = False
    window: tuple[int | None, int | None] = (None, None)  # keys seen before and after its own; None is all
    cap: float | None = None  # x becomes cap * tanh(x / cap)
    slopes: Tensor | None = None  # [sequences or 1, H]: ALiBi takes slope * distance off each logit
    sinks: Tensor | None = None  # [H]: the logit of one more key, which every query sees
    # Each sequence's own T and S, both [B], where padding follows. One tensor twice if they are known equal.
    lengths: tuple[Tensor, Tensor] | None = None
    # The sequences among the queries and among the keys, where B is 1. One object twice if known equal.
    # Only ``stats.packing`` reads it, and makes ordinary calls of the sequences.
    packing: tuple[Packing, Packing] | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(B, H, T, S)."""
        if self.scores is not None:
            batch, heads, queries, keys = self.scores.shape
            return batch, heads, queries, keys
        assert self.query is not None and self.key is not None
        batch, heads, queries, _ = self.query.shape
        return batch, heads, queries, self.key.shape[2]


def checked_mask(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """A user's mask for queries [B, H, T, D] and keys [B, H / groups, S, D], with four axes."""
    if mask is None:
        return None
    shape = (*query.shape[:3], key.shape[2])
    fits = mask.ndim <= 4 and all(n in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False))
    if not fits or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(
            f"mask must be boolean or additive and broadcast to [batch, heads, queries, keys] = {shape}, got "
            f"{mask.dtype} {tuple(mask.shape)}. For a tokenizer's mask, pass mask.bool()[:, None, None]."
        )
    return mask[(None,) * (4 - mask.ndim)]


@dataclass(frozen=True)
class LayerStats:
    """One attention layer's statistics, each of shape ``[heads]``, or None where it could not be measured."""

    entropy: Tensor | None = None  # nats
    normalized_entropy: Tensor | None = None  # 1 is uniform over the visible keys
    effective_span: Tensor | None = None  # keys
    max_logit: Tensor | None = None
    q_similarity: Tensor | None = None  # mean cosine between a sequence's queries


def non_finite_heads(stats: LayerStats) -> list[int]:
    """The heads whose attention is NaN or infinite. A max logit of -inf only means that a head saw no key."""
    measured = [x for x in (stats.entropy, stats.normalized_entropy, stats.max_logit) if x is not None]
    return sorted({i for x in measured for i in (x.isnan() | x.isposinf()).nonzero().flatten().tolist()})


@dataclass(frozen=True)
class Sample:
    """What the monitor knows at one sampled step, on the CPU and the same on every rank."""

    step: int
    layers: Mapping[str, LayerStats]
    loss: float | None = None  # the mean of the finite ones since the previous sample; NaN if NaN has lasted
    lr: float | None = None
    spectral_norms: Mapping[str, float] = field(default_factory=dict)
    signals: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by name, then by block
    loss_noise: float | None = None  # how far the loss moved from step to step, on average
    reparametrized: bool = False  # the model has σReparam, so that advice need not suggest it
    limits_updates: bool = False  # and likewise for limit_updates
    remedy: str | None = None  # the ``on_collapse`` that will treat the run at an alarm, if one will
    was_treated: bool = False  # by a rescue or a repair, after which the detector's history may begin anew
    clipped_heads: int | None = None  # by QK-clip, after this step; None without it
    update_scale: float | None = None  # the mean factor of limit_updates in this step; None without it
    skipped_steps: int | None = None  # so far; None where none can be skipped
    cause: str | None = None  # of the latest spike or skipped steps, if any trouble now follows from those
    non_finite_steps: int = 0  # skipped in a row, given only once they are too many to wait out
    may_be_data: bool = False  # nothing says whether the data or the weights made those steps so
    # The weights that hold NaN or infinity after this step. None if they were not checked.
    non_finite_weights: tuple[str, ...] | None = None
    # Random numbers that tie the logs of a resumed run together: this monitor's own, and that of the monitor
    # whose state it loaded. Only its first sample has them, and each rank has its own.
    log_id: int | None = field(default=None, compare=False)
    resumed_log_id: int | None = field(default=None, compare=False)

    def layer_means(self, statistic: str) -> dict[str, float]:
        """A ``LayerStats`` field by layer, where measured: the heads' mean, or their largest max logit."""
        heads = {name: getattr(stats, statistic) for name, stats in self.layers.items()}
        reduce = Tensor.max if statistic == "max_logit" else Tensor.mean
        return {name: float(reduce(values)) for name, values in heads.items() if values is not None}


class StepReading(NamedTuple):
    """One step's loss, and what was decided about its gradient. NaN was not measured."""

    step: int
    loss: float
    skipped: bool = False
    non_finite: bool = False  # the gradient
    high_loss: bool = False
    high_norm: bool = False
    norm: float = math.nan
    usual_norm: float = math.nan
    backward_loss: float = math.nan  # the sum over the step's backward passes, from which ``norm`` came

    @classmethod
    def of(cls, step: int, values: Sequence[float]) -> "StepReading":
        """Read the loss, and any further fields, from numbers that have come from a device."""
        loss, *decision = values
        fields: list[Any] = [flag > 0.5 for flag in decision[:4]] + decision[4:]
        return cls(step, loss, *fields)


@dataclass(frozen=True)
class Finding:
    """What is known of the batch of a bad step. Its fields' names are stored."""

    cause: str | None = None
    evidence: str = ""  # for the cause, or why there is none
    place: str = ""  # a sentence that names the rank and the rows
    path: str = ""  # at which the batch is saved


def loss_noise(losses: Sequence[float]) -> float | None:
    """``Sample.loss_noise``, from the loss of each step. Unlike a standard deviation, a trend adds little."""
    return sum(abs(b - a) for a, b in pairwise(losses)) / (len(losses) - 1) if len(losses) > 1 else None


@dataclass(frozen=True)
class Event:
    """Something the monitor has to say.

    The alarms are "collapse", "uniform", "non_finite" and "diverged"; the other kinds are "warning",
    "recovered", "rescued", "repaired", "limited", "skipped" and "spike". The last two have the first step of
    their streak. ``cause`` is "data", "weights" or "not_reproducible", where a replay has shown it.
    """

    step: int
    kind: str
    layers: tuple[str, ...]
    message: str
    cause: str | None = None


@dataclass(frozen=True, kw_only=True)
class Health:
    """What the detector makes of a run, as of its latest sample. Remedies need no threshold of their own."""

    is_safe: bool  # there is no sign of an onset, so this is a state to roll back to
    is_learning_fast: bool  # it has no symptom, and is much better than at its last safe sample
    has_outlived_alarm: bool  # an alarm stands, and the loss has gone on falling since
    is_collapsed: bool  # attention is saturated, even if that has raised no alarm yet
    is_in_trouble: bool  # it is collapsed, or a warning or an alarm stands
    blames_training: bool  # a warning or an alarm stands, for a symptom that harder data would not cause
    shows_harm: bool  # the loss has risen, or is NaN
    is_improving: bool  # the loss is clearly below its recent mean, and below that of the last safe sample
    least_rise: float  # of the loss, that counts as harm
    has_lr_jumped: bool  # at the sampled step, which may have ruined the weights after they were measured
    began_new: bool  # the run has been watched from initialisation
    has_learned_little: bool  # since then
    acceptable_loss: float | None  # the highest at which the run is as good as at its last safe sample
    # From the latest sample alone, for a run that has no history to go by
    looks_new: bool  # attention is as at initialisation
    is_near_collapse: bool  # the whole model is so saturated that it may be harmed already
    has_lost_selectivity: bool  # attention is sharper or flatter than any healthy pretrained model's
    clearly_lower_loss: float  # an earlier state with a loss below this was clearly better


class Condition(Enum):
    """Whether a run's weights are worth saving."""

    HEALTHY = "healthy"
    UNCERTAIN = "uncertain"  # no fault is known, but nothing was measured, or attention changes fast
    UNHEALTHY = "unhealthy"


class CollapseError(RuntimeError):
    """What ``on_collapse="raise"`` raises. It has the alarm's ``event``, and any ``checkpoint_path``."""

    def __init__(self, message: str, event: Event | None = None, checkpoint_path: str | None = None) -> None:
        super().__init__(message)
        self.event, self.checkpoint_path = event, checkpoint_path

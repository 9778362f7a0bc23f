"""How a run goes on after a rescue or a repair: under which limits, and with σReparam or not.

The constants were chosen on the tuning runs of ``stabilizer bench detect``.
"""

import copy
import math
from collections.abc import Collection
from dataclasses import asdict, fields
from functools import cached_property
from statistics import median
from typing import Protocol

from .. import reparam
from ..distributed import reshard
from ..optimizers import innermost
from ..records import LR_JUMP, SUGGESTED_LR_CUT, Health, Sample
from .averages import WeightAverages
from .lr_limit import LrLimit, scheduled_lr
from .optimizer_state import clear_state, has_state
from .progress import Progress
from .step_sizes import FIRST_STEPS
from .training_state import State, TrainingState

MAX_ATTEMPTS = 3  # more would leave too low a learning rate to train at
FRESH_OPTIMIZER_WARMUP = 20  # steps, for moments that start from nothing
REPARAM_LR_CUT = 4  # times lower than the learning rate that failed, for a run that starts afresh
REPARAM_STATE_KEY = "sigma_reparam_state"
_EARLY_STEPS = 100  # a model this young has learned too little to be worth keeping
_LIMITED_LR_CUT = 4  # times lower than the learning rate that the update limit had let through
_ADAM_LR_TIMES_WIDTH = 0.5  # about the highest learning rate at which transformers are trained

# The stored key of each field of the `LrLimit`.
_LIMIT_KEYS = {
    "lr_ceiling": "remedy_lr",
    "rescued_at": "began",
    "warmup": "warmup",
    "peak_lr": "peak_lr",
    "scheduled_lr": "scheduled_lr",
}


class UpdateLimitSwitch(Protocol):
    """The run's ``limit_updates``."""

    @property
    def is_on(self) -> bool: ...

    def switch_on(self, *, age: int | None, is_fine_tuning: bool, earlier_lrs: tuple[float, float]) -> bool:
        """Start or restart it, and return whether that worked. Every rank must call it.

        ``age`` is the steps that the weights have had, if known. ``earlier_lrs`` are the last and the highest
        learning rate before any jump, as shares of the present one.
        """

    def tighten(self) -> bool:
        """Have it scale the other weights' steps as much as the matrices'. Returns whether that is new."""


class RecoveryPolicy:
    """Applies what remedies decide. That belongs to the run, so every monitor has one."""

    def __init__(
        self,
        training: TrainingState,
        limit: LrLimit,
        update_limit: UpdateLimitSwitch,
        averages: WeightAverages,
    ) -> None:
        self.progress, self.averages = Progress(), averages
        self.limit, self.update_limit = limit, update_limit
        self._earlier_lrs = 1.0, 1.0  # for `UpdateLimitSwitch.switch_on`
        self._training, self._has_learned_little = training, False
        self._optimizers = [innermost(optimizer) for optimizer in training.optimizers]

    @property
    def has_muon(self) -> bool:
        """Whether an optimizer is Muon. Its updates are bounded already, and σReparam does it harm."""
        return any("Muon" in type(optimizer).__name__ for optimizer in self._optimizers)

    @cached_property
    def width(self) -> float:
        """The shorter side of the median weight matrix, or 0 if none is in sight."""
        return median([min(shape[-2:]) for _, shape in self._training.weights().values() if shape] or [0])

    def inspect_first_weights(self, step: int) -> None:
        """Find out before a run's first step whether its weights are trained, so that none are reset."""
        if not self.progress.sampled:
            self.progress.lazy_state = not any(map(has_state, self._training.optimizers))
            self.progress.first_step = step if self.progress.lazy_state else None
            self.progress.began_trained = True  # if the inspection fails
            reshard(self._training.model)
            self.progress.began_trained = reparam.sign_of_training(self._training.model, []) is not None

    def follow_schedule(self) -> None:
        """Keep track of the scheduled learning rate, which the limit follows down."""
        self.limit.follow_schedule(float(scheduled_lr(self._training.optimizers) or 0))

    def lr_jump(self, lr: float) -> float | None:
        """Note a step's scheduled learning rate. If that has jumped, return it over the highest before."""
        progress, highest = self.progress, self.progress.highest_scheduled_lr
        if lr > 0 and highest > 0:
            self._earlier_lrs = progress.previous_lr / lr, highest / lr
        progress.previous_lr, progress.highest_scheduled_lr = lr, max(lr, highest)
        progress.scheduled_steps += lr > 0
        return lr / highest if progress.scheduled_steps > FIRST_STEPS and lr > LR_JUMP * highest else None

    def is_young_fine_tune(self, step: int) -> bool:
        return self.progress.is_fine_tuning and self.progress.age(step) < _EARLY_STEPS

    def step_to_keep(self, kept: Collection[int], step: int) -> int | None:
        """Return which of the ``kept`` states stays beside a new one: the latest, or at first the start.

        The first steps can do more harm than a run with so little history shows, and cost little to lose.
        """
        first, has_little = self.progress.first_step, self.progress.is_fine_tuning or self._has_learned_little
        is_early = first in kept and self.progress.age(step) < _EARLY_STEPS
        return first if is_early and has_little else max(kept, default=None)

    def learn_from(self, sample: Sample, health: Health) -> None:
        """Note which learning rates are safe, and whether the model is new."""
        progress, lr = self.progress, sample.lr or 0.0
        # A cyclic schedule may be in a trough by the time its peak raises the alarm.
        progress.highest_lr = max(lr, 0.0 if health.is_safe else progress.highest_lr)
        if health.is_safe and lr <= progress.last_lr:
            progress.steady_lr = max(progress.steady_lr, lr)
        if not progress.sampled and not progress.began_trained and health.looks_new:
            progress.new_at = sample.step
        progress.last_lr, progress.sampled = lr, True
        self._has_learned_little = health.has_learned_little

    def has_little_to_lose(self, healthy_step: int) -> bool:
        """Return whether the model was seen new, and ``healthy_step`` is early or in its warm-up."""
        progress = self.progress
        if progress.new_at is None or progress.count:
            return False
        return healthy_step - progress.new_at < _EARLY_STEPS or not progress.steady_lr

    def highest_usual_lr(self) -> float:
        """Return a bound on the learning rate that needs no knowledge of the run. Only Adam has one."""
        is_adam = all("betas" in group for optimizer in self._optimizers for group in optimizer.param_groups)
        return _ADAM_LR_TIMES_WIDTH / self.width if is_adam and self.width and not self.has_muon else math.inf

    def limit_updates(self, step: int, *, since: int) -> bool:
        """Switch the update limit on unless it is, and return whether it is. It counts as on ``since``."""
        if not self.update_limit.is_on and self._restart_update_limit(step):
            self.progress.limited_from = since
        return self.update_limit.is_on

    def try_update_limit(self, safe_step: int) -> bool:
        """Switch the limit on if it has not failed since this step, and return whether that worked."""
        return self._is_limit_untried(safe_step) and self.limit_updates(safe_step, since=safe_step + 1)

    def _is_limit_untried(self, safe_step: int) -> bool:
        """Return whether trouble that began after this step did so without the update limit."""
        return not self.progress.count and (
            not self.update_limit.is_on or self.progress.limited_from > safe_step
        )

    def take_smaller_steps(self, sample: Sample, safe_step: int, *, warmup: int) -> list[str]:
        """Go on from the weights of ``safe_step`` under the update limit, and count a remedy.

        The learning rate is cut too if the limit has failed or cannot run. Returns what to report.
        """
        progress, is_untried = self.progress, self._is_limit_untried(safe_step)
        is_limited = self._restart_update_limit(safe_step)
        progress.limited_from = 0
        if is_limited and is_untried:
            progress.count += 1
            return ["limit_updates is on, and the learning rate stays as it is."]
        failed = progress.highest_lr
        lr = progress.steady_lr if 0 < progress.steady_lr < failed / 2 else failed / SUGGESTED_LR_CUT
        if sample.update_scale and not is_untried:
            lr = min(lr * SUGGESTED_LR_CUT, failed * sample.update_scale) / _LIMITED_LR_CUT
        return [*["limit_updates is on."] * is_limited, self.limit_lr(sample.step, lr=lr, warmup=warmup)]

    def _restart_update_limit(self, weights_step: int) -> bool:
        first = self.progress.first_step
        return self.update_limit.switch_on(
            age=None if first is None else max(weights_step - first, 0),
            is_fine_tuning=self.progress.is_fine_tuning,
            earlier_lrs=self._earlier_lrs,
        )

    def limit_lr(self, step: int, *, lr: float, warmup: int) -> str:
        """Have the learning rate warm up to ``lr``, and count a remedy. Returns what to report."""
        self.limit.remedy_lr, self.limit.began, self.limit.warmup = lr, step, warmup
        self.progress.count += 1
        self.progress.highest_lr = self.progress.steady_lr = self.progress.last_lr = 0.0
        return f"The learning rate warms up over {warmup} steps to {lr:.3g}, and stays at or below that."

    def select_for_reparam(self) -> reparam.Selection | None:
        """Return the weights that σReparam would take, or None where it cannot run or is on already."""
        training = self._training
        if (
            training.is_flat
            or training.is_split
            or reparam.is_reparametrized(training.model, self._optimizers)
        ):
            return None
        for optimizer in self._optimizers:  # the weights have moved on without it
            reparam.drop_unused_state(optimizer)
        try:
            return reparam.select_for_optimizers(training.model, self._optimizers)
        except ValueError:
            return None

    def enable_reparam(self, selection: reparam.Selection, gamma: float | None) -> str:
        """Switch σReparam on inside the optimizers. Returns what to report."""
        reparam.enable_in_optimizers(self._optimizers, selection, gamma, may_resume=False)
        self.progress.sigma_reparam = True
        scale = "which keep their scale" if gamma is None else f"whose spectral norms are reset to {gamma:g}"
        return f"σReparam now runs inside the optimizer for {len(selection.layers)} layers, {scale}."

    def keep_reparam_on(self) -> None:
        """Switch a remedy's σReparam on again in a new optimizer, as in Lightning's second ``fit``."""
        if not self.progress.sigma_reparam:
            return
        for optimizer in self._optimizers:
            reparam.share_loaded_state(optimizer)
        if (selection := self.select_for_reparam()) is not None:
            self.enable_reparam(selection, None)

    def restart_optimizers(self) -> list[str]:
        """Clear the state of optimizers that are known to set it up again. Returns what to report."""
        if not self.progress.lazy_state and reparam.unsupported_optimizer(self._optimizers):
            return []
        for optimizer in self._training.optimizers:
            clear_state(innermost(optimizer) if self._training.is_flat else optimizer)
            reparam.restart_in_optimizer(innermost(optimizer))
        return ["The optimizer's moments start afresh."]

    def state_dict(self) -> State:
        state = asdict(self.progress) | {key: getattr(self.limit, name) for key, name in _LIMIT_KEYS.items()}
        if self.limit.remedy_lr and any(map(reparam.is_enabled_in, self._optimizers)):
            state["sigma_reparam"] = True  # also where another monitor of this run has switched it on
        if state["sigma_reparam"] and self._training.is_sharded:
            # torch.distributed.checkpoint loads only the keys that a new optimizer has, and so not these.
            state[REPARAM_STATE_KEY] = copy.deepcopy(list(map(reparam.group_states, self._optimizers)))
        return state

    def load_state_dict(self, state: State) -> None:
        """Take what `state_dict` gave. Earlier formats lack some keys, and were always past a sample."""
        known = {field.name: state[field.name] for field in fields(Progress) if field.name in state}
        self.progress = Progress(**{"sampled": True} | known)
        for key, name in _LIMIT_KEYS.items():
            setattr(self.limit, name, state.get(key, getattr(self.limit, name)))
        if self.progress.sigma_reparam:  # its state comes with the optimizer's, before or after this
            for i, optimizer in enumerate(self._optimizers):
                own = state[REPARAM_STATE_KEY][i] if REPARAM_STATE_KEY in state else []
                reparam.resume_in_optimizer(optimizer, own, model=self._training.model)

"""How a run goes on once a rescue or a repair has answered an alarm: at what rate, and with σReparam or not.

The constants were chosen on the tuning runs of ``stabilizer bench detect``. docs/results/remedies.md has what
else was tried.
"""

import copy
import math
from statistics import fmean, median
from typing import Any

from .. import reparam
from ..distributed import reshard
from ..optimizers import innermost
from ..records import Event, Sample
from .averages import WeightAverages
from .lr_limit import LrLimit, scheduled_lr
from .optimizer_state import clear_state, has_state
from .runs import Run, State

MAX_TRIES = 3
REPARAM_STATE = "sigma_reparam_state"
WARMUP = 20  # steps, for an optimizer that starts afresh
_EARLY = 100  # steps
_NEW_ENTROPY, _NEW_LOGIT = 0.8, 10  # attention is nearly uniform at initialisation
_ADAM_RATE = 0.5  # over the width: about the highest rate at which transformers are trained


def refuse(action: str, obstacle: str | None) -> None:
    if obstacle is not None:
        raise ValueError(
            f'on_collapse="{action}" cannot reach this run\'s weights, as {obstacle}. Change that, or use '
            'on_collapse="stop".'
        )


class Comeback:
    """It belongs to the run, so a monitor has one whatever its ``on_collapse`` is."""

    def __init__(self, run: Run, limit: LrLimit, averages: WeightAverages) -> None:
        self._run, self._limit, self.averages = run, limit, averages
        self._blank_detector = copy.deepcopy(run.others["detector"].state_dict())
        self._optimizers = [innermost(optimizer) for optimizer in run.optimizers]
        self.count = 0  # of the answers
        self.highest = 0.0  # rate since the last safe sample
        self.steady = 0.0  # the highest rate that was safe without still rising
        self._last = 0.0  # the rate that was applied at the latest sample
        self._new_at: int | None = None  # the step at which the model was just initialised
        self.sampled = self._reparam = False
        # Whether the optimizers were seen without a state, and so set it up in their first step.
        self._lazy_state = False
        self._began_trained = False  # the model showed signs of training before the first step
        # After an edit of the weights: the loss to get back to, and the step until which that is waited for.
        self.loss_to_regain: float | None = None
        self._regain_by = 0

    @property
    def ceiling(self) -> float:
        return self._limit.ceiling

    def require_reach(self, action: str) -> None:
        """Raise unless this action can change all that it has to."""
        run = self._run
        refuse(action, run.obstacle())
        if run.is_split and action == "repair":
            raise ValueError(
                'on_collapse="repair" needs every rank to know of every weight, which a pipeline or tensor '
                'parallelism without DTensors does not give. Use on_collapse="rescue" or "stop".'
            )
        if run.trains_copies and action == "repair":
            raise ValueError(
                "on_collapse=\"repair\" cannot tell which of the optimizer's parameters are the model's "
                'matrices, as it trains copies of them. Use on_collapse="rescue" or "stop".'
            )

    def inspect_first_weights(self) -> None:
        """Before a run's first step, so that no remedy takes trained weights for new ones and resets them."""
        if not self.sampled:
            self._lazy_state = not any(map(has_state, self._run.optimizers))
            self._began_trained = True  # if the inspection fails
            reshard(self._run.model)
            self._began_trained = reparam.sign_of_training(self._run.model, []) is not None

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the run began with trained weights and a new optimizer, and so is no resume."""
        return self._began_trained and self._lazy_state

    def follow(self, sample: Sample) -> None:
        """Follow the schedule and the loss, under any ``on_collapse``."""
        self._limit.follow_schedule(float(scheduled_lr(self._run.optimizers) or 0))
        regained = sample.loss is not None and sample.loss <= (self.loss_to_regain or 0)
        if regained or sample.step >= self._regain_by:
            self.loss_to_regain = None

    def unfinished(self, check: Sample) -> list[Event]:
        """A warning for a run that ends before its loss is back where it was."""
        if self.loss_to_regain is None or (check.loss is not None and check.loss <= self.loss_to_regain):
            return []
        message = (
            f"Step {check.step}: the run has ended with a higher loss than it had before its alarm. Compare "
            "the final weights with a checkpoint from before that."
        )
        return [Event(check.step, "warning", (), message)]

    def note(self, sample: Sample, *, safe: bool) -> None:
        """Learn which rates are safe, for the next answer."""
        lr = sample.lr or 0.0
        # A cyclic schedule may be in a trough by the time its peak raises the alarm.
        self.highest = max(lr, 0.0 if safe else self.highest)
        if safe and lr <= self._last:
            self.steady = max(self.steady, lr)
        if not self.sampled and not self._began_trained and _is_new(sample):
            self._new_at = sample.step
        self._last, self.sampled = lr, True

    def has_little_to_lose(self, healthy_step: int) -> bool:
        """Whether the model was seen new, and ``healthy_step`` is among its first or in its warm-up."""
        if self._new_at is None or self.count:
            return False
        return healthy_step - self._new_at < _EARLY or not self.steady

    def usual_rate(self) -> float:
        """A bound that needs no knowledge of the run. Only Adam has one."""
        widths = [min(shape[-2:]) for _, shape in self._run.weights().values() if shape]
        adam = all("betas" in group for optimizer in self._optimizers for group in optimizer.param_groups)
        return _ADAM_RATE / median(widths) if adam and widths and not self.has_muon else math.inf

    @property
    def has_muon(self) -> bool:
        """Its updates have a bounded spectral norm already, and σReparam made its runs end worse."""
        return any("Muon" in type(optimizer).__name__ for optimizer in self._optimizers)

    def reparam_choice(self) -> reparam.Selection | None:
        """What σReparam would take. None where it cannot run, or where the run has it already."""
        run = self._run
        if run.flat or run.is_split or reparam.is_reparametrized(run.model, self._optimizers):
            return None
        for optimizer in self._optimizers:  # the weights have moved on without it
            reparam.drop_unused_state(optimizer)
        try:
            return reparam.select_for_optimizers(self._run.model, self._optimizers)
        except ValueError:
            return None

    def switch_on(self, choice: reparam.Selection, gamma: float | None) -> str:
        reparam.enable_in_optimizers(self._optimizers, choice, gamma, may_resume=False)
        self._reparam = True
        scale = "which keep their scale" if gamma is None else f"whose spectral norms are reset to {gamma:g}"
        return f"σReparam now runs inside the optimizer for {len(choice.layers)} layers, {scale}."

    def keep_reparam_on(self) -> None:
        """For a run that goes on with a new optimizer, as in Lightning's second ``fit``."""
        for optimizer in self._optimizers if self._reparam else ():
            reparam.share_loaded_state(optimizer)
        if self._reparam and (choice := self.reparam_choice()) is not None:
            self.switch_on(choice, None)

    def restart_optimizers(self) -> list[str]:
        """Only those that are known to set their state up again."""
        if not self._lazy_state and reparam.unsupported_optimizer(self._optimizers):
            return []
        for optimizer in self._run.optimizers:
            clear_state(innermost(optimizer) if self._run.flat else optimizer)
            reparam.restart_in_optimizer(innermost(optimizer))
        return ["The optimizer's moments start afresh."]

    def restart_detector(self, step: int) -> None:
        """For weights that the run never had, which its history says nothing about.

        They are no better than an earlier checkpoint until the loss is back where it was. That is waited for
        as long again as the run has lasted, since the data may have become harder meanwhile.
        """
        detector: Any = self._run.others["detector"]
        if self.loss_to_regain is None and detector.acceptable_loss is not None:
            self.loss_to_regain, self._regain_by = detector.acceptable_loss, 2 * step
        detector.load_state_dict(copy.deepcopy(self._blank_detector))

    def begin(self, step: int, *, ceiling: float, warmup: int) -> str:
        self.count += 1
        self._limit.ceiling, self._limit.began, self._limit.warmup = ceiling, step, warmup
        self.highest = self.steady = self._last = 0.0
        return f"The learning rate warms up over {warmup} steps to {ceiling:.3g}, and stays at or below that."

    def state_dict(self) -> State:
        state = {key: getattr(self, name) for key, name in _STORED.items()}
        state |= {key: getattr(self._limit, name) for key, name in _STORED_LIMIT.items()}
        if self.ceiling and any(map(reparam.is_enabled_in, self._optimizers)):
            state["sigma_reparam"] = True  # also where another monitor of this run has switched it on
        if state["sigma_reparam"] and self._run.is_sharded:
            # torch.distributed.checkpoint loads only the keys that a new optimizer has, and so not these.
            state[REPARAM_STATE] = copy.deepcopy(list(map(reparam.group_states, self._optimizers)))
        return state

    def load_state_dict(self, state: State) -> None:
        """Earlier formats lack some keys."""
        for owner, names in ((self, _STORED), (self._limit, _STORED_LIMIT)):
            for key, name in names.items():
                setattr(owner, name, state.get(key, getattr(owner, name)))
        self.sampled = state.get("sampled", True)
        if self._reparam:  # its state comes with the optimizer's, before or after this
            for i, optimizer in enumerate(self._optimizers):
                own = state[REPARAM_STATE][i] if REPARAM_STATE in state else []
                reparam.resume_in_optimizer(optimizer, own, model=self._run.model)


# Each stored key, and its attribute.
_STORED = {
    "count": "count",
    "highest_lr": "highest",
    "steady_lr": "steady",
    "last_lr": "_last",
    "new_at": "_new_at",
    "sampled": "sampled",
    "sigma_reparam": "_reparam",
    "began_trained": "_began_trained",
    "lazy_state": "_lazy_state",
    "loss_to_regain": "loss_to_regain",
    "regain_by": "_regain_by",
}
_STORED_LIMIT = {
    "lr_ceiling": "ceiling",
    "rescued_at": "began",
    "warmup": "warmup",
    "peak_lr": "peak_lr",
    "scheduled_lr": "scheduled_lr",
}


def mean_entropy(sample: Sample) -> float:
    """Normalised. NaN, which fails every comparison, if it was not measured."""
    return fmean(sample.layer_means("normalized_entropy").values() or [math.nan])


def _is_new(sample: Sample) -> bool:
    small = all(logit < _NEW_LOGIT for logit in sample.layer_means("max_logit").values())
    return small and mean_entropy(sample) > _NEW_ENTROPY

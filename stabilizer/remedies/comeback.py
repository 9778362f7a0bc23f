"""How a run goes on once a rescue or a repair has answered an alarm: at what rate, and with σReparam or not.

The constants were chosen on the tuning runs of ``stabilizer bench detect``. docs/results/remedies.md has what
else was tried.
"""

import copy
import math
from statistics import fmean, median

from ..optimizers import innermost
from ..records import Sample
from ..reparam import in_optimizer
from ..reparam.selection import Choice
from .ceiling import require_rates, scheduled_lr
from .runs import Run, State

MAX_TRIES = 3
REPARAM_STATE = "sigma_reparam_state"
WARMUP = 20  # steps, for an optimizer that starts afresh
_EARLY = 100  # steps
_NEW_ENTROPY, _NEW_LOGIT = 0.8, 10  # attention is nearly uniform at initialisation
_ADAM_RATE = 0.5  # over the width: about the highest rate at which transformers are trained
_DECAY_FROM = 4  # however low the ceiling, the rate follows the schedule down from 1/4 of its peak


def refuse(action: str, obstacle: str | None) -> None:
    if obstacle is not None:
        raise ValueError(
            f'on_collapse="{action}" cannot reach this run\'s weights, as {obstacle}. Change that, or use '
            'on_collapse="stop".'
        )


class Comeback:
    def __init__(self, run: Run, action: str) -> None:
        require_rates(run.optimizers, f'on_collapse="{action}"')
        refuse(action, run.obstacle())
        if run.is_split and action == "repair":
            raise ValueError(
                'on_collapse="repair" needs every rank to know of every weight, which a pipeline or tensor '
                'parallelism without DTensors does not give. Use on_collapse="rescue" or "stop".'
            )
        self._run, self._blank_detector = run, copy.deepcopy(run.others["detector"].state_dict())
        self._optimizers = [innermost(optimizer) for optimizer in run.optimizers]
        self.count = self._began = self._warmup = 0  # of the answers, and of the latest one
        self.ceiling = 0.0
        self.highest = 0.0  # rate since the last safe sample
        self.steady = 0.0  # the highest rate that was safe without still rising
        self._last = self._scheduled = self._peak = 0.0  # rates: applied, and as scheduled
        self._new_at: int | None = None  # the step at which the model was just initialised
        self.sampled = self._reparam = False

    def note(self, sample: Sample, *, safe: bool) -> None:
        lr, scheduled = sample.lr or 0.0, float(scheduled_lr(self._run.optimizers) or 0)
        # A cyclic schedule may be in a trough by the time its peak raises the alarm.
        self.highest = max(lr, 0.0 if safe else self.highest)
        if safe and lr <= self._last:
            self.steady = max(self.steady, lr)
        spike_ended = 2 * self._scheduled >= self._peak > 2 * _DECAY_FROM * scheduled
        self._peak = scheduled if spike_ended else max(self._peak, scheduled)
        if not self.sampled and _is_new(sample):
            self._new_at = sample.step
        self._last, self._scheduled, self.sampled = lr, scheduled, True

    def limits(self, step: int) -> tuple[float, float]:
        """The highest rate for this step, and the highest share of the scheduled one."""
        if not self.ceiling:
            return math.inf, 1.0
        lr = self.ceiling * min(1.0, max(step - self._began, 1) / self._warmup)
        return lr, min(1.0, _DECAY_FROM * lr / self._peak) if self._peak else 1.0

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

    def reparam_choice(self) -> Choice | None:
        """What σReparam would take. None where it cannot run, or where the run has it already."""
        run = self._run
        if run.flat or run.is_split or in_optimizer.is_reparametrized(run.model, self._optimizers):
            return None
        for optimizer in self._optimizers:  # the weights have moved on without it
            in_optimizer.drop_idle(optimizer)
        try:
            return in_optimizer.choose_weights(self._run.model, self._optimizers, None, None)
        except ValueError:
            return None

    def switch_on(self, choice: Choice, gamma: float | None) -> str:
        in_optimizer.switch_on(self._optimizers, choice, gamma, may_resume=False)
        self._reparam = True
        scale = "which keep their scale" if gamma is None else f"whose spectral norms are reset to {gamma:g}"
        return f"σReparam now runs inside the optimizer for {len(choice.layers)} layers, {scale}."

    def keep_reparam_on(self) -> None:
        """For a run that goes on with a new optimizer, as in Lightning's second ``fit``."""
        if self._reparam and (choice := self.reparam_choice()) is not None:
            self.switch_on(choice, None)

    def restart_optimizers(self) -> list[str]:
        """Only those that are known to set their state up again."""
        if in_optimizer.unknown_optimizer(self._optimizers):
            return []
        for optimizer in self._optimizers:
            optimizer.state.clear()
            in_optimizer.restart(optimizer)
        return ["The optimizer's moments start afresh."]

    def restart_detector(self) -> None:
        """For weights that the run never had, which its history says nothing about."""
        self._run.others["detector"].load_state_dict(copy.deepcopy(self._blank_detector))

    def begin(self, step: int, *, ceiling: float, warmup: int) -> str:
        self.count, self._began, self.ceiling, self._warmup = self.count + 1, step, ceiling, warmup
        self.highest = self.steady = self._last = 0.0
        return f"The learning rate warms up over {warmup} steps to {ceiling:.3g}, and stays at or below that."

    def state_dict(self) -> State:
        state = {key: getattr(self, name) for key, name in _STORED.items()}
        if self._reparam and self._run.is_sharded:
            # torch.distributed.checkpoint loads only the keys that a new optimizer has, and so not these.
            state[REPARAM_STATE] = copy.deepcopy(list(map(in_optimizer.stored, self._optimizers)))
        return state

    def load_state_dict(self, state: State) -> None:
        """Format 1 had the first five keys only."""
        for key, name in _STORED.items():
            setattr(self, name, state.get(key, getattr(self, name)))
        self.sampled = state.get("sampled", True)
        if self._reparam:  # its state comes with the optimizer's, before or after this
            for i, optimizer in enumerate(self._optimizers):
                in_optimizer.resume(optimizer, state[REPARAM_STATE][i] if REPARAM_STATE in state else [])


_STORED = {"count": "count", "rescued_at": "_began", "warmup": "_warmup", "highest_lr": "highest"}
_STORED |= {"lr_ceiling": "ceiling", "steady_lr": "steady", "last_lr": "_last", "scheduled_lr": "_scheduled"}
_STORED |= {"peak_lr": "_peak", "new_at": "_new_at", "sampled": "sampled", "sigma_reparam": "_reparam"}


def mean_entropy(sample: Sample) -> float:
    """Normalised. NaN, which fails every comparison, if it was not measured."""
    return fmean(sample.layer_means("normalized_entropy").values() or [math.nan])


def _is_new(sample: Sample) -> bool:
    small = all(logit < _NEW_LOGIT for logit in sample.layer_means("max_logit").values())
    return small and mean_entropy(sample) > _NEW_ENTROPY

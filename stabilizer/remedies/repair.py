"""Repair: bring the weights back within their healthy limits, in place, and go on under σReparam.

Two sets of limits are kept from safe samples. An alarm enforces the older, since an onset begins before it
shows. No weight is copied, so a repair takes away what grew, and cannot bring back what was overwritten.

A run may be sick when it is first seen, and not yet sick enough for an alarm. So if its first sample is
saturated, its limits count only once the loss has risen, which shows that there was something to lose.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import median_low

import torch
from torch import Tensor

from ..distributed import broadcast_first, local_shard, raise_on_all_ranks
from ..optimizers import weight_copies
from ..records import Event, Sample
from ..reparam import Selection
from . import limits
from .comeback import MAX_TRIES, WARMUP, Comeback, mean_entropy
from .remedy import Remedy
from .runs import Run, State
from .snapshots import brief, is_due

_SELECTIVE = (0.3, 0.95)  # Healthy pretrained models have a mean normalised entropy well within these.
_SATURATED = 175  # the median layer's max logit over the mean entropy: half of what raises an alarm
_RISEN = 1.25  # times the loss
_GO_BACK = "Go on at a lower rate from a checkpoint that was saved before the trouble began."


class Repair(Remedy):
    name, lowers_lr = "repair", True

    def __init__(self, run: Run, comeback: Comeback, *, began_new: Callable[[], bool]) -> None:
        comeback.require_reach(self.name)
        self.comeback, self._run, self._began_new = comeback, run, began_new
        self._kept: dict[int, State] = {}  # by the step that follows it, oldest first
        self._saturated_loss: float | None = None  # of the first sample, while the run is saturated since

    def start(self, step: int, *, is_good: bool) -> None:
        self.comeback.inspect_first_weights()
        if is_good and not self._kept:
            self._keep(step)

    def forget(self) -> None:
        self._kept.clear()

    def after_sample(self, sample: Sample, alarm: Event | None, *, safe: bool) -> Event | None:
        if not self.comeback.sampled and _is_saturated(sample):
            self._saturated_loss = sample.loss or 0.0
        elif self._saturated_loss is not None and safe and not _is_saturated(sample):
            self._kept, self._saturated_loss = {}, None
        self.comeback.note(sample, safe=safe)
        if alarm is not None and not self.should_stop:
            began, self._saturated_loss = self._saturated_loss, None
            if began is not None and (sample.loss or 0) <= _RISEN * began:
                self.forget()
            kind, what = self._answer(sample, alarm)
            self.should_stop = kind != "repaired"
            return Event(alarm.step, kind, alarm.layers, f"Step {alarm.step}: {what}")
        if safe and is_due(sample.step + 1, self._kept):
            self._keep(sample.step + 1)
        return None

    def after_last_step(self, check: Sample, alarm: Event) -> Event | None:
        if self.should_stop:
            return None
        self.should_stop = True
        what = f"no repair, as no steps are left to train after it. Nothing was changed. {_GO_BACK}"
        return Event(alarm.step, "warning", alarm.layers, f"Step {alarm.step}: {what}")

    def state_dict(self) -> State:
        return {"healthy": dict(self._kept), "saturated_loss": self._saturated_loss}

    def load_state_dict(self, state: State) -> None:
        self._kept = {int(step): kept for step, kept in state["healthy"].items()}  # JSON's keys are text
        self._saturated_loss = state["saturated_loss"]

    def _keep(self, step: int) -> None:
        with raise_on_all_ranks():
            scaler = self._run.others.get("precision")
            parts = self._run.for_weights(limits.measure, write=False)
            kept = {
                "limits": {key: pair for part in parts for key, pair in part.items()},
                "precision": scaler and scaler.state_dict(),
            }
        self._kept = dict(list(self._kept.items())[-1:]) | {step: kept}

    def _answer(self, sample: Sample, alarm: Event) -> tuple[str, str]:
        """The kind of event, and what it says."""
        if self.comeback.count == MAX_TRIES:
            return "warning", (
                f"giving up after {MAX_TRIES} repairs, at a learning rate of at most "
                f"{self.comeback.ceiling:.3g}. Training stops. Check the data and the precision. {_GO_BACK}"
            )
        if obstacle := self._obstacle():
            return "warning", f"no repair, as {obstacle}. Nothing was changed, and training stops. {_GO_BACK}"
        try:
            with raise_on_all_ranks():
                changes = self._repair(sample, alarm)
        except Exception as error:
            return "warning", (
                f"the repair failed ({brief(error)}), and may have changed some weights. Training stops. "
                f"{_GO_BACK}"
            )
        self._kept.clear()
        with suppress(Exception):  # on every rank; the next safe sample tries again
            self._keep(sample.step + 1)
        return "repaired", " ".join([f"repair {self.comeback.count} of at most {MAX_TRIES}.", *changes])

    def _obstacle(self) -> str | None:
        """The same on every rank."""
        try:
            with raise_on_all_ranks():
                finite = all(self._run.for_weights(_are_finite, write=False))
        except Exception as error:
            return f"the weights cannot be read ({brief(error)})"
        if broadcast_first(None if finite else True):
            return 'the weights hold NaN or infinity, which only on_collapse="rescue" can undo'
        if not self._kept and self.comeback.is_fine_tuning:
            return (
                "this trained model was so from its first step, and a repair would reset what it knows. "
                'If its loss is fine, its attention is sharp by design: train it under on_collapse="warn"'
            )
        if not self._kept and self.comeback.reparam_choice() is None:
            return "no healthy state was seen, and σReparam is already on or cannot run in this optimizer"
        return None

    def _repair(self, sample: Sample, alarm: Event) -> list[str]:
        comeback = self.comeback
        # They are told by their values, so they are found before the weights change.
        copies = [] if self._run.flat else list(map(weight_copies, self._run.optimizers))
        if self._kept:
            step = min(self._kept)
            changes, afresh = [self._enforce(step)], comeback.has_little_to_lose(step)
            choice = None if comeback.has_muon else comeback.reparam_choice()
        else:
            changes = ["No healthy state was seen, so there are no limits to put back."]
            afresh = (entropy := mean_entropy(sample)) < _SELECTIVE[0] or entropy > _SELECTIVE[1]
            afresh |= alarm.kind in ("collapse", "uniform") and self._began_new()  # even in single layers
            if (choice := comeback.reparam_choice()) is not None and afresh:
                changes.append(self._cap_at_one(choice))
        changes += comeback.restart_optimizers()
        ceiling = comeback.highest / 4
        if choice is not None:
            changes.append(comeback.switch_on(choice, 1.0 if afresh else None))
            # Capped matrices that are then stretched to 1 move faster than their rate says.
            ceiling = min(ceiling, comeback.usual_rate()) * (1 if afresh else 2)
        _update_copies(self._run, copies)
        changes += comeback.averages.restart(model_was_restored=False)
        comeback.restart_detector(sample.step)
        ceiling = min(ceiling, 4 * comeback.steady or math.inf)
        return [*changes, comeback.begin(sample.step, ceiling=ceiling, warmup=WARMUP)]

    def _enforce(self, step: int) -> str:
        kept = self._kept[step]
        counts = self._run.for_weights(partial(limits.enforce, limits=kept["limits"]), write=True)
        matrices, others = map(sum, zip(*counts, strict=True))
        if kept["precision"] and "precision" in self._run.others:
            self._run.others["precision"].load_state_dict(kept["precision"])
        return (
            f"The singular values of {matrices} matrices, and the entries of {others} biases and gains, are "
            f"capped at their size before step {step}."
        )

    def _cap_at_one(self, choice: Selection) -> str:
        """γ = 1 alone would leave each matrix with little but the one direction that has grown."""
        chosen = {id(weight) for weights in choice.layers.values() for weight, _ in weights}
        weights = self._run.weights()
        ones = {key: (0.0, 1.0) for key, (weight, _) in weights.items() if id(weight) in chosen}
        return f"The singular values of {limits.enforce(weights, ones)[0]} matrices are capped at 1."


@torch.no_grad()
def _update_copies(run: Run, copies: list[dict[int, list[Tensor]]]) -> None:
    """An optimizer would otherwise bring the old weights back from its own copies of them."""
    for by_weight in copies:
        for weight, _ in run.weights().values():
            for copy in by_weight.get(id(weight), ()):
                copy.copy_(weight)


def _are_finite(weights: limits.Weights) -> bool:
    return all(local_shard(weight).isfinite().all() for weight, _ in weights.values())


def _is_saturated(sample: Sample) -> bool:
    entropy, logits = mean_entropy(sample), sample.layer_means("max_logit").values()
    return entropy < _SELECTIVE[0] and median_low(logits or [0]) > _SATURATED * entropy

"""Repair: bring the weights back within their healthy bounds, in place, and go on with smaller steps.

Two sets of bounds are kept from safe samples. An alarm enforces the older, since an onset begins before it
shows. No weight is copied, so a repair takes away what grew, and cannot bring back what was overwritten.

A run may be harmed when it is first seen, and not yet enough for an alarm. So if its first sample is near a
collapse, its bounds count only once the loss has risen, which shows that there was something to lose.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..distributed import broadcast_first, local_shard, raise_on_all_ranks
from ..optimizers import weight_copies
from ..records import DATA_CAUSES, Event, Health, Sample
from ..reparam import Selection
from . import weight_bounds
from .recovery import FRESH_OPTIMIZER_WARMUP, MAX_ATTEMPTS, REPARAM_LR_CUT
from .remedy import RemedyContext, answer_to, one_line
from .snapshots import is_snapshot_due
from .training_state import State
from .treatment import Treatment

_KEPT_SCALE_LR_FACTOR = (
    2  # matrices that are capped and then stretched to 1 move faster than those that are not
)
_MAX_STEADY_LR_FACTOR = 4  # times a learning rate that held steady, which σReparam makes safe
_GO_BACK = "Go on at a lower rate from a checkpoint that was saved before the trouble began."


class Repair(Treatment):
    """Notes how large the weights are while the run is healthy, and caps them there at an alarm."""

    name = "repair"

    def __init__(self, context: RemedyContext) -> None:
        super().__init__(context)
        if self._training.is_split:
            raise ValueError(
                'on_collapse="repair" needs every rank to know of every weight, which a pipeline or tensor '
                'parallelism without DTensors does not give. Use on_collapse="rescue" or "stop".'
            )
        if self._training.trains_copies:
            raise ValueError(
                "on_collapse=\"repair\" cannot tell which of the optimizer's parameters are the model's "
                'matrices, as it trains copies of them. Use on_collapse="rescue" or "stop".'
            )
        self._trains_adapters = False  # They begin at zero, so a cap takes back what they learned.
        self._bounds: dict[int, State] = {}  # by the step that follows them, oldest first
        self._suspect_first_loss: float | None = (
            None  # while the run has been near a collapse since its start
        )

    def start(self, step: int, *, is_good: bool) -> None:
        self._recovery.inspect_first_weights(step)
        if is_good and not self._bounds:
            self._note_bounds(step)
            weights, limits = self._training.weights(), self._bounds[step]["limits"]
            self._trains_adapters = any(
                shape and not limits[key][1] for key, (_, shape) in weights.items() if key in limits
            )

    def can_limit_late(self) -> bool:
        """An overwritten model has to learn again what it knew, and does so faster with large steps."""
        return not self._recovery.progress.is_fine_tuning or self._trains_adapters

    def can_start_afresh(self) -> bool:
        """A fine-tune is never reset: its attention may be sharp by design."""
        return not self._recovery.progress.is_fine_tuning and self._recovery.select_for_reparam() is not None

    def discard_start(self) -> None:
        self._bounds.clear()

    def keep_state(self, sample: Sample) -> None:
        if is_snapshot_due(sample.step + 1, self._bounds):
            self._note_bounds(sample.step + 1)

    def lost_steps(self, step: int) -> int | None:
        return step + 1 - min(self._bounds) if self._bounds and self.can_limit_late() else None

    def treat(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event:
        if (alarm.cause in DATA_CAUSES or sample.may_be_data) and not (
            health.has_lr_jumped or sample.non_finite_weights
        ):
            reason = "nothing shows that the learning rate was at fault. Check the data. Nothing was changed"
            return answer_to(
                alarm, "warning", f"no repair, as {reason}{', and training goes on' * (not is_last_step)}."
            )
        if (
            self._recovery.progress.is_fine_tuning
            and not (self._trains_adapters and self._bounds)
            and not sample.non_finite_weights
        ):
            reason = 'only on_collapse="rescue" can bring back what a pretrained model has lost'
            answer = self.decline(alarm, reason, is_last_step=is_last_step)
            return replace(answer, message=f"{answer.message} {_GO_BACK}")
        first_loss, self._suspect_first_loss = self._suspect_first_loss, None
        if first_loss is not None and first_loss >= health.clearly_lower_loss:
            self._bounds.clear()
            self._end_trial()  # σReparam cannot be taken back
        if is_last_step:
            kind = "warning"
            text = f"no repair, as no steps are left to train after it. Nothing was changed. {_GO_BACK}"
        else:
            kind, text = self._try_repair(alarm, sample, health)
        self.should_stop = kind != "repaired"
        return answer_to(alarm, kind, text)

    def state_dict(self) -> State:
        return {
            "healthy": dict(self._bounds),
            "saturated_loss": self._suspect_first_loss,
            "adapters": self._trains_adapters,
        }

    def load_state_dict(self, state: State) -> None:
        self._bounds = {int(step): kept for step, kept in state["healthy"].items()}  # JSON's keys are text
        self._suspect_first_loss = state["saturated_loss"]
        self._trains_adapters = state.get("adapters", False)

    def learn_from(self, sample: Sample, health: Health) -> None:
        """Doubt the bounds of a run that starts near a collapse, and drop them once it is clear of that."""
        if not self._recovery.progress.sampled and health.is_near_collapse:
            self._suspect_first_loss = sample.loss or 0.0
        elif self._suspect_first_loss is not None and health.is_safe and not health.is_near_collapse:
            self._bounds, self._suspect_first_loss = {}, None
        self._recovery.learn_from(sample, health)

    def _note_bounds(self, step: int) -> None:
        """Measure the weights' bounds and the loss scale, in place of the older set."""
        with raise_on_all_ranks():
            scaler = self._training.scaler
            parts = self._training.for_weights(weight_bounds.measure, write=False)
            noted = {
                "limits": {key: pair for part in parts for key, pair in part.items()},
                "precision": scaler and scaler.state_dict(),
            }
        stays = self._recovery.step_to_keep(self._bounds, step)
        self._bounds = ({} if stays is None else {stays: self._bounds[stays]}) | {step: noted}

    def _try_repair(self, alarm: Event, sample: Sample, health: Health) -> tuple[str, str]:
        """Repair the run if that can work. Returns the kind of event, and its text."""
        recovery = self._recovery
        if recovery.progress.count == MAX_ATTEMPTS:
            return "warning", (
                f"giving up after {MAX_ATTEMPTS} repairs, at a learning rate of at most "
                f"{recovery.limit.remedy_lr:.3g}. Training stops. Check the data and the precision. "
                f"{_GO_BACK}"
            )
        if reason := self._reason_to_give_up():
            return "warning", f"no repair, as {reason}. Nothing was changed, and training stops. {_GO_BACK}"
        try:
            with raise_on_all_ranks():
                changes = self._repair(alarm, sample, health)
        except Exception as error:
            return "warning", (
                f"the repair failed ({one_line(error)}), and may have changed some weights. Training stops. "
                f"{_GO_BACK}"
            )
        self._bounds.clear()
        with suppress(Exception):  # on every rank; the next safe sample tries again
            self._note_bounds(alarm.step + 1)
        return "repaired", " ".join(
            [f"repair {recovery.progress.count} of at most {MAX_ATTEMPTS}.", *changes]
        )

    def _reason_to_give_up(self) -> str | None:
        """Return why a repair cannot help, which is the same on every rank, or None."""
        try:
            with raise_on_all_ranks():
                is_finite = all(self._training.for_weights(_are_finite, write=False))
        except Exception as error:
            return f"the weights cannot be read ({one_line(error)})"
        if broadcast_first(None if is_finite else True):
            return 'the weights hold NaN or infinity, which only on_collapse="rescue" can undo'
        if not self._bounds and self._recovery.select_for_reparam() is None:
            return "no healthy state was seen, and σReparam is already on or cannot run in this optimizer"
        return None

    def _repair(self, alarm: Event, sample: Sample, health: Health) -> list[str]:
        """Cap the weights, restart what remembers them, and make the steps smaller. Returns the changes."""
        training, recovery = self._training, self._recovery
        # They are told by their values, so they are found before the weights change.
        copies = [] if training.is_flat else list(map(weight_copies, training.optimizers))
        if not self._bounds:
            changes = self._start_afresh(alarm, health)
        else:
            skips_start = self.skips_start(self._bounds, alarm, health, is_last_step=False)
            safe_step = max(self._bounds) if skips_start else min(self._bounds)
            changes = [self._enforce_bounds(safe_step), *recovery.restart_optimizers()]
            if self._trial or recovery.progress.is_fine_tuning or recovery.try_update_limit(safe_step):
                changes += recovery.take_smaller_steps(sample, safe_step, warmup=FRESH_OPTIMIZER_WARMUP)
            else:
                selection = None if recovery.has_muon else recovery.select_for_reparam()
                resets_scale = recovery.has_little_to_lose(safe_step)
                changes += self._go_on_under_reparam(alarm.step, selection, resets_scale=resets_scale)
        self._overwrite_copies(copies)
        changes += recovery.averages.restart(model_was_restored=False)
        self.context.restart_detector()
        return changes

    def _start_afresh(self, alarm: Event, health: Health) -> list[str]:
        """Repair a run that has no healthy state."""
        changes = ["No healthy state was seen, so there are no limits to put back."]
        # A model that was seen new has nothing to keep even if only single layers have collapsed.
        resets_scale = health.has_lost_selectivity or (
            health.began_new and alarm.kind in ("collapse", "uniform")
        )
        if (selection := self._recovery.select_for_reparam()) is not None and resets_scale:
            changes.append(self._cap_at_one(selection))
        changes += self._recovery.restart_optimizers()
        return changes + self._go_on_under_reparam(alarm.step, selection, resets_scale=resets_scale)

    def _go_on_under_reparam(
        self, step: int, selection: Selection | None, *, resets_scale: bool
    ) -> list[str]:
        """Switch σReparam on for any ``selection``, and cut the learning rate to one that suits it."""
        recovery, changes = self._recovery, []
        lr = recovery.progress.highest_lr / REPARAM_LR_CUT
        if selection is not None:
            changes.append(recovery.enable_reparam(selection, 1.0 if resets_scale else None))
            lr = min(lr, recovery.highest_usual_lr()) * (1 if resets_scale else _KEPT_SCALE_LR_FACTOR)
        lr = min(lr, _MAX_STEADY_LR_FACTOR * recovery.progress.steady_lr or math.inf)
        return [*changes, recovery.limit_lr(step, lr=lr, warmup=FRESH_OPTIMIZER_WARMUP)]

    def _enforce_bounds(self, step: int) -> str:
        noted, scaler = self._bounds[step], self._training.scaler
        counts = self._training.for_weights(
            partial(weight_bounds.enforce, bounds=noted["limits"]), write=True
        )
        matrices, others = map(sum, zip(*counts, strict=True))
        if noted["precision"] and scaler is not None:
            scaler.load_state_dict(noted["precision"])
        return (
            f"The singular values of {matrices} matrices, and the entries of {others} biases and gains, are "
            f"capped at their size before step {step}."
        )

    def _cap_at_one(self, selection: Selection) -> str:
        """Cap the singular values at 1. γ = 1 alone would leave little but the direction that grew."""
        selected = {id(weight) for weights in selection.layers.values() for weight, _ in weights}
        weights = self._training.weights()
        ones = {key: (0.0, 1.0) for key, (weight, _) in weights.items() if id(weight) in selected}
        return f"The singular values of {weight_bounds.enforce(weights, ones)[0]} matrices are capped at 1."

    @torch.no_grad()
    def _overwrite_copies(self, copies: list[dict[int, list[Tensor]]]) -> None:
        """Set the optimizers' own copies to the weights, or their next step would bring the old ones back."""
        for by_weight in copies:
            for weight, _ in self._training.weights().values():
                for copy in by_weight.get(id(weight), ()):
                    copy.copy_(weight)


def _are_finite(weights: weight_bounds.Weights) -> bool:
    return all(local_shard(weight).isfinite().all() for weight, _ in weights.values())

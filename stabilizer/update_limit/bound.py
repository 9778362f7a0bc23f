"""How large a step may be: the spectral norm that a square matrix's change may have.

Everything here is a few tensors on the weights' device, so that no step waits for it. The constants were
chosen on the tuning families of ``stabilizer bench detect``, and on fine-tunes of pythia-14m.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

TUNED_BOUND = 0.08  # At any width, this is a few percent of what a layer makes of an input.
RAMP_STEPS = 200  # A new model's first steps all point one way, and so add up.
_RAMP_START = 0.25  # of the bound

_JUMP = 2.0  # times the highest learning rate so far. No schedule gets there in one step.
_MIN_SHARE_AFTER_JUMP = 0.25  # It may be a new phase of training, after a decay to zero.
_MAX_FALL = 0.5  # in one step. A deeper cut may correct a learning rate that was too high.

# A pretrained model's good steps are up to 200 times smaller than a new one's, so they are searched for.
_SEARCH_START = 6e-4
_TARGET_OVERSHOOT = 0.2  # 0 would be best for the next step alone, and is too timid for a whole run
_SEARCH_GAIN = 0.6  # the logarithm by which the bound moves for each unit of overshoot
_SEARCH_STEPS = 10  # after which the gain is halved. It falls as 1/steps.
_FLOOR_STEPS = 100  # A long run bears larger steps, so the bound is at least the start · steps / this.


class Schedule:
    """The share of the bound that each parameter group has now. It falls and rises with the learning rate.

    So the bound acts as a cap on the schedule's peak. Only a change that no schedule makes is not followed.
    """

    def __init__(self) -> None:
        # [4, groups]: the share, and the learning rates: the last, the highest, and the highest before a jump
        self.state = torch.zeros(4, 0, dtype=torch.float32, device="cpu")

    def join(self, last: Tensor, peak: Tensor) -> None:
        """Start in the middle of a schedule, from its last and its highest learning rates [groups]."""
        self.state = torch.stack([(last / peak).nan_to_num(1), last, peak, 0 * peak])

    def follow(self, rates: Tensor) -> Tensor:
        """Take this step's learning rates [groups], and return the shares [groups]."""
        state = self.state.to(rates.device)[:, : len(rates)]
        if added := len(rates) - state.shape[1]:
            state = torch.cat([state, state.new_zeros(4, added)], 1)
        share, last, peak, peak_before_jump = state
        ratio, jumps = rates / last, rates > _JUMP * peak
        jump_ends = (ratio < _MAX_FALL) & (rates <= _JUMP * peak_before_jump)
        followed = (share * ratio.clamp_min(_MAX_FALL)).clamp_max(1).where(~jump_ends, share)
        share = share.clamp_min(_MIN_SHARE_AFTER_JUMP).where(jumps, followed).where(last > 0, 1.0)
        peak_before_jump = peak.where(jumps, peak_before_jump * ~jump_ends)
        new = torch.stack([share, rates, peak.maximum(rates), peak_before_jump])
        self.state = new.where(rates > 0, state)
        return share


class Bound:
    """One optimizer's bound at the peak of its schedule. ``given`` is the user's, in place of a tuned one."""

    def __init__(self, given: float | None) -> None:
        self.given, self.schedule = given, Schedule()
        self.is_fine_tuning = False
        self._steps = _scalar(0)  # that moved the weights
        self._found, self._adjustments = _scalar(_SEARCH_START), _scalar(0)

    @property
    def is_searching(self) -> bool:
        return self.is_fine_tuning and self.given is None

    def set_age(self, steps: int | None) -> None:
        """Start again, for weights that have had so many steps, or with None more than the ramp lasts."""
        self._steps = _scalar(RAMP_STEPS if steps is None else steps)
        self._found, self._adjustments = _scalar(_SEARCH_START), _scalar(0)

    def to(self, device: torch.device) -> None:
        numbers = self._steps, self._found, self._adjustments, self.schedule.state
        self._steps, self._found, self._adjustments, self.schedule.state = (
            one.to(device, non_blocking=device.type != "cpu") for one in numbers
        )

    def value(self) -> Tensor | float:
        """Return the bound for the step that is being taken."""
        if self.given is not None:
            return self.given
        if self.is_fine_tuning:
            return self._found
        ramp = ((self._steps + 1) / RAMP_STEPS).clamp_max(1)
        return TUNED_BOUND * (_RAMP_START + (1 - _RAMP_START) * ramp)

    def adjust(self, overshoot: Tensor, share: Tensor) -> None:
        """Raise a fine-tune's bound while its steps fall short, and lower it while they overshoot.

        ``overshoot`` runs from -1 to 1, and is NaN if the last step says nothing about the bound. The gain
        falls with the schedule's ``share``, or the search would undo the decay.
        """
        gain = _SEARCH_GAIN * share / (1 + self._adjustments / _SEARCH_STEPS)
        found = self._found * (gain * (_TARGET_OVERSHOOT - overshoot)).nan_to_num().exp()
        floor = _SEARCH_START * (self._steps + 1) / _FLOOR_STEPS
        self._found = found.maximum(floor).clamp_max(TUNED_BOUND)
        self._adjustments = self._adjustments + overshoot.isfinite()

    def count_step(self, has_moved: Tensor) -> None:
        self._steps = self._steps + has_moved

    def state_dict(self) -> dict[str, Any]:
        """Return plain numbers, which fit in JSON. Reading them waits for the device."""
        return {
            "is_fine_tuning": self.is_fine_tuning,
            "steps": float(self._steps),
            "found": float(self._found),
            "adjustments": float(self._adjustments),
            "schedule": self.schedule.state.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_fine_tuning = state["is_fine_tuning"]
        self._steps, self._found = _scalar(state["steps"]), _scalar(state["found"])
        self._adjustments = _scalar(state["adjustments"])
        self.schedule.state = torch.tensor(state["schedule"], dtype=torch.float32, device="cpu")


def learning_rates(groups: Sequence[dict[str, Any]], device: torch.device) -> Tensor:
    """Return the groups' learning rates [groups], without a wait. One that has none counts as constant."""
    rates = [1.0 if group.get("lr") is None else group["lr"] for group in groups]
    queued = device.type != "cpu"
    if not any(map(torch.is_tensor, rates)):
        return torch.tensor(rates, dtype=torch.float32, device="cpu").to(device, non_blocking=queued)
    tensors = (rate.reshape(()) if torch.is_tensor(rate) else _scalar(rate) for rate in rates)
    return torch.stack([rate.to(device, torch.float32, non_blocking=queued) for rate in tensors])


def _scalar(value: float) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float32, device="cpu")

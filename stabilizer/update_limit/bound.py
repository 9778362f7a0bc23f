"""How large a step may be: the spectral norm that a square matrix's change may have.

Everything here is a few tensors on the weights' device, so that no step waits for it. The constants were
chosen on the tuning families of ``stabilizer bench detect``, its fine-tunes included.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import BOUND_RAMP_START, BOUND_RAMP_STEPS, LR_JUMP

TUNED_BOUND = 0.08  # At any width, this is a few percent of what a layer makes of an input.

_DECAYED_SHARE = 0.15  # Below it a schedule has ended, and a jump begins a new phase of training.
_MIN_SHARE_AFTER_JUMP = 0.25  # of any other jump, which may be one too
# A jump that is over within so many steps, plus this share of the run so far, is no peak to decay from.
_SPIKE_STEPS, _SPIKE_SHARE = 10, 0.1
_MAX_FALL = 0.5  # in one step. A deeper cut may correct a learning rate that was too high.

# A pretrained model's good steps are up to 200 times smaller than a new one's, so they are searched for.
_SEARCH_START = 6e-4
_OUTPUT_OVERSHOOT = 0.2  # is allowed, as one layer's votes are noisy, and other layers' steps add to it
_SEARCH_GAIN = 0.6  # the logarithm by which the bound moves for each unit of overshoot
_SEARCH_STEPS = 10  # after which the gain is halved. It falls as 1/steps.
_FLOOR_STEPS = 100  # A long run bears larger steps, so the bound is at least the start · steps / this.
_MIN_FOLLOWER_SHARE = 0.01  # so that no weight stops learning


class Schedule:
    """The share of the bound that each parameter group has now. It falls and rises with the learning rate.

    So the bound acts as a cap on the schedule's peak. Only a change that no schedule makes is not followed.
    """

    def __init__(self) -> None:
        # [6, groups]: the share; the learning rates: the last, the highest, and the highest before a jump;
        # and of a jump, its share and the step until which it may prove a spike. What is missing counts as 0.
        self.state = torch.zeros(6, 0, dtype=torch.float32, device="cpu")

    def join(self, last: Tensor, peak: Tensor) -> None:
        """Start in the middle of a schedule, from its last and its highest learning rates [groups]."""
        self.state = torch.stack([(last / peak).nan_to_num(1), last, peak])

    def follow(self, rates: Tensor, step: Tensor) -> Tensor:
        """Take this step's learning rates [groups], and return the shares [groups]."""
        state = self.state.to(rates.device)[:, : len(rates)]
        if state.shape != (6, len(rates)):
            state = F.pad(state, (0, len(rates) - state.shape[1], 0, 6 - len(state)))
        share, last, peak, peak_before_jump, jump_share, spike_ends_by = state
        ratio, jumps = rates / last, rates > LR_JUMP * peak
        is_back = rates <= LR_JUMP * peak_before_jump
        spike_ends = is_back & (step < spike_ends_by)
        jump_ends = spike_ends | (is_back & (ratio < _MAX_FALL))
        followed = (share * ratio.clamp_min(_MAX_FALL)).clamp_max(1).where(~jump_ends, share)
        after_jump = share.clamp_min(_MIN_SHARE_AFTER_JUMP).where(share >= _DECAYED_SHARE, 1.0)
        share = after_jump.where(jumps, jump_share.where(spike_ends, followed)).where(last > 0, 1.0)
        new = [
            share,
            rates,
            peak_before_jump.where(spike_ends, peak).maximum(rates),
            peak.where(jumps, peak_before_jump * ~jump_ends),
            share.where(jumps, jump_share),
            (step * (1 + _SPIKE_SHARE) + _SPIKE_STEPS).where(jumps, spike_ends_by),
        ]
        self.state = torch.stack(new).where(rates > 0, state)
        return share


class Search:
    """A number that grows while the steps that it sizes fall short, and shrinks while they overshoot."""

    def __init__(self, value: float, adjustments: float = 0) -> None:
        self.value, self.adjustments = _scalar(value), _scalar(adjustments)

    def to(self, device: torch.device) -> None:
        self.value, self.adjustments = _queued(self.value, device), _queued(self.adjustments, device)

    def adjust(self, overshoot: Tensor, share: Tensor, *, least: Tensor | float, most: float) -> None:
        """``overshoot`` runs from -1 to 1, and is NaN if the last step says nothing about the number.

        The gain falls with the schedule's ``share``, or the search would undo the decay.
        """
        gain = _SEARCH_GAIN * share / (1 + self.adjustments / _SEARCH_STEPS)
        value = self.value * (-gain * overshoot).nan_to_num().exp()
        self.value = value.clamp_min(least).clamp_max(most)
        self.adjustments = self.adjustments + overshoot.isfinite()


class Bound:
    """One optimizer's bound at the peak of its schedule. ``given`` is the user's, in place of a tuned one."""

    def __init__(self, given: float | None) -> None:
        self.given, self.schedule = given, Schedule()
        self.is_fine_tuning = False
        self.set_age(0)

    @property
    def is_searching(self) -> bool:
        return self.is_fine_tuning and self.given is None

    def set_age(self, steps: int | None) -> None:
        """Start again, for weights that have had so many steps, or with None more than the ramp lasts."""
        self._steps = _scalar(BOUND_RAMP_STEPS if steps is None else steps)  # that moved the weights
        self._found = Search(_SEARCH_START)
        self.follower_share = Search(1)  # of the steps that the weights without a bound would have

    def to(self, device: torch.device) -> None:
        self._steps, self.schedule.state = _queued(self._steps, device), _queued(self.schedule.state, device)
        self._found.to(device)
        self.follower_share.to(device)

    def shares(self, rates: Tensor) -> Tensor:
        """Take this step's learning rates [groups], and return each group's share of the bound."""
        return self.schedule.follow(rates, self._steps)

    def value(self) -> Tensor | float:
        """Return the bound for the step that is being taken."""
        if self.given is not None:
            return self.given
        if self.is_fine_tuning:
            return self._found.value
        ramp = ((self._steps + 1) / BOUND_RAMP_STEPS).clamp_max(1)
        return TUNED_BOUND * (BOUND_RAMP_START + (1 - BOUND_RAMP_START) * ramp)

    def adjust(self, overshoots: Tensor, share: Tensor) -> None:
        """Go on with a fine-tune's searches. ``overshoots`` [2] are the matrices' and the output layer's."""
        floor = _SEARCH_START * (self._steps + 1) / _FLOOR_STEPS
        self._found.adjust(overshoots[0], share, least=floor, most=TUNED_BOUND)
        self.follower_share.adjust(
            overshoots[1] - _OUTPUT_OVERSHOOT, share, least=_MIN_FOLLOWER_SHARE, most=1
        )

    def count_step(self, has_moved: Tensor) -> None:
        self._steps = self._steps + has_moved

    def state_dict(self) -> dict[str, Any]:
        """Return plain numbers, which fit in JSON. Reading them waits for the device."""
        return {
            "is_fine_tuning": self.is_fine_tuning,
            "steps": float(self._steps),
            "found": float(self._found.value),
            "adjustments": float(self._found.adjustments),
            "follower_share": [float(self.follower_share.value), float(self.follower_share.adjustments)],
            "schedule": self.schedule.state.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_fine_tuning = state["is_fine_tuning"]
        self._steps, self._found = _scalar(state["steps"]), Search(state["found"], state["adjustments"])
        self.follower_share = Search(*state.get("follower_share", [1]))
        self.schedule.state = torch.tensor(state["schedule"], dtype=torch.float32, device="cpu")


def learning_rates(groups: Sequence[dict[str, Any]], device: torch.device) -> Tensor:
    """Return the groups' learning rates [groups], without a wait. One that has none counts as constant."""
    rates = [1.0 if group.get("lr") is None else group["lr"] for group in groups]
    queued = device.type != "cpu"
    if not any(map(torch.is_tensor, rates)):
        return torch.tensor(rates, dtype=torch.float32, device="cpu").to(device, non_blocking=queued)
    tensors = (rate.reshape(()) if torch.is_tensor(rate) else _scalar(rate) for rate in rates)
    return torch.stack([rate.to(device, torch.float32, non_blocking=queued) for rate in tensors])


def _queued(numbers: Tensor, device: torch.device) -> Tensor:
    return numbers.to(device, non_blocking=device.type != "cpu")


def _scalar(value: float) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float32, device="cpu")

"""The losses of the latest steps, kept on the device until a sample reads them."""

import math
from typing import Any

import torch
from torch import Tensor

from ..detect import NAN_STREAK_STEPS
from ..distributed import is_dtensor


def finite_mean(losses: Tensor) -> Tensor:
    """Return the mean of the finite entries, or NaN if there are none, in a tensor of its own."""
    whole: Any = losses.detach()
    losses = whole.full_tensor() if is_dtensor(whole) else whole  # as from `loss_parallel`
    if losses.numel() == 1:  # with a copy, since a CUDA graph reuses its output's memory
        return losses.reshape(()).to(torch.float32, copy=True)
    return losses.float().nan_to_num(math.nan, math.nan, math.nan).nanmean()


class Losses:
    """One value for each step. ``new`` of them have come since the last sample."""

    def __init__(self) -> None:
        self.values: list[Tensor | float] = []
        self.new = 0

    def add(self, loss: Tensor | float) -> None:
        self.values.append(loss)
        self.new += 1

    def mark_sampled(self) -> None:
        self.values, self.new = self.values[-NAN_STREAK_STEPS:], 0

    def clear(self) -> None:
        self.values, self.new = [], 0

    def state_dict(self) -> dict[str, Any]:
        values = [float(value) for value in self.values]
        return {"loss": [sum(values[len(values) - self.new :]), self.new], "losses": values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a stored state. Earlier formats have the sum of the new losses, and at most the last 64."""
        total, self.new = state["loss"]
        known = list(state.get("losses", []))
        missing = max(self.new - len(known), 0)
        self.values = [(total - sum(known)) / max(missing, 1)] * missing + known

"""Whether a step is far out of line, from its loss and its gradient norm, without leaving their device."""

import math

import torch
from torch import Tensor

from . import thresholds
from .outliers import Outliers


class BadGradientRule:
    """Judges each step against those before it. A value that is NaN was not measured."""

    def __init__(self) -> None:
        zero = torch.zeros(2, device="cpu")  # the loss, and the logarithm of the gradient norm
        self._outliers = Outliers(over_noise=thresholds.OUTLIER_OVER_NOISE, ops=torch, zero=zero)

    def judge(self, loss: Tensor, norm: Tensor, is_comparable: Tensor | bool = True) -> tuple[Tensor, Tensor]:
        """Return whether the loss and whether the norm is out of line [2], and the usual norm before it.

        A step that is not comparable with those before it begins a new level.
        """
        outliers = self._outliers
        if outliers.level.device != loss.device:
            outliers.state = list(torch.stack(outliers.state).to(loss.device, non_blocking=not loss.is_cpu))
        outliers.restart(unless=is_comparable)
        least_rise = outliers.least_loss_rise(thresholds.OUTLIER_RELATIVE_RISE, thresholds.OUTLIER_RISE_NATS)
        usual_loss, usual_log_norm = outliers.level
        # Where most batches are solved, a hard one has many times their loss, and its gradient with it.
        explained = (loss / usual_loss).log().nan_to_num(0, 0, 0).clamp_min(0)
        least_rises = torch.stack([least_rise[0], math.log(thresholds.OUTLIER_GRADIENT_FACTOR) + explained])
        return outliers.judge(torch.stack([loss, norm.log()]), least_rises), usual_log_norm.exp()

    def restart(self) -> None:
        """Take the next steps as the new level."""
        self._outliers.restart()

    def state_dict(self) -> list[list[float]]:
        return torch.stack(self._outliers.state).tolist()

    def load_state_dict(self, state: list[list[float]]) -> None:
        self._outliers.state = list(torch.tensor(state, dtype=torch.float32, device="cpu"))


class GradientNormWatch:
    """The same rule for a logged gradient norm alone, on the host."""

    def __init__(self) -> None:
        self._outliers = Outliers(over_noise=thresholds.OUTLIER_OVER_NOISE)

    def judge(self, norm: float) -> tuple[bool, float]:
        """Return whether the norm is out of line, and the usual one before it."""
        usual, value = math.exp(self._outliers.level), math.log(norm) if 0 < norm < math.inf else math.nan
        return self._outliers.judge(value, math.log(thresholds.OUTLIER_GRADIENT_FACTOR)), usual

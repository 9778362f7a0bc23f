"""Keep bad steps from using up a GradScaler's scale, which halves at each and takes 2,000 steps to double."""

from torch import Tensor

_FP16_RANGE = 2.0**-24  # A gradient that overflows at this share of a scale that worked is not finite itself.


class LossScaleKeeper:
    """Edits the scaler's own tensor after its update, without waiting for the device."""

    def __init__(self) -> None:
        self._working: Tensor | None = None  # the scale of the latest step with a finite gradient

    def is_exhausted(self, scale: Tensor) -> Tensor:
        """Return whether the scaler has lowered its scale so far that no overflow can be due to it."""
        if self._working is None:
            self._working = scale
        return scale <= _FP16_RANGE * self._working

    def after_step(self, scale: Tensor, before: Tensor, *, is_skipped: Tensor, is_finite: Tensor) -> None:
        """Undo a skipped step's change of ``scale``, and a search that went on only as the data was bad."""
        is_exhausted, is_finite = self.is_exhausted(before), is_finite.to(scale.device)
        assert self._working is not None
        kept = before.where(is_skipped.to(scale.device), scale)
        scale.copy_(self._working.where(is_finite & is_exhausted, kept))
        self._working = before.where(is_finite & ~is_exhausted, self._working)

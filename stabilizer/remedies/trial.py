"""A remedy's check of its own work, after an alarm at which the loss showed no harm and that may be false."""

from ..distributed import raise_on_all_ranks
from ..records import Event, Sample
from .remedy import RemedyContext
from .snapshots import Snapshots

STEPS_PER_LOST_STEP = 1.5  # that a treated run needs to catch up
_MIN_STEPS = 30  # in which a cut learning rate warms up


class Trial:
    """Holds the state from the alarm until the treated run has caught up with it, or has had its time."""

    def __init__(self, context: RemedyContext, step: int, loss: float, *, lost_steps: int) -> None:
        self._context, self._step, self.loss = context, step + 1, loss
        self.ends = step + max(round(STEPS_PER_LOST_STEP * lost_steps), _MIN_STEPS)
        limit = context.recovery.limit
        self._limit = limit.remedy_lr, limit.began, limit.warmup
        self._kept = Snapshots(context.folder)
        self._kept.add(self._step, context.training.state)

    def undo(self, remedy: str, sample: Sample) -> Event:
        """Go back to the state and the learning rate that the run had at the alarm."""
        recovery = self._context.recovery
        with raise_on_all_ranks():
            state = self._kept.read(self._step)
        self._context.training.restore(state)
        recovery.limit.remedy_lr, recovery.limit.began, recovery.limit.warmup = self._limit
        with raise_on_all_ranks():
            changes = recovery.averages.restart(model_was_restored=True)
        message = (
            f"Step {sample.step}: the {remedy} is undone, as the loss is {sample.loss:.3g} and was "
            f"{self.loss:.3g} before it. The model and optimizer are back at step {self._step}, with the "
            "learning rate that they had."
        )
        return Event(sample.step, "warning", (), " ".join([message, *changes]))

    def close(self) -> None:
        self._kept.close()

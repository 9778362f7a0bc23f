"""A stored state's format, and what a resumed run is told if it lacks what would keep it stable."""

from collections.abc import Sequence

from torch.optim import Optimizer

from ..loggers.console import Warnings
from ..optimizers import innermost
from ..records import Event
from ..remedies.lr_limit import scheduled_lr
from ..remedies.training_state import State
from ..reparam import has_unused_state
from .options import Options

FORMAT = 3  # The releases of formats 1 and 2 both wrote the number 1.


def check_format(state: State) -> None:
    if state.get("format") not in (1, FORMAT):
        raise ValueError(
            f"This monitor state has format {state.get('format')!r}, and this version of stabilizer "
            f"reads formats up to {FORMAT}. Upgrade stabilizer."
        )


def recovery_from(state: State) -> State | None:
    """Return what remedies have done to the run. Earlier formats had it in the remedy's own state."""
    found: State | None = (
        state.get("recovery") if state["format"] == FORMAT else state.get("rescue") or state.get("repair")
    )
    return found


def has_limit(state: State) -> bool:
    """Return whether a stored state holds a limit on the learning rate, or on the updates."""
    return (
        "max_lr" in state or "update_limit" in state or bool((recovery_from(state) or {}).get("lr_ceiling"))
    )


def events_from(state: State) -> list[Event]:
    return [Event(**event | {"layers": tuple(event["layers"])}) for event in state.get("events", [])]


class ResumeWarnings:
    """Warns of a resume that has lost its σReparam, or has the learning rate again at which it stopped."""

    def __init__(self, options: Options, optimizers: Sequence[Optimizer], warnings: Warnings) -> None:
        self._options, self._optimizers, self._warnings = options, optimizers, warnings
        self._stopped_lr: float | None = None  # that of the "stop" checkpoint which was just resumed

    def after_load(self, state: State) -> None:
        if self._options.max_lr is None and "max_lr" not in state:
            self._stopped_lr = None if self._options.remedy.lowers_lr else state.get("stop", {}).get("lr")

    def at_start(self) -> None:
        if any(has_unused_state(innermost(optimizer)) for optimizer in self._optimizers):
            self._warnings.warn(
                "The optimizer's state is from a run with σReparam inside it, which is now off. Load the "
                "monitor's state too, or call stabilizer.sigma_reparam(model, optimizer=optimizer)."
            )

    def before_step(self) -> None:
        """Compare the learning rate with the stopped run's. A schedule may have moved it a little since."""
        stopped, self._stopped_lr = self._stopped_lr, None
        if stopped is not None and float(scheduled_lr(self._optimizers) or 0) >= 0.9 * stopped:
            self._warnings.warn(
                'This run resumed from a checkpoint of on_collapse="stop", and has the stopped run\'s '
                "learning rate again. If an alarm stopped that run, this one will fail too. Pass max_lr= "
                "to lower the rate."
            )

"""A stored state's format, and what a resumed run is told if it has lost what kept it stable."""

from collections.abc import Sequence

from torch.optim import Optimizer

from ..optimizers import innermost
from ..records import Event
from ..remedies.ceiling import scheduled_lr
from ..remedies.runs import State
from ..reparam.in_optimizer import is_idle
from ..report.console import Warnings
from .options import Options

FORMAT = 1


def check_format(state: State) -> None:
    if state.get("format") != FORMAT:
        raise ValueError(
            f"This monitor state has format {state.get('format')!r}, and this version of stabilizer "
            f"reads format {FORMAT}. Upgrade stabilizer."
        )


def events_from(state: State) -> list[Event]:
    return [Event(**event | {"layers": tuple(event["layers"])}) for event in state.get("events", [])]


class ResumeWarnings:
    def __init__(self, options: Options, optimizers: Sequence[Optimizer], warnings: Warnings) -> None:
        self._options, self._optimizers, self._warnings = options, optimizers, warnings
        self._stopped_lr: float | None = None  # that of the "stop" checkpoint which was just resumed

    def after_load(self, state: State) -> None:
        if self._options.max_lr is not None:
            return
        action = self._options.on_collapse
        for earlier, done in (("rescue", "rescued"), ("repair", "repaired")):
            if state.get(earlier, {}).get("count") and action != earlier:
                self._warnings.warn(
                    f'This run was {done}, and without on_collapse="{earlier}" it returns to the learning '
                    "rate at which it failed."
                )
        if "max_lr" in state:
            self._warnings.warn(
                f"This run had max_lr={state['max_lr']:g}, and without it returns to its scheduled rate."
            )
        self._stopped_lr = None if action in ("rescue", "repair") else state.get("stop", {}).get("lr")

    def at_start(self) -> None:
        if any(is_idle(innermost(optimizer)) for optimizer in self._optimizers):
            self._warnings.warn(
                "The optimizer's state is from a run with σReparam inside it, which is now off. Load the "
                "monitor's state too, or call stabilizer.sigma_reparam(model, optimizer=optimizer)."
            )

    def before_step(self) -> None:
        """A framework's resume puts the old rate back. A schedule may have moved it a little since."""
        stopped, self._stopped_lr = self._stopped_lr, None
        if stopped is not None and float(scheduled_lr(self._optimizers) or 0) >= 0.9 * stopped:
            self._warnings.warn(
                'This run resumed from a checkpoint of on_collapse="stop", and has the stopped run\'s '
                "learning rate again. If an alarm stopped that run, this one will fail too. Pass max_lr= "
                "to lower the rate."
            )

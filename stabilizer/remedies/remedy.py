"""What the monitor asks of a remedy, and what it gives it to work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ..records import Event, Health, Sample
from .recovery import RecoveryPolicy
from .training_state import State, TrainingState

SaveCheckpoint = Callable[[str], object]
"""Writes a file or folder at the path, on every rank. It may return a path inside, to resume from."""


@dataclass(frozen=True, kw_only=True)
class RemedyContext:
    """The parts of a run that a remedy may use."""

    training: TrainingState  # the model and the optimizers, and how to copy and restore them
    recovery: RecoveryPolicy  # limits the steps and switches σReparam on, in a way that resumes keep
    total_steps: int | None  # at which the run ends, if that is known
    folder: str | None  # the user's ``snapshot_dir``
    save_checkpoint: SaveCheckpoint | None  # the training loop's own way to write one
    monitor_state: Callable[[], State]  # for a checkpoint that the remedy writes itself
    restart_detector: Callable[[], None]  # after an edit of the weights, which the history says nothing about
    log: Callable[[str], None]  # for what is no event


class Remedy:
    """Answers alarms. Its hooks do nothing, so a subclass overrides only those that it needs.

    The monitor calls them alike on every rank, with the same samples. If a hook raises, the monitor warns and
    training goes on. Only the constructor and `after_answer` can end a run with an error.
    """

    name: ClassVar[str]  # its value of ``on_collapse``
    lowers_lr: ClassVar[bool] = False  # so the optimizer must be given, and must obey a limit
    edits_weights: ClassVar[bool] = False  # so they must be within reach, with every average of them
    skips_non_finite: ClassVar[bool] = False  # steps, which would otherwise ruin the weights
    writes_checkpoints: ClassVar[bool] = False  # so a trainer lends it its folder

    def __init__(self, context: RemedyContext) -> None:
        """Raise a ``ValueError`` here if the remedy cannot work on this run."""
        self.context = context
        self.state_key = self.name  # of its `state_dict` in the monitor's
        self.should_stop = False  # set it to end training
        self.checkpoint_path: str | None = None  # of a good state that it has left for the user
        self.has_snapshot = False  # for `snapshot_state`

    def start(self, step: int, *, is_good: bool) -> None:
        """Prepare for the first step. ``is_good`` is whether the present state is one to go back to."""

    def discard_start(self) -> None:
        """Drop what `start` kept, as the first sample has shown that state to be collapsed."""

    def before_step(self, step: int, lr: float) -> Event | None:
        """Note the learning rate that is scheduled for a step, unless only a device knows it."""
        return None

    def on_sample(self, sample: Sample, health: Health) -> Event | None:
        """Note a sample that has raised no alarm. If ``health.is_safe``, the state is worth keeping."""
        return None

    def on_alarm(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event | None:
        """Act on an alarm, and return an event that says what was done."""
        return None

    def after_answer(self, alarm: Event, answer: Event) -> None:
        """Do what has to wait until the event from `on_alarm` has been logged."""

    def state_dict(self) -> State:
        """Return what a resumed run needs, in values that JSON can hold."""
        return {}

    def snapshot_state(self) -> State:
        """Return what to add to `state_dict` in a checkpoint that is no good state itself."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take what `state_dict` gave, in this release or an earlier one."""

    def close(self, *, ends_well: bool) -> None:
        """Remove its files. Unless the run ``ends_well``, those that hold a good state may be needed."""


class Warn(Remedy):
    """Leaves the run alone. The monitor reports every alarm anyway."""

    name = "warn"


def refuse_unreachable_weights(name: str, reason: str | None) -> None:
    """Raise if there is a ``reason`` why the remedy of this name cannot edit the run's weights."""
    if reason is not None:
        raise ValueError(
            f'on_collapse="{name}" cannot reach this run\'s weights, as {reason}. Change that, or use '
            'on_collapse="stop".'
        )


def answer_to(alarm: Event, kind: str, text: str) -> Event:
    """Make the event that says what was done about an alarm."""
    return Event(alarm.step, kind, alarm.layers, f"Step {alarm.step}: {text}")


def one_line(error: Exception) -> str:
    """Shorten an error for an event. torch lists every key that does not fit."""
    return " ".join(str(error).split())[:300]

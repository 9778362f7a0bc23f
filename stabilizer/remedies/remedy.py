"""What the monitor asks of a remedy."""

from ..records import Event, Sample
from .runs import State


class Remedy:
    """Answers alarms. Here its hooks do nothing, which is what "warn" asks for.

    The monitor calls them alike on every rank. A hook may raise, and the remedy is still usable.
    """

    name = "warn"  # the key of its stored state
    lowers_lr = False
    has_snapshot = False  # for `snapshot_state`
    should_stop = False
    checkpoint_path: str | None = None  # of a good state, which the run has left for the user

    def start(self, step: int, *, is_good: bool) -> None:
        """Before the first step. ``is_good`` is whether the present state is one to go back to."""

    def forget(self) -> None:
        """Drop what `start` kept, as the first sample has shown that state to be collapsed."""

    def after_sample(self, sample: Sample, alarm: Event | None, *, safe: bool) -> Event | None:
        """Keep the state if it is ``safe``, or act on the ``alarm`` and return an event that says how."""
        return None

    def after_last_step(self, check: Sample, alarm: Event) -> Event | None:
        """Act on an alarm that comes when no steps are left."""
        return self.after_sample(check, alarm, safe=False)

    def state_dict(self) -> State:
        return {}

    def snapshot_state(self) -> State:
        """What to add to `state_dict` in a checkpoint that is no good state itself."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take what `state_dict` gave, in this release or an earlier one."""

    def close(self, *, ends_well: bool) -> None:
        """Remove its files. Unless the run ``ends_well``, those that hold a good state may be needed."""

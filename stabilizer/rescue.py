"""Rolling a run back to before an alarm, and going on at a lower learning rate."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from .records import ALARMS, Event
from .snapshots import Snapshots, State

MAX_RESCUES = 3
LR_FACTOR = 0.125  # of the rate that failed
_WARMUP = (30, 1000)  # a third of the steps that were lost, within these
_MAX_SNAPSHOT_GAP = 1000


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


def snapshot_due(step: int, previous: int) -> bool:
    """Often while a run is young and changes fast, then ever more rarely, since each one costs time."""
    return step - previous >= max(1, min(step // 5, _MAX_SNAPSHOT_GAP))


def trigger(events: Sequence[Event]) -> Event | None:
    """The event that calls for a rescue, if any."""
    return next((event for event in events if event.kind in ALARMS), None)


class Rescue:
    """Snapshots of ``model``, ``optimizers`` and ``others``, and the learning-rate ceiling after a rollback.

    Steps, data and schedulers keep going forward. The ceiling applies only while an optimizer steps,
    so that no scheduler sees it or undoes it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        others: Mapping[str, Stateful],
        snapshots: Snapshots,
    ) -> None:
        if any(group.get("lr") is None for optimizer in optimizers for group in optimizer.param_groups):
            raise ValueError(
                'on_collapse="rescue" lowers the learning rate, and this optimizer has none. '
                'Give it an lr, or use on_collapse="stop".'
            )
        self._model, self._optimizers, self._others, self._snapshots = model, optimizers, others, snapshots
        self.step = 0  # the step now running, kept current by the caller
        self.gave_up = False
        self._count = self._rescued_at = self._warmup = 0
        self._highest = self._ceiling = 0.0  # rates: since the last safe sample, and since the last rescue
        self._unscaled = ExitStack()
        self._hooks = ExitStack()
        for optimizer in optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._scale))
            self._hooks.enter_context(optimizer.register_step_post_hook(lambda *_: self._unscaled.close()))

    @property
    def lr_factor(self) -> float:
        """What brings the first optimizer's highest rate down to the ceiling. All rates get the same."""
        if not self._count:
            return 1.0
        scheduled = max(float(group["lr"]) for group in self._optimizers[0].param_groups)
        ceiling = self._ceiling * min(1.0, max(self.step - self._rescued_at, 1) / self._warmup)
        return ceiling / scheduled if scheduled > ceiling > 0 else 1.0

    def note_rate(self, lr: float | None, *, safe: bool) -> None:
        """At each sample. A cyclic schedule may be in a trough by the time its peak raises the alarm."""
        self._highest = max(lr or 0.0, 0.0 if safe else self._highest)

    def snapshot(self, steps_done: int) -> None:
        """Offer the present state as a safe one."""
        kept = self._snapshots.steps
        if not kept or snapshot_due(steps_done, kept[-1]):
            self._snapshots.add(steps_done, self._state)

    def roll_back(self, alarm: Event) -> Event:
        """Restore the older snapshot: the onset may have begun before it showed."""
        try:
            target, state = self._snapshots.rewind()
        except Exception as error:
            self.gave_up = True
            message = (
                f"Step {alarm.step}: no rescue, as the snapshot cannot be read ({error}). Training stops."
            )
            return Event(alarm.step, "warning", alarm.layers, message)
        self._restore(state)
        back = f"The model and optimizer are back at step {target}"
        if self._count == MAX_RESCUES:
            self.gave_up = True
            message = (
                f"Step {alarm.step}: giving up after {MAX_RESCUES} rescues, at a learning rate of at most "
                f"{self._ceiling:.3g}. {back}, and training stops. Check the data and the "
                "precision, or apply stabilizer.sigma_reparam."
            )
            return Event(alarm.step, "warning", alarm.layers, message)
        self._count += 1
        self._rescued_at = alarm.step
        self._ceiling, self._highest = LR_FACTOR * self._highest, 0.0
        self._warmup = min(max((alarm.step - target) // 3, _WARMUP[0]), _WARMUP[1])
        message = (
            f"Step {alarm.step}: rescue {self._count} of at most {MAX_RESCUES}. {back}. The learning rate "
            f"warms up over {self._warmup} steps to {self._ceiling:.3g}, and stays at or below that."
        )
        return Event(alarm.step, "rescued", alarm.layers, message)

    def state_dict(self, *, safe: bool) -> dict[str, Any]:
        """A checkpoint that is not itself a safe state carries the snapshot to go back to."""
        steps = [] if safe else self._snapshots.steps[:1]
        return {
            "count": self._count,
            "rescued_at": self._rescued_at,
            "warmup": self._warmup,
            "highest_lr": self._highest,
            "lr_ceiling": self._ceiling,
            "snapshots": {step: self._snapshots.read(step) for step in steps},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._rescued_at, self._warmup = state["count"], state["rescued_at"], state["warmup"]
        self._highest, self._ceiling = state["highest_lr"], state["lr_ceiling"]
        for step, snapshot in state["snapshots"].items():
            self._snapshots.add(step, snapshot.copy)

    def close(self) -> None:
        self._unscaled.close()
        self._hooks.close()
        self._snapshots.clear()

    def _state(self) -> State:
        return {
            "model": self._model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self._optimizers],
            "others": {name: other.state_dict() for name, other in self._others.items()},
        }

    def _restore(self, state: State) -> None:
        self._model.load_state_dict(state["model"])
        for optimizer, moments in zip(self._optimizers, state["optimizers"], strict=True):
            # The groups stay as they are: they hold the scheduler's present rate.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            optimizer.zero_grad()
        for name, other in self._others.items():
            other.load_state_dict(state["others"][name])

    def _scale(self, optimizer: Optimizer, *_: Any) -> None:
        self._unscaled.close()  # a subclass's step may call its parent's, and with it this hook again
        if (factor := self.lr_factor) != 1:
            for group in optimizer.param_groups:
                self._unscaled.callback(group.update, lr=group["lr"])
                group["lr"] = group["lr"] * factor

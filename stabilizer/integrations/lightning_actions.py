"""What ``on_collapse`` does to a Lightning run: "warn", "stop" and "rescue"."""

import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..monitor import AttentionMonitor
from ..records import ALARMS, Event
from ..rescue import Rescue, Stateful, snapshot_due, trigger
from ..snapshots import Snapshots


class Warn:
    """Nothing beyond the monitor's messages. The other actions fill these methods in."""

    name = "warn"
    checkpoint_path: str | None = None

    def __init__(self, trainer: Any, monitor: AttentionMonitor, folder: str | None) -> None:
        self._trainer, self._monitor = trainer, monitor

    @staticmethod
    def check(trainer: Any) -> None:
        """Refuse a trainer that the action cannot serve."""

    def start(self, state: dict[str, Any], step: int) -> None:
        """Before the first batch. ``state`` is from a checkpoint, or empty."""

    def lr_factor(self, step: int) -> float:
        """Before each batch: what the scheduled rate is multiplied by."""
        return 1.0

    def react(self, step: int, events: Sequence[Event]) -> None:
        """After each sampled step. All ranks have the same events, and so act alike."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def close(self, *, failed: bool) -> None:
        """When training ends. After a failure no other rank can be waited for."""


class Stop(Warn):
    """Keeps two Lightning checkpoints from safe steps; an alarm ends the run and leaves the older."""

    name = "stop"

    def __init__(self, trainer: Any, monitor: AttentionMonitor, folder: str | None) -> None:
        super().__init__(trainer, monitor, folder)
        self._prefix = f"{folder or trainer.log_dir}/{trainer.strategy.broadcast(_unique_name())}"
        self._kept: dict[int, str] = {}
        self._own: set[str] = set()  # a resumed run never removes what an earlier one left

    @staticmethod
    def check(trainer: Any) -> None:
        if trainer.min_steps or trainer.min_epochs:
            warnings.warn(
                'Lightning ignores on_collapse="stop" until min_steps and min_epochs are reached. '
                "Remove them from the Trainer to stop at the alarm.",
                stacklevel=2,
            )

    def start(self, state: dict[str, Any], step: int) -> None:
        inherited = state.get("checkpoints", {})
        self._kept = self._trainer.strategy.broadcast(
            {s: p for s, p in inherited.items() if Path(p).exists()}
        )
        if not self._kept:
            self._save(step)

    def react(self, step: int, events: Sequence[Event]) -> None:
        if self.checkpoint_path is not None:
            return
        if alarm := next((event for event in events if event.kind in ALARMS), None):
            self._trainer.should_stop = True
            left = "No earlier checkpoint could be written."
            if self._kept:
                saved, self.checkpoint_path = next(iter(self._kept.items()))
                left = f"Go on at a lower rate from the checkpoint of step {saved}, {self.checkpoint_path}"
            self._monitor._announce([Event(step, "warning", alarm.layers, f"Step {step}: stopping. {left}")])
        elif self._monitor._detector.safe and snapshot_due(step + 1, max(self._kept, default=0)):
            self._save(step + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"checkpoints": dict(self._kept)}

    def close(self, *, failed: bool) -> None:
        if not failed:  # else a resumed run may need them
            self._remove(*(path for path in self._own if path != self.checkpoint_path))

    def _save(self, steps_done: int) -> None:
        path = f"{self._prefix}-step={steps_done}.ckpt"
        with self._monitor._guard("save a checkpoint"):
            self._trainer.save_checkpoint(path)
            self._kept[steps_done] = path
            self._own.add(path)
            for old in list(self._kept)[:-2]:
                self._remove(self._kept.pop(old))

    def _remove(self, *paths: str) -> None:
        for path in self._own.intersection(paths):
            self._own.remove(path)
            self._trainer.strategy.remove_checkpoint(path)


class Roll(Warn):
    """Rolls back and goes on."""

    name = "rescue"

    def __init__(self, trainer: Any, monitor: AttentionMonitor, folder: str | None) -> None:
        super().__init__(trainer, monitor, folder)
        if sharded := [o for o in trainer.optimizers if hasattr(o, "consolidate_state_dict")]:
            raise ValueError(
                f'on_collapse="rescue" cannot snapshot the sharded {type(sharded[0]).__name__}. '
                'Use on_collapse="stop".'
            )
        own = None if folder is None else Path(folder, _unique_name())
        snapshots = Snapshots(own, trainer.strategy.reduce_boolean_decision)
        # The precision plugin holds fp16's loss scale, which a diverging run drives to zero.
        others: dict[str, Stateful] = {"detector": monitor._detector, "precision": trainer.precision_plugin}
        self._rescue = Rescue(trainer.lightning_module, trainer.optimizers, others, snapshots)

    @staticmethod
    def check(trainer: Any) -> None:
        kinds = {cls.__name__ for cls in type(trainer.strategy).__mro__}
        if not kinds & {"SingleDeviceStrategy", "DDPStrategy"} or kinds & {
            "DeepSpeedStrategy",
            "XLAStrategy",
        }:
            raise ValueError(
                f'on_collapse="rescue" needs the whole model on each device, which '
                f"{type(trainer.strategy).__name__} does not give. "
                'Use one device or DDP, or on_collapse="stop".'
            )

    def start(self, state: dict[str, Any], step: int) -> None:
        if state:
            self._rescue.load_state_dict(state)
        if not state.get("snapshots"):
            self._rescue.snapshot(step)  # unguarded: an unusable folder should fail now, not at the alarm

    def lr_factor(self, step: int) -> float:
        self._rescue.step = step
        return self._rescue.lr_factor

    def react(self, step: int, events: Sequence[Event]) -> None:
        latest = self._monitor.latest
        self._rescue.note_rate(latest.lr if latest else None, safe=self._monitor._detector.safe)
        if alarm := trigger(events):
            self._monitor._announce([self._rescue.roll_back(alarm)])
            self._trainer.should_stop |= self._rescue.gave_up
        elif self._monitor._detector.safe:
            with self._monitor._guard("take a snapshot"):
                self._rescue.snapshot(step + 1)

    def state_dict(self) -> dict[str, Any]:
        return self._rescue.state_dict(safe=self._monitor._detector.safe)

    def close(self, *, failed: bool) -> None:
        self._rescue.close()


def _unique_name() -> str:
    """So that runs sharing a folder, resumed ones too, never touch each other's files."""
    return f"stabilizer-{uuid.uuid4().hex[:8]}"


ACTIONS: dict[str, type[Warn]] = {action.name: action for action in (Warn, Stop, Roll)}

"""Rescue: roll the run back to before the alarm, and go on at a lower learning rate.

Two snapshots are kept from safe samples. An alarm restores the older, since an onset begins before it shows.
Steps, data and schedulers keep going forward, under a ceiling on the rate that warms up from zero.
"""

import math

from ..ranks import together
from ..records import Event, Sample
from .ceiling import require_rates
from .snapshots import Run, Snapshots, State, is_due

MAX_RESCUES = 3
LR_FACTOR = 0.125  # of the rate that failed
_WARMUP = (30, 1000)  # a third of the steps that were lost, within these


def refuse_sharding(by: str | None) -> None:
    if by is not None:
        raise ValueError(
            f'on_collapse="rescue" needs the whole model and optimizer on each rank, which {by} does not '
            'give. Use one device or DDP, or on_collapse="stop".'
        )


class Rescue:
    def __init__(self, run: Run, folder: str | None) -> None:
        require_rates(run.optimizers, 'on_collapse="rescue"')
        refuse_sharding(run.sharded_by())
        self.should_stop = False
        self._run, self._snapshots = run, Snapshots(folder)
        self._count = self._rescued_at = self._warmup = 0
        self._highest = self._ceiling = 0.0  # rates: since the last safe sample, and since the last rescue

    def max_lr(self, step: int) -> float:
        if not self._ceiling:
            return math.inf
        return self._ceiling * min(1.0, max(step - self._rescued_at, 1) / self._warmup)

    def start(self, step: int) -> None:
        if not self._snapshots.kept:
            self._snapshots.add(step, self._run.state)

    def forget(self) -> None:
        self._snapshots.keep_only(None)

    def after_sample(self, sample: Sample, alarm: Event | None, *, safe: bool) -> Event | None:
        # A cyclic schedule may be in a trough by the time its peak raises the alarm.
        self._highest = max(sample.lr or 0.0, 0.0 if safe else self._highest)
        if alarm is not None:
            kind, what = self._answer(alarm.step)
            self.should_stop = kind != "rescued"
            return Event(alarm.step, kind, alarm.layers, f"Step {alarm.step}: {what}")
        if safe and is_due(sample.step + 1, self._snapshots.kept):
            self._snapshots.add(sample.step + 1, self._run.state)
        return None

    def state_dict(self) -> State:
        return {
            "count": self._count,
            "rescued_at": self._rescued_at,
            "warmup": self._warmup,
            "highest_lr": self._highest,
            "lr_ceiling": self._ceiling,
            "snapshots": {},
        }

    def oldest_snapshot(self) -> dict[int, State]:
        """For the "snapshots" of a checkpoint that is not itself a safe state."""
        return {step: self._snapshots.read(step) for step in list(self._snapshots.kept)[:1]}

    def load_state_dict(self, state: State) -> None:
        self._count, self._rescued_at, self._warmup = state["count"], state["rescued_at"], state["warmup"]
        self._highest, self._ceiling = state["highest_lr"], state["lr_ceiling"]
        self._snapshots.keep_only(None)
        for step, snapshot in state["snapshots"].items():
            self._snapshots.add(step, snapshot.copy)

    def close(self, *, failed: bool) -> None:
        self._snapshots.close()

    def _answer(self, step: int) -> tuple[str, str]:
        """The kind of event, and what it says."""
        try:
            target = self._roll_back()
        except RuntimeError as error:
            return "warning", f"no rescue, as {error}. Nothing was changed, and training stops."
        back = f"The model and optimizer are back at step {target}"
        if self._count == MAX_RESCUES:
            return "warning", (
                f"giving up after {MAX_RESCUES} rescues, at a learning rate of at most {self._ceiling:.3g}. "
                f"{back}, and training stops. Check the data and the precision, or apply "
                "stabilizer.sigma_reparam."
            )
        self._count, self._rescued_at = self._count + 1, step
        self._ceiling, self._highest = LR_FACTOR * self._highest, 0.0
        self._warmup = min(max((step - target) // 3, _WARMUP[0]), _WARMUP[1])
        return "rescued", (
            f"rescue {self._count} of at most {MAX_RESCUES}. {back}. The learning rate warms up over "
            f"{self._warmup} steps to {self._ceiling:.3g}, and stays at or below that."
        )

    def _roll_back(self) -> int:
        """Restore the oldest snapshot that can be restored, and return its step."""
        problem = "there is no snapshot of a healthy state"
        for step in list(self._snapshots.kept):
            try:
                with together():
                    state = self._snapshots.read(step)
                self._run.restore(state)
            except Exception as error:
                reason = " ".join(str(error).split())[:300]  # torch lists every key that does not fit
                problem = f"the snapshot cannot be read or no longer fits ({reason})"
            else:
                self._snapshots.keep_only(step)
                return step
        raise RuntimeError(problem)

"""Rescue: roll the run back to before the alarm, and go on at a lower learning rate.

Two snapshots are kept from safe samples. An alarm restores the older, since an onset begins before it shows.
Steps, data and schedulers keep going forward, under a ceiling on the rate that warms up from zero. A new
model that had learned little goes on under σReparam, which makes a higher rate safe.
"""

from contextlib import suppress

from ..ranks import together
from ..records import Event, Sample
from .comeback import MAX_TRIES, WARMUP, Comeback
from .runs import Run, State
from .snapshots import Snapshots, brief, is_due

_LOWER = 8  # times, than the rate that failed
_WARMUP = (30, 1000)  # a third of the steps that were lost, within these


class Rescue:
    def __init__(self, run: Run, folder: str | None) -> None:
        self.should_stop = False
        self.comeback = Comeback(run, "rescue")
        self._run, self._snapshots = run, Snapshots(folder)

    def start(self, step: int) -> None:
        if not self._snapshots.kept:
            self._snapshots.add(step, self._run.state)

    def forget(self) -> None:
        self._snapshots.keep_only(None)

    def after_sample(self, sample: Sample, alarm: Event | None, *, safe: bool) -> Event | None:
        self.comeback.note(sample, safe=safe)
        if alarm is not None:
            kind, what = self._answer(alarm.step)
            self.should_stop = kind != "rescued"
            return Event(alarm.step, kind, alarm.layers, f"Step {alarm.step}: {what}")
        if safe and is_due(sample.step + 1, self._snapshots.kept):
            self._snapshots.add(sample.step + 1, self._run.state)
        return None

    def state_dict(self) -> State:
        return self.comeback.state_dict() | {"snapshots": {}}

    def oldest_snapshot(self) -> dict[int, State]:
        """For the "snapshots" of a checkpoint that is no safe state itself. One rank's shards are no use."""
        if self._run.is_sharded or self._run.is_split:
            return {}
        return {step: self._snapshots.read(step) for step in list(self._snapshots.kept)[:1]}

    def load_state_dict(self, state: State) -> None:
        self.comeback.load_state_dict(state)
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
        comeback = self.comeback
        if comeback.count == MAX_TRIES:
            return "warning", (
                f"giving up after {MAX_TRIES} rescues, at a learning rate of at most {comeback.ceiling:.3g}. "
                f"{back}, and training stops. Check the data and the precision."
            )
        try:
            changes = self._under_reparam(step, target) or self._as_before(step, target)
        except Exception as error:
            return "warning", f"{back}, but σReparam could not start ({brief(error)}). Training stops."
        return "rescued", " ".join([f"rescue {comeback.count} of at most {MAX_TRIES}. {back}.", *changes])

    def _as_before(self, step: int, target: int) -> list[str]:
        failed, steady = self.comeback.highest, self.comeback.steady
        warmup = min(max((step - target) // 3, _WARMUP[0]), _WARMUP[1])
        ceiling = steady if 0 < steady < failed / 2 else failed / _LOWER
        return [self.comeback.begin(step, ceiling=ceiling, warmup=warmup)]

    def _under_reparam(self, step: int, target: int) -> list[str]:
        comeback = self.comeback
        suits = comeback.has_little_to_lose(target) and not comeback.has_muon
        if not suits or (choice := comeback.reparam_choice()) is None:
            return []
        with together():
            changes = [*comeback.restart_optimizers(), comeback.switch_on(choice, 1.0)]
        comeback.restart_detector()
        with suppress(Exception):  # on every rank; the snapshot that was just restored then stays
            self._snapshots.add(step + 1, self._run.state)
            self._snapshots.keep_only(step + 1)
        ceiling = min(comeback.highest / 4, comeback.usual_rate())
        return [*changes, comeback.begin(step, ceiling=ceiling, warmup=WARMUP)]

    def _roll_back(self) -> int:
        """Restore the oldest snapshot that can be restored, and return its step."""
        problem = "there is no snapshot of a healthy state"
        for step in list(self._snapshots.kept):
            try:
                with together():
                    state = self._snapshots.read(step)
                self._run.restore(state)
            except Exception as error:
                problem = f"the snapshot cannot be read or no longer fits ({brief(error)})"
            else:
                self._snapshots.keep_only(step)
                return step
        raise RuntimeError(problem)

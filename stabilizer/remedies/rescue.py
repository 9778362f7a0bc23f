"""Rescue: roll the run back to before the alarm, and go on at a lower learning rate.

Two snapshots are kept from safe samples. An alarm restores the older, since an onset begins before it shows.
Steps, data and schedulers keep going forward, under a ceiling on the rate that warms up from zero. A new
model that had learned little goes on under σReparam, which makes a higher rate safe.
"""

from contextlib import suppress

from ..distributed import raise_on_all_ranks
from ..records import Event, Sample
from .comeback import MAX_TRIES, WARMUP, Comeback
from .remedy import Remedy
from .runs import Run, State
from .snapshots import Snapshots, brief, is_due

_LOWER = 8  # times, than the rate that failed
_WARMUP = (30, 1000)  # a third of the steps that were lost, within these


class Rescue(Remedy):
    name, lowers_lr = "rescue", True

    def __init__(self, run: Run, comeback: Comeback, folder: str | None) -> None:
        comeback.require_reach(self.name)
        self.comeback, self._run, self._snapshots = comeback, run, Snapshots(folder)
        self.has_snapshot = not (run.is_split or run.is_sharded)  # one rank's shards are no use to a resume

    def start(self, step: int, *, is_good: bool) -> None:
        self.comeback.inspect_first_weights()
        if is_good and not self._snapshots.kept:
            self._snapshots.add(step, self._run.state)

    def forget(self) -> None:
        self._snapshots.keep_only(None)

    def after_sample(self, sample: Sample, alarm: Event | None, *, safe: bool) -> Event | None:
        self.comeback.note(sample, safe=safe)
        if alarm is not None:
            return self._rescue(alarm, has_ended=False)
        if safe and is_due(sample.step + 1, self._snapshots.kept):
            self._snapshots.add(sample.step + 1, self._run.state)
        return None

    def after_last_step(self, check: Sample, alarm: Event) -> Event | None:
        return self._rescue(alarm, has_ended=True)

    def state_dict(self) -> State:
        return {"snapshots": {}}

    def snapshot_state(self) -> State:
        """The snapshot to go back to."""
        return {"snapshots": {step: self._snapshots.read(step) for step in list(self._snapshots.kept)[:1]}}

    def load_state_dict(self, state: State) -> None:
        self._snapshots.keep_only(None)
        for step, snapshot in state["snapshots"].items():
            self._snapshots.add(step, snapshot.copy)

    def close(self, *, ends_well: bool) -> None:
        self._snapshots.close()

    def _rescue(self, alarm: Event, *, has_ended: bool) -> Event:
        kind, what = self._answer(alarm.step, has_ended=has_ended)
        self.should_stop = kind != "rescued"
        return Event(alarm.step, kind, alarm.layers, f"Step {alarm.step}: {what}")

    def _answer(self, step: int, *, has_ended: bool) -> tuple[str, str]:
        """The kind of event, and what it says."""
        try:
            target = self._roll_back()
        except RuntimeError as error:
            return "warning", f"no rescue, as {error}. Nothing was changed, and training stops."
        back = f"The model and optimizer are back at step {target}"
        comeback, changes = self.comeback, []
        goes_on = comeback.count < MAX_TRIES and not has_ended
        try:
            if goes_on:
                changes = self._under_reparam(step, target) or self._as_before(step, target)
            with raise_on_all_ranks():
                changes += comeback.averages.restart(model_was_restored=True)
        except Exception as error:
            return "warning", f"{back}, but the rescue then failed ({brief(error)}). Training stops."
        if has_ended:
            return "rescued", " ".join([f"{back}, and the run ends with that state.", *changes])
        if not goes_on:
            return "warning", (
                f"giving up after {MAX_TRIES} rescues, at a learning rate of at most {comeback.ceiling:.3g}. "
                f"{back}, and training stops. Check the data and the precision."
            )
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
        with raise_on_all_ranks():
            changes = [*comeback.restart_optimizers(), comeback.switch_on(choice, 1.0)]
        comeback.restart_detector(step)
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
                with raise_on_all_ranks():
                    state = self._snapshots.read(step)
                self._run.restore(state)
            except Exception as error:
                problem = f"the snapshot cannot be read or no longer fits ({brief(error)})"
            else:
                self._snapshots.keep_only(step)
                return step
        raise RuntimeError(problem)

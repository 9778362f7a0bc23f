"""Rescue: roll the run back to before the alarm, and go on with smaller steps.

Two snapshots are kept from safe samples. Steps, data and schedulers keep going forward. treatment.py says
when a rescue acts, and recovery.py how the steps become smaller.
"""

from ..distributed import raise_on_all_ranks
from ..records import DATA_CAUSES, Event, Health, Sample
from .host_memory import host_copy
from .recovery import MAX_ATTEMPTS
from .remedy import RemedyContext, answer_to, one_line
from .snapshots import Snapshots, is_snapshot_due
from .training_state import State
from .treatment import Treatment

_MIN_WARMUP = 30  # steps, after a cut of the learning rate. It takes a third of those that were lost.
_MAX_WARMUP = 1000  # steps
_CONFIRMING_SAMPLES = 2  # safe ones after a snapshot, which show that no sudden trouble had begun by then


class Rescue(Treatment):
    """Keeps snapshots while the run is healthy, and restores one at an alarm."""

    name = "rescue"

    def __init__(self, context: RemedyContext) -> None:
        super().__init__(context)
        self._snapshots = Snapshots(context.folder)
        self._rollbacks_without_cut = self._safe_samples = 0  # since the last new snapshot
        self._restored: int | None = None  # the step of the snapshot that the latest rescue went back to
        # One rank's shards are no use to a resume.
        self.has_snapshot = not (self._training.is_split or self._training.is_sharded)

    def start(self, step: int, *, is_good: bool) -> None:
        self._recovery.inspect_first_weights(step)
        if is_good and not self._snapshots.kept:
            self._snapshots.add(step, self._training.state)

    def discard_start(self) -> None:
        self._snapshots.keep_only(None)

    def keep_state(self, sample: Sample) -> None:
        snapshots = self._snapshots
        self._safe_samples += 1
        if is_snapshot_due(sample.step + 1, snapshots.kept):
            snapshots.keep_only(self._recovery.step_to_keep(snapshots.kept, sample.step))
            snapshots.add(sample.step + 1, self._training.state)
            self._rollbacks_without_cut = self._safe_samples = 0

    def lost_steps(self, step: int) -> int | None:
        return step + 1 - min(self._snapshots.kept) if self._snapshots.kept else None

    def make_room(self) -> None:
        self._snapshots.keep_only(min(self._snapshots.kept))

    def treat(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event:
        # NaN that nothing explains is put down to the data, unless it comes back after a rollback.
        allowed = MAX_ATTEMPTS if alarm.cause in DATA_CAUSES else int(sample.may_be_data)
        blames_data = self._rollbacks_without_cut < allowed and not health.has_lr_jumped
        self._rollbacks_without_cut += blames_data
        kept, is_confirmed = self._snapshots.kept, self._safe_samples >= _CONFIRMING_SAMPLES
        if kept and self._restored == max(kept) and not blames_data:  # It has failed once.
            self._snapshots.keep_only(min(kept))
        newer_first = self.skips_start(kept, alarm, health, is_last_step=is_last_step) or (
            is_confirmed and health.shows_harm and self._recovery.progress.first_step not in kept
        )
        try:
            restored_step = self._roll_back(newer_first=newer_first)
        except RuntimeError as error:
            if self._trial is not None:
                return self.decline(alarm, str(error), is_last_step=False)
            self.should_stop = True
            return answer_to(
                alarm, "warning", f"no rescue, as {error}. Nothing was changed, and training stops."
            )
        kind, text = self._go_on(sample, restored_step, is_last_step=is_last_step, blames_data=blames_data)
        self.should_stop = kind != "rescued"
        return answer_to(alarm, kind, text)

    def state_dict(self) -> State:
        return {"snapshots": {}, "rollbacks_without_cut": self._rollbacks_without_cut}

    def snapshot_state(self) -> State:
        oldest = list(self._snapshots.kept)[:1]
        return {"snapshots": {step: host_copy(self._snapshots.read(step)) for step in oldest}}

    def load_state_dict(self, state: State) -> None:
        self._rollbacks_without_cut = state.get("rollbacks_without_cut", 0)
        self._snapshots.keep_only(None)
        for step, snapshot in state["snapshots"].items():
            self._snapshots.add(step, snapshot.copy)

    def close(self, *, ends_well: bool) -> None:
        super().close(ends_well=ends_well)
        self._snapshots.close()

    def _go_on(
        self, sample: Sample, restored_step: int, *, is_last_step: bool, blames_data: bool
    ) -> tuple[str, str]:
        """Prepare to train on from a restored state. Returns the kind of event, and its text."""
        back = f"The model and optimizer are back at step {restored_step}"
        recovery, changes = self._recovery, []
        goes_on = recovery.progress.count < MAX_ATTEMPTS and not is_last_step
        try:
            if goes_on and not blames_data:
                warmup = min(max((sample.step - restored_step) // 3, _MIN_WARMUP), _MAX_WARMUP)
                changes = recovery.take_smaller_steps(sample, restored_step, warmup=warmup)
            with raise_on_all_ranks():
                changes += recovery.averages.restart(model_was_restored=True)
        except Exception as error:
            return "warning", f"{back}, but the rescue then failed ({one_line(error)}). Training stops."
        if is_last_step:
            return "rescued", " ".join([f"{back}, and the run ends with that state.", *changes])
        if blames_data:
            kept = "The learning rate stays as it is, since nothing shows that it was at fault."
            return "rescued", " ".join([f"{back[0].lower()}{back[1:]}.", kept, *changes])
        if not goes_on:
            return "warning", (
                f"giving up after {MAX_ATTEMPTS} rescues, at a learning rate of at most "
                f"{recovery.limit.remedy_lr:.3g}. {back}, and training stops. Check the data and the "
                "precision."
            )
        count = f"rescue {recovery.progress.count} of at most {MAX_ATTEMPTS}."
        return "rescued", " ".join([f"{count} {back}.", *changes])

    def _roll_back(self, *, newer_first: bool) -> int:
        """Restore a snapshot, and return its step."""
        problem = "there is no snapshot of a healthy state"
        for step in sorted(self._snapshots.kept, reverse=newer_first):
            try:
                with raise_on_all_ranks():
                    state = self._snapshots.read(step)
                self._training.restore(state)
            except Exception as error:
                problem = f"the snapshot cannot be read or no longer fits ({one_line(error)})"
            else:
                if step != max(self._snapshots.kept):
                    self._snapshots.keep_only(step)
                self._restored = step
                return step
        raise RuntimeError(problem)

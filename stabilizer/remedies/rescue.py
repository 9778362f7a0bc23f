"""Rescue: roll the run back to before the alarm, and go on at a lower learning rate.

Two snapshots are kept from safe samples. An alarm restores the older, since an onset begins before it shows.
Steps, data and schedulers keep going forward, under a limit on the learning rate that warms up from zero. A
new model that had learned little goes on under σReparam, which makes a higher learning rate safe.
"""

from contextlib import suppress

from ..distributed import raise_on_all_ranks
from ..records import DATA_CAUSES, Event, Health, Sample
from .host_memory import host_copy
from .recovery import FRESH_OPTIMIZER_WARMUP, MAX_ATTEMPTS, REPARAM_LR_CUT
from .remedy import Remedy, RemedyContext, answer_to, one_line
from .snapshots import Snapshots, is_snapshot_due
from .training_state import State

_LR_CUT = 8  # times lower than the learning rate that failed, where none is known to be safe
_MIN_WARMUP = 30  # steps. The warm-up takes a third of those that were lost.
_MAX_WARMUP = 1000  # steps


class Rescue(Remedy):
    """Keeps snapshots while the run is healthy, and restores one at an alarm."""

    name = "rescue"
    lowers_lr = edits_weights = skips_non_finite = True

    def __init__(self, context: RemedyContext) -> None:
        super().__init__(context)
        self._training, self._recovery = context.training, context.recovery
        self._snapshots = Snapshots(context.folder)
        self._rollbacks_without_cut = 0  # since the last new snapshot
        # One rank's shards are no use to a resume.
        self.has_snapshot = not (self._training.is_split or self._training.is_sharded)

    def start(self, step: int, *, is_good: bool) -> None:
        self._recovery.inspect_first_weights()
        if is_good and not self._snapshots.kept:
            self._snapshots.add(step, self._training.state)

    def discard_start(self) -> None:
        self._snapshots.keep_only(None)

    def on_sample(self, sample: Sample, health: Health) -> None:
        self._recovery.learn_from(sample, health)
        if health.is_safe and is_snapshot_due(sample.step + 1, self._snapshots.kept):
            self._snapshots.add(sample.step + 1, self._training.state)
            self._rollbacks_without_cut = 0

    def on_alarm(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event | None:
        self._recovery.learn_from(sample, health)
        # NaN that nothing explains is put down to the data, unless it comes back after a rollback.
        allowed = MAX_ATTEMPTS if alarm.cause in DATA_CAUSES else int(sample.may_be_data)
        keeps_lr = self._rollbacks_without_cut < allowed and not health.has_lr_jumped
        self._rollbacks_without_cut += keeps_lr
        kind, text = self._rescue(alarm.step, is_last_step=is_last_step, keeps_lr=keeps_lr)
        self.should_stop = kind != "rescued"
        return answer_to(alarm, kind, text)

    def state_dict(self) -> State:
        return {"snapshots": {}}

    def snapshot_state(self) -> State:
        oldest = list(self._snapshots.kept)[:1]
        return {"snapshots": {step: host_copy(self._snapshots.read(step)) for step in oldest}}

    def load_state_dict(self, state: State) -> None:
        self._snapshots.keep_only(None)
        for step, snapshot in state["snapshots"].items():
            self._snapshots.add(step, snapshot.copy)

    def close(self, *, ends_well: bool) -> None:
        self._snapshots.close()

    def _rescue(self, step: int, *, is_last_step: bool, keeps_lr: bool) -> tuple[str, str]:
        """Roll back and prepare to go on. Returns the kind of event, and its text."""
        try:
            restored_step = self._roll_back()
        except RuntimeError as error:
            return "warning", f"no rescue, as {error}. Nothing was changed, and training stops."
        back = f"The model and optimizer are back at step {restored_step}"
        recovery, changes = self._recovery, []
        goes_on = recovery.progress.count < MAX_ATTEMPTS and not is_last_step
        try:
            if goes_on and not keeps_lr:
                changes = self._start_afresh(step, restored_step) or self._lower_lr(step, restored_step)
            with raise_on_all_ranks():
                changes += recovery.averages.restart(model_was_restored=True)
        except Exception as error:
            return "warning", f"{back}, but the rescue then failed ({one_line(error)}). Training stops."
        if is_last_step:
            return "rescued", " ".join([f"{back}, and the run ends with that state.", *changes])
        if keeps_lr:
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

    def _lower_lr(self, step: int, restored_step: int) -> list[str]:
        """Go on exactly from the snapshot, at a learning rate that held steady or else at a far lower one."""
        failed, steady = self._recovery.progress.highest_lr, self._recovery.progress.steady_lr
        warmup = min(max((step - restored_step) // 3, _MIN_WARMUP), _MAX_WARMUP)
        lr = steady if 0 < steady < failed / 2 else failed / _LR_CUT
        return [self._recovery.limit_lr(step, lr=lr, warmup=warmup)]

    def _start_afresh(self, step: int, restored_step: int) -> list[str]:
        """Put a model that has learned little under σReparam with γ = 1. Returns no changes for any other."""
        recovery = self._recovery
        suits = recovery.has_little_to_lose(restored_step) and not recovery.has_muon
        if not suits or (selection := recovery.select_for_reparam()) is None:
            return []
        with raise_on_all_ranks():
            changes = [*recovery.restart_optimizers(), recovery.enable_reparam(selection, 1.0)]
        self.context.restart_detector()
        with suppress(Exception):  # on every rank; the snapshot that was just restored then stays
            self._snapshots.add(step + 1, self._training.state)
            self._snapshots.keep_only(step + 1)
        lr = min(recovery.progress.highest_lr / REPARAM_LR_CUT, recovery.highest_usual_lr())
        return [*changes, recovery.limit_lr(step, lr=lr, warmup=FRESH_OPTIMIZER_WARMUP)]

    def _roll_back(self) -> int:
        """Restore the oldest snapshot that can be restored, and return its step."""
        problem = "there is no snapshot of a healthy state"
        for step in list(self._snapshots.kept):
            try:
                with raise_on_all_ranks():
                    state = self._snapshots.read(step)
                self._training.restore(state)
            except Exception as error:
                problem = f"the snapshot cannot be read or no longer fits ({one_line(error)})"
            else:
                self._snapshots.keep_only(step)
                return step
        raise RuntimeError(problem)

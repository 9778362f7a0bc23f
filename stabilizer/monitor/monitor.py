"""The one core under every training loop.

Each sample goes one way: it is judged, it is reported, and then the remedy acts on it. All ranks have the
same sample, and so act alike. Bad arguments raise at set-up. From then on every stage runs under a guard,
and the only thing that ends a run is the remedy that the user asked for.
"""

import logging
import math
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..bad_steps import LossFn
from ..detect import Detector, RouterWatch
from ..distributed import Placement, is_distributed, is_first_rank, raise_on_all_ranks
from ..gradients import LossScale
from ..loggers.console import Warnings, log_message
from ..optimizers import innermost, listed
from ..patterns import Patterns
from ..qk_clip import QKClip
from ..records import ALARMS, ENDINGS, Condition, Event, Sample
from ..remedies import RemedyContext, plain_checkpoint
from ..remedies.averages import WeightAverages
from ..remedies.flat_state import training_state_of
from ..remedies.lr_limit import LrLimit, LrLimiter, require_absolute_lr, scheduled_lr
from ..remedies.recovery import REPARAM_STATE_KEY, RecoveryPolicy
from ..remedies.remedy import SaveCheckpoint, refuse_unreachable_weights
from ..remedies.training_state import State, Stateful
from ..reparam import is_reparametrized
from .bad_steps import BadSteps
from .health import HealthCheck
from .options import Folder, OnEvent, Options
from .reporting import Reporter
from .resuming import FORMAT, ResumeWarnings, check_format, events_from, recovery_from
from .sampler import Sampler
from .update_limit import UpdateLimitOption

_LOG_IDS = 2**24  # Loggers store float32, which holds every whole number up to this.


class AttentionMonitor:
    """Watches attention in any training loop, and acts on an alarm.

    ::

        monitor = AttentionMonitor(model, optimizer=optimizer, writer=wandb.log, on_collapse="rescue")
        for step, batch in enumerate(loader):
            with monitor.watch(step):
                loss = model(batch)
                loss.backward()
            optimizer.step()
            monitor.update(step, loss=loss)
            if monitor.should_stop:
                break
        monitor.close()

    Under ``torch.distributed`` every rank makes the same calls and gets the same events.

    Args:
        model: In a pipeline, this rank's ``PipelineStage`` or a list of them.
        tensor_parallel: The process group over which heads are split, if the weights are not DTensors.
        optimizer: One or several. The first one's highest rate is the one that is logged and limited.
        scaler: fp16's ``GradScaler``. A diverging run drives its scale to zero, so it is restored too.
        weight_average: An EMA or another average of the weights, or a list, for a remedy to start again.
        writer: A ``SummaryWriter``, a Lightning logger, a function ``writer(values, step=step)``, or a list.
        save_checkpoint: Called with a path on every rank, to write "stop"'s checkpoints in your own format.
        loss_fn: From a batch to its loss, without a backward pass. With ``batch`` in ``watch``, it lets the
            monitor run a spike's batch again, to tell bad data from damaged weights.
        total_steps: The step at which the run ends. A remedy that has no time to pay off is then not applied.
        every_n_steps: Steps between samples. A run's first step is sampled too.
        on_collapse: What an alarm does. "warn" only reports it. "stop" sets ``should_stop``, and leaves a
            checkpoint from before the onset. "raise" then raises ``CollapseError``. "rescue" rolls back,
            and "repair" mends the weights in place. Both go on with smaller steps, and switch
            ``limit_updates`` on at the first sign of trouble.
        on_event: Called with each ``Event``, on the first rank.
        snapshot_dir: Where "stop" keeps its checkpoints (default: it keeps none), and "rescue" its snapshots
            (default: host memory). The first five bad batches are saved there too.
        max_lr: A limit on the learning rate, whatever a scheduler or a resumed checkpoint sets. A resumed
            run keeps the one that it had, unless another is given. ``math.inf`` lifts it.
        include, exclude: Globs on module names.
        log_heads: Also log each head's entropy.
        log_spectral_norms: Also log each linear layer's spectral norm.
        qk_clip: A limit on the attention logits. After a sampled step, each head that passed it has its query
            and key weights scaled down to it. The first ``update`` raises if no layer can be clipped.
        limit_updates: Bound the spectral norm of each weight matrix's step, so that too high a learning rate
            does no harm. True takes the tuned bound. A number sets it, for a square matrix at the schedule's
            peak. A resumed run keeps the one that it had, unless another is given. ``math.inf`` lifts it.
        skip_bad_steps: Leave out a step whose gradient is not finite, or whose loss or gradient norm is far
            out of line. "rescue" and "repair" always leave out one that is not finite.
    """

    def __init__(
        self,
        model: nn.Module | Any,
        *,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scaler: Stateful | None = None,
        weight_average: Any = None,
        writer: Any = None,
        save_checkpoint: SaveCheckpoint | None = None,
        tensor_parallel: Any = None,
        loss_fn: LossFn | None = None,
        total_steps: int | None = None,
        every_n_steps: int = 10,
        on_collapse: str = "warn",
        on_event: OnEvent = None,
        snapshot_dir: Folder = None,
        max_lr: float | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        log_heads: bool = False,
        log_spectral_norms: bool = False,
        qk_clip: float | None = None,
        limit_updates: bool | float = False,
        skip_bad_steps: bool = False,
    ) -> None:
        self.latest: Sample | None = None
        self._options = Options(
            every_n_steps, on_collapse, on_event, snapshot_dir, max_lr, include, exclude, log_heads,
            log_spectral_norms, qk_clip, limit_updates, skip_bad_steps,
        )  # fmt: skip
        if total_steps is not None and not (isinstance(total_steps, Integral) and total_steps > 0):
            raise ValueError(
                f"total_steps must be a whole number of at least 1, or None, got {total_steps!r}."
            )
        self._warnings, self._detector = Warnings(), Detector()
        placement = Placement(model, tensor_parallel)
        self._reporter, self._routers = Reporter(writer, self._options, self._warnings), RouterWatch()
        self.events: list[Event] = self._reporter.events
        if scaler is not None and not hasattr(scaler, "load_state_dict"):
            raise TypeError(f"scaler must be the loop's GradScaler, got {type(scaler).__name__}.")
        others: dict[str, Stateful] = {"detector": self._detector}
        others |= {} if scaler is None else {"precision": scaler}
        training = training_state_of(placement.model, listed(optimizer), others, split=placement.is_split)
        self._training, self._clipping = training, None
        if qk_clip is not None:
            self._clipping = QKClip(qk_clip, placement, training.optimizers, self._warnings)
        loss_scale = LossScale(scaler)
        self._sampler = Sampler(placement, self._options, self._warnings, self._clipping, loss_scale)
        self._limiter, self._max_lr = LrLimiter(training.optimizers), max_lr
        self._update_limit = UpdateLimitOption(limit_updates, training, placement, self._warnings)
        self._health = HealthCheck(self._sampler, self._detector, self._limiter)
        averages = WeightAverages(placement.model, training.optimizers, weight_average)
        self._recovery = RecoveryPolicy(training, self._limiter.limit, self._update_limit, averages)
        self._require_lr_control()
        if self._options.remedy.edits_weights:
            refuse_unreachable_weights(on_collapse, training.unsupported_reason())
        self._bad_steps = BadSteps(
            self._options, training, placement, loss_scale, loss_fn, self._sampler.autocast, self._warnings
        )
        self._remedy = self._options.remedy(
            RemedyContext(
                training=training,
                recovery=self._recovery,
                total_steps=None if total_steps is None else int(total_steps),
                folder=os.path.expanduser(snapshot_dir) if snapshot_dir else None,
                save_checkpoint=save_checkpoint,
                monitor_state=self.state_dict,
                restart_detector=self._health.restart_detector,
                log=log_message,
            )
        )
        self._resuming = ResumeWarnings(self._options, training.optimizers, self._warnings)
        self._is_started = self._is_closed = False
        self._earlier_error: BaseException | None = None  # in whose handler the whole run may lie
        self._log_id: int | None = None  # of the log that has the latest sample
        self._scheduled_lr: Tensor | float | None = None  # of the step that is being watched
        self._step_limit: LrLimit | None = None  # on that, as it was before any remedy has answered
        self._early_events: list[Event] = []  # from before the step, which `update` reports
        self._watched_step: int | None = None
        self._finished_at: int | None = None  # the step that was checked as the run's last
        self._update_limit.attach()  # now, since the first `watch` may lie inside the first step's closure
        self._bad_steps.attach()

    @property
    def should_stop(self) -> bool:
        """Whether to leave the loop: "stop" met an alarm, or "rescue" or "repair" gave up."""
        return self._remedy.should_stop

    @property
    def healthy(self) -> bool:
        """Whether the weights, as they are now, are worth saving in place of a good checkpoint.

        It reads the weights, and so waits for the device. If they are sharded, and this step was not sampled,
        every rank must ask.
        """
        return self.condition() is Condition.HEALTHY

    @property
    def checkpoint_path(self) -> str | None:
        """The checkpoint from before the onset, after "stop" or "raise" has stopped the run."""
        return self._remedy.checkpoint_path

    def condition(self) -> Condition:
        """Judge the weights as ``healthy`` does, but tell those with no known fault from unhealthy ones."""
        with self._warnings.guard("check the weights"):
            condition = self._health.condition()
            is_in_doubt = condition is Condition.HEALTHY and self._bad_steps.doubts_weights(self._health.step)
            return Condition.UNCERTAIN if is_in_doubt else condition
        return Condition.UNHEALTHY

    def applied_lr(self, scheduled: float) -> float:
        """Return what a group's scheduled learning rate came to in the latest step, under any limit."""
        if self._step_limit is None or not (highest := float(self._scheduled_lr or 0)):
            return scheduled
        return scheduled * self._step_limit.applied(highest) / highest

    def start(self, step: int) -> None:
        """Keep the state before the first step, for the remedy to go back to. The first ``watch`` does it."""
        if self._is_started:
            return
        self._require_lr_control()  # again, since a state that was loaded may have brought a limit
        if self._remedy.edits_weights:
            with raise_on_all_ranks():
                self._recovery.averages.refuse_others()
        self._is_started, self._health.step = True, int(step) - 1
        self._earlier_error = sys.exception()
        self._limiter.start()
        self._update_limit.start()
        with self._warnings.guard("find out how the model is sharded"):
            training = self._training
            self._health.is_sharded = is_distributed() and (training.is_split or training.is_sharded)
        with self._warnings.guard("switch σReparam on again"):
            self._recovery.keep_reparam_on()
        with self._warnings.guard("keep a snapshot or checkpoint"):
            self._remedy.start(int(step), is_good=self._health.is_good_start())
        self._resuming.at_start()

    @contextmanager
    def watch(self, step: int, *, batch: Any = None) -> Iterator[None]:
        """Put the forward and backward pass inside. With gradient accumulation, use it for each batch.

        ``batch`` is what ``loss_fn`` takes. Only if it turns out bad is it run again, or saved.
        """
        self.start(step := int(step))  # a NumPy integer would end up in checkpoints
        self._health.shared_check, self._finished_at, self._is_closed = None, None, False
        with self._warnings.guard("lower the learning rate"):
            if self._max_lr is not None:
                self._limiter.limit.max_lr = self._max_lr
            self._limiter.before_step(step)
            self._step_limit = replace(self._limiter.limit) if self._limiter.limit.is_set else None
        self._update_limit.attach()
        self._resuming.before_step()
        with self._warnings.guard("read the learning rate"):
            # Now, since a scheduler may move on before `update`.
            self._scheduled_lr = scheduled_lr(self._training.optimizers)
        if step != self._watched_step and isinstance(self._scheduled_lr, int | float):
            with self._warnings.guard("limit the updates"):
                self._early_events += filter(
                    None, [self._remedy.before_step(step, float(self._scheduled_lr))]
                )
        self._watched_step = step
        with (
            self._bad_steps.watch(step, batch),
            self._sampler.watch(step) if self._sampler.is_due(step) else nullcontext(),
        ):
            yield

    def update(
        self,
        step: int,
        *,
        loss: Tensor | float | None = None,
        lr: Tensor | float | None = None,
        is_last: bool = False,
    ) -> list[Event]:
        """End a step, after the optimizer's, and return its events. Only sampled steps wait for the device.

        ``lr`` is for a monitor without an optimizer, or a loop that sets the rate only after ``watch``.
        ``is_last`` has the run's end checked now, for a loop that saves its final weights before ``close``.
        """
        step, lr = int(step), self._scheduled_lr if lr is None else lr
        with self._warnings.guard("read the learning rate"):
            self._health.after_step(step, lr)
        self._limiter.after_step(step)
        if (loss := self._bad_steps.end_step(step, self._sampler.own_loss(loss))) is not None:
            self._sampler.losses.add(loss)
        events, self._early_events = self._early_events, []
        if events:
            self._report(events)
        events += self._sample(step, lr, is_last=is_last) if self._sampler.is_due(step) else []
        return events + (self.check_last_step() if is_last else [])

    def check_last_step(self) -> list[Event]:
        """Judge the steps after the last sample, act on an alarm, and return the events."""
        if not self._is_started or self._finished_at == self._health.step or self.should_stop:
            return []
        self._finished_at, check = self._health.step, None
        events: list[Event] = []
        with self._warnings.guard("check the run's last steps"):
            events += self._bad_steps.judge(*self._sampler.pool_steps(self._bad_steps.readings()))
            events += self._bad_steps.finish()
            check, found = self._health.judge_end(
                lambda check: self._with_remedy(self._bad_steps.with_cause(check))
            )
            events += found
        if events:
            self._report(events)
        if check is None:
            return events
        return events + self._act(check, events, is_last=True)

    def close(self, *, failed: bool = False) -> None:
        """End the run: check its last steps, lift ``max_lr``, and remove the files that are no longer needed.

        An alarm here is acted on as any other. Unless the run ends ``healthy``, "stop" leaves a checkpoint.
        A run has ``failed`` if you say so, or while an exception is being handled. Nothing is checked then.
        """
        if self._is_closed:
            return
        failed = failed or sys.exception() not in (None, self._earlier_error)
        if not failed:
            self.check_last_step()
        ends_well = not failed and not self.should_stop and (not self._is_started or self.healthy)
        self._is_closed = True
        self._limiter.close()
        self._update_limit.close()
        self._bad_steps.close()
        self._reporter.flush()
        with self._warnings.guard("remove its files"):
            self._remedy.close(ends_well=ends_well)

    def resume(self, path: str | os.PathLike[str]) -> int:
        """Load the checkpoint that "stop" left in a plain loop, and return the step to go on with.

        The optimizers keep the learning rate that they have now.
        """
        saved = plain_checkpoint.read(path)
        check_format(saved["monitor"])
        plain_checkpoint.load(saved, self._training, path)
        self.load_state_dict(saved["monitor"])
        return int(saved["step"])

    def state_dict(self, *, snapshot: bool = True) -> State:
        """Return the detector's history, the events and the remedy's progress, for ``weights_only`` to load.

        While the run is not ``healthy``, "rescue" adds the snapshot to go back to. Without that
        ``snapshot``, the state is small and fits in JSON.
        """
        state: State = {
            "format": FORMAT,
            "detector": self._detector.state_dict(),
            "events": [asdict(event) for event in self.events],
            "log_id": self._log_id,
            "health": self._health.state_dict(),
            "bad_steps": self._bad_steps.state_dict(),
            "routers": self._routers.state_dict(),
            **self._sampler.losses.state_dict(),
            **self._update_limit.state_dict(tensors=snapshot),
        }
        if self._max_lr is not None and self._max_lr < math.inf:
            state["max_lr"] = float(self._max_lr)
        if self._remedy.lowers_lr or self._limiter.limit.remedy_lr:
            state["recovery"] = self._recovery.state_dict()
            if not snapshot:
                state["recovery"].pop(REPARAM_STATE_KEY, None)
        if own := self._remedy.state_dict():
            state[self._remedy.state_key] = own
        if snapshot and self._remedy.has_snapshot and not self.healthy:
            with self._warnings.guard("put its snapshot into the checkpoint"):
                own |= self._remedy.snapshot_state()
        return state

    def load_state_dict(self, state: State) -> None:
        """Go on from a `state_dict`. A lowered learning rate and σReparam go on too, under any options."""
        check_format(state)
        events = events_from(state)
        self._update_limit.load_state_dict(state)
        self._detector.load_state_dict(state["detector"])
        self.events[:], self._log_id = events, state.get("log_id")
        self._sampler.losses.load_state_dict(state)
        self._sampler.is_first = False
        self._health.load_state_dict(state.get("health", {}))
        if "bad_steps" in state:
            self._bad_steps.load_state_dict(state["bad_steps"])
            self._routers.load_state_dict(state["routers"])
        if self._options.max_lr is None and "max_lr" in state:
            self._max_lr = state["max_lr"]
            if is_first_rank():
                message = f"The run keeps its max_lr={self._max_lr:g}. max_lr=math.inf lifts it."
                log_message(message, logging.INFO)
        if (recovery := recovery_from(state)) and (self._remedy.lowers_lr or recovery["lr_ceiling"]):
            self._recovery.load_state_dict(recovery)
        if own := state.get(self._remedy.state_key):
            with self._warnings.guard("keep the checkpoint's snapshot"):
                self._remedy.load_state_dict(own)
        self._resuming.after_load(state)

    def _require_lr_control(self) -> None:
        """Raise if the learning rate may have to be lowered, and cannot be."""
        if self._options.remedy.lowers_lr:
            self._limiter.require_control(f'on_collapse="{self._options.on_collapse}"')
        elif self._limiter.limit.remedy_lr:
            self._limiter.require_control("This run's rescue or repair")
        if self._max_lr is not None and self._max_lr < math.inf:
            self._limiter.require_control("max_lr")
            require_absolute_lr(self._training.optimizers)

    def _sample(self, step: int, lr: Tensor | float | None, *, is_last: bool) -> list[Event]:
        """Take a sample, judge it, report it, and have the remedy act on it."""
        is_first, self._health.was_judged = self._sampler.is_first, False
        events: list[Event] = []
        with self._warnings.guard("judge the statistics"):
            if (sample := self._take(step, lr, events)) is not None:
                self.latest = sample
                events += self._update_limit.events(sample)
                events += self._routers.update(step, sample.signals.get("router_spread", {}))
                found = self._detector.update(sample)
                if any(event.kind in ALARMS for event in found):
                    events += self._bad_steps.report_so_far()
                events += found
                self._bad_steps.after_sample(is_safe=self._detector.health.is_safe)
                self._health.after_sample(sample)
                self._recovery.follow_schedule()
            self._health.was_judged = True
        if not self._health.was_judged or sample is None:
            if events:
                self._report(events)
            return events
        self._limiter.after_sample(weights_moved="update_ratio" in sample.signals)
        if self._clipping is not None:
            self.latest = sample = self._clipping.after_sample(sample)
        self._report(events, sample)
        if is_first and self._detector.health.is_collapsed:
            with self._warnings.guard("remove its files"):
                self._remedy.discard_start()
        if any(event.kind in ALARMS for event in events):
            return events + self._act(sample, events, is_last=is_last)
        answer = None
        with self._warnings.guard("keep a snapshot or checkpoint"):
            answer = self._remedy.on_sample(sample, self._detector.health)
        return events + ([] if answer is None else self._after_answer(answer, sample.cause))

    def _take(self, step: int, lr: Tensor | float | None, events: list[Event]) -> Sample | None:
        """Take a sample, and add the events of any bad steps. It is None for a batch that was left out."""
        sample, *steps = self._sampler.take(
            step, lr, self._update_limit.take_sums(), self._bad_steps.readings()
        )
        events += self._bad_steps.judge(*steps)
        sample = self._bad_steps.completed(self._health.with_applied_lr(sample), self._detector)
        if not self._sampler.accept(sample, was_skipped=self._bad_steps.is_bad_batch):
            return None
        if self.latest is None:
            sample = replace(sample, log_id=1 + secrets.randbelow(_LOG_IDS), resumed_log_id=self._log_id)
            self._log_id = sample.log_id
        optimizers = list(map(innermost, self._training.optimizers))
        reparametrized = is_reparametrized(self._training.model, optimizers)
        return self._with_remedy(
            replace(sample, reparametrized=reparametrized, limits_updates=self._update_limit.is_on)
        )

    def _with_remedy(self, sample: Sample) -> Sample:
        return replace(
            sample,
            remedy=self._remedy.name if self._remedy.edits_weights else None,
            was_treated=self._recovery.progress.count > 0,
        )

    def _report(self, events: list[Event], sample: Sample | None = None) -> None:
        self._reporter.report(self._health.step, events, sample)

    def _act(self, sample: Sample, events: list[Event], *, is_last: bool) -> list[Event]:
        """Have the remedy answer an alarm among the events. Returns its answer, which has been reported."""
        alarm, answer = next((event for event in events if event.kind in ALARMS), None), None
        if alarm is None:
            return []
        with self._warnings.guard("act on the alarm"):
            answer = self._remedy.on_alarm(alarm, sample, self._detector.health, is_last_step=is_last)
        if answer is None:
            return []
        events = self._after_answer(answer, alarm.cause)
        if self._remedy.writes_checkpoints and self.should_stop:
            self.close()
        self._remedy.after_answer(alarm, answer)
        return events

    def _after_answer(self, answer: Event, cause: str | None) -> list[Event]:
        """Take in what the remedy has changed, and report its answer. ``cause`` is that of the trouble."""
        events = [answer]
        if answer.kind != "limited":
            self._sampler.losses.clear()  # they are of weights that the run no longer has
            self._limiter.apply()
            with self._warnings.guard("check the weights"):
                self._health.check_on_all_ranks()
        if answer.kind in ENDINGS:
            with self._warnings.guard("act on the alarm"):
                events = [*self._bad_steps.after_remedy(cause), answer]
        self._report(events)
        return events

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
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..detect import Detector
from ..distributed import Placement, barrier, is_distributed, is_first_rank, raise_on_all_ranks
from ..loggers.console import Warnings, log_message
from ..loggers.writers import Writers
from ..optimizers import innermost, listed
from ..patterns import Patterns
from ..qk_clip import Clipping
from ..records import ALARMS, CollapseError, Condition, Event, Sample
from ..remedies import checkpoints
from ..remedies.averages import WeightAverages
from ..remedies.comeback import REPARAM_STATE, Comeback
from ..remedies.flat import run_of
from ..remedies.lr_limit import LrLimiter, require_absolute_rates, scheduled_lr
from ..remedies.runs import State, Stateful
from ..remedies.stop import SaveCheckpoint, Stop
from ..reparam import is_reparametrized
from .actions import choose_remedy
from .health import Health
from .options import Folder, OnEvent, Options
from .resuming import FORMAT, ResumeWarnings, check_format, comeback_from, events_from
from .sampler import Sampler

_MAX_EVENTS = 1000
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
        every_n_steps: Steps between samples. A run's first step is sampled too.
        on_collapse: What an alarm does. "warn" only reports it. "stop" sets ``should_stop``, and leaves a
            checkpoint from before the onset. "raise" then raises ``CollapseError``. "rescue" rolls back
            and goes on at a lower rate. "repair" mends the weights in place, and goes on under σReparam.
        on_event: Called with each ``Event``, on the first rank.
        snapshot_dir: Where "stop" keeps its checkpoints (default: it keeps none), and "rescue" its snapshots
            (default: host memory).
        max_lr: A ceiling on the learning rate, whatever a scheduler or a resumed checkpoint sets. A resumed
            run keeps the one that it had, unless another is given. ``math.inf`` lifts it.
        include, exclude: Globs on module names.
        log_heads: Also log each head's entropy.
        log_spectral_norms: Also log each linear layer's spectral norm.
        qk_clip: A limit on the attention logits. After a sampled step, each head that passed it has its query
            and key weights scaled down to it. The first ``update`` raises if no layer can be clipped.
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
    ) -> None:
        self.events: list[Event] = []
        self.latest: Sample | None = None
        self._options = Options(
            every_n_steps, on_collapse, on_event, snapshot_dir, max_lr, include, exclude, log_heads,
            log_spectral_norms, qk_clip,
        )  # fmt: skip
        self._warnings, self._detector = Warnings(), Detector()
        placement = Placement(model, tensor_parallel)
        self._writers = Writers(writer, self._warnings, per_head=log_heads)
        if scaler is not None and not hasattr(scaler, "load_state_dict"):
            raise TypeError(f"scaler must be the loop's GradScaler, got {type(scaler).__name__}.")
        others: dict[str, Stateful] = {"detector": self._detector}
        others |= {} if scaler is None else {"precision": scaler}
        self._run = run_of(placement.model, listed(optimizer), others, split=placement.is_split)
        self._clipping = (
            None if qk_clip is None else Clipping(qk_clip, placement, self._run.optimizers, self._warnings)
        )
        self._sampler = Sampler(placement, self._options, self._warnings, self._clipping)
        self._limiter, self._max_lr = LrLimiter(self._run.optimizers), max_lr
        averages = WeightAverages(placement.model, self._run.optimizers, weight_average)
        self._comeback = Comeback(self._run, self._limiter.limit, averages)
        self._require_reach()
        self._remedy = choose_remedy(
            self._options,
            self._run,
            self._comeback,
            self._detector,
            users_save=save_checkpoint,
            own_save=self._save,
        )
        self._health = Health(self._sampler, self._detector, self._limiter)
        self._resuming = ResumeWarnings(self._options, self._run.optimizers, self._warnings)
        self._started = self._closed = False
        self._earlier_error: BaseException | None = None  # in whose handler the whole run may lie
        self._log_id: int | None = None  # of the log that has the latest sample
        self._finished_at: int | None = None  # the step that was checked as the run's last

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

    def condition(self) -> Condition:
        """As ``healthy``, but it tells weights that only change fast from those that may be ruined."""
        if self._comeback.loss_to_regain is None:
            with self._warnings.guard("check the weights"):
                return self._health.condition()
        return Condition.UNHEALTHY

    @property
    def checkpoint_path(self) -> str | None:
        """The checkpoint from before the onset, after "stop" or "raise" has stopped the run."""
        return self._remedy.checkpoint_path

    def start(self, step: int) -> None:
        """Keep the state before the first step, for the remedy to go back to. The first ``watch`` does it."""
        if self._started:
            return
        self._require_reach()  # again, since a state that was loaded may have brought a limit
        if self._remedy.lowers_lr:
            with raise_on_all_ranks():
                self._comeback.averages.refuse_others()
        self._started, self._health.step = True, int(step) - 1
        self._earlier_error = sys.exception()
        self._limiter.start()
        with self._warnings.guard("find out how the model is sharded"):
            self._health.is_sharded = is_distributed() and (self._run.is_split or self._run.is_sharded)
        with self._warnings.guard("switch σReparam on again"):
            self._comeback.keep_reparam_on()
        with self._warnings.guard("keep a snapshot or checkpoint"):
            self._remedy.start(int(step), is_good=self._health.is_good_start())
        self._resuming.at_start()

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        """Put the forward and backward pass inside. With gradient accumulation, use it for each batch."""
        self.start(step := int(step))  # a NumPy integer would end up in checkpoints
        self._health.shared_check, self._finished_at, self._closed = None, None, False
        with self._warnings.guard("lower the learning rate"):
            if self._max_lr is not None:
                self._limiter.limit.max_lr = self._max_lr
            self._limiter.before_step(step)
        self._resuming.before_step()
        with self._warnings.guard("read the learning rate"):
            # Now, since a scheduler may move on before `update`.
            self._health.scheduled_lr = scheduled_lr(self._run.optimizers)
        with self._sampler.watch(step) if self._sampler.is_due(step) else nullcontext():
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
        step, health = int(step), self._health
        health.step, health.shared_check = step, None
        health.scheduled_lr = health.scheduled_lr if lr is None else lr
        self._limiter.after_step(step)
        if loss is not None:
            self._sampler.add_loss(loss)
        events = self._sample(step, is_last=is_last) if self._sampler.is_due(step) else []
        return events + (self.check_last_step() if is_last else [])

    def check_last_step(self) -> list[Event]:
        """Judge the steps after the last sample, act on an alarm, and return the events."""
        if not self._started or self._finished_at == self._health.step or self.should_stop:
            return []
        self._finished_at, events, answer = self._health.step, [], None
        with self._warnings.guard("check the run's last steps"):
            check = self._health.check_on_all_ranks()
            events = self._detector.finish(check) or self._comeback.unfinished(check)
        self._report(events)
        if (alarm := _alarm_among(events)) is not None:
            with self._warnings.guard("act on the alarm"):
                answer = self._remedy.after_last_step(check, alarm)
        return events + self._follow_up(alarm, answer)

    def close(self, *, failed: bool = False) -> None:
        """End the run: check its last steps, lift ``max_lr``, and remove the files that are no longer needed.

        An alarm here is acted on as any other. Unless the run ends ``healthy``, "stop" leaves a checkpoint.
        A run has ``failed`` if you say so, or while an exception is being handled. Nothing is checked then.
        """
        if self._closed:
            return
        failed = failed or sys.exception() not in (None, self._earlier_error)
        if not failed:
            self.check_last_step()
        ends_well = not failed and not self.should_stop and (not self._started or self.healthy)
        self._closed = True
        self._limiter.close()
        self._writers.flush()
        with self._warnings.guard("remove its files"):
            self._remedy.close(ends_well=ends_well)

    def resume(self, path: str | os.PathLike[str]) -> int:
        """Load the checkpoint that "stop" left in a plain loop, and return the step to go on with.

        The optimizers keep the rate that they have now.
        """
        saved = checkpoints.read(path)
        check_format(saved["monitor"])
        if len(saved["optimizers"]) != len(self._run.optimizers):
            raise ValueError(
                f"{path} holds {len(saved['optimizers'])} optimizers, and this monitor has "
                f"{len(self._run.optimizers)}. Pass the same ones as optimizer=."
            )
        self._run.restore(checkpoints.with_shards(saved, self._run, path))
        self.load_state_dict(saved["monitor"])
        return int(saved["step"])

    def state_dict(self, *, snapshot: bool = True) -> State:
        """The detector's history, the events and the remedy's progress, which ``weights_only`` can load.

        While the run is not ``healthy``, "rescue" adds the snapshot to go back to. Without that
        ``snapshot``, the state is small and fits in JSON.
        """
        state: State = {
            "format": FORMAT,
            "detector": self._detector.state_dict(),
            "events": [asdict(event) for event in self.events],
            "log_id": self._log_id,
            "lr": None if (lr := self._health.scheduled_lr) is None else float(lr),
            **self._sampler.losses.state_dict(),
        }
        if self._max_lr is not None and self._max_lr < math.inf:
            state["max_lr"] = float(self._max_lr)
        if self._remedy.lowers_lr or self._comeback.ceiling:
            state["comeback"] = self._comeback.state_dict()
            if not snapshot:
                state["comeback"].pop(REPARAM_STATE, None)
        if own := self._remedy.state_dict():
            state[self._remedy.name] = own
        if snapshot and self._remedy.has_snapshot and not self.healthy:
            with self._warnings.guard("put its snapshot into the checkpoint"):
                own |= self._remedy.snapshot_state()
        return state

    def load_state_dict(self, state: State) -> None:
        """Go on from a `state_dict`. A lowered learning rate and σReparam go on too, under any options."""
        check_format(state)
        events = events_from(state)
        self._detector.load_state_dict(state["detector"])
        self.events[:], self._log_id = events, state.get("log_id")
        self._sampler.losses.load_state_dict(state)
        self._sampler.fresh = False
        self._health.shared_check, self._health.scheduled_lr = None, state.get("lr")
        if self._options.max_lr is None and "max_lr" in state:
            self._max_lr = state["max_lr"]
            if is_first_rank():
                log_message(
                    f"The run keeps its max_lr={self._max_lr:g}. max_lr=math.inf lifts it.", logging.INFO
                )
        if (comeback := comeback_from(state)) and (self._remedy.lowers_lr or comeback["lr_ceiling"]):
            self._comeback.load_state_dict(comeback)
        if own := state.get(self._remedy.name):
            with self._warnings.guard("keep the checkpoint's snapshot"):
                self._remedy.load_state_dict(own)
        self._resuming.after_load(state)

    def _require_reach(self) -> None:
        """Raise if the learning rate may have to be lowered, and cannot be."""
        if self._options.on_collapse in ("rescue", "repair"):
            self._limiter.require_reach(f'on_collapse="{self._options.on_collapse}"')
        elif self._comeback.ceiling:
            self._limiter.require_reach("This run's rescue or repair")
        if self._max_lr is not None and self._max_lr < math.inf:
            self._limiter.require_reach("max_lr")
            require_absolute_rates(self._run.optimizers)

    def _save(self, path: str) -> None:
        """What ``resume`` reads."""
        assert isinstance(self._remedy, Stop)
        checkpoints.save(self._run, path, {"step": self._remedy.saving, "monitor": self.state_dict()})

    def _sample(self, step: int, *, is_last: bool) -> list[Event]:
        """Take a sample, judge it, report it, and have the remedy act on it."""
        health = self._health
        fresh, health.was_judged = self._sampler.fresh, False
        with self._warnings.guard("judge the statistics"):
            if (sample := self._take(step)) is not None:  # None for a bad batch that has done no harm
                self.latest = health.shared_check = sample
                events = self._detector.update(sample)
                self._comeback.follow(sample)
            health.was_judged = True
        if not health.was_judged or sample is None:
            return []
        self._limiter.after_sample(weights_moved="update_ratio" in sample.signals)
        if self._clipping is not None:
            self.latest = sample = self._clipping.after_sample(sample)
        self._report(events, sample)
        if fresh and self._detector.collapsed:
            with self._warnings.guard("remove its files"):
                self._remedy.forget()  # what `start` kept is collapsed too
        alarm, answer = _alarm_among(events), None
        with self._warnings.guard("keep a snapshot or checkpoint"):
            if alarm is not None and is_last:
                answer = self._remedy.after_last_step(sample, alarm)
            else:
                answer = self._remedy.after_sample(sample, alarm, safe=self._detector.safe)
        return events + self._follow_up(alarm, answer)

    def _take(self, step: int) -> Sample | None:
        if (sample := self._sampler.take(step, self._health.scheduled_lr)) is None:
            return None
        if self.latest is None:
            sample = replace(sample, log_id=1 + secrets.randbelow(_LOG_IDS), resumed_log_id=self._log_id)
            self._log_id = sample.log_id
        reparametrized = is_reparametrized(self._run.model, list(map(innermost, self._run.optimizers)))
        return self._health.with_applied_lr(replace(sample, reparametrized=reparametrized))

    def _report(self, events: list[Event], sample: Sample | None = None) -> None:
        self.events.extend(events)
        del self.events[:-_MAX_EVENTS]
        with self._warnings.guard("log its scalars"):
            self._writers.write(self._health.step, events, sample)
        for event in events if is_first_rank() else ():
            log_message(f"{event.kind}: {event.message}")
            if self._options.on_event is not None:
                with self._warnings.guard("call on_event"):
                    self._options.on_event(event)

    def _follow_up(self, alarm: Event | None, answer: Event | None) -> list[Event]:
        """Report the remedy's answer to an alarm, and end the run if that is what the user asked for."""
        if alarm is None or answer is None:
            return []
        self._sampler.losses.clear()  # they are of weights that the run no longer has
        self._limiter.apply()
        with self._warnings.guard("check the weights"):
            self._health.check_on_all_ranks()
        self._report([answer])
        if self._options.stops:
            self.close()
        if self._options.on_collapse == "raise":
            barrier()  # a launcher kills every rank once one fails, so wait until the first has reported
            raise CollapseError(f"{alarm.message}\n{answer.message}", alarm, self.checkpoint_path)
        return [answer]


def _alarm_among(events: list[Event]) -> Event | None:
    return next((event for event in events if event.kind in ALARMS), None)

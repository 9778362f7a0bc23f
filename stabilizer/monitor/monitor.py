"""The one core under every training loop.

Each sample goes one way: it is judged, it is reported, and then the remedy acts on it. All ranks have the
same sample, and so act alike. Bad arguments raise at set-up. From then on every stage runs under a guard,
and the only thing that ends a run is the remedy that the user asked for.
"""

import math
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..detect import Detector
from ..optimizers import innermost, listed
from ..patterns import Patterns
from ..ranks import first, is_first_rank
from ..records import ALARMS, CollapseError, Event, Sample
from ..remedies import checkpoints
from ..remedies.ceiling import Ceiling, require_rates, scheduled_lr
from ..remedies.comeback import REPARAM_STATE
from ..remedies.flat import run_of
from ..remedies.repair import Repair
from ..remedies.rescue import Rescue
from ..remedies.runs import State, Stateful
from ..remedies.stop import SaveCheckpoint, Stop
from ..reparam.in_optimizer import is_reparametrized
from ..report.console import Warnings, say
from ..report.writers import Writers
from .clipping import Clipping
from .options import Folder, OnEvent, Options
from .placement import Placement
from .resuming import FORMAT, ResumeWarnings, check_format, events_from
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

    Under ``torch.distributed`` every rank makes the same calls and gets the same events.

    Args:
        model: In a pipeline, this rank's ``PipelineStage`` or a list of them.
        tensor_parallel: The process group over which heads are split, if the weights are not DTensors.
        optimizer: One or several. The first one's highest rate is the one that is logged and limited.
        scaler: fp16's ``GradScaler``. A diverging run drives its scale to zero, so it is restored too.
        writer: A ``SummaryWriter``, a Lightning logger, a function ``writer(values, step=step)``, or a list.
        save_checkpoint: Called with a path on every rank, to write "stop"'s checkpoints in your own format.
        every_n_steps: Steps between samples. A run's first step is sampled too.
        on_collapse: What an alarm does. "warn" only reports it. "stop" sets ``should_stop``, and leaves a
            checkpoint from before the onset. "raise" then raises ``CollapseError``. "rescue" rolls back
            and goes on at a lower rate. "repair" mends the weights in place, and goes on under σReparam.
        on_event: Called with each ``Event``, on the first rank.
        snapshot_dir: Where "stop" keeps its checkpoints (default: it keeps none), and "rescue" its snapshots
            (default: host memory).
        max_lr: A ceiling on the learning rate, whatever a scheduler or a resumed checkpoint sets.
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
        self._clipping = None if qk_clip is None else Clipping(qk_clip, placement, self._run, self._warnings)
        self._sampler = Sampler(placement, self._options, self._warnings, self._clipping)
        if max_lr is not None:
            require_rates(self._run.optimizers, "max_lr")
        self._ceiling = Ceiling(self._run.optimizers)
        self._remedy = self._choose_remedy(save_checkpoint)
        self._started = False
        self._log_id: int | None = None  # of the log that has the latest sample
        self._lr: Tensor | float | None = None  # as scheduled for the step that is being sampled
        self._resuming = ResumeWarnings(self._options, self._run.optimizers, self._warnings)

    @property
    def should_stop(self) -> bool:
        """Whether to leave the loop: "stop" met an alarm, or "rescue" or "repair" gave up."""
        return self._remedy is not None and self._remedy.should_stop

    @property
    def healthy(self) -> bool:
        """Whether the latest sample shows no sign of trouble, and so may replace a good checkpoint."""
        return self._detector.safe

    @property
    def checkpoint_path(self) -> str | None:
        """The checkpoint from before the onset, after "stop" or "raise" has stopped the run."""
        return self._remedy.checkpoint_path if isinstance(self._remedy, Stop) else None

    def start(self, step: int) -> None:
        """Keep the state before the first step, for the remedy to go back to. The first ``watch`` does it."""
        if self._started:
            return
        self._started = True
        if isinstance(self._remedy, Rescue | Repair):
            with self._warnings.guard("switch σReparam on again"):
                self._remedy.comeback.keep_reparam_on()
        if self._remedy is not None and not self._detector.sick:
            with self._warnings.guard("keep a snapshot or checkpoint"):
                self._remedy.start(int(step))
        self._resuming.at_start()

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        """Put the forward and backward pass inside. With gradient accumulation, use it for each batch."""
        self.start(step := int(step))  # a NumPy integer would end up in checkpoints
        self._limit_lr(step)
        self._resuming.before_step()
        if sampled := self._sampler.is_due(step):
            with self._warnings.guard("read the learning rate"):
                self._lr = scheduled_lr(self._run.optimizers)  # now: a scheduler may move on before `update`
        with self._sampler.watch(step) if sampled else nullcontext():
            yield

    def update(
        self, step: int, *, loss: Tensor | float | None = None, lr: Tensor | float | None = None
    ) -> list[Event]:
        """End a step, after the optimizer's, and return its events. Only sampled steps wait for the device.

        ``lr`` is for a monitor without an optimizer, or a loop that sets the rate only after ``watch``.
        """
        if loss is not None:
            self._sampler.add_loss(loss)
        if not self._sampler.is_due(step := int(step)):
            return []
        events, sample, fresh = [], None, self._sampler.fresh
        with self._warnings.guard("judge the statistics"):
            self.latest = self._take(step, self._lr if lr is None else lr)
            events, sample = self._detector.update(self.latest), self.latest
        if sample is None:
            return []
        if self._clipping is not None:
            self.latest = sample = self._clipping.after_sample(sample)
        self._report(step, events, sample)
        if fresh and self._detector.collapsed and self._remedy is not None:
            with self._warnings.guard("remove its files"):
                self._remedy.forget()  # what `start` kept is collapsed too
        return events + self._act(sample, events)

    def close(self, *, failed: bool = False) -> None:
        """End the run: lift the ceiling, and remove the remedy's files, all but ``checkpoint_path``.

        After a ``failed`` run, "stop" leaves its checkpoints for the resumed one.
        """
        self._ceiling.set(math.inf)
        self._writers.flush()
        if self._remedy is not None:
            with self._warnings.guard("remove its files"):
                self._remedy.close(failed=failed)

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
            "loss": [float(self._sampler.loss_sum), self._sampler.loss_count],
            "losses": [float(loss) for loss in self._sampler.losses],
            "log_id": self._log_id,
        }
        if self._options.max_lr is not None:
            state["max_lr"] = float(self._options.max_lr)
        if isinstance(self._remedy, Stop):
            state["stop"] = self._remedy.state_dict()
            if self._remedy.saving is not None and (lr := scheduled_lr(self._run.optimizers)) is not None:
                state["stop"]["lr"] = float(lr)
        elif self._remedy is not None:
            state[self._options.on_collapse] = self._remedy.state_dict()
            if not snapshot:
                state[self._options.on_collapse].pop(REPARAM_STATE, None)
            elif isinstance(self._remedy, Rescue) and not self.healthy:
                with self._warnings.guard("put its snapshot into the checkpoint"):
                    state["rescue"]["snapshots"] = self._remedy.oldest_snapshot()
        return state

    def load_state_dict(self, state: State) -> None:
        check_format(state)
        events, (loss_sum, loss_count) = events_from(state), state["loss"]
        self._detector.load_state_dict(state["detector"])
        self.events[:], self._log_id = events, state.get("log_id")
        self._sampler.loss_sum, self._sampler.loss_count, self._sampler.fresh = loss_sum, loss_count, False
        self._sampler.losses.clear()
        self._sampler.losses.extend(state.get("losses", []))
        own = state.get("stop" if self._options.stops else self._options.on_collapse)
        if own and self._remedy is not None:
            with self._warnings.guard("keep the checkpoint's snapshot"):
                self._remedy.load_state_dict(own)
        self._resuming.after_load(state)

    def _choose_remedy(self, save: SaveCheckpoint | None) -> Stop | Rescue | Repair | None:
        folder = os.path.expanduser(self._options.snapshot_dir) if self._options.snapshot_dir else None
        if self._options.on_collapse == "rescue":
            return Rescue(self._run, folder)
        if self._options.on_collapse == "repair":
            return Repair(self._run, began_new=lambda: self._detector.began_new)
        if not self._options.stops:
            return None
        if save is not None and (folder is None or not callable(save)):
            raise ValueError(
                "save_checkpoint must be a function of a path, and needs snapshot_dir for that path."
            )
        run = self._run
        if save is None and folder is not None and (run.is_split or run.flat or run.obstacle()):
            raise ValueError(
                "Only your training stack can write a checkpoint of this run for snapshot_dir. Pass "
                "save_checkpoint=, a function that writes a sharded one, or leave snapshot_dir out."
            )
        return Stop(save or self._save, folder, run.optimizers)

    def _save(self, path: str) -> None:
        """What ``resume`` reads."""
        assert isinstance(self._remedy, Stop)
        checkpoints.save(self._run, path, {"step": self._remedy.saving, "monitor": self.state_dict()})

    def _limit_lr(self, step: int) -> None:
        remedy = self._remedy
        lr, share = remedy.comeback.limits(step) if isinstance(remedy, Rescue | Repair) else (math.inf, 1.0)
        with self._warnings.guard("lower the learning rate"):
            self._ceiling.set(min(lr, self._options.max_lr or math.inf), share)

    def _take(self, step: int, lr: Tensor | float | None) -> Sample:
        sample, optimizers = self._sampler.take(step, lr), [innermost(one) for one in self._run.optimizers]
        if self.latest is None:
            sample = replace(sample, log_id=1 + secrets.randbelow(_LOG_IDS), resumed_log_id=self._log_id)
            self._log_id = sample.log_id
        applied = None if sample.lr is None else self._ceiling.applied(sample.lr)
        return replace(sample, lr=applied, reparametrized=is_reparametrized(self._run.model, optimizers))

    def _report(self, step: int, events: list[Event], sample: Sample | None = None) -> None:
        self.events.extend(events)
        del self.events[:-_MAX_EVENTS]
        with self._warnings.guard("log its scalars"):
            self._writers.write(step, events, sample)
        for event in events if is_first_rank() else ():
            say(f"{event.kind}: {event.message}")
            if self._options.on_event is not None:
                with self._warnings.guard("call on_event"):
                    self._options.on_event(event)

    def _act(self, sample: Sample, events: list[Event]) -> list[Event]:
        alarm, answer = next((event for event in events if event.kind in ALARMS), None), None
        if self._remedy is not None:
            with self._warnings.guard("keep a snapshot or checkpoint"):
                answer = self._remedy.after_sample(sample, alarm, safe=self.healthy)
        if alarm is None or answer is None:
            return []
        self._report(sample.step, [answer])
        self._sampler.losses.clear()  # what the remedy does to the loss is not noise
        if self._options.stops:
            self.close()
        if self._options.on_collapse == "raise":
            first(None)  # a launcher kills every rank once one fails, so wait until the first has reported
            raise CollapseError(f"{alarm.message}\n{answer.message}", alarm, self.checkpoint_path)
        return [answer]

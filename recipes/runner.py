"""Train any module on any task with Lightning, and return what happened.

torch.manual_seed(0)
run = train(GPT(Architecture()), NextToken(python_manual()), lr=0.016, steps=600, seed=0)
"""

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, runtime_checkable

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

import stabilizer
from stabilizer.records import Sample

from .console import quiet_libraries
from .hardware import Bf16MatmulInFp32, Hardware, cpu_settings

FINAL_STEPS = 40
Schedule = Callable[[int], float]
"""Optimizer step, from 0 -> factor on the peak learning rate."""


class Task(Protocol):
    """A source of training batches. It may also have a ``label_smoothing``."""

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield endless (inputs, class targets) on the generator's device, drawn from it alone."""


@runtime_checkable
class HeldOut(Protocol):
    """A task that has held-out examples."""

    def accuracy(self, model: nn.Module, device: torch.device) -> float:
        """The share of held-out examples that the model gets right."""


@dataclass(frozen=True)
class TrainingResult:
    """The loss at every step of a run and, if it had a monitor, all its samples and events."""

    losses: list[float]
    samples: list[Sample]
    events: list["stabilizer.Event"]
    accuracy: float | None = None  # if the task has held-out data
    held_out_loss: float | None = None

    @property
    def final_loss(self) -> float:
        return final_loss(self.losses, self.held_out_loss)


def final_loss(losses: Sequence[float], held_out: float | None = None) -> float:
    """Return the held-out loss, else the mean of the last 40 steps. NaN becomes infinity, to sort last."""
    loss = fmean(losses[-FINAL_STEPS:]) if held_out is None else held_out
    return loss if math.isfinite(loss) else math.inf


def warmup_cosine(steps: int, *, warmup: int = 50) -> Schedule:
    """Return a linear ramp over ``warmup`` steps, times a cosine that reaches zero at ``steps``."""
    return lambda step: min(1, (step + 1) / max(warmup, 1)) * (1 + math.cos(math.pi * step / steps)) / 2


def train(
    model: nn.Module,
    task: Task,
    *,
    lr: float,
    steps: int,
    seed: int,
    schedule: Schedule | None = None,
    weight_decay: float = 0.0,
    muon: bool = False,
    monitor: "stabilizer.EntropyCallback | None" = None,
    callbacks: Sequence[lightning.Callback] = (),
    logdir: Path | None = None,
    progress: str | None = None,
    hardware: Hardware | None = None,
) -> TrainingResult:
    """Train in place with AdamW and cross-entropy. By default it prints and writes nothing.

    ``model(inputs)`` returns logits, or an object with ``.logits``. ``seed`` fixes the batches; seed torch
    yourself before building the model. ``schedule`` defaults to ``warmup_cosine(steps)``. ``logdir`` turns on
    event files, and in a terminal ``progress`` a bar with that title, with the monitor's warnings.
    ``muon`` gives the blocks' matrices to Muon, scaled so that the same rate suits both optimizers.
    """
    kind = _MuonTrainingModule if muon else _TrainingModule
    module = kind(model, task, lr, steps, seed, schedule or warmup_cosine(steps), weight_decay)
    recorder = _SampleRecorder(monitor)
    progress = progress if sys.stdout.isatty() else None
    monitoring = [monitor, recorder] if monitor else []
    with quiet_libraries(show_warnings=progress is not None), cpu_settings():
        trainer = lightning.Trainer(
            **(hardware or Hardware()).trainer_arguments(),
            max_epochs=1,
            max_steps=steps * (1 + muon),  # Lightning counts each optimizer's
            callbacks=[*monitoring, *callbacks, *([_ProgressBar(progress)] if progress else [])],
            logger=TensorBoardLogger(logdir, name="", version="", default_hp_metric=False)
            if logdir
            else False,
            enable_progress_bar=bool(progress),
            enable_checkpointing=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        trainer.fit(module)
    losses = trainer.strategy.reduce(torch.stack(module.losses).to(trainer.strategy.root_device)).tolist()
    return TrainingResult(losses, recorder.samples, list(monitor.events) if monitor else [], module.accuracy)


class _TrainingModule(lightning.LightningModule):
    def __init__(
        self, model: nn.Module, task: Task, lr: float, steps: int, seed: int, schedule: Schedule, decay: float
    ) -> None:
        super().__init__()
        self.model = model.train()  # Lightning keeps the mode it is given, and pretrained models load in eval
        self.task, self.lr, self.steps, self.seed, self.schedule = task, lr, steps, seed, schedule
        self.groups = stabilizer.decay_groups(model, weight_decay=decay)  # before sharding flattens them
        self.losses: list[Tensor] = []  # left on the device: reading one would stall a GPU at every step
        self.accuracy: float | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.model(inputs)
        return getattr(output, "logits", output)

    def train_dataloader(self) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator(self.trainer.strategy.root_device)
        generator.manual_seed(self.seed * self.trainer.world_size + self.global_rank)
        return islice(self.task.batches(generator), self.steps)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        logits, smoothing = self(inputs).flatten(0, -2), getattr(self.task, "label_smoothing", 0.0)
        loss = F.cross_entropy(logits, targets.flatten(), label_smoothing=smoothing)
        self.losses.append(loss.detach())
        return loss

    def on_train_end(self) -> None:
        # Now, while the model is on its device, and through the strategy's wrapper, which gathers shards.
        strategy = self.trainer.strategy
        if isinstance(self.task, HeldOut) and strategy.model is not None:
            with strategy.precision_plugin.forward_context():
                self.accuracy = self.task.accuracy(strategy.model, strategy.root_device)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.groups, self.lr, betas=(0.9, 0.95), fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class _MuonTrainingModule(_TrainingModule):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = super().training_step(batch)
        self.manual_backward(loss)
        optimizers: Any = self.optimizers()
        schedulers: Any = self.lr_schedulers()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            with Bf16MatmulInFp32() if self.device.type == "cpu" else nullcontext():
                optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return loss.detach()

    def configure_optimizers(self) -> Any:
        hidden = {p: None for name, p in self.named_parameters() if p.ndim == 2 and re.search(r"\.\d", name)}
        rest = [group | {"params": [p for p in group["params"] if p not in hidden]} for group in self.groups]
        decay = max(group["weight_decay"] for group in self.groups)
        optimizers = [
            torch.optim.AdamW(rest, self.lr, betas=(0.9, 0.95), fused=True),
            torch.optim.Muon(list(hidden), self.lr, decay, adjust_lr_fn="match_rms_adamw"),
        ]
        return optimizers, [torch.optim.lr_scheduler.LambdaLR(each, self.schedule) for each in optimizers]


class _SampleRecorder(lightning.Callback):
    """Keeps every sample of the monitor, whose own history is bounded."""

    def __init__(self, monitor: "stabilizer.EntropyCallback | None") -> None:
        self.monitor = monitor
        self.samples: list[Sample] = []

    def on_train_batch_end(self, *_: Any) -> None:
        latest = self.monitor.latest if self.monitor else None
        if latest is not None and not (self.samples and self.samples[-1] is latest):
            self.samples.append(latest)


class _ProgressBar(TQDMProgressBar):
    def __init__(self, title: str) -> None:
        super().__init__(refresh_rate=20)
        self.title = title

    def init_train_tqdm(self) -> Any:
        bar = super().init_train_tqdm()
        bar.leave = False  # the caller prints how the run ended
        return bar

    def on_train_epoch_start(self, trainer: lightning.Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.total = trainer.max_steps
        self.train_progress_bar.set_description(self.title)

    def get_metrics(self, trainer: lightning.Trainer, pl_module: Any) -> dict[str, Any]:
        recent = pl_module.losses[-FINAL_STEPS:]
        return {"loss": torch.stack(recent).mean().item()} if recent else {}

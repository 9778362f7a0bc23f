"""A run that really learns, in each kind of loop, with a fault at a chosen step.

Each loop saves as the manual says, and keeps only its latest checkpoint.
"""

import contextlib
import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import stabilizer
from tests.integrations import harness
from tests.integrations.loops import Language
from tests.models import Tiny

LR, SAVE_EVERY = 0.01, 15  # so that every other save falls between two samples
TRAINED = 1.5  # The loss is 2.4 by chance, and 0.9 at best.


def counting(seed, size=16):
    """Each token is one more than the one before, or in one case of five a random one."""
    generator = torch.Generator().manual_seed(seed)
    jumps, is_noise = (
        torch.randint(11, (size, 9), generator=generator),
        torch.rand(size, 9, generator=generator),
    )
    is_noise[:, 0] = 0
    return torch.where(is_noise < 0.2, jumps, 1).cumsum(1) % 11


@torch.no_grad()
def held_out_loss(weights):
    """Of a state dict, whatever prefix its names have."""
    net = Tiny()
    net.load_state_dict({name.removeprefix("net."): value for name, value in weights.items()})
    return net(counting(10**6, 256)).item()


def checkpoint_losses(folder):
    """The held-out loss of every checkpoint below the folder, by its path from there."""
    losses = {}
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        if path.name == "model.safetensors":
            losses[path.parent.relative_to(folder).as_posix()] = held_out_loss(
                safetensors.torch.load_file(path)
            )
        elif path.suffix == ".ckpt":
            saved = torch.load(path, weights_only=True)
            losses[path.relative_to(folder).as_posix()] = held_out_loss(
                saved.get("state_dict") or saved["model"]
            )
    return losses


class Killed(BaseException):
    pass


@dataclass
class Run:
    folder: Path
    options: dict
    steps: int = 100
    nan_at: int | None = None  # the head's weight, after a finite loss
    nan_gradient_at: int | None = None
    jump_at: int | None = None  # of the learning rate, for good
    kill_at: int | None = None
    frozen: bool = False  # all but the head
    raised: bool = False
    rates: list = field(default_factory=list)  # as applied

    def train(self, loop, **arguments):
        """To the end, with a resume from the latest checkpoint after a kill."""
        disk = self.folder.with_name(f"{self.folder.name}-at-the-kill")
        self.folder.mkdir(exist_ok=True)
        self.on_kill = lambda: shutil.copytree(self.folder, disk)
        try:
            with contextlib.suppress(Killed):
                return self._train(loop, **arguments)
            shutil.rmtree(self.folder)  # a killed process cleans nothing up
            disk.rename(self.folder)
            self.kill_at = None
            return self._train(loop, **arguments)
        except stabilizer.CollapseError:
            self.raised = True
            return self

    def _train(self, loop, **arguments):
        torch.manual_seed(0)
        self.net = Tiny().requires_grad_(not self.frozen)
        self.net.head.requires_grad_(True).weight.register_hook(self._spoil)
        self.optimizer = Recording(self)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: self._factor(step))
        loop(self, **arguments)
        return self

    def _factor(self, step):
        return 1 if self.jump_at is None or step < self.jump_at else 300

    def _spoil(self, gradient):
        if self.scheduler.last_epoch == self.kill_at:
            self.on_kill()
            raise Killed
        return gradient * math.nan if self.scheduler.last_epoch == self.nan_gradient_at else gradient

    @property
    def loss(self):
        return held_out_loss(self.net.state_dict())

    @property
    def kinds(self):
        return [event.kind for event in self.watcher.events]

    def plain(self):
        monitor = self.watcher = stabilizer.AttentionMonitor(
            self.net, optimizer=self.optimizer, snapshot_dir=self.folder / "kept", **self.options
        )
        parts = {
            "model": self.net,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "monitor": monitor,
        }
        if (path := self.folder / "own.ckpt").exists():
            for name, state in torch.load(path, weights_only=True).items():
                parts[name].load_state_dict(state)
        for step in range(self.scheduler.last_epoch, self.steps):
            with monitor.watch(step):
                (loss := self.net(counting(step))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            monitor.update(step, loss=loss)
            if monitor.should_stop:
                break
            if (step + 1) % SAVE_EVERY == 0 and monitor.healthy:
                torch.save({name: part.state_dict() for name, part in parts.items()}, path)
        monitor.close()

    def lightning(self, callbacks=(), checkpoint=None, **arguments):
        module = harness.Module(self.net)
        module.configure_optimizers = lambda: (
            [self.optimizer],
            [{"scheduler": self.scheduler, "interval": "step"}],
        )
        module.training_step = lambda *_: self.net(counting(module.global_step))
        self.watcher = stabilizer.EntropyCallback(**self.options)
        saver = ModelCheckpoint(self.folder / "own", **checkpoint or {})
        trainer = harness.trainer(
            self.watcher, *callbacks, saver, default_root_dir=self.folder, enable_checkpointing=True,
            max_epochs=-1, max_steps=self.steps, **arguments,
        )  # fmt: skip
        latest = max(self.folder.glob("own/*.ckpt"), key=lambda path: path.stat().st_mtime_ns, default=None)
        trainer.fit(module, harness.loader([0] * SAVE_EVERY), ckpt_path=latest)

    def trainer(self, callbacks=()):
        self.watcher = stabilizer.EntropyTrainerCallback(**self.options)
        arguments = transformers.TrainingArguments(
            self.folder, max_steps=self.steps, per_device_train_batch_size=16, max_grad_norm=0,
            save_steps=SAVE_EVERY, save_total_limit=1, use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        transformers.Trainer(
            Language(self.net),
            arguments,
            train_dataset=[{"tokens": row} for row in counting(0, 16 * self.steps)],
            optimizers=(self.optimizer, self.scheduler),
            callbacks=[self.watcher, *callbacks],
        ).train(transformers.trainer_utils.get_last_checkpoint(self.folder))


class Loop:
    """A plain loop that a test drives a few steps at a time."""

    def __init__(self, net=None, optimizer=None, **options):
        self.net, self.step = net or Tiny(), 0
        self.optimizer = optimizer or torch.optim.AdamW(self.net.parameters(), 0.01)
        self.monitor = stabilizer.AttentionMonitor(self.net, optimizer=self.optimizer, **options)

    def train(self, count, change_loss=lambda loss, step: loss):
        for _ in range(count):
            with self.monitor.watch(self.step):
                (loss := self.net(counting(self.step))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.monitor.update(self.step, loss=change_loss(loss, self.step))
            self.step += 1
        return self

    @property
    def events(self):
        return [(event.step, event.kind) for event in self.monitor.events]


class Recording(torch.optim.AdamW):
    def __init__(self, run):
        super().__init__([weight for weight in run.net.parameters() if weight.requires_grad], LR)
        self.register_step_post_hook(lambda *_: self._note_and_spoil(run))

    def _note_and_spoil(self, run):
        run.rates.append(self.param_groups[0]["lr"])
        if run.scheduler.last_epoch == run.nan_at:
            run.net.head.weight.data.fill_(math.nan)


LOOPS = [Run.plain, Run.lightning, Run.trainer]

"""One small run, in each kind of training loop. It collapses at step 14, unless its rate is low by then."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import accelerate
import lightning
import torch
import transformers
from torch import nn

import stabilizer
from tests.integrations import harness
from tests.models import Tiny, batches

STEPS, ONSET, LR = 24, 14, 0.01


class Fragile(torch.optim.AdamW):
    """Notes each step's rate and the weights before it, and blows the attention up at the onset."""

    def __init__(self, run):
        super().__init__(run.net.parameters(), LR)
        self.run = run

    def step(self, closure=None):
        run, lr = self.run, self.param_groups[0]["lr"]
        run.rates.append(lr)
        run.weights.append(copy.deepcopy(run.net.state_dict()))
        run.before_step(len(run.rates) - 1)
        loss = super().step(closure)
        if run.collapses and self.state[run.net.head.bias]["step"] == ONSET + 1 and lr > LR / 2:
            for block in run.net.blocks:
                block.attn.qkv.weight.data[:32] *= 60
        return loss


@dataclass
class Run:
    """Call one of the loops on it. Without ``options`` nothing watches."""

    folder: Any
    options: dict | None
    collapses: bool = True
    before_step: Any = lambda done: None
    watcher: Any = None  # the monitor or the callback
    rates: list = field(default_factory=list)
    weights: list = field(default_factory=list)

    def __post_init__(self):
        torch.manual_seed(0)
        self.net = Tiny()
        self.optimizer = Fragile(self)

    @property
    def kinds(self):
        return [event.kind for event in self.watcher.events]

    def step_with(self, weights):
        """The step before which the run had these weights."""
        same = [torch.equal(weights["head.bias"], earlier["head.bias"]) for earlier in self.weights]
        torch.testing.assert_close(weights, self.weights[same.index(True)], atol=0, rtol=0)
        return same.index(True)

    def plain(self, resume=None, writer=None):
        """nanoGPT's style: a rate set by hand, accumulation, a GradScaler and clipping."""
        scaler = torch.amp.GradScaler("cpu")

        def train_step(step, batch, watch):
            for group in self.optimizer.param_groups:
                group["lr"] = LR
            for half in batch.chunk(2):
                with watch(step):
                    loss = self.net(half)
                    scaler.scale(loss / 2).backward()
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
            scaler.step(self.optimizer)
            scaler.update()
            self.optimizer.zero_grad()
            return loss

        return self._loop(
            train_step, self.net, resume, optimizer=self.optimizer, scaler=scaler, writer=writer
        )

    def fabric(self, resume=None, loggers=None):
        fabric = lightning.Fabric(accelerator="cpu", loggers=loggers)
        return self.wrapped(*fabric.setup(self.net, self.optimizer), fabric.backward, fabric.log_dict, resume)

    def accelerate(self, resume=None, **logging):
        accelerator = accelerate.Accelerator(cpu=True, project_dir=self.folder, **logging)
        accelerator.init_trackers("run")
        model, optimizer = accelerator.prepare(self.net, self.optimizer)
        self.wrapped(model, optimizer, accelerator.backward, accelerator.log, resume)
        accelerator.end_training()
        return self

    def lightning(self, resume=None, **arguments):
        module = harness.Module(self.net)
        module.configure_optimizers = lambda: self.optimizer
        module.log = lambda *_: None
        callbacks = self._callbacks(stabilizer.EntropyCallback)
        trainer = harness.trainer(
            *callbacks, default_root_dir=self.folder, max_epochs=-1, max_steps=STEPS, **arguments
        )
        trainer.fit(module, harness.loader(batches(STEPS)), ckpt_path=resume)
        return self

    def trainer(self, resume=None, callbacks=(), **arguments):
        defaults = {"save_strategy": "no", "lr_scheduler_type": "constant", "per_device_train_batch_size": 4}
        self.hugging_face = transformers.Trainer(
            Language(self.net),
            transformers.TrainingArguments(
                self.folder, max_steps=STEPS, use_cpu=True, disable_tqdm=True, **defaults | arguments
            ),
            train_dataset=[{"tokens": row} for row in torch.cat(batches(STEPS))],
            eval_dataset=[],
            optimizers=(self.optimizer, None),
            callbacks=[*self._callbacks(stabilizer.EntropyTrainerCallback), *callbacks],
        )
        self.hugging_face.train(resume)
        return self

    def _callbacks(self, kind):
        if self.options is not None:
            self.watcher = kind(every_n_steps=2, **self.options)
        return [self.watcher] if self.watcher else []

    def wrapped(self, model, optimizer, backward, writer, resume):
        def train_step(step, batch, watch):
            with watch(step):
                backward(loss := model(batch))
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return self._loop(train_step, model, resume, optimizer=optimizer, writer=writer)

    def _loop(self, train_step, model, resume, **arguments):
        if self.options is None:
            for step, batch in enumerate(batches(STEPS)):
                train_step(step, batch, nullcontext)
            return self
        monitor = stabilizer.AttentionMonitor(model, every_n_steps=2, **arguments, **self.options)
        self.watcher = monitor
        for step in range(monitor.resume(resume) if resume else 0, STEPS):
            monitor.update(step, loss=train_step(step, batches(STEPS)[step], monitor.watch))
            if monitor.should_stop:
                break
        monitor.close()
        return self


class Language(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens):
        return {"loss": self.net(tokens)}


KINDS = [Run.plain, Run.lightning, Run.trainer]
LOOPS = [*KINDS, Run.fabric, Run.accelerate]

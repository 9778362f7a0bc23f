"""A run that learns, whose batches carry their own faults, in each kind of loop."""

import copy
from contextlib import nullcontext

import torch
import transformers
from torch import nn

import stabilizer
from tests.integrations import harness
from tests.integrations.faults import counting
from tests.models import Tiny

ROWS = 16


class Weighted(Tiny):
    """Takes a weight for each row, through which a batch can have a loss that is not finite."""

    def forward(self, tokens, weights):
        return {"loss": super().forward(tokens) * weights.mean()}


def batch_at(step, fault=None):
    batch = {"tokens": counting(step, ROWS), "weights": torch.ones(ROWS)}
    if fault in ("nan", "inf"):
        batch["weights"][3] = float(fault)
    elif fault == "random":
        batch["tokens"] = torch.randint(11, (ROWS, 9), generator=torch.Generator().manual_seed(step))
    elif fault == "reversed":  # as easy as the usual data, once it has been learned
        batch["tokens"] = 10 - batch["tokens"]
    elif fault == "two rows":
        batch["weights"][[2, 9]] = 20.0
    return batch


def adam(net, **options):
    return torch.optim.AdamW(net.parameters(), 0.01, **options)


class Run:
    """``faults`` has one of `batch_at`'s for some steps. Without ``options``, nothing watches."""

    def __init__(self, faults=(), options=None, *, net=None, optimizer=adam, omit=()):
        torch.manual_seed(0)
        self.net = net() if net else Weighted()
        self.optimizer, self.faults, self.options, self.omit = (
            optimizer(self.net),
            dict(faults),
            options,
            omit,
        )
        self.monitor, self.step = None, 0

    def loss_of(self, batch):
        return self.net(**batch)["loss"]

    def plain(self, steps, *, scaler=None, parts=1, clip=None, replays=True, spoil=None, close=True, **extra):
        """``spoil(run)`` follows each backward pass. The steps in ``omit`` are left out by hand."""
        if self.options is not None and self.monitor is None:
            self.monitor = stabilizer.AttentionMonitor(
                self.net,
                optimizer=self.optimizer,
                loss_fn=self.loss_of if replays else None,
                **self.options | extra,
            )
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        for step in range(self.step, steps):
            self.step = step
            whole, losses = batch_at(self.step, self.faults.get(self.step)), []
            for i in range(parts):
                batch = {name: values.chunk(parts)[i] for name, values in whole.items()}
                with self.monitor.watch(self.step, batch=batch) if self.monitor else nullcontext():
                    losses.append(self.loss_of(batch))
                    scaler.scale(losses[-1] / parts).backward()
            if spoil:
                spoil(self)
            if self.step not in self.omit:
                if clip:
                    scaler.unscale_(self.optimizer)
                    nn.utils.clip_grad_norm_(self.net.parameters(), clip)
                scaler.step(self.optimizer)
                scaler.update()
            self.optimizer.zero_grad()
            if self.monitor:
                self.monitor.update(self.step, loss=torch.stack(losses).mean())
        self.step = steps
        if self.monitor and close:
            self.monitor.close()
        return self

    def lightning(self, steps, folder, *, parts=1, clip=None, **arguments):
        module, self.seen = harness.Module(self.net), []

        def training_step(batch, batch_idx):
            self.seen.append(batch_idx)
            module.log("own_loss", loss := self.loss_of(batch), batch_size=1)
            return loss

        module.training_step, module.configure_optimizers = training_step, lambda: self.optimizer
        self.monitor = stabilizer.EntropyCallback(**self.options)
        batches = [
            {name: values.chunk(parts)[i] for name, values in batch_at(step, self.faults.get(step)).items()}
            for step in range(steps)
            for i in range(parts)
        ]
        trainer = harness.trainer(
            self.monitor,
            default_root_dir=folder,
            accumulate_grad_batches=parts,
            gradient_clip_val=clip,
            **arguments,
        )
        trainer.fit(module, harness.loader(batches))
        return self

    def trainer(self, steps, folder, *, parts=1, clip=None):
        self.monitor = stabilizer.EntropyTrainerCallback(**self.options)
        batches = (batch_at(step, self.faults.get(step)) for step in range(steps))
        rows = [{name: values[i] for name, values in batch.items()} for batch in batches for i in range(ROWS)]
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=ROWS // parts,
            gradient_accumulation_steps=parts,
            max_grad_norm=clip or 0,
            lr_scheduler_type="constant",
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            train_sampling_strategy="sequential",
        )
        self.hugging_face = transformers.Trainer(
            self.net,
            arguments,
            train_dataset=rows,
            optimizers=(self.optimizer, None),
            callbacks=[self.monitor],
        )
        self.hugging_face.train()
        return self

    @property
    def events(self):
        return [(event.step, event.kind, event.cause) for event in self.monitor.events]

    @property
    def state(self):
        return copy.deepcopy((self.net.state_dict(), self.optimizer.state_dict()["state"]))

    @property
    def held_out_loss(self):
        with torch.no_grad():
            return self.net(counting(10**6, 256), torch.ones(1))["loss"].item()


def streak(first, last, fault):
    return dict.fromkeys(range(first, last + 1), fault)


def assert_same(run, other, tolerance=0):
    assert all(weight.isfinite().all() for weight in run.net.parameters())
    torch.testing.assert_close(run.state, other.state, atol=tolerance, rtol=tolerance)

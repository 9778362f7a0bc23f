"""The small runs behind the stored files, and the script that writes them.

    python -m tests.stored.runs tests/stored/format-N

Run it once, with the release that introduces format N. The files stand for what users already have, so they
are never written again. Each comes with what that release did next, for later ones to be compared with.
Pickles name the classes here: do not move or rename them.
"""

import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.cli.app import app
from tests.models import Tiny, batches

SWEEP = ["sweep", "--steps", "4", "--seeds", "1", "--setting", "standard", "--lr", "0.01", "--data"]


class PreTrainedModel(nn.Sequential):
    """Under this name, a model gets σReparam's own `save_pretrained`."""

    def __init__(self):
        # The middle weight is just large enough to have `weight_leaders`.
        super().__init__(nn.Linear(4, 136), nn.Tanh(), nn.Linear(136, 129), nn.Tanh(), nn.Linear(129, 2))

    def save_pretrained(self, state_dict):
        return state_dict


def regress(model, optimizer):
    """One step, and the outputs after it."""
    x = torch.linspace(-1, 1, 24).view(6, 4)
    optimizer.zero_grad()
    (model(x) - x[:, :2]).square().mean().backward()
    optimizer.step()
    return model(x).detach()


def sharpening(monitor, model, steps):
    """No training: attention is sharpened by hand from step 10 on."""
    start = model.blocks[0].attn.qkv.weight.detach().clone()
    for step in steps:
        for block in model.blocks:
            block.attn.qkv.weight.data = start * 1.6 ** max(0, step - 10)
        with monitor.watch(step):
            model(batches(1)[0])
        monitor.update(step, loss=3.0 if step == 0 else 2.0, lr=0.1)


def seeded_tiny():
    torch.manual_seed(0)
    return Tiny(width=8)


class Jolted(lightning.LightningModule):
    """Healthy, until its attention's weights are blown up before steps 10 and 22."""

    def __init__(self):
        super().__init__()
        self.net = seeded_tiny()

    def on_train_batch_start(self, *_):
        if self.global_step in (10, 22):
            for block in self.net.blocks:
                block.attn.qkv.weight.data[:16] *= 60

    def training_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def fit_jolted(*callbacks, ckpt_path=None, **options):
    module, callback = Jolted(), stabilizer.EntropyCallback(2, "rescue", **options)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=8,
        callbacks=[callback, *callbacks],
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, torch.utils.data.DataLoader(batches(4), batch_size=None), ckpt_path=ckpt_path)
    return module, callback


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = seeded_tiny()

    def forward(self, tokens):
        return {"loss": self.net(tokens)}


def train_language(folder, *, checkpoint=None):
    callback = stabilizer.EntropyTrainerCallback(every_n_steps=2)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=24,
        learning_rate=8.0,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=20,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"tokens": row} for row in batches(1, size=32)[0]]
    transformers.Trainer(Language(), arguments, train_dataset=data, callbacks=[callback]).train(checkpoint)
    return callback


def sweep(folder, *options):
    text = folder.parent / "text.txt"
    text.write_text("to be or not to be " * 99)
    app([*SWEEP, str(text), "--out", str(folder), *options], standalone_mode=False)
    text.unlink()


def write_all():
    """Into the working folder, by relative paths, so that no file names a place on this machine."""
    expected = {}

    torch.manual_seed(0)
    model = stabilizer.sigma_reparam(PreTrainedModel(), gamma=1.0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    outputs = [regress(model, optimizer) for _ in range(3)][-1]
    optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "wrapped.pt")
    torch.save(model, "pickled.pt")
    expected["outputs"], expected["next_outputs"] = outputs.tolist(), regress(model, optimizer).tolist()

    with SummaryWriter("events") as writer:
        model = seeded_tiny()
        sharpening(
            monitor := stabilizer.AttentionMonitor(model, every_n_steps=2, writer=writer), model, range(25)
        )
    next(Path("events").iterdir()).rename("events/events.out.tfevents.0")
    expected["monitor_events"] = [asdict(event) for event in monitor.events]
    model = seeded_tiny()
    sharpening(monitor := stabilizer.AttentionMonitor(model, every_n_steps=2), model, range(18))
    torch.save(monitor.state_dict(), "monitor.pt")

    module, callback = fit_jolted(ModelCheckpoint("all", "{step}", save_top_k=-1))
    checkpoint = torch.load("all/step=24.ckpt")
    checkpoint["callbacks"] = {"EntropyCallback": checkpoint["callbacks"]["EntropyCallback"]}  # no paths
    torch.save(checkpoint, "mid-rescue.ckpt")
    shutil.rmtree("all")
    expected["rescue_events"] = [(event.step, event.kind) for event in callback.events]
    expected["rescue_lr"], expected["rescue_bias"] = callback.latest.lr, module.net.head.bias.tolist()

    train_language("all")
    Path("all/checkpoint-20").rename("checkpoint-20")
    Path("checkpoint-20/training_args.bin").unlink()  # transformers' own pickle, which a resume does not read
    shutil.rmtree("all")

    sweep(Path("sweep"))
    Path("sweep/sweep.png").unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    from tests.stored.runs import write_all  # under the name that the pickles must carry

    torch.set_num_threads(1)
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    write_all()

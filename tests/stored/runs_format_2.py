"""The small runs behind the stored files of format 2, and the script that wrote them at commit 294eba0.

    python -m tests.stored.runs_format_2 tests/stored/format-2

As with runs.py, the files are never written again, and each comes with what that release did next.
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
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stabilizer
from tests.integrations.harness import selective
from tests.models import batches
from tests.sharded.launch import on_ranks
from tests.stored.runs import Jolted, Language, PreTrainedModel, regress, seeded_tiny

STEPS, SAVED_AT = 32, 20


class JoltedOnce(Jolted):
    def on_train_batch_start(self, *_):
        if self.global_step == 10:
            jolt(self.net)


def fit(action, *callbacks, logger=False, ckpt_path=None):
    """Lightning."""
    module, callback = JoltedOnce(), stabilizer.EntropyCallback(2, action)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=STEPS // 4,
        callbacks=[callback, *callbacks],
        logger=logger,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, torch.utils.data.DataLoader(batches(4), batch_size=None), ckpt_path=ckpt_path)
    return module.net, callback


@torch.no_grad()
def jolt(model):
    for block in model.blocks:
        block.attn.qkv.weight.mul_(60)


def build(*, sharded=False, **options):
    """Its attention is as a pretrained model's, so a rescue adds no σReparam."""
    model = selective(seeded_tiny())
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return (
        model,
        optimizer,
        stabilizer.AttentionMonitor(model, optimizer=optimizer, every_n_steps=2, **options),
    )


def train(model, optimizer, monitor, steps, *, jolt_at=10):
    """A plain loop."""
    for step in steps:
        if step == jolt_at:
            jolt(model)
        with monitor.watch(step):
            (loss := model(batches(4)[step % 4])).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.update(step, loss=loss)
        if monitor.should_stop:
            break


class Jolt(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 10:
            jolt(model.net)


def train_language(folder, action, *, checkpoint=None):
    """The Trainer."""
    model, callback = Language(), stabilizer.EntropyTrainerCallback(every_n_steps=2, on_collapse=action)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        save_steps=SAVED_AT,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"tokens": row} for row in batches(1, size=32)[0]]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback, Jolt()]).train(checkpoint)
    return model.net, callback


def outcome(model, watcher):
    return {
        "events": [[event.step, event.kind] for event in watcher.events],
        "lr": watcher.latest.lr,
        "bias": model.head.bias.tolist(),
    }


def stop_sharded(_, folder):
    os.chdir(folder)
    train(*(run := build(sharded=True, on_collapse="stop", snapshot_dir="all")), range(STEPS))
    return run[2].checkpoint_path


def write_all():
    """Into the working folder, by relative paths, so that no file names a place on this machine."""
    expected = {}

    for action, name in (("repair", "repaired"), ("rescue", "rescued")):
        loggers = [TensorBoardLogger("all", "board"), CSVLogger("all", "table")]
        model, callback = fit(action, ModelCheckpoint("all", "{step}", save_top_k=-1), logger=loggers)
        checkpoint = torch.load(f"all/step={SAVED_AT}.ckpt")
        checkpoint["callbacks"] = {"EntropyCallback": checkpoint["callbacks"]["EntropyCallback"]}  # no paths
        torch.save(checkpoint, f"{name}.ckpt")
        expected[f"{name}.ckpt"] = outcome(model, callback)
        if action == "repair":
            Path("events").mkdir()
            next(Path("all/board/version_0").glob("events.*")).rename("events/events.out.tfevents.0")
            Path("all/table/version_0/metrics.csv").rename("metrics.csv")
            expected["logs"] = [asdict(event) for event in callback.events]
        shutil.rmtree("all")

        train(*(run := build(on_collapse=action)), range(SAVED_AT))
        torch.save([part.state_dict() for part in run], f"{name}.pt")
        train(*run, range(SAVED_AT, STEPS))
        expected[f"{name}.pt"] = outcome(run[0], run[2])

    expected["checkpoint-20"] = outcome(*train_language("all", "repair"))
    Path("all/checkpoint-20").rename("checkpoint-20")
    Path("checkpoint-20/training_args.bin").unlink()  # transformers' own pickle, which a resume does not read
    shutil.rmtree("all")

    for name in ("stopped.ckpt", "stopped-sharded.ckpt"):
        if name == "stopped.ckpt":
            train(*(run := build(on_collapse="stop", snapshot_dir="all")), range(STEPS))
            Path(run[2].checkpoint_path).rename(name)
        else:
            Path(on_ranks(2, stop_sharded, os.getcwd())[0]).rename(name)
        shutil.rmtree("all")
        model, _, monitor = run = build(max_lr=1e-3)
        train(*run, range(first_step := monitor.resume(name), STEPS), jolt_at=None)
        expected[name] = outcome(model, monitor) | {"first_step": first_step}

    torch.manual_seed(0)
    model = PreTrainedModel()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    for _ in range(3):
        regress(model, optimizer)
    optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "in-optimizer.pt")
    torch.save((model, optimizer), "pickled-with-optimizer.pt")
    expected["in-optimizer.pt"] = regress(model, optimizer).tolist()

    torch.manual_seed(0)
    model = stabilizer.sigma_reparam(PreTrainedModel(), gamma=1.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        regress(model, optimizer)
    optimizer.zero_grad()
    torch.save(model, "pickled.pt")
    expected["pickled.pt"] = regress(model, optimizer).tolist()

    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    from tests.stored.runs_format_2 import write_all  # under the name that the other processes import

    torch.set_num_threads(1)
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    write_all()

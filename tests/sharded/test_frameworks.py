"""Sharded runs through Lightning and the Trainer."""

from functools import cache
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import stabilizer
from tests.integrations import harness
from tests.sharded.decoder import STEPS, Decoder, adam, loss_of, tokens
from tests.sharded.launch import on_ranks
from tests.sharded.lightning_fsdp import assert_ends_alike, assert_equal_one_process, fsdp_runs
from tests.sharded.scenarios import ACTIONS, scenario, without_sigma_reparam, without_update_limit
from tests.sharded.stacks import alone, shard, split_heads, zero_config

pytestmark = pytest.mark.sharded


class Module(lightning.LightningModule):
    def __init__(self, *, collapses=True, reparam=False):
        super().__init__()
        self.net, self.collapses, self.reparam = Decoder(), collapses, reparam

    def configure_model(self):
        shard(split_heads(self.net, self.device_mesh["tensor_parallel"]), self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = adam(self.parameters(), collapses=self.collapses)
        if self.reparam:
            stabilizer.sigma_reparam(self, optimizer=optimizer, gamma=1.0)
        return optimizer

    def training_step(self, *_):
        batch = tokens(self.global_step).chunk(2)[self.device_mesh.get_local_rank("data_parallel")]
        return loss_of(self.net(batch[:, :-1]), batch[:, 1:])

    validation_step = training_step  # whose sanity check leaves FSDP's outermost weights gathered


def fit(folder, action, *, resume=None, save=False, **options):
    callback = stabilizer.EntropyCallback(2, action, snapshot_dir=folder / "kept")
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=True)
    trainer = harness.trainer(
        callback,
        *[saver] * save,
        devices=4,
        strategy=ModelParallelStrategy(2, 2, process_group_backend="gloo"),
        use_distributed_sampler=False,
        enable_checkpointing=save,
        max_epochs=STEPS // 2 if options.get("collapses", True) else 3,
        check_val_every_n_epoch=4,
    )
    data = harness.loader([0, 0])
    trainer.fit(Module(**options), data, data, ckpt_path=resume)
    return callback.events, callback.latest, callback.checkpoint_path


def lightning_runs(folder):
    runs = {action: fit(folder, action, save=action == "repair") for action in ACTIONS}
    runs["resumed"] = fit(folder, "repair", resume=folder / "step=14.ckpt")
    runs["from stop"] = fit(folder, "warn", resume=runs["stop"][2])
    for action in ("warn", "stop"):
        runs[f"σReparam, {action}"] = fit(folder, action, collapses=False, reparam=True)
    return runs


@cache
def model_parallel():
    return on_ranks(4, lightning_runs)[0]


@pytest.mark.parametrize("action", ACTIONS)
def test_lightning_with_fsdp2_and_tensor_parallelism_equals_one_process(action):
    assert_ends_alike(model_parallel()[action], scenario(alone, action))


def test_lightning_resumes_after_a_repair_and_from_a_stop():
    runs = model_parallel()
    assert (runs["resumed"][0], runs["resumed"][1].loss) == (runs["repair"][0], runs["repair"][1].loss)
    again, first = ([e for e in runs[name][0] if e.kind != "spike"] for name in ("from stop", "stop"))
    assert again[:2] == first[:2]


def test_lightning_with_sigma_reparam_is_unchanged_by_the_checkpoint_before_the_first_step():
    runs = model_parallel()
    assert_ends_alike(runs["σReparam, warn"], scenario(alone, "σReparam"))
    assert runs["σReparam, stop"][1].loss == runs["σReparam, warn"][1].loss


def test_lightning_with_fsdp1_equals_one_process():
    assert_equal_one_process(on_ranks(2, fsdp_runs, "cpu")[0])


class Language(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Decoder().float()

    def forward(self, batch):
        return {"loss": loss_of(self.net(batch[:, :-1]), batch[:, 1:])}


class Trainer(transformers.Trainer):
    def create_optimizer(self, model=None):
        """Under DeepSpeed, one that is passed in is thrown away."""
        self.optimizer = self.optimizer or adam(self.model.parameters(), collapses=True)
        return self.optimizer


def trainer_run(folder, action, *, resume=None, size=4, **arguments):
    arguments = transformers.TrainingArguments(
        folder / action,
        max_steps=STEPS,
        use_cpu=True,
        disable_tqdm=True,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        per_device_train_batch_size=size,
        train_sampling_strategy="sequential",
        save_steps=14,
        **arguments,
    )
    model, callback = Language(), stabilizer.EntropyTrainerCallback(every_n_steps=2, on_collapse=action)
    data = [{"batch": row} for step in range(STEPS) for row in tokens(step)]
    Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train(resume)
    return callback.events, callback.latest, callback.checkpoint_path


def deepspeed_runs(folder, stage):
    options = {"size": 2, "deepspeed": zero_config(stage), "ddp_backend": "gloo"}
    runs = {action: trainer_run(folder, action, **options) for action in ACTIONS}
    runs["resumed"] = trainer_run(folder, "repair", resume=str(folder / "repair/checkpoint-14"), **options)
    return runs, [path.name for path in Path(runs["stop"][2]).rglob("*optim_states.pt")]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_trainer_with_deepspeed_equals_one_process(stage, tmp_path):
    runs, shards = on_ranks(2, deepspeed_runs, stage)[0]
    assert len(shards) == 2
    for action in ACTIONS:
        with without_sigma_reparam(), without_update_limit(), harness.time_to_spare():
            events, latest, _ = trainer_run(tmp_path, action)
        assert [(e.step, e.kind) for e in runs[action][0]] == [(e.step, e.kind) for e in events]
        assert events[3].kind in ("warning", "rescued", "repaired")
        assert runs[action][1].loss == pytest.approx(latest.loss, rel=1e-3)
    assert (runs["resumed"][0], runs["resumed"][1].loss) == (runs["repair"][0], runs["repair"][1].loss)

"""The decoder under Lightning's FSDPStrategy, with each rank as a node of its own."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel

import stabilizer
from stabilizer.distributed import rank
from tests.integrations import harness
from tests.sharded.decoder import STEPS, Block, Decoder, adam, loss_of, tokens
from tests.sharded.scenarios import ACTIONS, scenario, without_sigma_reparam, without_update_limit
from tests.sharded.stacks import in_halves


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Decoder()

    def configure_optimizers(self):
        return adam(self.parameters(), collapses=True)

    def training_step(self, *_):
        batch = tokens(self.global_step).chunk(2)[rank()].to(self.trainer.strategy.root_device)
        return loss_of(self.net(batch[:, :-1]), batch[:, 1:])

    validation_step = training_step


class FSDPAnywhere(FSDPStrategy):
    """Lightning refuses its own class on a CPU, where FSDP has to be told the device."""

    def _setup_model(self, model):
        if self.root_device.type == "cpu":
            model = FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)
        return super()._setup_model(model)


def fit(folder, accelerator, action, *, resume=None, save=False):
    callback = stabilizer.EntropyCallback(2, action, snapshot_dir=folder / "kept")
    saved_as = "sharded" if accelerator == "cpu" else "full"  # which crashes torch on a CPU
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=True)
    trainer = harness.trainer(
        callback,
        *[saver] * save,
        accelerator=accelerator,
        devices=1,
        num_nodes=2,
        strategy=FSDPAnywhere(auto_wrap_policy={Block}, state_dict_type=saved_as),
        use_distributed_sampler=False,
        enable_checkpointing=save,
        max_epochs=STEPS // 2,
        check_val_every_n_epoch=4,
    )
    data = harness.loader([0, 0])
    trainer.fit(Module(), data, data, ckpt_path=resume)
    return callback.events, callback.latest, callback.checkpoint_path


def fsdp_runs(folder, accelerator):
    os.environ |= {"NODE_RANK": str(rank()), "LOCAL_RANK": "0"}
    runs = {action: fit(folder, accelerator, action, save=action == "repair") for action in ACTIONS}
    return runs | {"resumed": fit(folder, accelerator, "repair", resume=folder / "step=14.ckpt")}


def assert_equal_one_process(runs):
    """Lightning makes the weights float32, whose rounding a collapsed run magnifies."""
    for action in ACTIONS:
        with without_sigma_reparam(), without_update_limit():
            assert_ends_alike(runs[action], scenario(in_halves, action), rel=1e-3, atol=1e-3)
    assert runs["resumed"][0] == runs["repair"][0]
    assert runs["resumed"][1].loss == pytest.approx(runs["repair"][1].loss, rel=1e-6)


def assert_ends_alike(run, expected, *, rel=0, atol=1e-4):
    (events, latest, _), last = run, list(expected["samples"].values())[-1]
    events = [e for e in events if "has ended with a higher loss" not in e.message]  # the scenario never ends
    assert [(e.step, e.kind) for e in events] == [(e.step, e.kind) for e in expected["events"] or ()]
    assert (latest.step, latest.loss) == (last.step, pytest.approx(last.loss, abs=atol, rel=rel))
    for ours, theirs in zip(latest.layers.values(), last.layers.values(), strict=True):
        torch.testing.assert_close(ours.entropy, theirs.entropy, atol=atol, rtol=0)

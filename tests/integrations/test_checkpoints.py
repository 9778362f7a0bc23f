"""The last good checkpoint survives, and one that is offered as good is good and whole."""

import copy
import fnmatch
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from transformers import TrainerCallback

import stabilizer
from stabilizer.integrations.last_good import LastGoodCheckpoint
from tests.integrations import harness
from tests.integrations.faults import LOOPS, TRAINED, Loop, Run, checkpoint_losses

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


def good(folder):
    return sorted(name for name, loss in checkpoint_losses(folder).items() if loss < TRAINED)


@pytest.mark.parametrize("action", ["stop", "raise", "repair"])
def test_a_stop_makes_lightning_write_nothing(action, tmp_path):
    run = Run(tmp_path, {"on_collapse": action}, nan_at=35)
    run.train(Run.lightning, checkpoint={"save_last": True, "save_on_exception": True})
    assert sorted(checkpoint_losses(tmp_path / "own")) == ["epoch=1-step=30.ckpt", "last.ckpt"]
    assert len(good(tmp_path / "own")) == 2


@pytest.mark.parametrize(
    ("checkpoint", "kept"),
    [
        ({}, "epoch=1-step=30.ckpt"),
        ({"save_last": True}, "epoch=1-step=30.ckpt"),
        ({"save_last": "link"}, "epoch=1-step=30.ckpt"),
        ({"filename": "model"}, "step=30-model.ckpt"),  # which is overwritten in place
        ({"monitor": "step", "mode": "max", "save_top_k": 2}, "epoch=1-step=30.ckpt"),
    ],
)
def test_the_last_good_checkpoint_outlives_lightnings_rotation(checkpoint, kept, tmp_path):
    Run(tmp_path, {}, steps=60, nan_at=42).train(Run.lightning, checkpoint=checkpoint)
    assert good(tmp_path) == [f"own/_last-good/{kept}"]


@pytest.mark.parametrize("kill_at", [None, 33, 50], ids=["unbroken", "killed before", "killed after"])
def test_the_last_good_checkpoint_outlives_the_trainers_rotation(kill_at, tmp_path):
    Run(tmp_path / "run", {}, steps=60, nan_at=42, kill_at=kill_at).train(Run.trainer)
    assert good(tmp_path / "run") == ["_last-good/checkpoint-30"]


@pytest.mark.parametrize("loop", LOOPS[1:])
def test_the_kept_checkpoint_goes_once_there_is_a_later_good_one(loop, tmp_path):
    run = Run(tmp_path, {"on_collapse": "rescue"}, steps=105, nan_at=42).train(loop)
    assert "rescued" in run.kinds and len(good(tmp_path)) == len(checkpoint_losses(tmp_path)) == 1


def test_no_second_name_is_left_for_a_checkpoint_that_is_still_there(tmp_path):
    Run(tmp_path, {}, steps=45, nan_at=42).train(Run.lightning, checkpoint={"save_top_k": -1})
    assert not list(tmp_path.rglob("_last-good"))


def test_the_last_good_checkpoint_is_kept_in_an_object_store():
    storage, keeper = fsspec.filesystem("memory"), LastGoodCheckpoint()
    storage.pipe("/kept/last.ckpt", b"good")
    keeper.after_good_save("memory://kept/last.ckpt", 7)
    keeper.before_bad_save("memory://kept/last.ckpt")
    storage.pipe("/kept/last.ckpt", b"ruined")
    keeper.close()
    assert storage.cat("/kept/_last-good/step=7-last.ckpt") == b"good"


def test_the_trainer_would_upload_no_checkpoint_of_ours(tmp_path):
    run = Run(tmp_path, {"on_collapse": "stop"}, nan_at=22).train(Run.trainer)
    assert fnmatch.fnmatch(str(Path(run.watcher.checkpoint_path).relative_to(tmp_path)), "_*")


def test_lightnings_asynchronous_saving_leaves_a_whole_checkpoint(tmp_path):
    run = Run(tmp_path, {"on_collapse": "stop"}, nan_at=42).train(
        Run.lightning, plugins=[AsyncCheckpointIO()]
    )
    assert Path(run.watcher.checkpoint_path).name in good(tmp_path)


@pytest.mark.parametrize("how", ["file", "folder", "two files", "future"])
def test_a_checkpoint_has_its_name_only_once_it_is_whole(how, tmp_path):
    def write(path):
        if how == "folder":
            Path(path).mkdir()
        Path(path, "part" * (how == "folder")).write_text("whole")
        if how == "two files":
            Path(f"{path}.optimizer").write_text("whole")
        named.append(len(list(tmp_path.glob("*.ckpt"))))  # what a kill would leave now

    named, save = [], (lambda path: ThreadPoolExecutor(1).submit(write, path)) if how == "future" else write
    Loop(on_collapse="stop", snapshot_dir=tmp_path, save_checkpoint=save).train(41)
    assert named == [0, 1, 2, 2] and not list(tmp_path.glob("*partial*"))
    assert len(list(tmp_path.iterdir())) == (4 if how == "two files" else 2)


def test_a_saver_that_writes_nothing_costs_no_earlier_checkpoint(tmp_path):
    def save(path):
        if len(list(tmp_path.iterdir())) < 2:
            Path(path).touch()

    with pytest.warns(match="wrote nothing there"):
        Loop(on_collapse="stop", snapshot_dir=tmp_path, save_checkpoint=save).train(51)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("action", ["stop", "rescue"])
@pytest.mark.parametrize("fault", ["nan", "jump"])
def test_a_state_that_was_ruined_between_samples_is_never_gone_back_to(action, fault, tmp_path):
    sick = Loop().train(43)
    sick.optimizer.param_groups[0]["lr"] *= math.nan if fault == "nan" else 300
    sick.train(1).optimizer.param_groups[0]["lr"] = 0.01 if fault == "nan" else 3.0
    resumed = Loop(on_collapse=action, snapshot_dir=tmp_path)
    for name in ("net", "optimizer", "monitor"):
        getattr(resumed, name).load_state_dict(copy.deepcopy(getattr(sick, name).state_dict()))
    resumed.step = sick.step
    while not resumed.monitor.should_stop and resumed.step < 99:
        resumed.train(1)
    assert resumed.monitor.should_stop and resumed.monitor.checkpoint_path is None
    assert "rescued" not in dict(resumed.events).values()


@pytest.mark.parametrize(("onset", "left"), [(23, [17]), (28, [17, 21]), (2, [0, 1])])
def test_stop_also_leaves_its_newer_checkpoint_if_that_is_confirmed_or_holds_most_of_the_run(
    onset, left, tmp_path
):
    with harness.scripted(onset, 40):
        loop = Loop(on_collapse="stop", snapshot_dir=tmp_path, every_n_steps=2)
    with mock.patch("stabilizer.remedies.stop.is_snapshot_due", lambda step, _: step in (1, 17, 21)):
        loop.train(41)
    assert sorted(torch.load(path)["step"] for path in tmp_path.iterdir()) == left
    assert all(str(path) in loop.monitor.events[-1].message for path in tmp_path.iterdir())


@pytest.mark.parametrize("loop", LOOPS[1:])
def test_the_checkpoint_of_a_run_that_had_no_monitor_is_kept(loop, tmp_path):
    options = {"checkpoint": {"filename": "m"}} if loop is Run.lightning else {}
    with mock.patch.multiple(stabilizer, EntropyCallback=Callback, EntropyTrainerCallback=TrainerCallback):
        Run(tmp_path, {}, steps=30).train(loop, **options)
    Run(tmp_path, {}, steps=45, nan_at=33).train(loop, **options)
    assert ["_last-good" in name for name in good(tmp_path)] == [True]


def test_a_later_checkpoint_of_the_weights_alone_is_no_substitute_for_a_whole_one(tmp_path):
    weights = ModelCheckpoint(tmp_path / "weights", every_n_train_steps=10, save_weights_only=True)
    Run(tmp_path, {}, steps=60, nan_at=42).train(Run.lightning, callbacks=[weights])
    assert good(tmp_path) == [
        "own/_last-good/epoch=1-step=30.ckpt",
        "weights/_last-good/epoch=2-step=40.ckpt",
    ]


def test_a_save_at_an_exception_does_not_overwrite_the_only_good_checkpoint(tmp_path):
    class Crash(Callback):
        def on_train_batch_start(self, trainer, *_):
            assert trainer.global_step < 37

    checkpoint = {"filename": "m", "enable_version_counter": False, "save_on_exception": True}
    with pytest.raises(AssertionError):
        Run(tmp_path, {}, nan_at=35).train(Run.lightning, callbacks=[Crash()], checkpoint=checkpoint)
    assert good(tmp_path) == ["own/_last-good/step=30-m.ckpt"]


def test_stop_keeps_no_checkpoint_of_the_step_at_which_the_rate_jumped(tmp_path):
    loop = Loop(on_collapse="stop", snapshot_dir=tmp_path).train(50)
    loop.optimizer.param_groups[0]["lr"] *= 300
    loop.train(1)
    assert len(good(tmp_path)) == len(checkpoint_losses(tmp_path)) == 2

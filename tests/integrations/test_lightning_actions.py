import math
import shutil
from pathlib import Path
from unittest import mock

import lightning.pytorch
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.optim import lr_scheduler

import stabilizer
from stabilizer.remedies import rescue
from tests.integrations.harness import NO_LIMIT, History, Module, assert_identical, fit, scripted, selective
from tests.models import Tiny


def kinds(callback):
    return [event.kind for event in callback.events]


def assert_rolled_back(history, step, before):
    """The state before ``step`` is that of some step up to ``before``."""
    now = history.before[step]
    earlier = [
        s
        for s in range(before + 1)
        if torch.equal(history.before[s][0]["net.head.bias"], now[0]["net.head.bias"])
    ]
    assert earlier
    torch.testing.assert_close(now, history.before[earlier[0]], atol=0, rtol=0)


@pytest.mark.parametrize("action", ["stop", "rescue"])
def test_a_quiet_run_is_bit_identical_and_leaves_no_file(action, tmp_path):
    with scripted(99):
        assert_identical(fit(stabilizer.EntropyCallback(2, action, snapshot_dir=tmp_path)), fit())
    assert not list(tmp_path.iterdir())


def test_stop_leaves_a_checkpoint_from_before_the_onset_that_resumes(tmp_path):
    callback, history = stabilizer.EntropyCallback(2, "stop"), History()
    with scripted(7, 10):
        module = fit(callback, history, count=20, default_root_dir=tmp_path)
    assert module.trainer.global_step == 11
    assert list(tmp_path.iterdir()) == [Path(callback.checkpoint_path)]
    assert callback.checkpoint_path in callback.events[-1].message
    checkpoint = torch.load(callback.checkpoint_path)
    assert 0 < checkpoint["global_step"] <= 7
    torch.testing.assert_close(
        checkpoint["state_dict"], history.before[checkpoint["global_step"]][0], atol=0, rtol=0
    )

    again = stabilizer.EntropyCallback(2, "stop")
    with scripted(99):
        module = fit(again, count=20, default_root_dir=tmp_path, ckpt_path=callback.checkpoint_path)
    assert (module.trainer.global_step, again.events) == (20, [])
    assert list(tmp_path.iterdir()) == [Path(callback.checkpoint_path)]


def test_an_alarm_at_the_first_step_still_leaves_a_checkpoint(tmp_path):
    callback = stabilizer.EntropyCallback(2, "stop", snapshot_dir=tmp_path)
    with scripted(0, 0):
        fit(callback)
    assert_identical(
        fit(ckpt_path=callback.checkpoint_path, build=lambda: Module(Tiny())),
        fit(build=lambda: Module(Tiny())),
    )


@pytest.mark.parametrize("least", [{"min_steps": 12}, {"min_epochs": 1}])
def test_a_stop_does_not_wait_for_the_trainers_minimum(least, tmp_path):
    with scripted(3, 4):
        trainer = fit(stabilizer.EntropyCallback(2, "stop", snapshot_dir=tmp_path), **least).trainer
    assert trainer.global_step == 5
    assert {name: getattr(trainer, name) for name in least} == least


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("wrap", [lambda net: net, stabilizer.sigma_reparam], ids=["plain", "reparam"])
def test_every_rollback_restores_the_same_model_and_optimizer(on_disk, wrap, tmp_path):
    callback, history = (
        stabilizer.EntropyCallback(2, "rescue", snapshot_dir=tmp_path if on_disk else None),
        History(),
    )
    with scripted(7, 10, 14):
        module = fit(callback, history, count=18, build=lambda: Module(wrap(selective())))
    assert kinds(callback) == ["collapse", "rescued"] * 2
    assert module.trainer.global_step == 18
    assert history.before[11][1]  # Adam had moments by then
    assert_rolled_back(history, 11, 7)
    assert_rolled_back(history, 15, 7)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.9),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 11, 0.01),  # drops below the ceiling
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40),
    ],
)
def test_the_rate_is_lowered_and_warmed_up_under_any_scheduler(schedule):
    class Recording(torch.optim.SGD):
        def step(self, closure):
            rates.append(self.param_groups[0]["lr"])
            return super().step(closure)

    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = Recording(self.parameters(), 0.01)
            return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    rates, callback = [], stabilizer.EntropyCallback(2, "rescue", **NO_LIMIT)
    with scripted(3, 4), mock.patch.multiple(rescue, _MIN_WARMUP=4, _MAX_WARMUP=4):
        fit(build=lambda: Scheduled(selective()), count=13)
        fit(callback, build=lambda: Scheduled(selective()), count=13)
    scheduled, applied = rates[:13], rates[13:]
    ceiling = max(scheduled[2], scheduled[4]) / 8  # the last safe sample, and the alarm's
    ceilings = [math.inf] * 5 + [ceiling * share for share in (0.25, 0.5, 0.75, 1, 1, 1, 1, 1)]
    # Under a quarter of its peak the schedule takes the ceiling along, unless it drops there all at once.
    shares = [min(1, 4 * lr / max(scheduled[1:])) if lr > 1e-4 else 1 for lr in scheduled]
    lowered = [top * share for top, share in zip(ceilings, shares, strict=True)]
    assert applied == pytest.approx([*map(min, scheduled, lowered)])
    assert callback.latest.lr == pytest.approx(rates[-1])


def test_only_a_second_rescue_cuts_the_learning_rate_from_what_the_limit_let_through():
    callback, scales = stabilizer.EntropyCallback(2, "rescue", on_event=lambda _: note()), []

    def note():
        scales.append(callback._monitor.latest.update_scale)

    with scripted(0, 4, 10):
        fit(callback, count=16)
    first, second = (event.message for event in callback.events if event.kind == "rescued")
    assert "limit_updates is on, and the learning rate stays" in first and scales[-1] < 1
    assert f"warms up over 30 steps to {0.01 * scales[-1] / 4:.3g}," in second


def test_rescue_gives_up_and_stops_on_the_last_safe_weights():
    callback, history = stabilizer.EntropyCallback(2, "rescue"), History()
    with scripted(1, *range(2, 30, 2)):
        module = fit(callback, history, count=30, build=lambda: Module(selective()))
    assert kinds(callback).count("rescued") == 3
    assert "giving up" in callback.events[-1].message
    assert module.trainer.global_step == 9
    assert any(torch.equal(module.net.head.bias, history.before[step][0]["net.head.bias"]) for step in (0, 1))


@pytest.mark.parametrize("saved_at", [8, 12], ids=["between onset and alarm", "after the remedy"])
@pytest.mark.parametrize("action", ["rescue", "repair"])
def test_a_remedy_carries_on_from_a_checkpoint_whose_process_is_gone(action, saved_at, tmp_path):
    def run(*callbacks, **options):
        callback = stabilizer.EntropyCallback(2, action, snapshot_dir=tmp_path / "snapshots")
        with scripted(5, 10):
            return callback, fit(
                callback, *callbacks, build=lambda: Module(Tiny()), count=4, max_epochs=4, **options
            )

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    whole, unbroken = run(saver, enable_checkpointing=True)
    shutil.rmtree(tmp_path / "snapshots", ignore_errors=True)
    resumed, module = run(ckpt_path=tmp_path / f"step={saved_at}.ckpt")
    assert resumed.events == whole.events
    assert_identical(module, unbroken)


def test_there_are_never_more_than_two_snapshots_and_a_full_disk_loses_none(tmp_path):
    def save(state, path):
        counts.append(len(list(tmp_path.glob("*/*"))))
        original(state, path)
        if len(counts) > 3:
            raise OSError("disk full")

    counts, original, history = [], torch.save, History()
    callback = stabilizer.EntropyCallback(2, "rescue", snapshot_dir=tmp_path)
    with scripted(9, 10), mock.patch("torch.save", save), pytest.warns(match="snapshot.*disk full"):
        fit(callback, history, build=lambda: Module(selective()))
    assert max(counts) == 1
    assert_rolled_back(history, 11, 9)


def test_a_lost_snapshot_stops_the_run_with_a_message(tmp_path):
    class Remove(lightning.pytorch.Callback):
        def on_train_batch_start(self, *_):
            for path in tmp_path.glob("*/*"):
                path.unlink()

    callback = stabilizer.EntropyCallback(2, "rescue", snapshot_dir=tmp_path)
    with scripted(0, 2):
        fit(callback, Remove())
    assert "snapshot cannot be read" in callback.events[-1].message


def test_an_optimizer_without_a_rate_is_refused():
    class NoRate(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.param_groups[0]["lr"] = None
            return optimizer

    with pytest.raises(ValueError, match="Give it an lr"):
        fit(stabilizer.EntropyCallback(on_collapse="rescue"), build=NoRate)


@pytest.mark.parametrize("action", ["rescue", "repair"])
def test_a_sharding_strategy_is_refused_at_set_up(action):
    strategy = DeepSpeedStrategy.__new__(DeepSpeedStrategy)  # which needs no DeepSpeed
    with pytest.raises(ValueError, match=r'DeepSpeedStrategy.*ModelParallelStrategy.*on_collapse="stop"'):
        stabilizer.EntropyCallback(on_collapse=action).setup(mock.Mock(strategy=strategy), None, "fit")

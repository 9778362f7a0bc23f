"""Each action in each kind of loop, with the real detector."""

import copy
import pickle
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import stabilizer
from tests.integrations import harness
from tests.integrations.harness import assert_identical
from tests.integrations.loops import KINDS, LOOPS, LR, ONSET, STEPS, Run
from tests.models import batches, nothing_attached

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("action", ["warn", "stop", "raise", "rescue"])
def test_a_collapse(loop, action, tmp_path):
    def hear(event):
        heard.append(event)
        weights.update(copy.deepcopy(run.net.state_dict()))

    heard, weights, snapshots = [], {}, tmp_path / "snapshots"
    run = Run(tmp_path, {"on_collapse": action, "on_event": hear, "snapshot_dir": snapshots})
    if action == "raise":
        with pytest.raises(stabilizer.CollapseError, match="attention has collapsed") as caught:
            loop(run)
        error = pickle.loads(pickle.dumps(caught.value))  # as a launcher passes it on
        assert (error.event, error.checkpoint_path) == (heard[1], run.watcher.checkpoint_path)
    else:
        loop(run)
    assert heard == run.watcher.events
    answers = {"warn": ["collapse"], "rescue": ["limited", "collapse", "rescued"]}
    assert run.kinds == ["warning", *answers.get(action, ["collapse", "warning"])]
    assert nothing_attached()
    assert len(run.optimizer._optimizer_step_pre_hooks) == (action == "rescue")  # the limit stays
    done = heard[1].step + (loop is not Run.trainer)  # the Trainer counts from 1

    if action == "warn":
        assert_identical(run.net, loop(Run(tmp_path, None)).net)
    elif action == "rescue":
        assert run.step_with(weights) <= ONSET and run.rates == [LR] * STEPS
        assert run.watcher.latest.update_scale < 1
        assert min(run.watcher.latest.layer_means("normalized_entropy").values()) > 0.8
        assert not list(snapshots.iterdir())
    else:
        path = run.watcher.checkpoint_path
        assert len(run.rates) == done and path in heard[-1].message
        (left,) = snapshots.iterdir()
        assert Path(path).is_relative_to(left)

        again = loop(Run(tmp_path, run.options | {"max_lr": LR / 8}), resume=path)
        back = run.step_with(again.weights[0])
        assert 0 < back <= ONSET and again.kinds == []
        assert again.rates == pytest.approx([LR / 8] * (STEPS - back))
        assert again.watcher.latest.lr == pytest.approx(LR / 8)
        assert list(snapshots.iterdir()) == [left]


@pytest.mark.parametrize("loop", KINDS)
@pytest.mark.parametrize("action", ["stop", "raise", "rescue", "repair"])
def test_a_healthy_run_is_bit_identical_and_leaves_no_file(loop, action, tmp_path):
    run = loop(Run(tmp_path, {"on_collapse": action, "snapshot_dir": tmp_path / "kept"}, collapses=False))
    assert (run.kinds, run.watcher.checkpoint_path, list(tmp_path.glob("kept/*"))) == ([], None, [])
    assert_identical(run.net, loop(Run(tmp_path, None, collapses=False)).net)


@pytest.mark.parametrize("loop", KINDS)
def test_a_run_that_starts_collapsed_is_stopped_and_offered_no_collapsed_state(loop, tmp_path):
    run = Run(tmp_path, {"on_collapse": "stop", "snapshot_dir": tmp_path / "kept"}, collapses=False)
    for block in run.net.blocks:
        block.attn.qkv.weight.data[:32] *= 60
    loop(run)
    assert run.kinds == ["warning", "collapse", "warning"] and len(run.rates) <= 3
    assert run.watcher.checkpoint_path is None and not list(tmp_path.glob("kept/*"))
    assert "could not be written" not in run.watcher.events[-1].message


@pytest.mark.parametrize("action", ["stop", "rescue"])
def test_on_collapse_acts_on_an_alarm_that_stands_in_the_resumed_state(action, tmp_path):
    sick = Run(tmp_path, {}).plain()
    monitor = stabilizer.AttentionMonitor(
        sick.net, optimizer=sick.optimizer, every_n_steps=2, on_collapse=action, snapshot_dir=tmp_path
    )
    monitor.load_state_dict(sick.watcher.state_dict())
    with monitor.watch(STEPS):
        loss = sick.net(batches(1)[0])
    assert [event.kind for event in monitor.update(STEPS, loss=loss)] == ["collapse", "warning"]
    assert monitor.should_stop == (action == "stop") and monitor.checkpoint_path is None


@pytest.mark.parametrize("loop", KINDS)
def test_a_resume_at_the_rate_that_failed_is_warned_of(loop, tmp_path):
    options = {"on_collapse": "stop", "snapshot_dir": tmp_path}
    path = loop(Run(tmp_path, options)).watcher.checkpoint_path
    with pytest.warns(match="learning rate again.*max_lr="):
        assert "collapse" in loop(Run(tmp_path, {}), resume=path).kinds


@pytest.mark.parametrize("loop", [Run.lightning, Run.trainer])
def test_a_trainer_keeps_the_checkpoint_in_its_own_folder(loop, tmp_path):
    path = Path(loop(Run(tmp_path, {"on_collapse": "stop"})).watcher.checkpoint_path)
    assert path.exists() and path.is_relative_to(tmp_path)


def test_a_plain_loop_without_a_folder_stops_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(tmp_path, {"on_collapse": "stop"}).plain()
    assert run.watcher.should_stop and run.watcher.checkpoint_path is None and not list(tmp_path.iterdir())
    assert "a checkpoint of your own" in run.watcher.events[-1].message


def test_healthy_keeps_a_loop_from_saving_collapsed_weights(tmp_path):
    healthy = []
    run = Run(tmp_path, {}, before_step=lambda _: healthy.append(run.watcher.healthy))
    run.plain()
    assert healthy == [False] + [True] * 16 + [False] * 7  # the first samples are at step 0 and at step 16


def test_a_plain_resume_keeps_the_rate_that_the_optimizer_has(tmp_path):
    path = Run(tmp_path, {"on_collapse": "stop", "snapshot_dir": tmp_path}).fabric().watcher.checkpoint_path
    again = Run(tmp_path, {})
    again.optimizer.param_groups[0]["lr"] = LR / 4
    with warnings.catch_warnings(action="error"):
        again.fabric(resume=path)
    assert (set(again.rates), again.kinds) == ({LR / 4}, [])


def test_a_loop_can_write_the_checkpoints_itself(tmp_path):
    def save(path):
        torch.save(run.net.state_dict(), path)

    run = Run(tmp_path, {"on_collapse": "stop", "snapshot_dir": tmp_path / "new", "save_checkpoint": save})
    assert run.step_with(torch.load(run.plain().watcher.checkpoint_path)) <= ONSET


def test_two_optimizers_and_the_loss_scale_are_rolled_back_and_slowed_together():
    net, scaler = Run(None, None).net, torch.amp.GradScaler("cpu", growth_interval=1)
    matrices = [p for p in net.blocks.parameters() if p.ndim == 2]
    others = [p for p in net.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers, rates = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.001)], []
    for optimizer in optimizers:
        optimizer.register_step_post_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    monitor = stabilizer.AttentionMonitor(
        net, optimizer=optimizers, scaler=scaler, every_n_steps=1, on_collapse="rescue", **harness.NO_LIMIT
    )
    for step in range(3):
        if step == 1:
            net.embed.weight.data.fill_(torch.nan)
        with monitor.watch(step):
            scaler.scale(net(torch.arange(8)[None])).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        if monitor.update(step):
            assert (step, scaler.get_scale(), [len(o.state) for o in optimizers]) == (
                1,
                2.0**17,
                [len(matrices), len(others)],
            )
    assert rates == pytest.approx([0.02, 0.001, 0.02 / 240, 0.001 / 240])
    assert [o.param_groups[0]["lr"] for o in optimizers] == [0.02, 0.001]


@pytest.mark.parametrize(
    "kind", [stabilizer.AttentionMonitor, stabilizer.EntropyCallback, stabilizer.EntropyTrainerCallback]
)
@pytest.mark.parametrize(
    "option",
    [{"on_collapse": "halt"}, {"on_event": "print"}, {"snapshot_dir": 3}, {"max_lr": 0}, {"max_lr": "1e-4"}],
)
def test_a_bad_option_is_named_at_once(kind, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        kind(*[torch.nn.Linear(2, 2)] * (kind is stabilizer.AttentionMonitor), **option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_collapse": "rescue"}, "Pass optimizer="),
        ({"on_collapse": "repair"}, "Pass optimizer="),
        ({"max_lr": 0.1}, "Pass optimizer="),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"scaler": 1024.0}, "scaler must be"),
        ({"writer": "runs/"}, "writer must be"),
        ({"on_collapse": "stop", "save_checkpoint": print}, "needs snapshot_dir"),
    ],
)
def test_what_a_plain_loop_lacks_is_named_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stabilizer.AttentionMonitor(torch.nn.Linear(2, 2), **options)


def test_a_folder_that_cannot_be_made_is_refused_before_a_rescue_needs_it(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"snapshot_dir=.*cannot be written"):
        Run(tmp_path, {"on_collapse": "rescue", "snapshot_dir": tmp_path / "file"}).plain()


def test_resume_refuses_another_models_file_and_changes_nothing(tmp_path):
    path = Run(tmp_path, {"on_collapse": "stop", "snapshot_dir": tmp_path}).plain().watcher.checkpoint_path
    other = Run(tmp_path, None)
    other.net.extra = torch.nn.Linear(2, 2)
    monitor = stabilizer.AttentionMonitor(other.net, optimizer=other.optimizer)
    with pytest.raises(RuntimeError, match=r"extra\.weight"):
        monitor.resume(path)
    del other.net.extra
    assert_identical(other.net, Run(tmp_path, None).net)
    torch.save(other.net.state_dict(), path)
    with pytest.raises(ValueError, match="not written by an AttentionMonitor"):
        monitor.resume(path)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_the_ceiling_holds_a_rate_that_is_set_inside_the_optimizers_step(hook, tmp_path):
    class Setting(harness.Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    def set_rate(module, *_):
        (group,) = module.trainer.optimizers[0].param_groups
        seen.append(group["lr"])
        group["lr"] = rate

    setattr(Setting, hook, set_rate)
    seen, rate = [], 0.3
    limited = harness.fit(stabilizer.EntropyCallback(max_lr=0.01), build=Setting, count=3)
    assert seen == [0.5, 0.3, 0.3]  # as scheduled
    rate = 0.01
    torch.testing.assert_close(limited.state_dict(), harness.fit(build=Setting, count=3).state_dict())


def test_numpy_steps_a_home_folder_and_a_decaying_rate(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = Run(tmp_path, None)
    monitor = stabilizer.AttentionMonitor(
        run.net, optimizer=run.optimizer, every_n_steps=2, on_collapse="stop", snapshot_dir="~/kept"
    )

    def train(step):
        run.optimizer.param_groups[0]["lr"] = LR * 0.99 ** int(step)
        with monitor.watch(step):
            run.net(batches(1)[0]).backward()
        run.optimizer.step()
        monitor.update(step)

    for step in np.arange(STEPS):
        train(step)
    assert list(tmp_path.glob("kept/*")) == [Path(monitor.checkpoint_path)]
    with pytest.warns(match="learning rate again"):
        train(monitor.resume(monitor.checkpoint_path))


def test_a_saver_that_writes_elsewhere_is_not_called_again(tmp_path):
    save = mock.Mock(return_value=tmp_path / "its own place")
    with pytest.warns(match="its own place, so it is not called again"):
        run = Run(
            tmp_path, {"on_collapse": "stop", "snapshot_dir": tmp_path, "save_checkpoint": save}
        ).plain()
    assert (save.call_count, run.watcher.should_stop, run.watcher.checkpoint_path) == (1, True, None)


def test_a_loop_that_never_calls_update_is_told():
    monitor = stabilizer.AttentionMonitor(torch.nn.Linear(2, 2), every_n_steps=2)
    with pytest.warns(match=r"unless monitor\.update"):
        for step in range(4):
            with monitor.watch(step):
                pass

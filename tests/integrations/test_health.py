"""`healthy`, NaN in the weights and in the loss, and the check at the end of a run."""

import math

import pytest
import torch
from torch import nn

import stabilizer
from tests.integrations.faults import LOOPS, TRAINED, Loop, Run, checkpoint_losses, counting
from tests.integrations.harness import NO_LIMIT
from tests.models import Tiny

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


@pytest.mark.parametrize("steps", [31, 34], ids=["at a sample", "between samples"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_one_entry_that_is_not_finite_makes_the_weights_unhealthy_at_once(steps, value):
    loop = Loop().train(steps)
    assert loop.monitor.healthy
    kept, loop.net.head.bias.data[3] = loop.net.head.bias[3].item(), value
    assert not loop.monitor.healthy
    loop.net.head.bias.data[3] = kept
    assert loop.monitor.healthy and loop.events == []


def test_a_batch_norms_statistics_count_and_a_frozen_mask_and_a_large_half_weight_do_not():
    net = Tiny()
    net.norm, net.mask = nn.BatchNorm1d(2), nn.Parameter(torch.tensor([-math.inf, 0]), requires_grad=False)
    net.large = nn.Parameter(torch.full((100,), 60_000, dtype=torch.float16))  # whose norm overflows
    loop = Loop(net).train(31)
    assert loop.monitor.healthy
    net.norm.running_var[0] = math.nan
    assert not loop.monitor.healthy
    assert (
        loop.train(10).events == [(40, "non_finite")] and "norm.running_var" in loop.monitor.events[0].message
    )


def test_nothing_measured_is_not_healthy():
    monitor = stabilizer.AttentionMonitor(model := nn.Linear(2, 2))
    assert not monitor.healthy
    with pytest.warns(match="attention"):
        with monitor.watch(0):
            model(torch.ones(2))
        monitor.update(0)
    assert not monitor.healthy


def test_a_jump_of_the_rate_or_the_loss_since_the_sample_is_unhealthy_before_any_event():
    loop = Loop().train(42)
    loop.optimizer.param_groups[0]["lr"] *= 100
    assert loop.monitor.healthy and not loop.train(1).monitor.healthy
    other = Loop().train(42).train(2, lambda loss, _: loss + 5)
    assert not other.monitor.healthy and loop.events == other.events == []


def test_a_warm_up_from_nearly_nothing_is_healthy():
    loop = Loop()
    for step in range(25):
        loop.optimizer.param_groups[0]["lr"] = 1e-4 * (step + 1)
        assert loop.train(1).monitor.healthy


@pytest.mark.parametrize("every", [1, 10])
def test_harmless_nan_losses_are_left_out_of_the_mean(every):
    def mask(loss, step):
        losses.append(loss.item())
        return loss * math.nan if step % 5 in (2, 3, 4) else loss

    losses, loop = [], Loop(every_n_steps=every)
    loop.train(41, mask)
    assert all(loop.train(1, mask).monitor.healthy for _ in range(10)) and loop.events == []
    expected = losses[50] if every == 1 else sum(losses[step] for step in (41, 45, 46, 50)) / 4
    assert loop.monitor.latest.loss == pytest.approx(expected)


def test_a_loss_that_stays_nan_is_unhealthy_and_then_a_warning():
    loop = Loop().train(11).train(10, lambda loss, _: loss * math.nan)
    assert math.isnan(loop.monitor.latest.loss) and not loop.monitor.healthy
    assert loop.train(20, lambda loss, _: loss * math.nan).events == [(40, "warning")]


@pytest.mark.parametrize(("action", "patience"), [("stop", 9), ("rescue", 50), ("repair", 50)])
@pytest.mark.parametrize("bad_steps", [[20], [20, 21, 22], range(20, 99)])
def test_overflows_that_the_scaler_skips_are_no_alarm_unless_they_last(action, patience, bad_steps):
    net, scaler = Tiny(), torch.amp.GradScaler("cpu")
    optimizer, sampled = torch.optim.AdamW(net.parameters(), 0.01), set()
    monitor = stabilizer.AttentionMonitor(net, optimizer=optimizer, scaler=scaler, on_collapse=action)
    net.embed.register_forward_hook(lambda *call: call[2] * (math.inf if step in bad_steps else 1))
    alarm = [20 + patience] * (len(bad_steps) > 9)
    for step in range(alarm[0] + 1 if alarm else 30):
        with monitor.watch(step):
            scaler.scale(loss := net(counting(step))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        monitor.update(step, loss=loss)
        sampled.add(monitor.latest.step)
    assert [event.step for event in monitor.events if event.kind == "non_finite"] == alarm
    assert alarm or sampled == {0, 10, bad_steps[-1] + 1}
    assert alarm or [event.kind for event in monitor.events] == ["skipped"] * (action != "stop")


@pytest.mark.parametrize("action", ["warn", "raise", "rescue", "repair"])
def test_nan_behind_a_frozen_backbone_is_an_alarm(action, tmp_path):
    run = Run(tmp_path, {"on_collapse": action}, steps=25, nan_at=15, frozen=True).train(Run.plain)
    alarm = next(event for event in run.watcher.events if event.kind != "skipped")
    assert (alarm.step, alarm.kind, alarm.layers) == (20, "non_finite", ()) and "head.weight" in alarm.message
    assert (math.isfinite(run.loss), run.raised) == (action == "rescue", action == "raise")


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("action", ["raise", "rescue"])
def test_nan_in_the_very_last_step_is_acted_on_before_the_final_save(loop, action, tmp_path):
    run = Run(tmp_path, {"on_collapse": action}, steps=60, nan_at=59).train(loop)
    assert run.kinds == ["non_finite", "rescued" if action == "rescue" else "warning"]
    assert run.raised if action == "raise" else run.loss < TRAINED
    losses = checkpoint_losses(tmp_path)
    assert losses and all(loss < TRAINED for loss in losses.values()), losses


def test_a_run_that_its_last_steps_have_ruined_ends_with_an_alarm_and_is_not_repaired(tmp_path):
    run = Run(tmp_path, {"on_collapse": "repair", **NO_LIMIT}, steps=48, jump_at=42).train(Run.plain)
    assert (
        run.kinds == ["spike", "diverged", "warning"]
        and "no steps are left" in run.watcher.events[-1].message
    )


def test_harder_data_in_the_last_steps_is_no_alarm_and_keeps_the_checkpoints_of_stop(tmp_path):
    loop = Loop(on_collapse="stop", snapshot_dir=tmp_path).train(42).train(5, lambda loss, _: loss + 5)
    loop.monitor.close()
    assert loop.events == [(42, "spike")] and len(checkpoint_losses(tmp_path)) == 2


def test_closing_for_an_exception_checks_nothing_and_removes_nothing(tmp_path):
    loop = Loop(on_collapse="stop", snapshot_dir=tmp_path).train(22)
    with pytest.raises(KeyboardInterrupt):
        try:
            raise KeyboardInterrupt
        finally:
            loop.monitor.close()
    assert len(checkpoint_losses(tmp_path)) == 2


def test_a_repaired_run_is_healthy_only_once_its_loss_is_back():
    loop = Loop(on_collapse="repair", **NO_LIMIT).train(61)
    before = loop.monitor.latest.loss
    for block in loop.net.blocks:
        block.attn.qkv.weight.data *= 60
    while "repaired" not in dict(loop.events).values():
        loop.train(1)
    loop.train(20)
    assert loop.monitor.latest.loss > 1.2 * before and not loop.monitor.healthy
    loop.monitor.close()
    assert "ended with a higher loss" in loop.monitor.events[-1].message


@pytest.mark.parametrize(("steps_after", "kinds"), [(1, ["warning"]), (4, [])])
def test_a_harmless_step_up_of_the_rate_is_a_warning_only_if_no_loss_has_followed_it(steps_after, kinds):
    loop = Loop()
    loop.optimizer.param_groups[0]["lr"] = 1e-4
    loop.train(42).optimizer.param_groups[0]["lr"] = 3e-3
    loop.train(steps_after).monitor.close()
    assert [kind for _, kind in loop.events] == kinds


def test_one_ruinous_step_after_the_last_sample_is_an_alarm():
    loop = Loop().train(44)
    loop.optimizer.param_groups[0]["lr"] = 3.0
    loop.train(1).optimizer.param_groups[0]["lr"] = 0.01
    loop.train(3).monitor.close()
    assert loop.events == [(45, "spike"), (47, "diverged")]

"""on_collapse="repair", with the real detector unless an alarm is scripted."""

import copy
import json
import re
from unittest import mock

import pytest
import torch
from torch.linalg import matrix_norm, svdvals

import stabilizer
from stabilizer.detect import Detector
from tests.integrations.harness import (
    NO_LIMIT,
    Module,
    assert_identical,
    harmed,
    loader,
    scripted,
    selective,
    trainer,
)
from tests.integrations.loops import KINDS, LOOPS, LR, STEPS, Run
from tests.models import Tiny, batches, nothing_attached

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
REPAIR = {"on_collapse": "repair", **NO_LIMIT}  # tests/remedies has the gentler steps before these
QKV = "blocks.0.attn.qkv.weight"


def sharpen(net, times=60):
    for block in net.blocks:
        block.attn.qkv.weight.data[:32] *= times
    return net


def entropy(monitor):
    return min(monitor.latest.layer_means("normalized_entropy").values())


def watched(net, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(net.parameters(), 1e-3)
    return optimizer, stabilizer.AttentionMonitor(
        net, optimizer=optimizer, every_n_steps=2, **REPAIR | options
    )


def train(net, optimizer, monitor, steps, *, loss=None):
    for step in steps:
        with monitor.watch(step):
            (own := net(batches(1)[0].to(net.head.bias.device))).backward()
        for one in optimizer if isinstance(optimizer, list) else [optimizer]:
            one.step()
            one.zero_grad()
        monitor.update(step, loss=loss or own)
        if monitor.should_stop:
            break
    return [event.kind for event in monitor.events]


@pytest.fixture(autouse=True)
def alarms_show_harm():
    with mock.patch.object(Detector, "health", harmed):
        yield


@pytest.mark.parametrize("loop", LOOPS)
def test_a_new_model_is_capped_and_goes_on_under_sigma_reparam(loop, tmp_path):
    def note(event):
        norms[event.kind] = matrix_norm(run.net.state_dict()[QKV], 2).item()

    norms = {}
    loop(run := Run(tmp_path, REPAIR | {"on_event": note}))
    assert run.kinds == ["warning", "collapse", "repaired"] and nothing_attached()
    said = run.watcher.events[-1]
    assert "reset to 1" in said.message and f"to {LR / 4:.3g}" in said.message
    done = said.step + (loop is not Run.trainer)  # the Trainer counts from 1
    assert run.rates == pytest.approx([LR] * done + [LR / 4 * i / 20 for i in range(1, STEPS - done + 1)])
    assert norms["collapse"] > 30 and norms["repaired"] == pytest.approx(1, abs=1e-4)
    assert entropy(run.watcher) > 0.8
    Tiny().load_state_dict(run.net.state_dict())
    assert [type(module) for module in run.net.modules()] == [type(module) for module in Tiny().modules()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_pretrained_model_gets_its_healthy_scale_back(device):
    optimizer, monitor = watched(net := selective().to(device))
    train(net, optimizer, monitor, range(12))
    healthy = matrix_norm(net.state_dict()[QKV], 2).item()
    assert train(sharpen(net), optimizer, monitor, range(12, 20)) == ["warning", "collapse", "repaired"]
    assert "keep their scale" in monitor.events[-1].message
    assert healthy > 2 and matrix_norm(net.state_dict()[QKV], 2).item() == pytest.approx(healthy, rel=0.02)


@pytest.mark.parametrize("loop", KINDS)
def test_a_run_that_is_collapsed_when_first_seen(loop, tmp_path):
    run = Run(tmp_path, REPAIR, collapses=False)
    sharpen(run.net)
    assert loop(run).kinds == ["warning", "collapse", "repaired"] and len(run.rates) == STEPS
    assert re.search("No healthy state was seen.*reset to 1", run.watcher.events[-1].message)
    assert entropy(run.watcher) > 0.8
    assert svdvals(run.net.state_dict()[QKV])[-1] > 0.9  # every direction had grown, and none is lost


def test_an_alarm_that_stands_in_a_resumed_state_is_repaired(tmp_path):
    sick = Run(tmp_path, {}).plain()
    optimizer, monitor = watched(sick.net, sick.optimizer)
    monitor.load_state_dict(sick.watcher.state_dict())
    assert train(sick.net, optimizer, monitor, range(STEPS, STEPS + 4))[-2:] == ["collapse", "repaired"]
    assert entropy(monitor) > 0.8


@pytest.mark.parametrize(("loss", "said"), [(2.0, "reset to 1"), (3.0, "keep their scale")])
def test_a_first_state_that_is_saturated_counts_as_healthy_only_if_the_loss_then_rises(loss, said):
    with scripted(3, 4):
        optimizer, monitor = watched(net := sharpen(Tiny(), 10))
    train(net, optimizer, monitor, range(3), loss=2.0)
    train(net, optimizer, monitor, range(3, 5), loss=loss)
    assert said in monitor.events[-1].message
    assert (matrix_norm(net.state_dict()[QKV], 2) < 1.01) == (loss == 2.0)


def test_a_selective_model_with_no_healthy_state_keeps_its_weights():
    def note(event):
        states[event.kind] = copy.deepcopy(net.state_dict())

    states = {}
    with scripted(0, 2), mock.patch("tests.integrations.harness.Scripted.in_trouble", True):
        optimizer, monitor = watched(net := selective(), on_event=note)
        train(net, optimizer, monitor, range(3))
    assert re.search("No healthy state was seen.*keep their scale", monitor.events[-1].message)
    torch.testing.assert_close(states["repaired"], states["collapse"], atol=0, rtol=0)


@pytest.mark.parametrize("saved_at", [13, 15, 19], ids=["onset", "warning", "repaired"])
def test_a_resume_through_json_continues_exactly(saved_at):
    def go(net, optimizer, monitor, first, last):
        for step in range(first, last):
            train(sharpen(net, 60 if step == 13 else 1), optimizer, monitor, [step])

    whole = (net := Tiny(), *watched(net))
    go(*whole, 0, saved_at)
    saved = copy.deepcopy([net.state_dict(), whole[1].state_dict()])
    saved.append(json.loads(json.dumps(whole[2].state_dict())))
    go(*whole, saved_at, STEPS)
    resumed = (net := Tiny(), *watched(net))
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    go(*resumed, saved_at, STEPS)
    assert resumed[2].events == whole[2].events and whole[2].events[-1].kind == "repaired"
    assert_identical(resumed[0], whole[0])


def test_the_trainer_resumes_a_repaired_run_exactly(tmp_path):
    whole = Run(tmp_path, REPAIR).trainer(save_strategy="steps", save_steps=20)
    resumed = Run(tmp_path, REPAIR).trainer(str(tmp_path / "checkpoint-20"))
    assert resumed.rates == whole.rates[20:] and resumed.kinds == whole.kinds
    assert_identical(resumed.net, whole.net)


def test_a_second_fit_keeps_sigma_reparam_on_in_its_new_optimizer():
    module, data = Module(), loader(batches(6))
    with scripted(1, 4):
        (fitter := trainer(stabilizer.EntropyCallback(2, **REPAIR))).fit(module, data)
        before, fitter.fit_loop.max_epochs = matrix_norm(module.net.head.weight, 2).item(), 2
        fitter.fit(module, data)
    steps = [batch["step"].unique().item() for batch in fitter.optimizers[0].param_groups[0]["sigma_reparam"]]
    assert set(steps) == {6} and matrix_norm(module.net.head.weight, 2).item() == pytest.approx(
        before, abs=0.01
    )


@pytest.mark.filterwarnings("ignore:The optimizer's state is from")
def test_a_state_of_sigma_reparam_that_nothing_acts_on_does_not_hinder_a_repair(tmp_path):
    run = Run(tmp_path, {"on_collapse": "rescue"}).plain()
    optimizer, monitor = watched(net := sharpen(run.net, 100))
    optimizer.load_state_dict(run.optimizer.state_dict())
    assert train(net, optimizer, monitor, range(6))[-1] == "repaired" and entropy(monitor) > 0.8


def test_one_collapsed_layer_is_reset_if_the_model_is_known_not_to_be_pretrained():
    optimizer, warning = watched(net := Tiny(), on_collapse="warn")
    train(net, optimizer, warning, range(12), loss=2.0)
    net.blocks[0].attn.qkv.weight.data[:32] *= 60
    assert train(net, optimizer, warning, range(12, 20), loss=2.0)[-1] == "collapse"
    _, monitor = watched(net, optimizer)
    monitor.load_state_dict(warning.state_dict())
    assert train(net, optimizer, monitor, range(20, 24))[-1] == "repaired" and entropy(monitor) > 0.8


def test_a_resume_without_the_monitors_state_is_warned_of(tmp_path):
    run = Run(tmp_path, REPAIR).plain()
    optimizer, monitor = watched(Tiny(), on_collapse="warn")
    optimizer.load_state_dict(run.optimizer.state_dict())
    with pytest.warns(match="σReparam inside it, which is now off"):
        monitor.start(STEPS)


def test_it_keeps_two_numbers_for_each_weight():
    optimizer, monitor = watched(net := Tiny(width=64))
    train(net, optimizer, monitor, range(12))
    kept = monitor.state_dict()["repair"]["healthy"]
    assert [sum(map(len, one["limits"].values())) for one in kept.values()] == [2 * 15] * 2


def test_it_gives_up_after_three_repairs_each_at_a_lower_rate():
    with scripted(0, *range(30, 200, 30)):
        optimizer, monitor = watched(net := Tiny())
    assert train(net, optimizer, monitor, range(200)) == ["collapse", "repaired"] * 3 + [
        "collapse",
        "warning",
    ]
    rates = [float(re.search(r"steps to (\S+),", event.message)[1]) for event in monitor.events[1:6:2]]
    assert rates == pytest.approx([1e-3 / 4, 1e-3 / 16, 1e-3 / 64], rel=0.01)
    assert monitor.latest.step == 120 and "giving up after 3 repairs" in monitor.events[-1].message


def test_weights_that_are_not_finite_stop_the_run():
    optimizer, monitor = watched(net := Tiny())
    train(net, optimizer, monitor, range(4))
    net.embed.weight.data.fill_(torch.nan)
    assert train(net, optimizer, monitor, range(4, 9)) == ["skipped", "non_finite", "warning"]
    assert monitor.should_stop and 'only on_collapse="rescue" can undo' in monitor.events[-1].message


@pytest.mark.parametrize("setup", ["muon", "rmsprop", "wrapped", "in the optimizer"])
def test_where_sigma_reparam_is_not_added_the_cap_and_the_lower_rate_still_apply(setup):
    net = stabilizer.sigma_reparam(Tiny()) if setup == "wrapped" else Tiny()
    optimizer = (torch.optim.RMSprop if setup == "rmsprop" else torch.optim.AdamW)(net.parameters(), 1e-3)
    if setup == "muon":
        matrices = [p for p in net.blocks.parameters() if p.ndim == 2]
        others = [p for p in net.parameters() if all(p is not matrix for matrix in matrices)]
        optimizer = [torch.optim.Muon(matrices, 1e-3), torch.optim.AdamW(others, 1e-3)]
    elif setup == "in the optimizer":
        stabilizer.sigma_reparam(net, optimizer=optimizer)
    _, monitor = watched(net, optimizer)
    healthy = matrix_norm(net.blocks[0].attn.qkv.weight, 2).item()  # so early, the start is the safe state
    train(net, optimizer, monitor, range(12))
    with torch.no_grad():
        for block in net.blocks:
            getattr(block.attn.qkv, "weight_gamma" if setup == "wrapped" else "weight").mul_(60)
    assert train(net, optimizer, monitor, range(12, 24))[-2:] == ["collapse", "repaired"]
    assert "σReparam" not in monitor.events[-1].message and "to 0.00025," in monitor.events[-1].message
    assert matrix_norm(net.blocks[0].attn.qkv.weight, 2).item() == pytest.approx(healthy, rel=0.05)


def test_a_sick_run_that_nothing_can_be_done_for_is_stopped_unchanged():
    net = sharpen(Tiny())
    optimizer, monitor = watched(net, torch.optim.RMSprop(net.parameters(), 0.0))
    before = copy.deepcopy(net)
    assert train(net, optimizer, monitor, range(9)) == ["warning", "collapse", "warning"]
    assert monitor.should_stop and "Nothing was changed" in monitor.events[-1].message
    assert_identical(net, before)


def pretrained(net):
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    train(net, optimizer, mock.MagicMock(should_stop=False), range(3))
    return net


def test_a_fine_tuning_run_that_is_sharp_from_the_start_goes_on_and_is_not_reset():
    net = sharpen(pretrained(Tiny()))
    optimizer, monitor = watched(net, torch.optim.AdamW(net.parameters(), 0.0))
    before = copy.deepcopy(net)
    assert train(net, optimizer, monitor, range(9)) == ["warning", "collapse", "warning"]
    assert not monitor.should_stop and "The weights are as they were" in monitor.events[-1].message
    assert_identical(net, before)


def test_a_trained_model_with_nearly_uniform_attention_is_not_taken_for_a_new_one():
    optimizer, monitor = watched(net := pretrained(Tiny()))
    train(net, optimizer, monitor, range(12))
    assert entropy(monitor) > 0.8
    assert train(sharpen(net), optimizer, monitor, range(12, 20))[-2:] == ["collapse", "warning"]
    assert "what a pretrained model has lost" in monitor.events[-1].message and entropy(monitor) < 0.3

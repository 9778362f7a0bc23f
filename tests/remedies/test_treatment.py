"""A rescue and a repair take the gentlest step first, and check their own work."""

import copy
import json
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.update_limit import UpdateLimiter
from tests.integrations import harness
from tests.integrations.faults import LOOPS, TRAINED, Loop, Run, held_out_loss
from tests.integrations.harness import assert_identical
from tests.models import Tiny

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
REMEDIES = pytest.mark.parametrize("remedy", ["rescue", "repair"])
DONE = {"rescue": "rescued", "repair": "repaired"}


def level(value):
    return lambda *_: value


def sharpen(loop):
    for block in loop.net.blocks:
        block.attn.qkv.weight.data[:32] *= 60
    return loop


def collapsed(remedy, *, at=131, **options):
    """Attention saturates, and the loss stays level. The warning is at the next sample."""
    return sharpen(Loop(on_collapse=remedy, **options).train(at, level(2.0)))


def kinds(loop):
    return [kind for _, kind in loop.events]


@REMEDIES
@pytest.mark.parametrize("loop", LOOPS)
def test_a_jump_of_the_learning_rate_is_limited_before_its_first_step(remedy, loop, tmp_path):
    run = Run(tmp_path, {"on_collapse": remedy}, steps=70, jump_at=43).train(loop)
    assert set(run.kinds) == {"limited"} and run.loss < TRAINED
    assert run.watcher.events[0].step == 43 + (loop is Run.trainer) and run.rates[-1] == pytest.approx(3)


@REMEDIES
def test_warm_ups_and_restarts_are_no_jumps(remedy):
    loop, plain = Loop(on_collapse=remedy), Loop()
    plain.net.load_state_dict(loop.net.state_dict())
    for step in range(90):
        for one in (loop, plain):
            one.optimizer.param_groups[0]["lr"] = 0.003 * min(step / 30, 1) * (0.3 if 50 < step < 70 else 1)
            one.train(1)
    assert loop.events == []
    assert_identical(loop.net, plain.net)


@REMEDIES
def test_large_steps_are_limited_before_any_warning(remedy):
    net = Tiny()
    loop = Loop(net, torch.optim.AdamW(net.parameters(), 0.1), on_collapse=remedy).train(21)
    assert loop.events[0] == (10, "limited") and loop.monitor.latest.update_scale < 1


@REMEDIES
def test_the_limit_outlasts_a_resume_and_the_monitor(remedy, tmp_path):
    run = Run(tmp_path, {"on_collapse": remedy}, steps=50, jump_at=43).train(Run.plain)
    adopted = Loop(run.net, run.optimizer).train(11)
    assert adopted.monitor.latest.update_scale < 0.1
    resumed = Loop(net := copy.deepcopy(run.net), torch.optim.AdamW(net.parameters(), 3.0))
    resumed.monitor.load_state_dict(json.loads(json.dumps(adopted.monitor.state_dict())))
    resumed.step = adopted.step
    assert held_out_loss(resumed.train(10).net.state_dict()) < TRAINED


@REMEDIES
@pytest.mark.parametrize("why", ["lifted", "memory"])
def test_without_the_limit_the_learning_rate_is_cut_at_once(remedy, why):
    with mock.patch.object(UpdateLimiter, "require_memory", side_effect=torch.OutOfMemoryError):
        loop = collapsed(remedy, limit_updates=math.inf if why == "lifted" else False).train(20, level(2.0))
    assert kinds(loop) == ["warning", "collapse", DONE[remedy]]
    assert loop.train(10).monitor.latest.lr < 0.002 and loop.monitor.latest.update_scale is None


@REMEDIES
def test_with_too_few_steps_left_an_alarm_without_harm_changes_no_weight(remedy):
    loop = collapsed(remedy, total_steps=180).train(40, level(2.0))
    assert kinds(loop)[:4] == ["warning", "limited", "collapse", "warning"] and not loop.monitor.should_stop
    assert "with only 30 left" in loop.monitor.events[3].message
    assert loop.net.blocks[0].attn.qkv.weight.abs().max() > 10


@REMEDIES
def test_it_acts_on_that_alarm_once_the_loss_has_risen_twice(remedy):
    loop = collapsed(remedy, total_steps=220).train(20, level(2.0))
    assert DONE[remedy] not in kinds(loop.train(10, level(3.0)).train(10, level(2.0)).train(10, level(3.0)))
    assert loop.train(10, level(3.0)).events[-1] == (190, DONE[remedy])
    assert loop.net.blocks[0].attn.qkv.weight.abs().max() < 10


def test_a_false_alarm_that_stands_does_not_make_a_later_rollback_lose_everything_since():
    loop = collapsed("rescue", total_steps=220).train(20, level(2.0)).train(100, level(1.5))
    loop.net.head.weight.data.fill_(math.nan)
    said = next(e.message for e in loop.train(10, level(1.5)).monitor.events if e.kind == "rescued")
    assert int(said.split("back at step ")[1].split(".")[0]) > 150


@REMEDIES
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("loss", "is_undone"), [(2.5, True), (2.1, False), (1.9, False)])
def test_it_is_undone_if_the_loss_does_not_come_back(remedy, on_disk, loss, is_undone, tmp_path):
    def note(event):
        states.append(copy.deepcopy((loop.net.state_dict(), loop.optimizer.state_dict()["state"])))

    states = []
    loop = collapsed(remedy, on_event=note, snapshot_dir=tmp_path if on_disk else None, **harness.NO_LIMIT)
    if remedy == "rescue":
        assert len(list(tmp_path.glob("*/*"))) == 2 * on_disk
    assert kinds(loop.train(20, level(2.0))) == ["warning", "collapse", DONE[remedy]]
    assert len(list(tmp_path.glob("*/*"))) == on_disk * (1 + (remedy == "rescue"))
    ends = int(loop.monitor.events[-1].message.rsplit(" ", 1)[1].rstrip("."))
    loop.train(math.ceil(ends / 10) * 10 + 1 - loop.step, level(loss))
    undoings = [
        i for i, event in enumerate(loop.monitor.events) if f"the {remedy} is undone" in event.message
    ]
    assert len(undoings) == is_undone
    if is_undone:
        torch.testing.assert_close(states[undoings[0]], states[1], atol=0, rtol=0)
        assert loop.train(20, level(2.0)).monitor.latest.lr == 0.01 and kinds(loop).count(DONE[remedy]) == 1
    loop.monitor.close()
    assert not list(tmp_path.iterdir())


def ruin(loop):
    loop.optimizer.param_groups[0]["lr"] = 1.0
    return loop.train(31)


def test_a_fine_tune_that_its_first_steps_ruin_goes_back_to_its_starting_weights():
    def note(event):
        restored.update({event.kind: copy.deepcopy(net)})

    start, restored = copy.deepcopy(net := Loop().train(200).net), {}
    loop = ruin(Loop(net, on_collapse="rescue", on_event=note))
    assert_identical(restored["rescued"], start)
    assert held_out_loss(loop.train(40).net.state_dict()) < 1.1 * held_out_loss(start.state_dict())


def test_a_repair_leaves_such_a_fine_tune_exactly_as_no_remedy_does():
    net = Loop().train(200).net
    plain, loop = ruin(Loop(copy.deepcopy(net))), ruin(Loop(net, on_collapse="repair"))
    assert 'only on_collapse="rescue"' in loop.monitor.events[-1].message and not loop.monitor.should_stop
    assert_identical(loop.net, plain.net)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_a_repair_takes_back_what_adapters_have_learned():
    def note(event):
        sizes[event.kind] = net.blocks[0].attn.qkv.up.weight.abs().max().item()

    net, sizes = Loop().train(200).net.requires_grad_(False), {}
    for block in net.blocks:
        block.attn.qkv = Adapted(block.attn.qkv)
    ruin(Loop(net, on_collapse="repair", on_event=note))
    assert sizes["warning"] > 1 and sizes["repaired"] == 0


@REMEDIES
def test_a_model_that_is_sharp_by_design_trains_on(remedy):
    loop = Loop(sharpen(Loop().train(50)).net, on_collapse=remedy).train(40, level(2.0))
    assert "collapse" in kinds(loop) and DONE[remedy] not in kinds(loop) and not loop.monitor.should_stop


@pytest.mark.parametrize("loop", [Run.lightning, Run.trainer])
def test_the_callbacks_know_their_trainers_total_steps(loop, tmp_path):
    with mock.patch.object(stabilizer.remedies.Rescue, "start", autospec=True) as start:
        Run(tmp_path, {"on_collapse": "rescue"}, steps=7).train(loop)
    assert start.call_args.args[0].context.total_steps == 7


@pytest.mark.parametrize("total", [0, -1, 2.5, "100"])
def test_a_bad_total_is_named(total):
    with pytest.raises(ValueError, match="total_steps"):
        Loop(total_steps=total)


def test_a_short_fine_tune_tries_its_newer_snapshot_once_and_then_its_start():
    net = Loop().train(20).net
    with harness.scripted(35, 40, 50):
        loop = Loop(net, on_collapse="rescue", total_steps=60)
    said = [event.message for event in loop.train(51).monitor.events if event.kind == "rescued"]
    assert [message.split("back at step ")[1].split(".")[0] for message in said] == ["31", "0"]


@REMEDIES
def test_a_loss_that_comes_down_from_a_spike_to_where_it_began_is_not_improving(remedy):
    loop = Loop(on_collapse=remedy, total_steps=300).train(1, level(3.5))
    sharpen(loop.train(10, level(3.5))).train(10, level(4.2)).train(10, level(3.5))
    assert loop.events[-1] == (30, DONE[remedy])


def test_snapshots_go_on_while_attention_changes_fast_and_the_loss_falls():
    with mock.patch("stabilizer.detect.rule.is_steady", lambda history: not history.age):
        loop = Loop(on_collapse="rescue").train(135)
        loop.net.head.weight.data.fill_(math.nan)
        *_, alarm, answer = loop.train(6).monitor.events
    assert int(answer.message.split("back at step ")[1].split(".")[0]) > 80
    assert alarm.message.endswith('on_collapse="rescue" answers this now.')


def test_a_report_names_the_learning_rate_whose_steps_were_limited(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        loop = Loop(on_collapse="rescue", writer=writer).train(43)
        loop.optimizer.param_groups[0]["lr"] = 3.0
        loop.train(70).monitor.close()
    (verdict,) = stabilizer.diagnose(tmp_path)
    assert (
        verdict.likely_cause.startswith("Too high a learning rate") and "limit_updates" in verdict.next_step
    )


def raised(remedy, *, to, at=211, steady=0.003, **options):
    net = Tiny()
    loop = Loop(net, torch.optim.AdamW(net.parameters(), steady), on_collapse=remedy, **options).train(at)
    loop.optimizer.param_groups[0]["lr"] = to
    return loop.train(20)


def next_step_of_a_gain(loop):
    before = loop.net.blocks[0].norm.weight.detach().clone()
    return (loop.train(1).net.blocks[0].norm.weight.detach() - before).norm().item()


@REMEDIES
@pytest.mark.parametrize("limit", [False, True])
def test_after_a_far_too_high_raise_the_other_weights_are_cut_as_much_as_the_matrices(remedy, limit):
    loop = raised(remedy, to=3.0, limit_updates=limit)
    assert [step for step, _ in loop.events if step > 211] == [220] and loop.monitor.latest.lr == 3
    assert "has risen to 3," in loop.monitor.events[-1].message
    steps = []
    for is_stored in (True, False):  # An earlier release's state does not have it.
        state = json.loads(json.dumps(loop.monitor.state_dict(snapshot=False)))
        assert is_stored or state["update_limit"].pop("is_tight")
        resumed = Loop(*copy.deepcopy((loop.net, loop.optimizer)))
        resumed.monitor.load_state_dict(state)
        resumed.step = loop.step
        steps.append(next_step_of_a_gain(resumed))
    assert next_step_of_a_gain(loop) == steps[0] == pytest.approx(steps[1] / 4, rel=1e-3)


@pytest.mark.parametrize(
    "case",
    [
        {"to": 0.01, "steady": 1e-5},  # a second phase, at a good learning rate
        {"to": 3.0, "at": 41},  # while the bound is still low
        {"to": 3.0, "remedy": "warn"},
    ],
)
def test_other_raises_leave_the_limit_as_it_is(case):
    loop = raised(**{"remedy": "rescue"} | case, limit_updates=True)
    assert not loop.monitor.state_dict()["update_limit"]["is_tight"]


@pytest.mark.parametrize("is_steady", [False, True])
def test_steps_of_half_that_size_are_limited_only_while_attention_changes_fast(is_steady):
    with mock.patch("stabilizer.detect.rule.is_steady", lambda history: is_steady):
        loop = Loop(net := Tiny(), SignDescent(net.parameters(), 0.005), on_collapse="rescue").train(41)
    assert loop.events == [(30, "limited")] * (not is_steady)  # 0.005 times the root of 16 is 0.02


class SignDescent(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = None if weight.grad is None else weight.grad.sign()
        super().step()


@pytest.mark.parametrize(("loss", "back_to"), [(1.9, 21), (2.1, 11)])
def test_a_young_fine_tune_keeps_no_snapshot_at_which_its_loss_had_turned_up(loss, back_to):
    with harness.scripted(25, 40):
        loop = Loop(Loop().train(20).net, on_collapse="rescue", total_steps=60)
    loop.train(11, level(2.0)).train(10, level(loss)).train(20, level(4.0))
    assert f"back at step {back_to}." in loop.monitor.events[-1].message


def test_a_waiting_rescue_sees_harm_below_the_loss_that_the_run_had_before_its_alarm():
    loop = collapsed("rescue", total_steps=220).train(20, level(2.0)).train(400, level(1.0))
    assert "rescued" not in kinds(loop) and "rescued" in kinds(loop.train(30, level(1.6)))

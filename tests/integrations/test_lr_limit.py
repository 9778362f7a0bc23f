"""A limit on the learning rate is enforced or refused, and what a remedy has set stays with the run."""

import copy
import math
import pickle

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

import stabilizer
from tests.integrations import harness
from tests.integrations.faults import LR, Loop, Run, counting
from tests.models import Tiny

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


def sgd_rate(net, step):
    """The rate of one step of plain SGD, from how far the weights move."""
    net.zero_grad()
    net(counting(0)).backward()
    before, gradient = net.head.bias.detach().clone(), net.head.bias.grad.clone()
    step()
    return ((before - net.head.bias).norm() / gradient.norm()).item()


class Nested(torch.optim.Optimizer):
    """Steps an optimizer inside it, as sharpness-aware minimisation does."""

    def __init__(self, params, lr):
        self.base_optimizer = torch.optim.SGD(params, lr)
        super().__init__(self.base_optimizer.param_groups, {"lr": lr})

    def descend(self):
        self.base_optimizer.step()


class Hidden(torch.optim.Optimizer):
    """Does its own arithmetic, in a method that torch puts no hook on."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def descend(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["seen"] = True
            weight -= self.param_groups[0]["lr"] * weight.grad


class TwoSteps(Hidden):
    second_step = Hidden.descend


@pytest.mark.parametrize(("kind", "method"), [(Nested, "descend"), (TwoSteps, "second_step")])
def test_max_lr_holds_where_step_is_not_called(kind, method):
    optimizer = kind((net := Tiny()).parameters(), 0.5)
    monitor = stabilizer.AttentionMonitor(net, optimizer=optimizer, max_lr=0.01)
    with monitor.watch(0):
        rate = sgd_rate(net, lambda: getattr(optimizer, method)())
    monitor.update(0)
    assert rate == pytest.approx(0.01, rel=1e-3) and monitor.latest.lr == 0.01
    monitor.close()
    assert sgd_rate(net, getattr(optimizer, method)) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("option", [{"max_lr": 0.01}, {"on_collapse": "rescue"}])
def test_a_step_that_no_hook_sees_is_refused_at_the_first_sample(option):
    optimizer = Hidden((net := Tiny()).parameters(), 0.5)
    monitor = stabilizer.AttentionMonitor(net, optimizer=optimizer, **option)
    with monitor.watch(0):
        sgd_rate(net, optimizer.descend)
    with pytest.raises(ValueError, match=rf"{next(iter(option))}.*without a call of Hidden\.step"):
        monitor.update(0)


def adafactor(weights):
    transformers.optimization.AdafactorSchedule(optimizer := transformers.Adafactor(weights))
    return optimizer


@pytest.mark.parametrize("option", [{"max_lr": 0.01}, {"on_collapse": "rescue"}, {"on_collapse": "repair"}])
@pytest.mark.parametrize(
    "build", [adafactor, torch.optim.Rprop, lambda w: torch.optim.LBFGS(w, line_search_fn="strong_wolfe")]
)
def test_an_optimizer_that_chooses_its_own_rate_is_refused(build, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.*chooses its own rate"):
        Loop(net := Tiny(), build(net.parameters()), **option)


@pytest.mark.parametrize("key", ["d", "d0"])
def test_max_lr_is_refused_where_lr_is_only_a_factor(key):
    optimizer = torch.optim.SGD([{"params": (net := Tiny()).parameters(), key: 1e-6}], 1.0)
    with pytest.raises(ValueError, match="only a factor"):
        Loop(net, optimizer, max_lr=0.01)


def test_a_tensor_rate_is_limited_in_place_and_never_read():
    class NoReads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert func.__name__ not in ("item", "__float__", "__bool__", "tolist")
            return func(*args, **kwargs or {})

    def step():
        with NoReads():
            optimizer.step()

    net, rate = Tiny(), torch.tensor(0.5)
    groups = [{"params": part.parameters()} for part in (net.blocks, net.head)]  # which share the tensor
    optimizer = torch.optim.SGD(groups, rate, fused=True)
    Loop(net, optimizer, max_lr=0.01).train(1)
    assert sgd_rate(net, step) == pytest.approx(0.01, rel=1e-3)
    assert all(group["lr"] is rate for group in optimizer.param_groups) and rate == 0.5


def rescued():
    """By step 12, to an eighth of 0.08 after a warm-up of 30 steps."""
    with harness.scripted(11, 12):
        net = harness.selective()
        return Loop(
            net,
            torch.optim.SGD(net.parameters(), 0.08),
            every_n_steps=2,
            on_collapse="rescue",
            **harness.NO_LIMIT,
        ).train(13)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x])
def test_the_lowered_rate_goes_on_in_a_copy_and_after_the_monitor_has_closed(clone):
    (loop := rescued()).train(5).monitor.close()
    net, optimizer = clone((loop.net, loop.optimizer))
    rates = [sgd_rate(net, optimizer.step) for _ in range(30)]
    assert rates == pytest.approx([0.01 * min(1, step / 30) for step in range(6, 36)], rel=0.01)


def test_a_new_monitor_takes_the_limit_over_and_a_later_group_obeys_it():
    loop = Loop((old := rescued().train(30)).net, old.optimizer)
    loop.optimizer.add_param_group({"params": [added := torch.nn.Parameter(torch.zeros(()))], "lr": 0.04})
    added.grad = torch.ones(())
    assert loop.train(1).monitor.latest.lr == pytest.approx(0.01) and added.item() == pytest.approx(-0.005)
    assert loop.monitor.state_dict()["recovery"]["lr_ceiling"] == 0.01


@pytest.mark.parametrize(
    ("loop", "first", "then"),
    [
        (Run.plain, "repair", "rescue"),
        (Run.plain, "repair", "stop"),
        (Run.lightning, "repair", "warn"),
        (Run.trainer, "repair", "warn"),
    ],
)
def test_a_resume_keeps_the_lowered_rate_and_sigma_reparam_under_any_option(loop, first, then, tmp_path):
    whole = Run(tmp_path / "whole", {"on_collapse": first, **harness.NO_LIMIT}, steps=66, jump_at=8).train(
        loop
    )
    assert "σReparam now runs" in next(e.message for e in whole.watcher.events if e.kind.startswith("re"))
    Run(tmp_path / "parts", {"on_collapse": first, **harness.NO_LIMIT}, steps=60, jump_at=8).train(loop)
    resumed = Run(tmp_path / "parts", {"on_collapse": then}, steps=66, jump_at=8).train(loop)
    assert resumed.watcher.events[-1:] == whole.watcher.events[-1:] and 0 < len(resumed.rates) < 66
    if loop is Run.trainer:  # whose batches depend on the number of steps
        assert resumed.loss == pytest.approx(whole.loss, rel=0.05)
    else:
        harness.assert_identical(resumed.net, whole.net)


def test_a_callback_finds_the_lowered_rate_under_the_key_of_another(tmp_path):
    second = stabilizer.EntropyCallback(5)
    first = Run(tmp_path, {"on_collapse": "repair", **harness.NO_LIMIT}, steps=45, jump_at=8)
    first.train(Run.lightning, callbacks=[second])
    resumed = Run(tmp_path, {}, steps=51, jump_at=8).train(Run.lightning)
    assert resumed.watcher.latest.lr == first.watcher.latest.lr < 4 * LR


@pytest.mark.parametrize(("given", "applied"), [(None, 0.001), (0.002, 0.002), (math.inf, 0.01)])
def test_a_resume_keeps_max_lr_unless_it_is_given_another(given, applied):
    resumed = Loop(max_lr=given)
    resumed.monitor.load_state_dict(Loop(max_lr=0.001).train(1).monitor.state_dict())
    assert resumed.train(1).monitor.latest.lr == applied


def test_a_resume_that_cannot_lower_the_rate_is_refused_before_its_first_step():
    with harness.scripted(99):
        monitor = stabilizer.AttentionMonitor(Tiny())
    monitor.load_state_dict(rescued().monitor.state_dict())
    with pytest.raises(ValueError, match=r"rescue or repair lowers the learning rate.*Pass optimizer="):
        monitor.start(13)

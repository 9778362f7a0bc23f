"""A remedy covers all that holds the weights: averages, master weights, and an optimizer's own copies."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch.optim.swa_utils import AveragedModel
from transformers import TrainerCallback

import stabilizer
from tests.integrations import harness
from tests.integrations.faults import TRAINED, Loop, Run, checkpoint_losses, counting, held_out_loss
from tests.models import Tiny

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


def assert_equal(first, second):
    torch.testing.assert_close(list(first), list(second), atol=0, rtol=0)


def spoil(net, action):
    for block in net.blocks:
        block.attn.qkv.weight.data *= math.nan if action == "rescue" else 60


def train_until_treated(loop):
    while not {"rescued", "repaired"} & set(dict(loop.events).values()):
        assert loop.step < 90, loop.events
        loop.train(1)


def test_lightnings_weight_average_ends_good_after_a_rescue(tmp_path):
    run = Run(tmp_path, {"on_collapse": "rescue"}, steps=60, nan_at=42)
    run.train(Run.lightning, callbacks=[WeightAveraging()])
    assert "rescued" in run.kinds and run.loss < TRAINED
    assert all(loss < TRAINED for loss in checkpoint_losses(tmp_path).values())


def test_stochastic_weight_averaging_starts_again():
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1, device="cpu")
    callback = stabilizer.EntropyCallback(2, "rescue")
    with harness.scripted(5, 10):
        harness.fit(callback, averaging, count=3, max_epochs=5)
    assert averaging.n_averaged == 2  # of five epochs, the one that the rescue has put in, and the last


def test_a_trainer_callbacks_average_ends_good_after_a_rescue(tmp_path):
    class Averaging(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            self.ema = getattr(self, "ema", None) or AveragedModel(model.net)
            self.ema.update_parameters(model.net)

    run = Run(tmp_path, {"on_collapse": "rescue"}, steps=60, nan_at=42)
    run.train(Run.trainer, callbacks=[averaging := Averaging()])
    assert held_out_loss(averaging.ema.module.state_dict()) < TRAINED


@pytest.mark.parametrize("action", ["rescue", "repair"])
@pytest.mark.parametrize("form", ["AveragedModel", "copy", "shadow_params", "attribute"])
def test_a_plain_loops_average_starts_again_from_the_treated_weights(action, form):
    weights = list((net := Tiny()).parameters())
    average = copy.deepcopy(net) if form == "copy" else AveragedModel(net)
    copies, optimizer = list(average.parameters()), torch.optim.AdamW(weights, 0.01)
    given = {"shadow_params": SimpleNamespace(shadow_params=copies), "attribute": []}.get(form, average)
    first = copy.deepcopy(copies)
    if form == "attribute":
        net.ema = average
    loop = Loop(net, optimizer, on_collapse=action, weight_average=given).train(42)
    spoil(net, action)
    train_until_treated(loop)
    if (form, action) == ("attribute", "rescue"):  # the snapshot has it
        return assert_equal(copies, first)
    assert_equal(copies, weights)
    assert "weight average starts again" in loop.monitor.events[-1].message


def test_an_average_that_was_not_passed_is_refused_before_the_first_step():
    loop = Loop(on_collapse="rescue")
    average = AveragedModel(loop.net)
    with pytest.raises(ValueError, match=r"weight average of this model \(AveragedModel\).*weight_average="):
        loop.train(1)
    assert_equal(average.parameters(), loop.net.parameters())
    assert Loop(loop.net, on_collapse="rescue", weight_average=[]).train(1).step == 1
    with pytest.raises(ValueError, match="weight_average got a Linear that holds no copy"):
        Loop(weight_average=torch.nn.Linear(2, 2))


def test_a_trained_layer_with_the_name_of_an_average_is_left_alone():
    net = harness.selective()
    net.swa = copy.deepcopy(net.blocks[0])  # sliding-window attention
    before = copy.deepcopy(net.swa)
    loop = Loop(net, on_collapse="rescue").train(12)
    spoil(net, "rescue")
    train_until_treated(loop)
    assert_equal(net.swa.parameters(), before.parameters())


def test_master_weights_are_rolled_back_and_a_repair_of_them_is_refused():
    net = harness.selective()
    masters = [weight.detach().clone().requires_grad_() for weight in net.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)
    with pytest.raises(ValueError, match="trains copies"):
        Loop(net, optimizer, on_collapse="repair")
    monitor = stabilizer.AttentionMonitor(net, optimizer=optimizer, on_collapse="rescue")
    for step in range(21):
        with monitor.watch(step):
            gradients = torch.autograd.grad(net(counting(step)), list(net.parameters()))
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient
        optimizer.step()
        masters[0].data.mul_(math.nan if step == 15 else 1)
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(masters), net.parameters())
        monitor.update(step)
    assert monitor.events[-1].kind == "rescued"
    assert_equal(masters, net.parameters())


class Lookahead(torch.optim.Optimizer):
    """Pulls the weights halfway back to its own slow copy, and counts its steps in the group."""

    def __init__(self, params, *, is_lazy=True):
        self.base_optimizer = torch.optim.Adam(params, 0.01)
        super().__init__(self.base_optimizer.param_groups, {"lr": 0.01, "count": 0})
        for weight in () if is_lazy else self.param_groups[0]["params"]:
            self.state[weight]["slow"] = weight.detach().clone()

    @torch.no_grad()
    def step(self):
        self.base_optimizer.step()
        self.param_groups[0]["count"] += 1
        for weight in self.param_groups[0]["params"]:
            weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))


def test_a_rescue_restores_every_layer_of_a_nested_optimizer():
    net = harness.selective()
    loop = Loop(net, Lookahead(net.parameters()), on_collapse="rescue").train(22)
    spoil(net, "rescue")
    train_until_treated(loop)
    outer, inner = loop.optimizer, loop.optimizer.base_optimizer
    assert "back at step 11." in loop.monitor.events[-1].message
    assert outer.param_groups[0]["count"] == inner.state[net.head.bias]["step"] == 11
    assert outer.param_groups[0] is inner.param_groups[0]
    assert_equal((outer.state[weight]["slow"] for weight in net.parameters()), net.parameters())
    assert loop.train(20).monitor.healthy


@pytest.mark.parametrize("is_lazy", [True, False])
def test_an_optimizers_own_copy_does_not_undo_a_repair(is_lazy):
    net = harness.selective()
    loop = Loop(net, Lookahead(net.parameters(), is_lazy=is_lazy), on_collapse="repair").train(22)
    healthy = torch.linalg.matrix_norm(net.blocks[0].attn.qkv.weight, 2).item()
    spoil(net, "repair")
    train_until_treated(loop)
    assert torch.linalg.matrix_norm(loop.train(2).net.blocks[0].attn.qkv.weight, 2) < 1.1 * healthy


def test_a_rescue_reaches_through_a_wrapper_with_a_state_dict_of_its_own():
    class Custom(Lookahead):
        def state_dict(self):
            return {"slow": self.state, "inner": self.base_optimizer.state_dict()}

    net = harness.selective()
    loop = Loop(net, Custom(net.parameters()), on_collapse="rescue").train(22)
    spoil(net, "rescue")
    train_until_treated(loop)
    assert_equal((loop.optimizer.state[weight]["slow"] for weight in net.parameters()), net.parameters())
    assert loop.train(20).monitor.healthy


class ModelEma:
    """As timm's first: no module itself, but it holds one."""

    def __init__(self, model):
        self.ema = copy.deepcopy(model)


class ExponentialMovingAverage:
    def __init__(self, model):
        self.shadow_params = [weight.detach().clone() for weight in model.parameters()]


@pytest.mark.parametrize("kind", [ModelEma, ExponentialMovingAverage])
def test_an_average_that_is_no_module_is_asked_for_and_then_taken(kind):
    average = kind(net := Tiny())
    with pytest.raises(ValueError, match=kind.__name__):
        Loop(net, on_collapse="rescue").train(1)
    loop = Loop(net, on_collapse="rescue", weight_average=average).train(12)
    spoil(net, "rescue")
    train_until_treated(loop)
    assert_equal(average.ema.parameters() if kind is ModelEma else average.shadow_params, net.parameters())

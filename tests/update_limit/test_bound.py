"""How large the steps may be: over the first steps, under each schedule, and in a fine-tune."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.models import Tiny, batches
from tests.update_limit.twins import MATRICES, Run, pretrained, size, weights


def close_to(value):
    return pytest.approx(value, rel=0.05)


def test_a_new_models_bound_rises_to_its_full_size_over_200_steps():
    run = Run(True, lr=1.0, every_n_steps=1000)
    found = [run.bound(), run.train(98).bound(), run.train(100).bound(), run.train(20).bound()]
    assert found == close_to([0.02, 0.05, 0.08, 0.08])


@pytest.mark.parametrize("width", [16, 256])
def test_the_bound_is_the_same_at_every_width(width):
    assert Run(True, model=Tiny(width=width)).bound() == close_to(0.02)


SCHEDULES = {  # the learning rates, and the shares of the bound that they must get
    "constant": ([1, 1, 1], [1, 1, 1]),
    "warm-up and decay": ([0.5, 0.75, 1, 0.8, 0.5, 0.3], [1, 1, 1, 0.8, 0.5, 0.3]),
    "a restart": ([1, 0.6, 0.3, 0.2, 1, 0.6], [1, 0.6, 0.3, 0.2, 1, 0.6]),
    "a restart from zero": ([1, 0.5, 0.1, 0.01, 0, 1], [1, 0.5, 0.25, 0.125, 0, 1]),
    "a jump that lasts": ([1, 0.6, 0.5, 15, 12, 9], [1, 0.6, 0.5, 0.5, 0.4, 0.3]),
    "a jump that ends": ([1, 0.6, 60, 60, 0.6, 0.3], [1, 0.6, 0.6, 0.6, 0.6, 0.3]),
    "a steep warm-up, and a step down": ([0.01, 0.5, 1, 0.1], [1, 1, 1, 0.5]),
    "a cut by hand": ([16, 16, 1, 0.8], [1, 1, 0.5, 0.4]),
    "a higher second phase": ([1, 0.5, 0.25, 0.125, 0.0625, 5], [1, 0.5, 0.25, 0.125, 0.0625, 1]),
    "a jump late in the decay": ([1, 0.5, 0.3, 0.2, 5], [1, 0.5, 0.3, 0.2, 0.25]),
    "two spikes that fade": ([1, 8, 5, 3, 1.5, 8, 4, 2, 2], [1, 1, 0.625, 0.375, 1, 1, 0.5, 1, 1]),
    "a jump that decays after a while": ([1, *[8] * 12, 4, 2, 1], [1] * 13 + [0.5, 0.25, 0.125]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_bound_follows_the_schedule_but_no_accident(name):
    (rates, shares), run = SCHEDULES[name], Run(0.001)
    assert [1000 * run.bound(0.1 * lr) for lr in rates] == close_to(shares)


def test_each_group_follows_its_own_schedule():
    def optimizer(model):
        return torch.optim.AdamW([{"params": block.parameters()} for block in model.blocks], 0.1)

    run = Run(0.01, optimizer=optimizer).train(1)
    run.optimizers[0].param_groups[0]["lr"] = 0.06
    limited, _ = run.step()
    assert [float(size(limited[name])) for name in MATRICES] == close_to([0.006, 0.006, 0.01, 0.01])


def test_it_follows_the_learning_rate_that_max_lr_lets_through():
    run = Run(0.001, max_lr=0.05).train(1)
    run.optimizers[0].param_groups[0]["lr"] = 0.06
    before = weights(run.model)[MATRICES[0]]
    assert size(weights(run.train(1).model)[MATRICES[0]] - before) == close_to(0.001)


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Tiny(), pretrained().requires_grad_(False)
        self.projection, self.temperature = nn.Linear(2, 2), nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        return self.student(tokens)


def test_a_fine_tune_starts_small_also_with_only_adapters_training():
    assert Run(True, model=pretrained()).bound() == close_to(6e-4)
    model = pretrained().requires_grad_(False)
    for block in model.blocks:
        block.attn.qkv, block.attn.out = nn.Linear(16, 48), nn.Linear(16, 16)
    assert Run(True, model=model).bound() == close_to(6e-4)


def test_a_frozen_teacher_or_a_resume_makes_no_fine_tune():
    assert size(Run(True, model=WithTeacher()).step()[0][f"student.{MATRICES[0]}"]) == close_to(0.02)
    plain = Run(False, model=pretrained()).train(2)
    assert Run(True, model=plain.model, optimizer=lambda _: plain.optimizers).bound() == close_to(0.08)


def test_a_new_model_without_gains_and_an_optimizer_that_starts_above_zero_are_new():
    model = Tiny()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.bias = None
            nn.init.normal_(layer.weight, std=0.2)
    for block in model.blocks:
        block.norm = nn.RMSNorm(16, elementwise_affine=False)
    assert Run(True, model=model).bound() == close_to(0.02)
    adagrad = Run(
        True, optimizer=lambda m: torch.optim.Adagrad(m.parameters(), 9, initial_accumulator_value=0.1)
    )
    assert adagrad.bound() == close_to(0.02)


class Valley(nn.Module):
    """Its loss is the squared distance of one matrix from a goal of rank one, ``distance`` away."""

    def __init__(self, distance, loss_scale=1.0):
        super().__init__()
        self.blocks, self.loss_scale = pretrained().blocks, loss_scale
        self.goal = self.weight.detach() + distance * torch.ones(16, 16) / 16

    @property
    def weight(self):
        return self.blocks[0].attn.out.weight

    def forward(self, _):
        return self.loss_scale * (self.weight - self.goal).square().sum()


def sizes_in(valley, steps):
    run = Run(True, model=valley, optimizer=lambda m: torch.optim.SGD(m.parameters(), 10 / m.loss_scale))
    return [float(size(run.step()[0]["blocks.0.attn.out.weight"])) for _ in range(steps)]


@pytest.mark.filterwarnings("ignore:.*attention")
@pytest.mark.parametrize("loss_scale", [1.0, 65536.0])
def test_a_fine_tunes_bound_grows_while_steps_fall_short_and_shrinks_once_they_overshoot(loss_scale):
    far, near = sizes_in(Valley(100, loss_scale), 14), sizes_in(Valley(0.005, loss_scale), 14)
    assert far[1] == close_to(6e-4 * math.exp(0.6)) and far[-1] == close_to(0.08)
    assert sum(near[:3]) < 0.005 < sum(near[:4])  # so the fourth step is the first to overshoot
    assert near[4] == close_to(near[3] * math.exp(-0.6 / 1.3)) and max(near) < 0.01


def test_a_long_fine_tune_is_never_held_at_a_tiny_bound():
    run = Run(True, model=pretrained(), lr=1.0).train(1)
    state = run.monitor.state_dict()
    state["update_limit"]["bounds"][0] |= {"steps": 4999.0, "found": 1e-6}
    run.monitor.load_state_dict(state)
    assert run.bound() == close_to(0.03)


def test_a_number_sets_the_bound_of_a_fine_tune_too():
    assert Run(0.01, model=pretrained()).bound() == close_to(0.01)


def test_a_rate_that_ruins_the_plain_run_does_no_harm():
    def final_loss(limit, lr):
        run = Run(limit, model=copy.deepcopy(model), lr=lr, every_n_steps=1000)
        run.backward = lambda net: (loss := net(data), loss.backward())[0]
        return run.train(60).model(data).item()

    model, data = Tiny(), batches(1, size=16)[0]
    assert final_loss(True, 1.0) < 1.1 * final_loss(False, 0.005) < 0.7 * final_loss(False, 1.0)


class OutputValley(nn.Module):
    """Only the output layer has a gradient: that of its squared distance from a goal of rank one."""

    def __init__(self, *, tied):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(16, 16), pretrained().blocks, nn.Linear(16, 16)
        if tied:
            self.head.weight = self.embed.weight
        self.goal = self.head.weight.detach() + torch.ones(16, 16) / 16

    def forward(self, _):
        return (self.head.weight - self.goal).square().sum() / 2


def output_run(lr, *, tied=False):
    """At a learning rate of 1, a single step reaches the goal."""
    return Run(True, model=OutputValley(tied=tied), optimizer=lambda m: torch.optim.SGD(m.parameters(), lr))


@pytest.mark.filterwarnings("ignore:.*attention", "ignore:.*does not protect")
@pytest.mark.parametrize("tied", [False, True])
def test_a_fine_tunes_output_layer_is_slowed_only_while_it_overshoots(tied):
    good, high = output_run(0.05, tied=tied), output_run(4.0, tied=tied)
    for _ in range(20):
        torch.testing.assert_close(*good.step(), atol=0, rtol=0)
    sizes = [float(size(high.step()[0]["embed.weight" if tied else "head.weight"])) for _ in range(12)]
    assert sizes[:2] == close_to([4, 12 * math.exp(-0.6 * 0.8)])
    assert high.model(None) < 1e-4  # Without the limit, each step would triple the distance.


@pytest.mark.filterwarnings("ignore:.*attention", "ignore:.*does not protect")
def test_that_search_goes_on_exactly_after_a_resume_and_starts_where_the_state_has_none():
    run = output_run(4.0).train(2)
    resumed, older = output_run(4.0), output_run(4.0)
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.model.goal, resumed.done, state = run.model.goal, 2, copy.deepcopy(run.monitor.state_dict())
    resumed.monitor.load_state_dict(state)
    torch.testing.assert_close(
        resumed.train(2).model.head.weight, run.train(2).model.head.weight, atol=0, rtol=0
    )
    del state["update_limit"]["bounds"][0]["follower_share"], state["update_limit"]["directions"]
    older.monitor.load_state_dict(state)
    assert float(size(older.step()[0]["head.weight"])) == close_to(4)


@pytest.mark.parametrize(("classes", "slack"), [(11, 1), (12, 4)])
def test_a_fine_tunes_other_weights_are_cut_as_much_as_its_matrices_unless_it_is_a_classifier(classes, slack):
    model = pretrained()
    model.head = nn.Linear(16, classes)  # There are 11 tokens.
    model.head.out_features = 99  # as after a resize by hand
    limited, own = Run(True, model=model).step()
    factors = torch.stack([limited[name].norm() / own[name].norm() for name in MATRICES])
    for name in ("head.weight", "blocks.0.norm.weight"):
        factor = float(limited[name].norm() / own[name].norm())
        assert factor == close_to(slack * float(factors.log().mean().exp()))


def test_a_state_that_knows_nothing_of_spikes_keeps_its_place_in_the_schedule():
    run = Run(0.001)
    assert [1000 * run.bound(lr) for lr in (0.1, 0.06)] == close_to([1, 0.6])
    state = run.monitor.state_dict()
    del state["update_limit"]["bounds"][0]["schedule"][4:]
    run.monitor.load_state_dict(state)
    assert 1000 * run.bound(0.04) == close_to(0.4)


def test_an_output_layer_that_shares_only_the_embeddings_memory_is_scaled_once():
    model = pretrained()
    model.head.weight.data = model.embed.weight.data
    run = Run(True, model=model, optimizer=lambda m: torch.optim.SGD(m.parameters(), 10))
    run.backward(model)
    before, gradients = weights(model), {name: weight.grad for name, weight in model.named_parameters()}
    gradients["head.weight"] = gradients["head.weight"] + gradients["embed.weight"]
    model.zero_grad()
    after = weights(run.train(1).model)
    head, bias = (
        float((after[n] - before[n]).norm() / gradients[n].norm()) for n in ("head.weight", "head.bias")
    )
    assert head == close_to(bias) and bias < 1

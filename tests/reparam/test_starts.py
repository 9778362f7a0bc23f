"""``gamma=`` resets a new model, and never a trained one."""

import copy
import functools

import pytest
import torch
from torch import nn

from stabilizer import merge_reparam, sigma_reparam
from stabilizer.recipes import setups
from tests.reparam.starts import INITIALISERS, initialised
from tests.reparam.tiny import GPT, assert_same_state, bare, svd_norm, train

FORMS = ["wrapper", "in the optimizer"]


def after_the_call(model, form):
    """A plain copy of the model, as the README's line leaves it."""
    model = copy.deepcopy(model)
    if form == "wrapper":
        return merge_reparam(sigma_reparam(model, gamma=1.0))
    return sigma_reparam(model, optimizer=torch.optim.AdamW(model.parameters()), gamma=1.0)


def assert_kept(model, form):
    assert_same_state(after_the_call(model, form), model, rtol=1e-6, atol=0)


def assert_reset(model, form):
    layers = [layer for layer in after_the_call(model, form).modules() if isinstance(layer, nn.Linear)]
    norms = [svd_norm(layer.weight) for layer in layers if layer.weight.any()]
    assert norms and norms == pytest.approx([1] * len(norms), rel=0.005)


@functools.cache
def trained():
    model = GPT(32, 1)
    return train(model, torch.optim.AdamW(model.parameters(), 1e-4), [0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", INITIALISERS)
def test_a_new_model_starts_at_gamma(kind, dtype):
    model = initialised(kind, 64, dtype)
    nn.init.normal_(model.head.weight)
    assert_reset(model, FORMS[dtype == torch.float32])


@pytest.mark.parametrize("form", FORMS)
def test_a_head_bias_that_was_set_by_hand_is_no_sign_of_training(form):
    assert_reset(setups.GPT(setups.Architecture(layers=1), counts=torch.arange(256)), form)


@pytest.mark.parametrize("form", FORMS)
def test_one_small_step_is_enough_to_keep_the_outputs(form):
    assert_kept(trained(), form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("addition", ["head", "LoRA"])
def test_new_layers_on_a_frozen_backbone_keep_their_scale(addition, form):
    model = copy.deepcopy(trained()).requires_grad_(False)
    if addition == "head":
        model.head = nn.Linear(32, 5)
    else:
        model.adapter = nn.Sequential(nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False))
        nn.init.zeros_(model.adapter[1].weight)
    assert_kept(model, form)


@pytest.mark.parametrize(
    ("kind", "optimizer", "lr", "steps"),
    [("default", "AdamW", 1e-3, 3), ("normal", "AdamW", 3e-3, 8), ("normal", "Muon", 0.02, 14)],
)
def test_matrices_alone_show_their_training(kind, optimizer, lr, steps):
    """The gains and biases stay as they were, as if they had been frozen."""
    model = initialised(kind, 64)
    assert_reset(model, "wrapper")
    train(
        model,
        getattr(torch.optim, optimizer)([p for p in model.parameters() if p.ndim == 2], lr),
        range(steps),
        rows=8,
    )
    assert_kept(model, "wrapper")


def small_network():
    """Too small for its matrices to show anything."""
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def take_a_step(model, optimizer):
    (model(torch.ones(4)) * torch.tensor([1, -1, 1, -1])).sum().backward()
    optimizer.step()


def test_biases_alone_show_their_training():
    model = small_network()
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    assert_reset(model, "wrapper")
    take_a_step(model, torch.optim.AdamW(model.parameters()))
    assert_kept(model, "wrapper")


@pytest.mark.parametrize("sign", ["moments", "an earlier optimizer", "a state that is loaded later"])
def test_an_optimizer_shows_training_that_the_weights_do_not(sign):
    model = bare(small_network())
    optimizer = first = torch.optim.AdamW(model.parameters())
    if sign != "moments":
        sigma_reparam(model, optimizer=first, gamma=3.0)
    take_a_step(model, first)
    before = copy.deepcopy(model)
    if sign == "a state that is loaded later":
        model = copy.deepcopy(model)
    if sign != "moments":
        optimizer = torch.optim.AdamW(model.parameters())
    sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    if sign == "a state that is loaded later":
        optimizer.load_state_dict(first.state_dict())
    assert_same_state(model, before)


@pytest.mark.parametrize("form", FORMS)
def test_the_report_says_where_gamma_starts_and_why(form, caplog):
    caplog.set_level("INFO", "stabilizer.reparam")
    after_the_call(GPT(), form)
    new = caplog.messages[-1]
    after_the_call(trained(), form)
    assert "starts at 1, because the model looks newly initialised" in new
    assert "keeps the outputs" in caplog.messages[-1]
    assert "blocks.0.norm1.weight is no longer constant" in caplog.messages[-1]


@pytest.mark.parametrize("head", ["normal", "new"])
def test_a_model_in_which_training_leaves_no_trace_keeps_its_outputs(head):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    for layer in model[: 3 + (head == "normal")]:
        nn.init.normal_(layer.weight, std=32**-0.5)
    x = torch.randn(8, 32)
    before = model(x)
    sigma_reparam(model, optimizer=torch.optim.AdamW(model.parameters()), gamma=1.0)
    torch.testing.assert_close(model(x), before)


@pytest.mark.parametrize(("steps", "is_reset"), [(0, True), (3, False)])
def test_orthogonal_matrices_alone_show_whether_they_are_new(steps, is_reset):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))
    for layer in model:
        nn.init.orthogonal_(layer.weight, 1.5)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
    sigma_reparam(model, gamma=1.0)
    assert torch.linalg.matrix_norm(model[0].weight, 2).item() == pytest.approx(
        1 if is_reset else 1.5, abs=0.1
    )

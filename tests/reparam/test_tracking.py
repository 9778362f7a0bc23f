"""σ follows the weight, whoever changes it."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from stabilizer import merge_reparam, sigma_reparam
from stabilizer.reparam import power_iteration
from tests.reparam.tiny import (
    GPT,
    advanced,
    assert_same_state,
    first_vectors,
    loss_of,
    norm_errors,
    svd_norm,
    text,
    train,
)


@pytest.mark.parametrize(("width", "lr", "steps"), [(64, 0.032, 100), (144, 0.004, 40), (272, 0.001, 40)])
def test_sigma_is_close_to_the_svds_after_every_step(width, lr, steps):
    """It lags for a step when a new direction overtakes the leading one."""
    model = sigma_reparam(GPT(width, 2 if width == 64 else 1), gamma=1.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95))
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.02, total_iters=50)
    before, errors = loss_of(model, text(-1)), []
    for step in range(steps):
        train(model, optimizer, [step])
        warm_up.step()
        errors += norm_errors(model)
    assert max(errors) < 0.06 and sum(error > 0.01 for error in errors) <= 0.05 * len(errors)
    assert loss_of(model, text(-1)) < before - 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (40, 300), (300, 40), (200, 200), (500, 130)])
@pytest.mark.parametrize("kind", ["random", "rank one", "identity", "constant", "huge", "tiny"])
def test_the_iteration_on_awkward_matrices(shape, kind):
    matrix = {
        "random": torch.randn(shape),
        "rank one": torch.randn(shape[0], 1) * torch.randn(shape[1]),
        "identity": torch.eye(*shape),
        "constant": torch.ones(shape),
        "huge": torch.randn(shape) * 1e7,
        "tiny": torch.randn(shape) * 1e-9,
    }[kind]
    u = power_iteration.top_singular_vector(matrix)
    assert (matrix.T @ u).norm().item() == pytest.approx(svd_norm(matrix), rel=1e-5, abs=0)
    estimate = power_iteration.estimate_singular_values([matrix])
    assert estimate.item() == pytest.approx(svd_norm(matrix), rel=0.01, abs=0)
    vectors = first_vectors(matrix)
    for _ in range(20):
        vectors, sigma = advanced(matrix, vectors)
        assert sigma == pytest.approx(svd_norm(matrix), rel=0.001, abs=0)


@pytest.mark.parametrize("start", ["zeros", "rank one", "replaced"])
def test_a_large_matrix_is_followed_from_a_start_that_tells_nothing(start, either_path):
    layer = nn.Linear(160, 200, bias=False)
    if start != "replaced":
        layer.weight.data = torch.randn(200, 1) * torch.randn(160) * (start == "rank one") * 1e-3
    optimizer = torch.optim.Adam(sigma_reparam(layer).parameters(), 0.002)
    for step in range(30):
        if start == "replaced" and step == 5:
            nn.init.normal_(layer.weight_raw)
        optimizer.zero_grad()
        (layer(torch.randn(64, 160)) - torch.randn(64, 200)).square().mean().backward()
        optimizer.step()
        if step or start != "zeros":  # That update is the whole matrix, and σ is still under its floor.
            assert layer.weight_sigma.item() == pytest.approx(svd_norm(layer.weight_raw), rel=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("shape", [(256, 4096), (4099, 136)])
def test_a_first_adam_step_from_zeros_is_followed(shape, device):
    """It is of rank one with entries of one size, whose rounding errors do not cancel."""
    layer = nn.Linear(*reversed(shape), device=device)
    nn.init.zeros_(layer.weight)
    optimizer = torch.optim.AdamW(sigma_reparam(layer).parameters())
    (layer(torch.randn(2, shape[1], device=device)) - 1).square().mean().backward()
    for _ in range(3):
        optimizer.step()
        assert layer.weight_sigma.item() == pytest.approx(svd_norm(layer.weight_raw), rel=1e-3)


def test_orthogonal_weights_are_caught_up_with_in_a_few_steps():
    model = GPT(192, 1)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)
    optimizer = torch.optim.AdamW(sigma_reparam(model, gamma=1.0).parameters(), 0.001)
    errors = [max(norm_errors(train(model, optimizer, [step]))) for step in range(6)]
    assert max(errors) < 0.08 and max(errors[3:]) < 0.01


def test_evaluating_other_weights_between_steps_does_not_change_training(either_path):
    start = sigma_reparam(GPT(136, 1), gamma=1.0)
    plain, swapped = copy.deepcopy(start), copy.deepcopy(start)
    train(plain, torch.optim.SGD(plain.parameters(), 0.1), range(2))
    optimizer = torch.optim.SGD(swapped.parameters(), 0.1)
    own = train(swapped, optimizer, [0]).head.weight_raw.detach().clone()
    swapped.head.weight_raw.data.normal_()
    assert max(norm_errors(swapped.eval())) < 0.01
    swapped.head.weight_raw.data.copy_(own)
    assert_same_state(train(swapped.train(), optimizer, [1]), plain)


def test_matrices_are_followed_together_as_they_are_alone():
    stacks = [torch.randn(shape).double() for shape in [(4, 140, 160), (2, 8, 160), (14, 200, 130)]]
    before = []
    for stack in stacks:
        before.append(power_iteration.SingularVectors.find(stack))
        stack += 0.1 * torch.randn_like(stack)
    weights = [stacks[0].chunk(2), stacks[1].unbind(), stacks[2].unbind()]
    after = power_iteration.advance_vectors(list(zip(weights, before, strict=True)))
    for stack, old, new in zip(stacks, before, after, strict=True):
        for i, matrix in enumerate(stack):
            own, expected = (
                power_iteration.SingularVectors(*(x if x is None else x[[i]] for x in v)) for v in (old, new)
            )
            alone, sigma = advanced(matrix, own)
            torch.testing.assert_close(alone, expected)
            assert sigma == pytest.approx(svd_norm(matrix), rel=0.01)


@pytest.mark.parametrize("size", [16, 192])
@pytest.mark.parametrize("through", ["the parameter", "data", "the state dict"])
def test_an_edit_of_rows_where_u_is_zero_is_seen(size, through, either_path):
    """Reviving pruned rows leaves |Wᵀu| as it was."""
    layer = nn.Linear(size, size)
    layer.weight.data[size // 2 :] = 0
    torch.optim.SGD(sigma_reparam(layer, gamma=1.0).parameters(), 0.1).step()
    state = copy.deepcopy(layer.state_dict())
    raw = {"the parameter": layer.weight_raw.detach(), "data": layer.weight_raw.data}.get(
        through, state["weight_raw"]
    )
    raw[size // 2 :].normal_(0, 0.5)
    if through == "the state dict":
        assert svd_norm(merge_reparam(state)["weight"]) == pytest.approx(1, rel=1e-4)
        layer.load_state_dict(state)
    for training in [True, False][through == "data" :]:
        assert svd_norm(layer.train(training).weight) == pytest.approx(1, rel=1e-4)
    assert svd_norm(merge_reparam(layer).weight) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("size", [8, 160])
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_bad_step_does_not_spoil_the_vector(size, value, either_path):
    layer = sigma_reparam(nn.Linear(size, size))
    good, u = layer.weight_raw.detach().clone(), layer.weight_u.clone()
    layer.weight_raw.data.fill_(value)
    torch.optim.SGD(layer.parameters(), 0.1).step()
    torch.testing.assert_close(layer.weight_u, u)
    layer.weight_raw.data.copy_(good)
    assert max(norm_errors(layer.eval())) < 1e-4


def test_fused_optimizers_are_followed(either_path):
    start = sigma_reparam(GPT(), gamma=1.0)
    fused, plain = (
        train(model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, fused=flag), range(6))
        for model, flag in [(copy.deepcopy(start), True), (copy.deepcopy(start), False)]
    )
    assert_same_state(fused, plain, rtol=1e-3, atol=1e-4)
    train(start, torch.optim.AdamW(start.parameters(), 0.03, fused=True), range(6))
    for layer in (start.head, start.blocks[0].up):
        assert layer.weight_sigma.item() == pytest.approx(svd_norm(layer.weight_raw), rel=0.01)
    assert max(norm_errors(start)) < 0.01


def test_updates_written_by_hand_are_followed(either_path):
    model = sigma_reparam(GPT(), gamma=1.0)
    for step in range(5):
        model.zero_grad()
        loss_of(model, text(step)).backward()
        for p in model.parameters():
            p.data -= 0.02 * p.grad.sign()
        assert max(norm_errors(model)) < 1e-3


@pytest.mark.parametrize("use_buffers", [True, False])
def test_an_average_has_the_right_norms_before_and_after_merging(use_buffers, either_path):
    model = sigma_reparam(GPT(), gamma=1.0)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    naive = []
    for step in range(15):
        average.update_parameters(train(model, optimizer, [step]))
        assert max(norm_errors(average)) < 0.02
        layers = [layer for layer in average.modules() if isinstance(layer, nn.Linear)]
        naive += [(layer.weight_u @ layer.weight_raw).norm() / svd_norm(layer.weight_raw) for layer in layers]
    assert min(naive) < 0.9, "the stored vectors would have done, so this test shows nothing"
    ids, restored = text(0)[:, 1:], sigma_reparam(GPT())
    restored.load_state_dict(average.module.state_dict())
    expected = average(ids)
    torch.testing.assert_close(restored(ids), expected)
    torch.testing.assert_close(merge_reparam(average)(ids), expected)

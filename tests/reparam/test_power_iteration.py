"""Matrices of more than 128 rows and columns, which carry a subspace and take a path of their own."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stabilizer import merge_reparam, sigma_reparam
from stabilizer.reparam import power_iteration, products, tracker
from tests.reparam.tiny import (
    GPT,
    advanced,
    assert_same_state,
    first_vectors,
    gradients,
    norm_errors,
    svd_norm,
    text,
    train,
)

SHAPES = [(129, 136), (130, 520), (131, 144), (1001, 136), (256, 256)]


@pytest.mark.parametrize("shape", [(1, 8), (5, 16), *SHAPES])
def test_the_product_agrees_with_float64(shape):
    matrix, u = torch.randn(shape), torch.randn(shape[0])
    product, length = products.left_product(matrix, u), products.singular_value(matrix, u)
    expected = u.double() @ matrix.double()
    torch.testing.assert_close(product.double(), expected, rtol=0, atol=1e-4)
    assert length.item() == pytest.approx(expected.norm().item(), rel=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_step_agrees_with_float64(shape):
    matrix = torch.randn(shape)
    old = first_vectors(matrix)
    matrix += 0.1 * torch.randn(shape)
    kept = matrix.clone()
    (found, sigma), (expected, exact) = advanced(matrix, old), advanced(matrix.double(), old)
    assert sigma == pytest.approx(exact, rel=1e-5)
    cosines = [(a.double() * b).sum(-1).abs().flatten() for a, b in zip(found, expected, strict=True)]
    assert torch.cat(cosines).tolist() == pytest.approx([1] * 5, abs=1e-3)
    assert torch.equal(matrix, kept)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("kind", ["random", "rank one", "rank three", "spike", "orthogonal", "one entry"])
def test_sigma_at_any_rank_and_scale(kind, scale):
    matrix = {
        "random": torch.randn(203, 160),
        "rank one": torch.randn(203, 1) * torch.randn(160),
        "rank three": torch.randn(203, 3) @ torch.randn(3, 160),
        "spike": torch.randn(203, 1) * torch.randn(160) + 0.01 * torch.randn(203, 160),
        "orthogonal": nn.init.orthogonal_(torch.empty(203, 160)),
        "one entry": torch.eye(203, 1) * torch.eye(1, 160),
    }[kind] * scale
    vectors = first_vectors(matrix)
    for step in range(20):
        if step >= 10:
            matrix += torch.randn_like(matrix) * matrix.std() * 1e-3
        vectors, sigma = advanced(matrix, vectors)
        u = vectors.u[0]
        assert sigma == pytest.approx((u.double() @ matrix.double()).norm().item(), rel=2e-6, abs=0)
        assert sigma == pytest.approx(svd_norm(matrix), rel=0.005, abs=0)


@pytest.mark.parametrize("shape", [(1, 8), (140, 136)])
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_weight_that_says_nothing_leaves_the_vectors(shape, value):
    before = power_iteration.SingularVectors(torch.randn(1, shape[0]), torch.randn(1, 4, shape[1]))
    after, sigma = advanced(torch.full(shape, value), before)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert sigma == 0 if value == 0 else not math.isfinite(sigma)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ordinary_training_never_starts_afresh(dtype, monkeypatch):
    model = sigma_reparam(GPT(136, 1).to(dtype), gamma=1.0)
    monkeypatch.delattr(tracker, "top_singular_vector")
    assert max(norm_errors(train(model, torch.optim.AdamW(model.parameters()), range(4)))) < 0.03


def test_gradients_agree_with_the_definition_in_float64():
    layer, x = sigma_reparam(nn.Linear(136, 150, bias=False), gamma=2.0), torch.randn(9, 136)
    optimizer = torch.optim.Adam(layer.parameters(), 0.01)
    for step in range(3):
        if step:
            optimizer.step()
        optimizer.zero_grad()
        layer(x).sin().sum().backward()
    raw, gamma = (p.detach().double().requires_grad_() for p in (layer.weight_raw, layer.weight_gamma))
    (x.double() @ (gamma * raw / (layer.weight_u.double() @ raw).norm()).T).sin().sum().backward()
    found = layer.weight_raw.grad.double(), layer.weight_gamma.grad.double()
    torch.testing.assert_close(found, (raw.grad, gamma.grad), rtol=1e-4, atol=1e-5)


def test_wrapping_and_merging_change_no_bit():
    plain, ids = GPT(136, 1), text(0)[:, 1:]
    wrapped = sigma_reparam(copy.deepcopy(plain))
    assert torch.equal(wrapped(ids), plain(ids))
    assert_same_state(merge_reparam(wrapped), plain)


def test_recomputation_changes_no_gradient():
    model = sigma_reparam(GPT(136, 1), gamma=1.0)
    train(model, torch.optim.AdamW(model.parameters()), range(2))
    found = []
    for run in (model, lambda ids: checkpoint(model, ids, use_reentrant=False)):
        model.zero_grad()
        run(text(2)[:, 1:]).square().mean().backward()
        found.append(gradients(model))
    assert_same_state(*found)


def test_training_resumes_bit_for_bit():
    def go_on(model, steps):
        return train(model, torch.optim.SGD(model.parameters(), 0.05), steps)

    def restored():
        model = sigma_reparam(GPT(136, 1))
        model.load_state_dict(saved)
        return model

    model = go_on(sigma_reparam(GPT(136, 1), gamma=1.0), range(2))
    saved = copy.deepcopy(model.state_dict())
    assert_same_state(go_on(restored(), range(2, 5)), go_on(model, range(2, 5)))


@pytest.mark.parametrize("shape", [(256, 4096), (131, 8192), (4099, 136), (20_000, 136), (3072, 768)])
def test_entries_of_one_size_do_not_pile_up_rounding(shape):
    """Adam's first update is like this. Equal terms round the same way each time, so a long sum drifts."""
    matrix = torch.zeros(shape)
    vectors = first_vectors(matrix)
    matrix += 1e-3 * torch.randn(shape[0], 1).sign() * torch.randn(shape[1]).sign()
    expected = pytest.approx(1e-3 * matrix.numel() ** 0.5, rel=1e-5)
    for _ in range(4):
        vectors, _ = advanced(matrix, vectors)
        u = vectors.u[0]
        assert ((u.double() @ matrix.double()).norm() / u.double().norm()).item() == expected


def test_the_slightest_rescaling_of_the_weight_is_divided_out():
    layer, x = sigma_reparam(nn.Linear(136, 144, bias=False)), torch.randn(50, 136)
    before = layer(x).double().norm().item()
    layer.weight_raw.data.mul_(1 + 8e-6)
    assert layer(x).double().norm().item() == pytest.approx(before, rel=1e-6)

"""σReparam under a GPU's usual settings: autocast, half-precision weights and TF32."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from stabilizer import sigma_reparam
from stabilizer.reparam import spectral_norms
from tests.reparam.tiny import GPT, loss_of, norm_errors, svd_norm, text

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def relative_error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def by_definition(layer, x):
    """The output, and the gradients of x, W, γ and the bias, with the SVD's σ in double precision."""
    leaves = (x, layer.weight_raw, layer.weight_gamma, layer.bias)
    x, raw, gamma, bias = leaves = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    y = F.linear(x, gamma * raw / torch.linalg.matrix_norm(raw, 2), bias)
    return [y, *torch.autograd.grad(y.square().sum(), leaves)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_layer_with_a_bias_under_autocast(create_graph, dtype, device):
    layer = sigma_reparam(nn.Linear(24, 16, device=device), gamma=1.3)
    x = torch.randn(8, 24, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        y = layer(x)
    leaves = (x, layer.weight_raw, layer.weight_gamma, layer.bias)
    found = torch.autograd.grad(y.float().square().sum(), leaves, create_graph=create_graph)
    assert y.dtype == dtype
    for ours, expected in zip([y, *found], by_definition(layer, x), strict=True):
        assert relative_error(ours.cpu(), expected) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_float16_overflows_only_where_the_effective_weight_would(autocast, device, either_path):
    layer = nn.Linear(64, 64, device=device)
    nn.init.normal_(layer.weight, std=300)
    nn.init.constant_(layer.bias, 0.1)  # which shows that the layer is new
    sigma_reparam(layer if autocast else layer.half(), gamma=1.0)
    x = (100 * torch.randn(4, 64, device=device)).to(layer.bias.dtype).requires_grad_()
    with torch.autocast(device, torch.float16, enabled=autocast):
        y = layer(x)
    (grad_x,) = torch.autograd.grad(y, x, 2 * y.detach())
    for ours, expected in zip([y, grad_x], by_definition(layer, x), strict=False):
        assert relative_error(ours.cpu(), expected) < 0.002


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("through", ["forward", "weight"])
def test_a_step_of_gamma_that_bfloat16_cannot_hold_still_counts(through, device, either_path):
    layer = sigma_reparam(nn.Linear(128, 128, bias=False, device=device, dtype=torch.bfloat16))
    x = torch.eye(128, device=device, dtype=torch.bfloat16)
    layer.weight_gamma.data.mul_(1.0035)  # which bfloat16 rounds to 1
    scaled = layer(x) if through == "forward" else layer.weight
    assert (scaled.float().norm() / layer.weight_raw.float().norm()).item() > 1.0001


class RoundedProducts(TorchFunctionMode):
    """Gives matrix products of float32 the 11 significant bits that TF32 keeps of their operands."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "__matmul__", "bmm", "baddbmm", "linalg_matrix_power"):
            kept = 1 if func.__name__ == "baddbmm" else 0
            args = [*args[:kept], *map(self.rounded, args[kept:])]
        return func(*args, **(kwargs or {}))

    @staticmethod
    def rounded(operand):
        if getattr(operand, "dtype", None) != torch.float32:
            return operand
        mantissa, exponent = torch.frexp(operand)
        return torch.ldexp((mantissa * 2048).round() / 2048, exponent)


@contextmanager
def tf32(device):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with RoundedProducts() if device == "cpu" else nullcontext():
            yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inside", [False, True])
def test_sigma_is_right_under_tf32(inside, device):
    model = GPT(136, 1).to(device)
    with tf32(device):
        if inside:
            optimizer = torch.optim.AdamW(model.parameters(), 0.001)
            sigma_reparam(model, optimizer=optimizer, gamma=1.0)
        else:
            optimizer = torch.optim.AdamW(sigma_reparam(model, gamma=1.0).parameters(), 0.001)
    errors = []
    for step in range(12):
        optimizer.zero_grad()
        loss_of(model, text(step).to(device)).backward()
        with tf32(device):
            optimizer.step()
        if inside:
            group = optimizer.param_groups[0]
            for state in group["sigma_reparam"]:
                pairs = zip(state["params"], state["gamma"], strict=True)
                errors += [abs(svd_norm(group["params"][i].cpu()) / gamma.item() - 1) for i, gamma in pairs]
        else:
            errors += norm_errors(model)
    assert max(errors) < 0.06  # as without TF32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["random", "rank one", "orthogonal", "constant"])
def test_the_first_sigma_is_right_under_tf32(kind, device):
    layer = nn.Linear(200, 160)
    layer.weight.data = {
        "random": torch.randn(160, 200),
        "rank one": torch.randn(160, 1) * torch.randn(200),
        "orthogonal": nn.init.orthogonal_(torch.empty(160, 200)),
        "constant": torch.full((160, 200), 0.3),
    }[kind]
    expected = svd_norm(layer.weight)
    with tf32(device):
        estimate = spectral_norms(layer.to(device))[""]
        sigma_reparam(layer)
    assert estimate.item() == pytest.approx(expected, rel=0.01)
    assert layer.weight_gamma.item() == pytest.approx(expected, rel=0.002)

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from transformers.pytorch_utils import Conv1D

from stabilizer import sigma_reparam


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x[..., : self.kdim], x[..., : self.vdim])[0]


class Halved(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight / 2, self.bias)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), (2, 4)),
    "linear, many rows": (lambda: nn.Linear(3, 2, bias=False), (2, 3, 3)),
    "linear, one vector": (lambda: nn.Linear(3, 1), (3,)),
    "linear subclass": (lambda: Halved(4, 3), (2, 4)),
    "used twice": (Twice, (2, 3)),
    "Conv1D": (lambda: Conv1D(3, 4), (2, 4)),
    "packed attention": (lambda: Attention(4, 2), (2, 1, 4)),
    "separate attention": (lambda: Attention(4, 2, kdim=3, vdim=2), (2, 1, 4)),
    "patch embedding": (lambda: nn.Conv2d(1, 3, 2, stride=2), (1, 1, 2, 4)),
    "grouped convolution": (lambda: nn.Conv1d(4, 2, 2, groups=2), (1, 4, 3)),
}


def by_definition(plain, x, gamma):
    """Outputs and gradients of γ·W/σ(W), with σ and its derivative from torch's SVD."""
    leaves, weights = {}, {}
    for name, p in plain.named_parameters():
        weights[name] = p
        if p.ndim < 2:
            leaves[name] = p
        else:
            leaves[f"{name}_raw"] = p
            g = leaves[f"{name}_gamma"] = torch.tensor([gamma], dtype=p.dtype, requires_grad=True)
            weights[name] = g * p / torch.linalg.matrix_norm(p.flatten(1), 2)
    return torch.func.functional_call(plain, weights, x), leaves


@pytest.mark.parametrize("kind", LAYERS)
def test_outputs_and_gradients_are_those_of_the_definition(kind, either_path):
    build, shape = LAYERS[kind]
    plain, x = build().double(), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    wrapped = sigma_reparam(copy.deepcopy(plain), gamma=1.5)
    expected, leaves = by_definition(plain, x, 1.5)
    actual = wrapped(x)
    torch.testing.assert_close(actual, expected)
    parameters = dict(wrapped.named_parameters())
    assert parameters.keys() == leaves.keys()
    torch.testing.assert_close(
        torch.autograd.grad(actual.sin().sum(), [x, *parameters.values()]),
        torch.autograd.grad(expected.sin().sum(), [x, *(leaves[name] for name in parameters)]),
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_gradcheck(kind):
    build, shape = LAYERS[kind]
    layer = sigma_reparam(build().double(), gamma=1.5)
    inputs = (torch.randn(shape, dtype=torch.float64, requires_grad=True), *layer.parameters())
    assert gradcheck(lambda x, *_: layer(x), inputs)


@pytest.mark.parametrize("kind", ["linear", "used twice", "Conv1D"])
def test_gradient_penalties_can_be_differentiated(kind):
    build, shape = LAYERS[kind]
    layer = sigma_reparam(build().double(), gamma=1.5)
    inputs = (torch.randn(shape, dtype=torch.float64, requires_grad=True), *layer.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(layer(inputs[0]).sin().sum(), inputs, create_graph=True),
        torch.autograd.grad(layer(inputs[0]).sin().sum(), inputs),
    )
    if kind != "Conv1D":  # Its σ is so small that gradcheck's nudge counts as a new weight.
        assert gradgradcheck(lambda x, *_: layer(x), inputs)


@pytest.mark.parametrize("gamma", [0.0, -0.7])
def test_gamma_may_pass_through_zero(gamma, either_path):
    plain, x = nn.Linear(4, 3), torch.randn(2, 4, requires_grad=True)
    layer = sigma_reparam(copy.deepcopy(plain))
    nn.init.constant_(layer.weight_gamma, gamma)
    expected, leaves = by_definition(plain, x, gamma)
    torch.testing.assert_close(
        torch.autograd.grad(layer(x).sin().sum(), [layer.weight_gamma, layer.weight_raw]),
        torch.autograd.grad(expected.sin().sum(), [leaves["weight_gamma"], plain.weight]),
    )


def test_per_sample_gradients_with_vmap():
    layer, x = sigma_reparam(nn.Linear(4, 3), gamma=1.0), torch.randn(5, 4)

    def loss(parameters, row):
        return torch.func.functional_call(layer, parameters, row).sin().sum()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), x)
    layer(x[2]).sin().sum().backward()
    torch.testing.assert_close(
        {k: g[2] for k, g in each.items()}, {k: p.grad for k, p in layer.named_parameters()}
    )


@pytest.mark.parametrize("build", [lambda: nn.Linear(64, 96), lambda: Conv1D(96, 64)])
def test_backward_keeps_no_second_copy_of_the_weight(build, either_path):
    layer, x = sigma_reparam(build(), gamma=1.0), torch.randn(8, 64, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    saved += [*y.grad_fn.pair, *(t for t in vars(y.grad_fn).values() if isinstance(t, torch.Tensor))]
    large = {t.untyped_storage().data_ptr() for t in saved if t.numel() > 96}
    assert large == {x.data_ptr(), layer.weight_raw.data_ptr()}


def test_frozen_layer_passes_gradients_on_and_keeps_gamma_frozen():
    plain, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4, requires_grad=True)
    layer = sigma_reparam(copy.deepcopy(plain))
    assert not layer.weight_gamma.requires_grad
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x), torch.autograd.grad(plain(x).sum(), x))


def test_in_place_activations_and_empty_batches():
    model = sigma_reparam(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)))
    for shape in [(3, 4), (2, 3, 4), (0, 4), (2, 0, 4)]:
        y = model(torch.randn(shape))
        y.sum().backward()
        assert y.shape == (*shape[:-1], 2)
    assert all(p.grad.isfinite().all() for p in model.parameters())

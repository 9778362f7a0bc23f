import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from stabilizer import sigma_reparam
from stabilizer.reparam import spectral_norms
from tests.reparam.tiny import GPT, assert_same_state, svd_norm


def test_plain_and_wrapped_layers_against_the_svd():
    model = sigma_reparam(GPT(192, 2), gamma=1.5, include="blocks.0")
    nn.init.constant_(model.blocks[0].up.weight_gamma, -2.0)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with torch.autocast("cpu"):
        norms = spectral_norms(model)
    expected = {name: svd_norm(m.weight) for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    assert list(norms) == list(expected)
    assert {name: norm.item() for name, norm in norms.items()} == pytest.approx(expected, rel=0.01)
    assert all(norm.shape == () and not norm.requires_grad for norm in norms.values())
    assert torch.get_rng_state().equal(state)
    assert_same_state(model, before)


def test_a_layer_with_several_matrices_gives_the_largest():
    layer = nn.MultiheadAttention(8, 2, kdim=3, vdim=5)
    expected = max(map(svd_norm, (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)))
    assert spectral_norms(layer)[""].item() == pytest.approx(expected, rel=0.01)


def test_zeros_are_zero_and_what_cannot_be_measured_is_left_out():
    model = nn.Sequential(
        *[nn.Linear(4, 4) for _ in range(4)], nn.Linear(4, 4, device="meta"), nn.LazyLinear(4)
    )
    nn.init.zeros_(model[0].weight)
    nn.init.zeros_(model[1].weight)
    sigma_reparam(model[1])
    parametrizations.spectral_norm(model[2])  # Reading its weight would advance its iteration.
    model[3].weight = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    assert spectral_norms(model) == {"0": 0, "1": 0}

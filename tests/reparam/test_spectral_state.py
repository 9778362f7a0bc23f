"""The state that both forms share, for single matrices and for stacks, against the SVD."""

import pytest
import torch

from stabilizer.reparam.spectral_state import SpectralState

SHAPES = [(8, 12), (140, 136), (3, 8, 12), (2, 140, 136)]


def norms(matrix):
    return torch.linalg.matrix_norm(matrix, 2)[..., None]


def reparametrized(matrix, state):
    return state.scale()[..., None] * matrix


@pytest.mark.parametrize("shape", SHAPES)
def test_a_start_keeps_the_weight_or_sets_its_norm(shape):
    matrix = torch.randn(shape)
    assert torch.equal(reparametrized(matrix, SpectralState.start(matrix)), matrix)
    found = norms(reparametrized(matrix, SpectralState.start(matrix, gamma=2.0)))
    torch.testing.assert_close(found, torch.full_like(found, 2.0))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_refit_keeps_the_scale_and_finds_the_new_norm(shape):
    matrix = torch.randn(shape)
    state = SpectralState.start(matrix, gamma=1.0)
    scale = state.scale()
    matrix[..., :4, :] *= 3
    state.copy_(state.refit(matrix))
    torch.testing.assert_close((state.scale(), state.sigma), (scale, norms(matrix)))


def test_dividing_the_weight_changes_nothing_that_it_stands_for():
    matrix, factors = torch.randn(2, 8, 12), torch.tensor([[0.5], [-3.0]])
    state = SpectralState.start(matrix, gamma=1.0)
    divided = reparametrized(matrix / factors[..., None], state.divided_by(factors))
    torch.testing.assert_close(divided, reparametrized(matrix, state))

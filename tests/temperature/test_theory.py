import pytest
import torch

from stabilizer.temperature import theory
from stabilizer.temperature.theory import Regression

DIM = 50
SHIFTS = {
    "none": {},
    "small mean": {"x_mean": 0.1},
    "mean": {"x_mean": 1.0},
    "covariance": {"x_cov": 2.0},
    "uneven": {"x_cov": torch.tensor([0.25, 4.0]).repeat_interleave(25)},
    "task": {"w_mean": 0.5, "w_cov": 3.0},
    "noise": {"noise": 10.0},
}
# From a separate implementation: optimal temperature; error at 1 and at the optimum in closed form, and
# simulated; Bayes error.
TABLE = {
    ("none", 100): (1.5000, 25.010, 16.679, 25.2, 17.2, 0.0204),
    ("small mean", 100): (1.5000, 25.260, 16.846, 25.6, 17.5, 0.0204),
    ("mean", 100): (1.5000, 50.010, 33.348, 63.5, 50.6, 0.0204),
    ("covariance", 100): (2.9998, 299.950, 33.346, 294, 34.3, 0.0204),
    ("uneven", 100): (5.0475, 1329.901, 26.711, 1294, 27.7, 0.0204),
    ("task", 100): (1.4999, 81.249, 54.179, 81.8, 55.7, 0.0204),
    ("noise", 100): (2.4998, 174.985, 130.000, 173.9, 130.2, 128.3),
    ("none", 500): (1.1000, 5.011, 4.556, 5.09, 4.66, 0.0111),
    ("mean", 500): (1.1000, 10.012, 9.103, 10.5, 10.2, 0.0111),
    ("covariance", 500): (2.2000, 140.004, 9.102, 138.6, 9.32, 0.0111),
    ("task", 500): (1.1000, 16.260, 14.784, 16.5, 15.1, 0.0111),
    ("noise", 500): (1.3000, 114.999, 111.539, 115.1, 111.7, 109.0),
}
# At length 100 the closed form is itself up to 4% low, which leaves little room for sampling error.
SIZES = {100: {"prompts": 8000, "queries": 32}, 500: {"prompts": 600}}
rows = pytest.mark.parametrize(("shift", "length"), TABLE)


def setting(shift, length):
    return theory.ridge_layer(Regression(DIM), length), Regression(DIM, **SHIFTS[shift]), length


def dense(dim):
    root = torch.randn(dim, 2 * dim)
    return root @ root.T / (2 * dim)


@rows
def test_closed_forms_match_the_table(shift, length):
    arguments, expected = setting(shift, length), TABLE[shift, length]
    best = theory.optimal_temperature(*arguments)
    found = [best, *theory.error(*arguments, torch.tensor([1.0, best])).tolist()]
    assert found == pytest.approx(expected[:3], abs=1e-3)
    assert theory.bayes_error(*arguments[1:], prompts=40) == pytest.approx(expected[5], rel=0.02)


@rows
def test_simulation_matches_the_table_the_closed_form_and_the_optimum(shift, length):
    best, *errors, _ = TABLE[shift, length]
    grid = torch.linspace(0.5, 8, 1501)
    taus = torch.cat([torch.tensor([1.0, best]), grid])
    simulated = theory.simulated_error(*setting(shift, length), taus, **SIZES[length])
    assert simulated[:2].tolist() == pytest.approx(errors[2:], rel=0.05)
    if shift != "mean":  # the closed form is for a small input mean
        assert simulated[:2].tolist() == pytest.approx(errors[:2], rel=0.05)
        assert grid[simulated[2:].argmin()].item() == pytest.approx(best, rel=0.02)


def test_dense_covariances_and_a_prior_mean():
    train = Regression(
        DIM, x_cov=dense(DIM) + torch.eye(DIM), w_mean=torch.randn(DIM), w_cov=dense(DIM), noise=3
    )
    test = Regression(DIM, x_cov=3 * dense(DIM), w_mean=train.w_mean, w_cov=dense(DIM), noise=1)
    layer = theory.ridge_layer(train, 200)
    best = theory.optimal_temperature(layer, test, 200)
    grid = best * torch.linspace(0.5, 2, 301)
    simulated = theory.simulated_error(layer, test, 200, grid, prompts=1500)
    torch.testing.assert_close(simulated, theory.error(layer, test, 200, grid), rtol=0.05, atol=0)
    assert grid[simulated.argmin()].item() == pytest.approx(best, rel=0.02)
    assert layer.v21.norm() > layer.v22 / 2  # so that it matters above


@pytest.mark.parametrize("linear", [False, True])
def test_the_simulation_is_the_layer_written_out(linear):
    test, length, tau = Regression(3, x_mean=0.7, w_mean=0.4, noise=0.5), 6, 1.7
    layer = theory.Layer(torch.randn(3, 3), torch.randn(3), 0.6)
    ((x, y),) = theory._draw(test, 5, length, 0)
    scores = torch.einsum("pid,de,pe->pi", x, layer.m11, x[:, -1])
    values = x @ layer.v21 + layer.v22 * torch.cat([y[:, :-1], torch.zeros(5, 1)], 1)
    weights = scores / (tau * length) if linear else theory.approximate_softmax(scores, tau)
    expected = ((weights * values).sum(1) - y[:, -1]).square().mean()
    found = theory.simulated_error(layer, test, length, tau, linear=linear, prompts=5, queries=1)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)


def test_the_isotropic_form_is_a_case_of_the_general_one():
    layer, test = (
        theory.ridge_layer(Regression(20, noise=2), 30),
        Regression(20, x_cov=1.5, w_cov=0.4, noise=3),
    )
    best = theory.optimal_temperature(layer, test, 30)
    found = theory.isotropic_optimum(20, 30, x_var=1.5, w_var=0.4, noise=3, train_noise=2)
    assert found == pytest.approx((best, theory.error(layer, test, 30, best).item()))


def test_approximate_softmax_is_softmax_to_first_order():
    scores = torch.randn(4, 9, dtype=torch.float64)
    gaps = [
        (theory.approximate_softmax(scores, t) - (scores / t).softmax(-1)).abs().max() for t in (100, 1000)
    ]
    assert gaps[0] / gaps[1] == pytest.approx(100, rel=0.05)
    weights = theory.approximate_softmax(scores, 0.1)
    assert weights.min() < 0
    assert weights.sum(-1).tolist() == pytest.approx([1] * 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: theory.optimal_temperature(
                theory.Layer(-torch.eye(2), torch.zeros(2), 1), Regression(2), 9
            ),
            "No finite",
        ),
        (lambda: Regression(2, x_cov=torch.tensor([[1.0, 2.0], [2.0, 1.0]])), "x_cov must be positive"),
        (lambda: Regression(2, w_mean=torch.ones(3)), "w_mean must be"),
        (lambda: Regression(2, noise=-1), "noise"),
        (lambda: theory.error(*setting("none", 100), 0.0), "positive and finite"),
        (lambda: theory.error(setting("none", 100)[0], Regression(3), 100), "50 dimensions"),
        (lambda: theory.ridge_layer(Regression(2), 1), "at least 2"),
        (lambda: theory.bayes_error(Regression(2, noise=0), 9), "noise above 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()

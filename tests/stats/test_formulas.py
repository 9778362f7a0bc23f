import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stabilizer
from stabilizer.records import AttentionCall
from stabilizer.stats.formulas import entropy_of_sums, row_sums_
from stabilizer.stats.rows import row_statistics
from stabilizer.stats.totals import attention_totals, layer_stats

LOGITS = torch.tensor([3.0, 2.1, 1.5, 0.4, -0.2, 1.8, -0.8, 0.9])


@pytest.mark.parametrize(
    ("temperature", "expected"), [(0.2, 0.082), (0.5, 0.864), (1, 1.573), (2, 1.923), (5, 2.052), (20, 2.078)]
)
def test_entropy_at_known_temperatures(temperature, expected):
    entropy, _ = entropy_of_sums([row_sums_(LOGITS / temperature)])
    assert entropy.item() == pytest.approx(expected, abs=6e-4)


def entropy_and_max(logits):
    return entropy_of_sums([row_sums_(logits.clone())])


@pytest.mark.parametrize("keys", [1, 7, 8, 9, 255, 4096])
@pytest.mark.parametrize("size", [0.0, 1.0, 30.0, 10_000.0])
def test_entropy_agrees_with_float64(keys, size):
    logits = torch.randn(2, 37, keys) * size
    logits[1, :, 1::3] = -math.inf
    entropy, peak = entropy_and_max(logits)
    expected = torch.special.entr(logits.double().softmax(-1)).sum(-1)
    torch.testing.assert_close(entropy.double(), expected, rtol=0, atol=1e-5)
    assert torch.equal(peak, logits.amax(-1))


@pytest.mark.parametrize("place", [0, 7, 8, 15, 18])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_logit_shows_in_its_own_row(place, value):
    logits = torch.randn(3, 19)
    logits[1, place] = value
    entropy, peak = entropy_and_max(logits)
    assert entropy.isnan().tolist() == [False, True, False]
    torch.testing.assert_close(peak, logits.amax(-1), equal_nan=True)


def test_keys_that_are_all_hidden_add_nothing():
    seen, hidden = torch.randn(4, 11), torch.full((4, 13), -math.inf)
    both = entropy_of_sums([row_sums_(part.clone()) for part in (hidden, seen)])
    torch.testing.assert_close(both, entropy_and_max(seen))


@pytest.mark.parametrize(("size", "unscaled"), [(4, 1.76), (16, 0.90), (64, 0.41), (256, 0.19)])
def test_entropy_by_head_size(size, unscaled):
    q, k = torch.randn(1000, 1, 16, size), torch.randn(1000, 1, 16, size)

    def entropy(scale):
        return layer_stats(attention_totals(AttentionCall(q, k, scale))).entropy.item()

    assert entropy(1.0) == pytest.approx(unscaled, abs=0.02)
    assert 2.34 < entropy(size**-0.5) < 2.39


@pytest.mark.parametrize(
    ("norm", "expected"), [(0, math.log(16)), (1, 2.7168), (3, 1.7675), (8, 0.0357), (1e4, 0)]
)
def test_entropy_bound_values(norm, expected):
    assert stabilizer.entropy_bound(norm, 16).item() == pytest.approx(expected, abs=1e-4)


def test_entropy_bound_refuses_a_negative_norm():
    with pytest.raises(ValueError, match="norm >= 0"):
        stabilizer.entropy_bound(-1.0, 16)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 40), st.floats(0.01, 30), st.integers(0, 999))
def test_measured_rows_respect_the_bound(keys, scale, seed):
    torch.manual_seed(seed)
    q, k = torch.randn(2, 2, 32, 4), torch.randn(2, 2, keys, 4)
    entropy, _, _ = row_statistics(AttentionCall(q, k, scale), range(32))
    assert (entropy >= stabilizer.entropy_bound((scale * q @ k.mT).norm(dim=-1), keys) - 1e-5).all()

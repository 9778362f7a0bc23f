import math

import pytest
import torch

from stabilizer import native
from stabilizer.stats.formulas import RowSums, entropy_of_sums


def entropy_and_max(logits):
    return entropy_of_sums([RowSums(*native.row_sums(logits))])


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
    both = entropy_of_sums([RowSums(*native.row_sums(part)) for part in (hidden, seen)])
    torch.testing.assert_close(both, entropy_and_max(seen))


def test_what_is_not_a_plain_array_of_floats_is_left_to_torch():
    logits = torch.randn(16, 16)
    others = [
        logits.T,
        logits.double(),
        logits.bfloat16(),
        logits.to("meta"),
        logits[:0],
        torch.ones(1, 5000),
    ]
    assert [native.row_sums(other) for other in others] == [None] * len(others)

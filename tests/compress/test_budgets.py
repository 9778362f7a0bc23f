import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stabilizer.compress.eviction import layer_budgets
from stabilizer.compress.key_scores import key_scores


@pytest.mark.parametrize(("prompt", "expected"), [(1000, [30, 59, 118, 177]), (180, [40, 69, 127, 148])])
def test_worked_examples(prompt, expected):
    assert layer_budgets([0.9, 0.8, 0.6, 0.4], 128 - 32, [prompt - 32] * 4) == expected


def test_identical_queries_everywhere_give_equal_budgets():
    assert layer_budgets([1.0, 1.0000001, 1.0], 10, [50] * 3) == [10, 10, 10]


@settings(deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.tuples(st.floats(-1, 1), st.integers(0, 300)), min_size=1, max_size=12), st.integers(1, 200)
)
def test_the_whole_budget_is_spent_and_no_layer_gets_more_than_it_has(layers, mean):
    similarity, available = zip(*layers, strict=True)
    budgets = layer_budgets(similarity, mean, available)
    assert sum(budgets) == min(mean * len(layers), sum(available))
    assert all(0 <= budget <= most for budget, most in zip(budgets, available, strict=True))


def test_key_scores_by_hand():
    weights = torch.zeros(2, 2, 7)
    weights[0, :, 0] = torch.tensor([0.1, 0.3])  # mean 0.2 and variance 0.02: 4.2
    weights[1, :, 4] = 0.5
    expected = torch.tensor([[4.2 * 0.9**i for i in range(7)], [0, 0, 0.125, 0.25, 0.5, 0.45, 0.405]])
    torch.testing.assert_close(key_scores(weights, kv_heads=2), expected)
    torch.testing.assert_close(key_scores(weights, kv_heads=1), expected.mean(0, keepdim=True))

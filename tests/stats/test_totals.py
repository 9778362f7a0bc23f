import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from stabilizer.records import AttentionCall, LayerStats
from stabilizer.stats.totals import attention_totals, layer_stats
from tests.models import assert_matches, causal, reference


def stats(q, k, **options):
    return layer_stats(attention_totals(AttentionCall(q, k, q.shape[-1] ** -0.5, **options)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("peak", [5, 100, 10_000])
def test_agrees_with_float64_at_any_logit_size(peak, dtype, device):
    q, k = torch.randn(2, 3, 300, 16), torch.randn(2, 3, 300, 16)
    q, k = (q * peak / (q @ k.mT / 4).max()).to(dtype), k.to(dtype)
    measured = stats(q.to(device), k.to(device), causal=True)
    assert_matches(
        LayerStats(**{n: v.cpu() for n, v in vars(measured).items()}), reference(q, k, causal(300))
    )


def test_a_large_common_offset_costs_no_precision():
    q, k = torch.randn(1, 2, 200, 16), torch.randn(1, 2, 200, 16)
    q[..., 0], k[..., 0] = 200.0, 200.0  # every logit is near 10,000, and attention is still broad
    assert_matches(stats(q, k), reference(q, k))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    shape=st.tuples(
        st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.integers(1, 140), st.integers(1, 9)
    ),
    keys=st.none() | st.integers(1, 140),
    mask_axes=st.none() | st.tuples(st.booleans(), st.booleans(), st.booleans()),
    hidden=st.sampled_from([None, -math.inf, "min", -1e4]),
    is_causal=st.booleans(),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    seed=st.integers(0, 999),
)
def test_shapes_masks_and_dtypes(shape, keys, mask_axes, hidden, is_causal, dtype, seed):
    torch.manual_seed(seed)
    (batch, kv_heads, groups, length, size), self_attention = shape, keys is None
    keys, heads = keys or length, kv_heads * groups
    q, k = (
        torch.randn(batch, heads, length, size).to(dtype),
        torch.randn(batch, kv_heads, keys, size).to(dtype),
    )
    visible, mask, bias = torch.ones(batch, heads, length, keys, dtype=torch.bool), None, 0.0
    if mask_axes is not None:
        axes = [n if full else 1 for n, full in zip((batch, heads, length), mask_axes, strict=True)]
        mask = torch.rand(*axes, keys) > 0.4
        visible = visible & mask
        if hidden is not None:
            bias = torch.randn(mask.shape).to(dtype)
            mask = bias.masked_fill(~mask, torch.finfo(dtype).min if hidden == "min" else hidden)
    if is_causal:
        visible = visible.tril()
    real = visible.any(2).any(1) if self_attention else None
    measured = stats(q, k, causal=is_causal, mask=mask, self_attention=self_attention)
    assert_matches(measured, reference(q, k, visible, bias=bias, real=real))


def test_uniform_attention_is_one_under_any_mask():
    q = torch.zeros(2, 2, 12, 4)
    measured = stats(q, q, mask=torch.rand(2, 1, 12, 12) > 0.5)
    torch.testing.assert_close(measured.normalized_entropy, torch.ones(2))
    torch.testing.assert_close(stats(q, q).effective_span, torch.full((2,), 12.0))


def test_nothing_visible_is_none_not_zero():
    q = torch.randn(1, 2, 4, 4)
    assert stats(q, q, mask=torch.zeros(1, 1, 4, 4, dtype=torch.bool)) == LayerStats()
    assert stats(q[:0], q[:0]) == LayerStats()


def test_nan_is_reported_as_nan():
    q = torch.randn(1, 2, 4, 4)
    q[0, 1, 2] = math.nan
    assert stats(q, torch.randn_like(q), causal=True).entropy.isnan().tolist() == [False, True]


def test_the_whole_matrix_is_never_built():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q = torch.randn(1, 1, 4096, 8)
    with Largest() as largest:
        stats(q, q, causal=True)
    assert 0 < largest.size <= 4096**2 / 8


@pytest.mark.parametrize("phase", range(3))
def test_sampled_queries_stay_close_to_the_exact_value(phase):
    q, k = 3 * torch.randn(1, 4, 1000, 16), torch.randn(1, 4, 1000, 16)
    sampled = layer_stats(
        attention_totals(AttentionCall(q, k, 0.25, causal=True), max_queries=128, phase=phase)
    )
    exact = reference(q, k, causal(1000))
    assert abs(sampled.normalized_entropy.mean() - exact["normalized_entropy"].mean()) < 0.02
    assert (sampled.max_logit <= exact["max_logit"] + 1e-4).all()

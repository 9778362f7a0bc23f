from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from stabilizer.records import AttentionCall
from stabilizer.stats.logits import attention_map
from stabilizer.stats.packing import one_sequence
from stabilizer.stats.totals import attention_totals
from tests.stats.cases import packed

SKEWED = [900, 3, *[40] * 50, 0, 1, 300, *[64] * 10]


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("max_queries", [None, 16])
@pytest.mark.parametrize("key_lengths", [None, [50, 2, 400, 0, 7, 7, 90, 3, 3]])
def test_a_pack_adds_up_to_its_sequences(key_lengths, max_queries, on_cpu, monkeypatch):
    """The same queries are sampled too, and also where the lengths cannot be read."""
    call = packed([200, 3, 40, 5, 0, 1, 100, 64, 9], key_lengths, window=(30, None))
    parts = torch.stack(
        [attention_totals(one_sequence(call, n), max_queries=max_queries, phase=3) for n in range(9)]
    )
    if not on_cpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    totals = attention_totals(call, max_queries=max_queries, phase=3)
    torch.testing.assert_close(totals[:5], parts[:, :5].sum(0), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(totals[5], parts[:, 5].amax(0))


def logits_computed(call, **options):
    with FlopCounterMode(display=False) as counter:
        attention_totals(call, **options)
    return counter.get_total_flops() // (2 * 2 * 8)


@pytest.mark.parametrize("lengths", [SKEWED, [128] * 32, list(range(10, 300, 10))])
def test_a_pack_costs_the_sum_of_its_squares(lengths):
    squares = sum(n * n for n in lengths)
    assert squares <= logits_computed(packed(lengths)) <= 1.5 * squares < 0.2 * sum(lengths) ** 2


@pytest.mark.parametrize("lengths", [SKEWED, [128] * 32])
def test_without_reading_the_device_it_costs_tokens_times_the_longest(lengths):
    call = packed(lengths, device="meta")  # reading a meta tensor raises an error
    assert logits_computed(call) <= 3 * sum(lengths) * max(lengths)
    assert attention_totals(replace(call, causal=True), max_queries=256).is_meta


def test_a_window_costs_its_width():
    q = torch.randn(1, 2, 2048, 8)
    assert logits_computed(AttentionCall(q, q, causal=True, window=(64, None))) <= 2048 * (64 + 128)


def test_a_pack_is_never_taken_for_one_sequence():
    with pytest.raises(ValueError, match="packed"):
        attention_map(packed([3, 4]), 0, 0, torch.arange(3))

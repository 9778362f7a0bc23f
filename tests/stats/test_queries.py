"""Sampled queries. `pytest tests/stats/test_queries.py -m download -s` prints the figures in the docs."""

import pytest
import torch

from stabilizer.capture import intercept
from stabilizer.monitor.sampler import _MAX_QUERIES
from stabilizer.recipes.data.tokens import python_manual
from stabilizer.records import AttentionCall
from stabilizer.stats.totals import (
    QUERIES,
    add_totals,
    attention_totals,
    choose_queries,
    layer_stats,
    sample_size,
)

CPU = torch.device("cpu")


def padded(q, k, real):
    return AttentionCall(q, k, 0.5, causal=True, mask=real[:, None, None], self_attention=True)


def test_successive_phases_visit_every_real_query_and_no_other():
    real = torch.rand(3, 1, 500) < torch.tensor([0.9, 0.5, 0.02]).view(3, 1, 1)
    visited = torch.zeros(3, 500)
    for phase in range(8):
        rows, shares = choose_queries(real, 500, 12, 64, phase, CPU)
        assert torch.equal(shares.sum(1), real.sum((1, 2)))
        visited.scatter_add_(1, rows, shares.float())
    assert torch.equal(visited > 0, real[:, 0])


@pytest.mark.parametrize("phase", [0, 7, 15])
def test_short_sequences_in_a_long_batch_are_exact(phase):
    q, k = torch.randn(2, 3, 2, 2048, 4)
    real = torch.stack(
        [torch.arange(2048) < 5, torch.arange(2048) >= 1948, torch.zeros(2048, dtype=torch.bool)]
    )
    call = padded(q, k, real)
    torch.testing.assert_close(attention_totals(call, max_queries=128, phase=phase), attention_totals(call))


def test_each_sequence_weighs_as_much_as_its_length():
    q, k = torch.randn(2, 2, 2, 1000, 4)
    q[0] *= 100  # a short, sharp sequence beside a long, broad one
    call = padded(q, k, torch.arange(1000) < torch.tensor([[130], [1000]]))
    sampled, exact = attention_totals(call, max_queries=128), attention_totals(call)
    assert sampled[QUERIES].tolist() == [1130, 1130]
    assert (
        layer_stats(sampled).normalized_entropy - layer_stats(exact).normalized_entropy
    ).abs().max() < 0.02


@pytest.mark.parametrize("period", [2, 4, 8, 32])
def test_a_periodic_sequence_does_not_fool_the_sample(period):
    q, k = torch.zeros(1, 1, 1024, 4), torch.randn(1, 1, 1024, 4)
    q[:, :, ::period] = 1000.0  # entropy 0 in these rows, 1 in the others
    for phase in range(8):
        sampled = layer_stats(attention_totals(AttentionCall(q, k), max_queries=128, phase=phase))
        assert sampled.normalized_entropy.item() == pytest.approx(1 - 1 / period, abs=0.1)


@pytest.mark.parametrize("heads", [2, 9, 16])
@pytest.mark.parametrize("short", [40, 100, 300, 600])
def test_the_sample_is_the_same_however_the_batch_is_split_and_padded(short, heads):
    q, k = torch.randn(2, 2, heads, 700, 4)
    real = torch.arange(700) < torch.tensor([[short], [700]])
    together = attention_totals(padded(q, k, real), max_queries=128, phase=3)
    parts = [AttentionCall(q[[i], :, :n], k[[i], :, :n], 0.5, True) for i, n in enumerate((short, 700))]
    apart = add_totals(*(attention_totals(part, max_queries=128, phase=3) for part in parts))
    torch.testing.assert_close(apart, together, rtol=1e-5, atol=1e-5)


def test_sampling_leaves_the_random_state_alone():
    q = torch.randn(1, 1, 300, 4)
    before = torch.get_rng_state()
    attention_totals(AttentionCall(q, q), max_queries=128)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("openai-community/gpt2", 1024),
        ("HuggingFaceTB/SmolLM2-135M", 2048),
        ("HuggingFaceTB/SmolLM2-135M", 512),
        ("distilbert/distilbert-base-uncased", 512),
    ],
)
def test_layer_means_of_pretrained_models_stay_within_two_hundredths(name, length):
    """On a single sequence, where sampling errs the most, in every phase."""
    from transformers import AutoModel, AutoTokenizer

    text = bytes(python_manual()[:40_000].tolist()).decode(errors="ignore")
    tokens = AutoTokenizer.from_pretrained(name)(
        text, truncation=True, max_length=length, return_tensors="pt"
    )
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    heads = model.config.num_attention_heads
    errors, shares, phases = [], [], length // sample_size(length, heads, _MAX_QUERIES)

    def compare(layer, call):
        exact = layer_stats(attention_totals(call))
        for phase in range(phases):
            sampled = layer_stats(attention_totals(call, max_queries=_MAX_QUERIES, phase=phase))
            errors.append((sampled.normalized_entropy - exact.normalized_entropy).mean().abs())
            shares.append(sampled.max_logit.max() / exact.max_logit.max())

    with torch.no_grad(), intercept(model, observe=compare):
        model(tokens["input_ids"])
    assert len(errors) == model.config.num_hidden_layers * phases
    error, share = torch.stack(errors), torch.stack(shares)
    print(
        f"\n{name}, {tokens['input_ids'].shape[1]} tokens",
        f"error in a layer's mean: median {error.median():.4f}, worst {error.max():.4f}",
        f"share of its max logit: median {share.median():.2f}, least {share.min():.2f}",
        sep="\n  ",
    )
    assert error.max() < 0.02

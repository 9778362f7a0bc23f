import math

import pytest
import torch

from stabilizer.heads.labels import classify
from tests.heads.synthetic import KINDS, described, noise, periodic, seasonal


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("tokens", [64, 256])
def test_a_synthetic_head_gets_its_label(kind, causal, tokens):
    for seed in range(5):
        torch.manual_seed(seed)
        assert described(*KINDS[kind](tokens), causal=causal).labels == (kind,)


@pytest.mark.parametrize("kind", KINDS)
def test_labels_do_not_need_the_rope_to_be_known(kind):
    head = described(*KINDS[kind](256), tell=False)
    assert head.labels == (kind,)
    assert head.dominant_channel is None


@pytest.mark.parametrize(("base", "period"), [(1e6, 18.49), (1e5, 15.45)])
def test_a_lower_base_narrows_the_diagonals_as_in_the_paper(base, period):
    head = described(*periodic(256, 5), base=base)
    assert head.period.item() == pytest.approx(period, abs=0.005)
    assert head.spacing[0] == pytest.approx(period, rel=0.01)


@pytest.mark.parametrize("channel", [0, 1, 3, 8, 10])
def test_moving_the_dominant_channel_down_makes_diagonals_appear(channel):
    q, k = periodic(256, 60)
    assert described(q, k).labels != ("periodic",)
    q[:, [channel, 60]], k[:, [channel, 60]] = q[:, [60, channel]], k[:, [60, channel]]
    head = described(q, k)
    assert (head.labels, head.dominant_channel.item()) == (("periodic",), channel)
    assert head.spacing[0] == pytest.approx(2 * math.pi * 1e6 ** (channel / 64), rel=0.01)


@pytest.mark.parametrize("length", [2, 7, 40])
def test_a_season_has_the_length_of_its_input(length):
    queries, _ = seasonal(256, length)
    head = described(queries, queries + noise(256))  # each phase of the season asks for its own keys
    assert (head.labels, head.spacing) == (("seasonal",), (length,))


def one_key_each(targets):
    return torch.eye(len(targets))[targets]


@pytest.mark.parametrize("back", [0, 1, 3, 40])
def test_copying_from_a_fixed_distance_is_sequential_even_on_repeated_text(back):
    weights = one_key_each((torch.arange(128) - back).clamp(min=0))
    assert classify(weights, noise(8).repeat(16, 1)).label == "sequential"


@pytest.mark.parametrize(("echo", "label"), [(0.15, "sequential"), (1.0, "periodic")])
def test_faint_echoes_of_a_band_are_no_period(echo, label):
    distance = torch.arange(256)[:, None] - torch.arange(256)
    weights = (torch.where(distance < 8, 1.0, echo) * (distance % 50 < 8)).tril()
    assert classify(weights / weights.sum(1, keepdim=True)).label == label


def test_hopping_between_a_few_keys_is_no_stripe():
    hops = torch.tensor([0, 9, 20, 31])[torch.randint(4, (128,))]
    assert classify(one_key_each(hops.minimum(torch.arange(128)))).label == "unpredictable"
    stripe = classify(one_key_each(torch.arange(128).clamp(max=20)))
    assert (stripe.label, stripe.stripe_key) == ("re-access", 20)


@pytest.mark.parametrize("causal", [True, False])
def test_uniform_attention_has_no_pattern(causal):
    head = described(noise(64, 0), noise(64), causal=causal)
    assert head.labels == ("unpredictable",)
    assert head.share < 0.05

"""flex_attention: a watched call computes what an unwatched one does, and that is what is measured."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import stabilizer
from stabilizer import measuring
from stabilizer.capture.backends import flex
from stabilizer.stats import triton_launch
from stabilizer.stats.masks import with_stored_mask
from tests.models import assert_matches, reference

pytestmark = pytest.mark.filterwarnings("error:stabilizer", "ignore:flex_attention called without")
TOKENS, BLOCK = 384, 128
POSITION = torch.arange(TOKENS)
BLOCKS_APART = POSITION[:, None] // BLOCK - POSITION // BLOCK
BY_MOD = (POSITION[:, None] >= POSITION) & ((POSITION[:, None] - POSITION) % 5 != 1)
BY_LISTS = (BLOCKS_APART == 1) | ((BLOCKS_APART == 0) & BY_MOD)


def block_mask():
    """Each block sees its own keys through the mod, and all of the block before, whatever the mod says."""
    own = ((torch.arange(3)[:, None] + torch.arange(3)) % 3).int()[None, None]
    counts = torch.ones(1, 1, 3, dtype=torch.int32)
    full = counts * torch.tensor([0, 1, 1], dtype=torch.int32), (own - 1) % 3
    return BlockMask.from_kv_blocks(
        counts, own, *full, mask_mod=lambda b, h, i, j: (j <= i) & ((i - j) % 5 != 1)
    )


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.mask = attend, block_mask()

    def forward(self, q, k, v):
        return self.attend(q, k, v, block_mask=self.mask)


@pytest.fixture(scope="module")
def models():
    torch.compiler.reset()
    return {
        "uncompiled": (Attention(flex_attention), BY_MOD),
        "compiled": (Attention(torch.compile(flex_attention, dynamic=False)), BY_LISTS),
        "in a compiled module": (torch.compile(Attention(flex_attention), dynamic=False), BY_LISTS),
    }


@pytest.mark.parametrize("how", ["uncompiled", "compiled", "in a compiled module"])
@torch.no_grad()
def test_the_block_lists_are_obeyed_as_the_kernel_obeys_them(how, models):
    (model, seen), (q, k, v) = models[how], torch.randn(3, 1, 2, TOKENS, 16)
    plain, expected = model(q, k, v), reference(q, k, seen)
    weights = (q @ k.mT / 4).masked_fill(~seen, -torch.inf).softmax(-1)
    torch.testing.assert_close(plain, weights @ v, atol=1e-5, rtol=0)

    operator = mock.Mock(side_effect=flex.flex_operator)
    with (
        mock.patch.object(flex, "_MAX_LOGITS", 2 * 100 * TOKENS),
        mock.patch.object(flex, "flex_operator", operator),
    ):
        with stabilizer.measure(model) as layers:
            torch.testing.assert_close(model(q, k, v), plain, atol=1e-5, rtol=0)
        assert_matches(layers[""], expected)

        monitor = stabilizer.AttentionMonitor(model)
        with monitor.watch(0), mock.patch("stabilizer.stats.totals.sample_size", return_value=TOKENS):
            assert torch.equal(model(q, k, v), plain)
        monitor.update(0)
        assert_matches(monitor.latest.layers[""], expected)
    rows = [call.args[0].shape[2] for call in operator.call_args_list]
    assert rows == [100, 100, 100, 84] * (1 + (how == "in a compiled module"))  # never the whole matrix


def test_a_temperature_keeps_the_block_lists(models):
    (model, _), (q, k, v) = models["compiled"], torch.randn(3, 1, 2, TOKENS, 16)
    with stabilizer.attention_temperature(model, 2.0):
        tempered = model(q, k, v)
    with torch.no_grad():
        torch.testing.assert_close(tempered, model(q / 2, k, v), atol=1e-5, rtol=0)


@pytest.mark.parametrize("score_mod", [None, lambda score, b, h, i, j: score + 0.01 * (j - i)])
@torch.no_grad()
def test_a_mask_without_a_score_mod_becomes_a_plain_one_for_the_triton_kernel(score_mod):
    model = Attention(lambda *tensors, **mask: flex_attention(*tensors, score_mod, **mask))
    watching = mock.patch.object(measuring, "attention_totals", wraps=measuring.attention_totals)
    with watching as totals, stabilizer.measure(model):
        model(*torch.randn(3, 1, 2, TOKENS, 16))
    call = with_stored_mask(totals.call_args.args[0])
    assert triton_launch.supports(call) == (score_mod is None)
    assert torch.equal(call.mask.expand(call.shape)[0, 1], BY_MOD)

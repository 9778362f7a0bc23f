import pytest
import torch
import torch.nn.functional as F

from stabilizer.records import AttentionCall
from stabilizer.stats.logits import attention_map

SEEN = (torch.arange(6)[:, None] - torch.arange(6)).abs().lt(3)[None, None]
BIAS = torch.arange(36.0).view(1, 1, 6, 6).sin()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"causal": True}, {"is_causal": True}),
        ({"mask": SEEN}, {"attn_mask": SEEN}),
        ({"mask": BIAS.where(SEEN, -1e9)}, {"attn_mask": BIAS.where(SEEN, -1e9)}),
        ({"mask_mod": lambda b, h, i, j: (i - j).abs() < 3}, {"attn_mask": SEEN}),
        ({"score_mod": lambda s, b, h, i, j: s + (6 * i + j).sin()}, {"attn_mask": BIAS}),
    ],
)
def test_a_map_is_what_the_fused_kernel_applies(ours, theirs):
    q, k, rows = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.tensor([1, 2, 5])
    identity = torch.eye(6).expand(2, 2, 6, 6)
    expected = F.scaled_dot_product_attention(q, k, identity, scale=0.7, enable_gqa=True, **theirs)
    for head in range(4):
        weights = attention_map(AttentionCall(q, k, 0.7, **ours), 1, head, rows)
        torch.testing.assert_close(weights, expected[1, head, rows])
    weights = attention_map(AttentionCall(q, k, 0.7, **ours), 1, None, rows)
    torch.testing.assert_close(weights, expected[1][:, rows])


def test_functions_get_the_numbers_of_the_sequence_and_the_head():
    q, k, rows = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.tensor([1, 2, 5])
    bias = torch.randn(2, 4, 6, 6)
    logits = (q @ k.repeat_interleave(2, 1).mT + bias).masked_fill(bias < -1, -torch.inf)
    calls = [
        AttentionCall(q, k, mask=bias.masked_fill(bias < -1, -torch.inf)),
        AttentionCall(q, k, score_mod=lambda s, *at: s + bias[at], mask_mod=lambda *at: bias[at] >= -1),
        AttentionCall(None, None, scores=logits.nan_to_num(neginf=0.0), mask=bias >= -1),
    ]
    for call in calls:
        for head in range(4):
            torch.testing.assert_close(attention_map(call, 1, head, rows), logits[1, head, rows].softmax(-1))

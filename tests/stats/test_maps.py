import pytest
import torch
import torch.nn.functional as F

from stabilizer.records import AttentionCall
from stabilizer.stats.maps import attention_map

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

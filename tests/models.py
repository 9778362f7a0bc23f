"""A small transformer and a float64 reference, shared by the tests."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)


class Attention(nn.Module):
    def __init__(self, width=16, heads=2, dropout=0.0):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.dropout = heads, dropout

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x, mask=None):
        q, k, v = self.split(x)
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout, is_causal=mask is None)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.attn, self.drop = (
            nn.LayerNorm(width),
            Attention(width, 2, dropout),
            nn.Dropout(dropout),
        )

    def forward(self, x, mask=None):
        return x + self.drop(self.attn(self.norm(x), mask))


class Tiny(nn.Module):
    """Tokens [B, T] below 11 -> next-token loss."""

    def __init__(self, dropout=0.0, layers=2, width=16):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))

    def run(self, block, x):
        return block(x)

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = self.run(block, x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def batches(count, size=4, length=9):
    return list(torch.randint(11, (count, size, length), generator=torch.Generator().manual_seed(1)))


def reference(q, k, visible=None, *, bias=0.0, scale=None, real=None):
    """Statistics by their definitions, from the whole float64 matrix. ``real`` is [B, T]."""
    q, k = q.detach().double(), k.detach().double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + bias
    visible = torch.ones_like(logits, dtype=torch.bool) if visible is None else visible.expand_as(logits)
    logits = logits.masked_fill(~visible, -math.inf)
    counted = visible.any(-1) if real is None else visible.any(-1) & real[:, None]
    stats = {"entropy": [], "normalized_entropy": [], "max_logit": [], "q_similarity": []}
    for head in range(q.shape[1]):
        rows = counted[:, head]
        entropy = torch.special.entr(logits[:, head][rows].softmax(-1)).sum(-1)
        stats["entropy"].append(entropy.mean())
        stats["normalized_entropy"].append(
            entropy.sum() / visible[:, head][rows].sum(-1).double().log().sum()
        )
        stats["max_logit"].append(logits[:, head][rows].max() if rows.any() else torch.tensor(math.nan))
        cosines = []
        for sequence, keep in zip(q[:, head], rows, strict=True):
            if keep.sum() > 1:
                unit = F.normalize(sequence[keep], dim=-1)
                cosines.append((unit @ unit.T)[~torch.eye(len(unit), dtype=torch.bool)].mean())
        stats["q_similarity"].append(torch.stack(cosines).mean() if cosines else torch.tensor(math.nan))
    return {name: torch.stack(values).double() for name, values in stats.items()}


def assert_matches(stats, expected, fields=None):
    for name in fields or expected:
        measured = getattr(stats, name)
        if expected[name].isnan().any():
            assert measured is None, name
        else:
            rtol = 1e-5 if name == "max_logit" else 0
            torch.testing.assert_close(
                measured.double(), expected[name], atol=1e-4, rtol=rtol, msg=lambda m, n=name: f"{n}: {m}"
            )


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def nothing_attached():
    hooks = torch.nn.modules.module
    return (
        not hooks._has_any_global_hook()
        and not torch.overrides._get_current_function_mode_stack()
        and torch._dynamo.eval_frame._stance.stance == "default"
    )

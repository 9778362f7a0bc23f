"""Heads built to have each pattern, by the conditions that TAPPA gives for it."""

import torch
import torch.nn.functional as F
from torch import nn

from stabilizer.heads import Rope, describe

SIZE = 128


def rotate(x, base):
    """RoPE on [..., T, D] as complex multiplication, pairing coordinates m and m + D/2."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * base ** (-torch.arange(half) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


class Head(nn.Module):
    def forward(self, q, k, **options):
        return F.scaled_dot_product_attention(q, k, k, **options)


def described(q, k, *, base=1e6, causal=True, tell=True):
    head = Head()
    with describe(head, rope=Rope.from_base(base, SIZE) if tell else None) as layers:
        head(rotate(q, base)[None, None], rotate(k, base)[None, None], is_causal=causal)
    return layers[""]


def noise(tokens, scale=0.3):
    return scale * torch.randn(tokens, SIZE)


def sink(tokens):
    """Alike queries, and one key that answers them in the slowest channel."""
    q, k = noise(tokens), noise(tokens)
    q[:, 63] += 10
    k[0, 63] += 10
    return q, k


def sequential(tokens):
    """Alike queries and keys, spread over all channels."""
    shared = 2 * torch.randn(SIZE)
    return shared + noise(tokens), shared + noise(tokens)


def periodic(tokens, channel=2):
    """Alike queries and keys, with one dominant channel."""
    q, k = noise(tokens), noise(tokens)
    q[:, channel] += 7
    k[:, channel] += 7
    return q, k


def seasonal(tokens, length=12):
    """Queries and keys that repeat, in slow channels, and otherwise have nothing in common."""
    q, k = (3 * torch.randn(length, SIZE) for _ in range(2))
    q[:, :48] = q[:, 64:112] = k[:, :48] = k[:, 64:112] = 0
    phase = torch.arange(tokens) % length
    return q[phase] + noise(tokens), k[phase] + noise(tokens)


def retrieval(tokens):
    """Each query asks for some other key."""
    return noise(tokens, 3), noise(tokens, 3)


KINDS = {
    "re-access": sink,
    "sequential": sequential,
    "periodic": periodic,
    "seasonal": seasonal,
    "unpredictable": retrieval,
}

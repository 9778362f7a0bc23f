"""One transformer body, and the GPT and ViT around it. Nothing here knows about the monitor."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LINEAR_STD = 0.02
# At the usual 0.02 the learning rate at which a small model collapses moves from seed to seed.
EMBEDDING_STD = 0.5


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The body's size, and where it normalises: before each branch, after each sum, or nowhere."""

    layers: int = 4
    width: int = 64
    heads: int = 4
    norm: Literal["pre", "post", "none"] = "pre"
    qk_norm: bool = False
    split_qkv: bool = False  # three matrices, so that σReparam gives each its own σ and γ
    weight_std: float = LINEAR_STD


def _linear(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


def _norm(width: int, *, enabled: bool) -> nn.Module:
    return nn.LayerNorm(width) if enabled else nn.Identity()


class SplitProjection(nn.Module):
    """The same map as one linear layer of three times the width."""

    def __init__(self, width: int, std: float) -> None:
        super().__init__()
        self.q, self.k, self.v = (_linear(width, width, std) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.q(x), self.k(x), self.v(x)], -1)


class Attention(nn.Module):
    def __init__(self, arch: Architecture, *, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = arch.heads, causal
        width, std = arch.width, arch.weight_std
        self.qkv = SplitProjection(width, std) if arch.split_qkv else _linear(width, 3 * width, std)
        self.q_norm = _norm(arch.width // arch.heads, enabled=arch.qk_norm)
        self.k_norm = _norm(arch.width // arch.heads, enabled=arch.qk_norm)
        self.out = _linear(width, width, std)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[batch, tokens, width] -> queries, keys and values, each [batch, heads, tokens, head size]."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)  # autocast runs LayerNorm in fp32
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(*self.project(x), is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, arch: Architecture, *, causal: bool) -> None:
        super().__init__()
        self.post_norm = arch.norm == "post"
        self.attn_norm = _norm(arch.width, enabled=arch.norm != "none")
        self.attn = Attention(arch, causal=causal)
        self.mlp_norm = _norm(arch.width, enabled=arch.norm != "none")
        self.mlp = nn.Sequential(
            _linear(arch.width, 4 * arch.width, arch.weight_std),
            nn.GELU(),
            _linear(4 * arch.width, arch.width, arch.weight_std),
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.post_norm:
            x = self.attn_norm(x + self.attn(x))
            return self.mlp_norm(x + self.mlp(x))
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Body(nn.Module):
    """Learned positions, the blocks and a last norm. Attention modules are named ``blocks.<i>.attn``."""

    def __init__(self, arch: Architecture, *, length: int, causal: bool) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(length, arch.width) * EMBEDDING_STD)
        self.blocks = nn.Sequential(*(Block(arch, causal=causal) for _ in range(arch.layers)))
        self.norm = _norm(arch.width, enabled=arch.norm == "pre")

    def encode(self, x: Tensor) -> Tensor:
        """[batch, tokens, width] -> the same shape."""
        return self.norm(self.blocks(x + self.positions[: x.shape[1]]))


class GPT(Body):
    """With ``counts`` of each token, it predicts their frequencies from the start.

    Otherwise its first steps inflate the residual stream to fit them, and near the limit of stability it is
    luck whether a run survives that.
    """

    def __init__(
        self, arch: Architecture, *, vocab: int = 256, length: int = 32, counts: Tensor | None = None
    ) -> None:
        super().__init__(arch, length=length, causal=True)
        self.embed = nn.Embedding(vocab, arch.width)
        nn.init.normal_(self.embed.weight, std=EMBEDDING_STD)
        self.head = nn.Linear(arch.width, vocab)
        if counts is not None:
            self.head.bias.data = ((counts + 1) / (counts + 1).sum()).log()

    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, tokens] -> logits [batch, tokens, vocab]."""
        return self.head(self.encode(self.embed(tokens)))


class ViT(Body):
    def __init__(self, arch: Architecture, *, channels: int, side: int, patch: int, classes: int) -> None:
        super().__init__(arch, length=(side // patch) ** 2, causal=False)
        self.patch = patch
        self.embed = nn.Linear(channels * patch**2, arch.width)
        self.head = nn.Linear(arch.width, classes)

    def forward(self, images: Tensor) -> Tensor:
        """[batch, channels, side, side] -> logits [batch, classes], from the mean of the tokens."""
        patches = F.unfold(images, self.patch, stride=self.patch).transpose(1, 2)  # [batch, tokens, pixels]
        return self.head(self.encode(self.embed(patches)).mean(1))

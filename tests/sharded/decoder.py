"""A decoder that every stack can shard, and an optimizer that makes it collapse."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEAD_SIZE, HEADS = 136, 17, 8  # too wide for σ to come from the Gram matrix
STEPS, ONSET, LR = 18, 8, 1e-3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def heads(self, x):
        return [one(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for one in (self.q, self.k, self.v)]

    def forward(self, x):
        y = F.scaled_dot_product_attention(*self.heads(x), is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(WIDTH), Attention()

    def forward(self, x):
        return x + self.attn(self.norm(x))


class Decoder(nn.Module):
    """Tokens -> logits. Its 11 tokens do not divide among the ranks. A pipeline stage lacks some parts.

    It is in float64, since a collapsed run magnifies the rounding in which the stacks differ.
    """

    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, WIDTH)
        self.blocks = nn.ModuleDict({str(i): Block() for i in range(layers)})
        self.head = nn.Linear(WIDTH, 11)
        self.double()

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def tokens(step, length=9):
    return torch.randint(11, (4, length), generator=torch.Generator().manual_seed(step))


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def adam(parameters, *, collapses):
    """A negative weight decay multiplies every weight by 4 at the onset, however the weights are stored."""

    def jolt(optimizer, *_):
        (group,) = optimizer.param_groups
        done = max((int(state["step"]) for state in optimizer.state.values() if state), default=0)
        group["weight_decay"] = -3 / LR if done == ONSET and group["lr"] > LR / 2 else 0.0

    optimizer = torch.optim.AdamW(parameters, LR, eps=1e-4, weight_decay=0.0)
    if collapses:
        optimizer.register_step_pre_hook(jolt)
    return optimizer

"""Small models, and independent answers, for the σReparam tests."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

from stabilizer.reparam.power_iteration import SingularVectors, advance_vectors
from stabilizer.reparam.products import singular_value

ENGLISH = "".join(topics.values()).encode()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, width=16, layers=2):
        super().__init__()
        self.embed, self.position = nn.Embedding(256, width), nn.Embedding(32, width)
        self.blocks = nn.Sequential(*[Block(width) for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02 if isinstance(layer, nn.Linear) else 0.5)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embed(ids) + self.position.weight[: ids.shape[1]])))


def bare(model):
    """Without biases and normalisation gains, so that only its matrices can show training."""
    for layer in model.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if parameter.ndim == 1:
                layer.register_parameter(name, None)
    return model


def text(step, rows=4):
    """[rows, 33] bytes of English, the same for the same step."""
    starts = torch.randint(len(ENGLISH) - 33, (rows,), generator=torch.Generator().manual_seed(step))
    return torch.tensor([list(ENGLISH[start : start + 33]) for start in starts])


def loss_of(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def train(model, optimizer, steps, rows=4):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, text(step, rows)).backward()
        optimizer.step()
    return model


def svd_norm(weight):
    return torch.linalg.matrix_norm(weight.detach().flatten(1).double(), 2).item()


def norm_errors(model):
    """|σ(Ŵ)/|γ| − 1| for every wrapped matrix, with σ from the SVD."""
    errors = []
    for key, gamma in model.named_parameters():
        if key.endswith("_gamma"):
            path, _, name = key.removesuffix("_gamma").rpartition(".")
            errors.append(abs(svd_norm(getattr(model.get_submodule(path), name)) / abs(gamma.item()) - 1))
    assert errors
    return errors


def assert_same_state(a, b, **tolerance):
    a, b = (x.state_dict() if isinstance(x, nn.Module) else x for x in (a, b))
    torch.testing.assert_close(dict(a), dict(b), **(tolerance or {"rtol": 0, "atol": 0}))


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def first_vectors(matrix):
    return SingularVectors.find(matrix[None])


def advanced(matrix, vectors):
    """The vectors one step on, and σ as a forward pass finds it from them."""
    [vectors] = advance_vectors([([matrix], vectors)])
    return vectors, singular_value(matrix, vectors.u[0]).item()

"""Editing some rows of a weight under σReparam, and leaving the others as they were.

Ŵ = γW/σ(W) would undo part of an edit, and stretch the other rows instead. So σ is found again, and γ moves
with it: c = γ/σ stays, and with it how far a step goes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed import MatrixShard, local_shard
from . import in_optimizer
from .group_state import batches
from .layer import Wrapped
from .power_iteration import as_matrix, converge, first_leaders, stretch, untracked
from .state import all_keys, divisor, followed, frobenius, is_whole, parts_of


def plain_parameters(layer: nn.Module) -> dict[str, Tensor]:
    """Its own parameters as a plain layer names them, with W for each wrapped weight."""
    own: dict[str, Tensor] = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    for name in layer._wrapped_names if isinstance(layer, Wrapped) else ():
        raw, gamma, *_ = all_keys(name)
        own[name] = own.pop(raw)
        del own[gamma]
    return own


@contextmanager
def as_plain_layer(layer: Any) -> Iterator[None]:
    """For a moment, a wrapped layer is the plain one with W as its weight."""
    if not isinstance(layer, Wrapped):
        yield
        return
    kind, names = type(layer), layer._wrapped_names
    layer._parameters.update({name: layer._parameters[f"{name}_raw"] for name in names})
    object.__setattr__(layer, "__class__", layer._plain_class)
    try:
        yield
    finally:
        object.__setattr__(layer, "__class__", kind)
        for name in names:
            del layer._parameters[name]


def wrapped_gamma(layer: nn.Module, name: str) -> Tensor | None:
    """Return the γ [1] of the layer's weight ``name``, or None if that weight is not wrapped."""
    is_wrapped = isinstance(layer, Wrapped) and name in layer._wrapped_names
    return parts_of(layer, name).gamma if is_wrapped else None


@contextmanager
def editing_wrapped_weight(layer: Any, name: str) -> Iterator[None]:
    """Around an edit of a wrapped layer's W, so that Ŵ changes just as W does."""
    parts, state, whole = parts_of(layer, name), followed(layer, name), is_whole(parts_of(layer, name).raw)
    raw = parts.raw.detach()
    with untracked(raw.device):
        shards = MatrixShard.of(raw).operand()
        before = layer._resolve(name, parts).sigma if whole else stretch(shards, parts.u)[1]
        yield
        matrix = as_matrix(raw) if whole else shards
        u = converge(matrix)
        sigma = stretch(matrix, u)[1]
        local_shard(parts.gamma).mul_(divisor(sigma, parts.floor) / divisor(before, parts.floor))
        found = u, sigma, frobenius(raw) if whole else None, first_leaders(matrix, u)
        for buffer, value in zip(state, found, strict=True):
            if buffer is not None and value is not None:
                buffer.copy_(value)


def refit_after_edit(optimizer: Optimizer, edited: Sequence[Tensor]) -> None:
    """After an edit of plain weights, some of which may have σReparam inside this optimizer."""
    if not in_optimizer.is_enabled_in(optimizer):
        return
    ids = set(map(id, edited))
    for batch in batches(optimizer):
        if any(chosen := [id(weight) in ids for weight in batch.weights]):
            with untracked(batch.weights[0].device):
                batch.follow(chosen)
                in_optimizer.attach(optimizer).vouch_for(batch, chosen)

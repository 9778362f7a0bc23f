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
from .devices import untracked
from .group_state import batches_of
from .in_optimizer import attach_hooks, is_enabled_in
from .layer import Wrapped
from .products import as_matrix, singular_value
from .wrapped_weight import frobenius_norm, is_whole, read_from_layer


def plain_parameters(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's own parameters as a plain layer names them, with W for each wrapped weight."""
    own: dict[str, Tensor] = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    for name in layer._wrapped_names if isinstance(layer, Wrapped) else ():
        own[name] = own.pop(f"{name}_raw")
        del own[f"{name}_gamma"]
    return own


def wrapped_gamma(layer: nn.Module, name: str) -> Tensor | None:
    """Return the γ [1] of the layer's weight ``name``, or None if that weight is not wrapped."""
    is_wrapped = isinstance(layer, Wrapped) and name in layer._wrapped_names
    return getattr(layer, f"{name}_gamma") if is_wrapped else None


@contextmanager
def as_plain_layer(layer: Any) -> Iterator[None]:
    """Turn a wrapped layer into the plain one with W as its weight, for the length of a block."""
    if not isinstance(layer, Wrapped):
        yield
        return
    wrapped_class, names = type(layer), layer._wrapped_names
    layer._parameters.update({name: layer._parameters[f"{name}_raw"] for name in names})
    object.__setattr__(layer, "__class__", layer._plain_class)
    try:
        yield
    finally:
        object.__setattr__(layer, "__class__", wrapped_class)
        for name in names:
            del layer._parameters[name]


@contextmanager
def editing_wrapped_weight(layer: Any, name: str) -> Iterator[None]:
    """Refit a wrapped weight's state after a block that edits its W, so that Ŵ changes just as W does."""
    weight = read_from_layer(layer, name)
    raw, whole = weight.raw.detach(), is_whole(weight.raw)
    with untracked(raw.device):
        state = weight.state._replace(gamma=local_shard(weight.state.gamma))
        sharded = MatrixShard.of(raw).operand()
        # The stored σ may be of an earlier W.
        sigma = (
            layer._singular_pair(name, weight).sigma if whole else singular_value(sharded, state.vectors.u)
        )
        yield
        state.copy_(state._replace(sigma=sigma).refit(as_matrix(raw) if whole else sharded))
        if whole and weight.frobenius is not None:
            weight.frobenius.copy_(frobenius_norm(raw))


def refit_after_edit(optimizer: Optimizer, edited: Sequence[Tensor]) -> None:
    """Refit the state of those ``edited`` plain weights that have σReparam inside this optimizer."""
    if not is_enabled_in(optimizer):
        return
    edited_ids = set(map(id, edited))
    for batch in batches_of(optimizer):
        is_edited = [id(weight) in edited_ids for weight in batch.weights]
        if any(is_edited):
            with untracked(batch.device):
                batch.refit(is_edited)
                attach_hooks(optimizer).accept_edit(batch, is_edited)

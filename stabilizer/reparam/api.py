"""The public calls: applying σReparam, merging it back, and keeping weight decay off γ.

`sigma_reparam` selects the weights, collects every reason to refuse, and only then changes the model, so that
an error never leaves it half wrapped. `merge_reparam` multiplies γ/σ into W.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar, overload

import torch  # noqa: F401  (for the examples)
from torch import nn
from torch.optim import Optimizer

from ..distributed import is_managed_by_fsdp, zero_optimizer
from ..optimizers import innermost, listed
from ..patterns import Patterns
from .export import guard_export, unguard_export
from .group_state import share_loaded_state
from .in_optimizer import enable_in_optimizers, select_for_optimizers
from .layer import Wrapped, unwrap_layer, wrap_layer
from .layer_matrices import wrappable_names
from .selection import select_weights
from .state_dicts import merge_state_dict
from .training_signs import sign_of_training
from .wrapped_weight import WrappedWeight

Model = TypeVar("Model", bound=nn.Module)


def sigma_reparam(
    model: Model,
    *,
    gamma: float | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Model:
    """Train each weight matrix W as γ·W/σ(W), with one learned γ per matrix.

    Without ``optimizer`` it wraps the layers in place. Call it once the weights are initialised or loaded,
    and before the optimizer, DDP or FSDP is built.

    Args:
        gamma: Where γ starts in a newly initialised model; 1.0 trains best. If the model shows any sign of
            training, or without ``gamma``, each γ starts at σ(W), which keeps the outputs.
        optimizer: One or several, whose steps then do the work. The model stays plain, and the call may come
            between any two steps.
        include: Glob patterns on module names; by default every linear, attention and convolution layer.
        exclude: Glob patterns on the names of modules to leave alone.

    >>> layer = sigma_reparam(nn.Linear(8, 4), gamma=2.0)
    >>> round(torch.linalg.matrix_norm(layer.weight, 2).item(), 4)
    2.0
    """
    _check_arguments(model, gamma)
    if optimizer is None:
        _wrap_layers(model, gamma, include, exclude)
    else:
        _run_in_optimizers(model, listed(optimizer), gamma, include, exclude)
    return model


def _wrap_layers(model: nn.Module, gamma: float | None, include: Patterns, exclude: Patterns) -> None:
    selection = select_weights(model, include, exclude)
    gamma, start = _starting_gamma(model, [], gamma)
    layers = [model.get_submodule(name) for name in selection.layers]
    started = [
        {name: WrappedWeight.start(getattr(layer, name), gamma=gamma) for name in wrappable_names(layer)}
        for layer in layers
    ]
    for layer, weights in zip(layers, started, strict=True):
        wrap_layer(layer, weights)
    guard_export(model)
    selection.log("wrapped", start)


def _run_in_optimizers(
    model: nn.Module, given: Sequence[Optimizer], gamma: float | None, include: Patterns, exclude: Patterns
) -> None:
    if any(map(zero_optimizer, given)):
        raise ValueError(
            "sigma_reparam changed nothing, because DeepSpeed's optimizer holds the weights as flat "
            "pieces. Shard with fully_shard instead."
        )
    optimizers = list(map(innermost, given))
    for optimizer in optimizers:
        share_loaded_state(optimizer)
    selection = select_for_optimizers(model, optimizers, include, exclude)
    gamma, start = _starting_gamma(model, optimizers, gamma)
    enable_in_optimizers(optimizers, selection, gamma)
    verb = "runs inside the optimizer for" if selection.layers else "goes on as it was, and adds"
    selection.log(verb, start)


def _starting_gamma(
    model: nn.Module, optimizers: Sequence[Optimizer], gamma: float | None
) -> tuple[float | None, str]:
    """Return where γ starts, with None for σ(W), and a sentence that tells the user so."""
    kept = "Each γ starts at σ(W), which keeps the outputs."
    if gamma is None:
        return None, kept
    if sign := sign_of_training(model, optimizers):
        return None, f"{kept} gamma={gamma:g} is for a new model, and this one looks trained: {sign}."
    return gamma, f"Each γ starts at {gamma:g}, because the model looks newly initialised."


@overload
def merge_reparam(model: Model) -> Model: ...
@overload
def merge_reparam(model: Mapping[str, Any]) -> dict[str, Any]: ...
def merge_reparam(model: nn.Module | Mapping[str, Any]) -> nn.Module | dict[str, Any]:
    """Undo `sigma_reparam` and keep the outputs. The result needs nothing from this library.

    A model is changed in place, back to its own classes and keys. A state dict is left as it is, and a new
    one with the plain keys is returned; so is a checkpoint that holds state dicts, such as Lightning's.
    """
    if isinstance(model, Mapping):
        return merge_state_dict(model)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"merge_reparam takes a model or a state dict, not {type(model).__name__}. "
            "For a file, pass torch.load(path)."
        )
    layers = [layer for layer in model.modules() if isinstance(layer, Wrapped)]
    if any(is_managed_by_fsdp(layer) for layer in layers):
        raise ValueError(
            "merge_reparam cannot change a model that FSDP has sharded. Gather its full state dict, and pass "
            "that to merge_reparam."
        )
    # Layer by layer, so that there is never a second copy of the whole model.
    for layer in layers:
        unwrap_layer(layer, {name: layer._merged_weight(name) for name in layer._wrapped_names})
    unguard_export(model)
    return model


def decay_groups(model: nn.Module, *, weight_decay: float) -> list[dict[str, Any]]:
    """Return optimizer groups that decay the matrices, and leave γ, biases and normalisation gains alone.

    Decay cannot shrink a wrapped layer through W, whose scale is divided out. Through γ it can.

    >>> [len(group["params"]) for group in decay_groups(nn.Linear(8, 4), weight_decay=0.1)]
    [1, 1]
    """
    if isinstance(weight_decay, bool) or not 0 <= weight_decay < float("inf"):
        raise ValueError(f"weight_decay must be zero or a positive number, not {weight_decay!r}.")
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError(
            "FSDP1 has flattened the parameters, so matrices cannot be told from gains. Use fully_shard, or "
            "use_orig_params=True and a group of your own for the names that end in '_gamma'."
        )
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]


def _check_arguments(model: nn.Module, gamma: float | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"sigma_reparam takes a torch.nn.Module, not {type(model).__name__}.")
    if gamma is not None and (
        isinstance(gamma, bool) or not isinstance(gamma, Real) or not 0 < gamma < math.inf
    ):
        raise ValueError(f"gamma must be a positive number, or None to keep the outputs; got {gamma!r}.")

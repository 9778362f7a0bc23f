"""Wrapping a model in σReparam, merging it back, and keeping weight decay off γ.

`sigma_reparam` chooses the weights, collects every reason to refuse, and only then changes the model, so that
an error never leaves it half wrapped. `merge_reparam` multiplies γ/σ into W.
"""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from stabilizer._torch import has_packed_projection, is_managed_by_fsdp
from stabilizer.patterns import Patterns, select
from stabilizer.reparam.export import guard_export, unguard_export
from stabilizer.reparam.layer import Wrapped, is_conv1d, unwrap_layer, wrap_layer
from stabilizer.reparam.state import all_keys, is_whole, merged, merged_state, parts_of, split

Model = TypeVar("Model", bound=nn.Module)

_LOG = logging.getLogger("stabilizer.reparam")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ALREADY = "already wrapped"


def sigma_reparam(
    model: Model, *, gamma: float | None = None, include: Patterns = None, exclude: Patterns = None
) -> Model:
    """Replace each weight matrix W by γ·W/σ(W), in place, with one learned γ per matrix.

    Call it once the weights are initialised or loaded, and before the optimizer, DDP or FSDP is built.

    Args:
        gamma: Where γ starts. By default at σ(W), which keeps the outputs; 1.0 for training from scratch.
        include: Glob patterns on module names; by default every linear, attention and convolution layer.
        exclude: Glob patterns on the names of modules to leave alone.

    >>> layer = sigma_reparam(nn.Linear(8, 4), gamma=2.0)
    >>> round(torch.linalg.matrix_norm(layer.weight, 2).item(), 4)
    2.0
    """
    _check_arguments(model, gamma)
    chosen, skipped = _choose(model, include, exclude)
    problems = _grouped(_problems(model, chosen))
    if problems:
        raise ValueError("sigma_reparam changed nothing, because:\n" + "\n".join(problems))
    layers = [model.get_submodule(name) for name in chosen]
    weights = [{n: split(getattr(layer, n), gamma=gamma) for n in weight_names(layer)} for layer in layers]
    for layer, parts in zip(layers, weights, strict=True):
        wrap_layer(layer, parts)
    guard_export(model)
    _tell(chosen, skipped)
    return model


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
        return merged_state(model)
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
        unwrap_layer(layer, {name: merged(parts_of(layer, name)) for name in layer._wrapped_names})
    unguard_export(model)
    return model


def decay_groups(model: nn.Module, *, weight_decay: float) -> list[dict[str, Any]]:
    """Optimizer groups that decay the matrices, and leave γ, biases and normalisation gains alone.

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


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    """The names of this layer's own weight matrices; none if it is not a kind that can be wrapped."""
    if isinstance(layer, Wrapped):
        return layer._wrapped_names
    if isinstance(layer, nn.MultiheadAttention):
        return _PROJECTIONS[:1] if has_packed_projection(layer) else _PROJECTIONS[1:]
    if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or any(map(is_conv1d, type(layer).__mro__)):
        return ("weight",)
    return ()


def _check_arguments(model: nn.Module, gamma: float | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"sigma_reparam takes a torch.nn.Module, not {type(model).__name__}.")
    if gamma is not None and (
        isinstance(gamma, bool) or not isinstance(gamma, Real) or not 0 < gamma < math.inf
    ):
        raise ValueError(f"gamma must be a positive number, or None to keep the outputs; got {gamma!r}.")


def _choose(model: nn.Module, include: Patterns, exclude: Patterns) -> tuple[list[str], dict[str, str]]:
    """The names of the layers to wrap, and the reason for each layer with a matrix that is left alone."""
    modules = dict(model.named_modules())
    wanted = set(select(modules, include, exclude))
    holders = Counter(_place(p) for module in modules.values() for p in module._parameters.values())
    chosen, skipped = [], {}
    for name, module in modules.items():
        weights = [module._parameters.get(weight) for weight in weight_names(module)]
        if isinstance(module, Wrapped):
            skipped[name] = _ALREADY
        elif not weights:
            own = module.named_parameters(prefix=name, recurse=False)
            if matrices := [key for key, p in own if nn.parameter.is_lazy(p) or p.ndim >= 2]:
                if next(module.children(), None) is None:
                    skipped[name] = f"{type(module).__name__} is not a linear layer or a convolution"
                else:  # Naming the module would read as if all its layers were skipped.
                    skipped |= dict.fromkeys(matrices, "a bare parameter")
            elif type(module).__module__.startswith("torch.ao.nn.quantized") and hasattr(module, "weight"):
                skipped[name] = "quantised"
        elif name not in wanted:
            skipped[name] = "left out by include or exclude"
        elif any(weight is None for weight in weights) and not is_managed_by_fsdp(module):
            skipped[name] = "its weight is already computed (by weight_norm, pruning or the like) or a buffer"
        elif any(weight is not None and holders[_place(weight)] > 1 for weight in weights):
            skipped[name] = "its weight is tied to another layer's"
        elif any(type(w) is nn.Parameter and w.ndim > 1 and 0 in w.shape for w in weights):
            skipped[name] = "its weight is empty"
        else:
            chosen.append(name)
    if not chosen and not any(skipped.get(name) == _ALREADY for name in wanted):
        raise ValueError(
            f"sigma_reparam found no layer to wrap in {type(model).__name__} with include={include!r} and "
            f"exclude={exclude!r}. It wraps nn.Linear, nn.MultiheadAttention, convolutions and Conv1D."
            + "".join(f"\n{line}" for line in _grouped(skipped.items()))
        )
    return chosen, skipped


def _place(weight: Tensor | None) -> object:
    """Equal for tied weights, including two Parameters over the same memory."""
    if type(weight) is nn.Parameter and weight.layout == torch.strided and weight.data_ptr():
        return weight.device, weight.data_ptr()
    return id(weight)


def _problems(model: nn.Module, chosen: list[str]) -> Iterator[tuple[str, str]]:
    for name, module in model.named_modules():
        inside = any(not name or layer.startswith(f"{name}.") for layer in chosen)
        if isinstance(module, nn.parallel.DistributedDataParallel) and inside:
            yield name, "DDP is already set up and would not synchronise γ; wrap before DDP"
    for name in chosen:
        layer = model.get_submodule(name)
        for weight in weight_names(layer):
            if problem := _problem(layer, weight):
                yield name, problem


def _problem(layer: nn.Module, name: str) -> str | None:
    weight = getattr(layer, name, None)
    if weight is not None and nn.parameter.is_lazy(weight):
        return "the weight is lazy; run one forward pass, then wrap"
    if weight is None or is_managed_by_fsdp(layer) or not is_whole(weight):
        return "the weight is sharded; load and initialise, then wrap, then shard, then build the optimizer"
    if weight.is_meta:
        return "the weight is on the meta device; materialise it, initialise or load it, then wrap"
    if weight.dtype not in _DTYPES or type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return (
            f"the weight is quantised or packed ({type(weight).__name__} of {weight.dtype}); exclude it, or "
            "wrap and train in floating point, then merge_reparam, then quantise"
        )
    if not weight.isfinite().all():
        return "the weight holds NaN or infinity; load a checkpoint from before that, then wrap"
    if taken := [key for key in (*all_keys(name), "_trackers") if hasattr(layer, key)]:
        return f"the layer already has an attribute {taken[0]!r}; exclude it"
    return None


def _grouped(reasons: Iterable[tuple[str, str]]) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons:
        names[reason].append(name)
    return [f"  {_brief(found)}: {reason}" for reason, found in names.items()]


def _brief(names: list[str]) -> str:
    """Numbered siblings as one entry: 'blocks.*.fc (12)'."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name or "the model itself")
    return ", ".join(
        found[0] if len(found) < 2 else f"{pattern} ({len(found)})" for pattern, found in alike.items()
    )


def _tell(chosen: list[str], skipped: dict[str, str]) -> None:
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_rank()
    ):
        return
    lines = [f"σReparam wrapped {len(chosen)} layer{'s' * (len(chosen) != 1)}"]
    lines[0] += f": {_brief(chosen)}" if chosen else "."
    if skipped:
        lines += ["Skipped:", *_grouped(skipped.items())]
    _LOG.info("\n".join(lines))

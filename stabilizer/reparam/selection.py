"""Which weights σReparam takes, why it leaves the others, and why it may refuse."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import has_packed_projection
from ..distributed import (
    MatrixShard,
    is_dtensor,
    is_first_rank,
    is_flattened,
    is_managed_by_fsdp,
    local_shard,
    reshard,
    sum_over_shards,
)
from ..patterns import Patterns, matches, select
from .layer import Wrapped, is_conv1d
from .state import all_keys

_LOG = logging.getLogger("stabilizer.reparam")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
ALREADY = "already wrapped"

Weights = list[tuple[Tensor, list[int]]]  # each with its `matrix_shape`


@dataclass(frozen=True)
class Scope:
    """The weights that a call of the optimizer's form is meant for, including those that do not train yet."""

    source: nn.Module | Weights
    include: Patterns = None
    exclude: Patterns = None
    left_out: Sequence[Tensor] = ()

    def without(self, weights: Sequence[Tensor]) -> "Scope":
        return replace(self, left_out=weights)

    def weights(self) -> Weights:
        """As the model is now, so with layers that were added since. It leaves out what σReparam refuses."""
        if not isinstance(self.source, nn.Module):
            return self.source
        reshard(self.source)
        modules, left_out = dict(self.source.named_modules()), set(map(id, self.left_out))
        wanted = {name for name in modules if self.include is None or _matches_any(self.include, name)}
        wanted -= {name for name in modules if _matches_any(self.exclude, name)}
        chosen, _ = _sort(
            modules, wanted, unfit=lambda weight: "left out" if id(weight) in left_out else None
        )
        return [
            _with_shape(layer, modules[layer], name)
            for layer, names in chosen.items()
            for name in names
            if not _problem(modules[layer], name, wraps=False)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the weights and not the model, which may be unpicklable or hold the optimizer."""
        return Scope, (self.weights(),)


def _matches_any(patterns: Patterns, name: str) -> bool:
    return any(matches(one, name) for one in ([patterns] if isinstance(patterns, str) else patterns or ()))


@dataclass(frozen=True)
class Selection:
    layers: dict[str, Weights]  # by name
    skipped: dict[str, str]  # the reason for each layer with a matrix that is left alone
    scope: Scope

    def tell(self, verb: str, start: str) -> None:
        """Log what was done. ``start`` is a sentence on where γ starts."""
        count = len(self.layers)
        lines = [f"σReparam {verb} {count} layer{'s' * (count != 1)}"]
        lines[0] += f": {_brief(list(self.layers))}" if count else "."
        if count:
            lines.append(start)
        if self.skipped:
            lines += ["Skipped:", *_grouped(self.skipped.items())]
        if is_first_rank():
            _LOG.info("\n".join(lines))


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    """The names of this layer's own weight matrices; none if it is not a kind that can be wrapped."""
    if isinstance(layer, Wrapped):
        return layer._wrapped_names
    if isinstance(layer, nn.MultiheadAttention):
        return _PROJECTIONS[:1] if has_packed_projection(layer) else _PROJECTIONS[1:]
    if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or any(map(is_conv1d, type(layer).__mro__)):
        return ("weight",)
    return ()


def _expert_names(name: str, layer: nn.Module) -> tuple[str, ...]:
    """Packed experts [experts, rows, columns]. Only a name tells them from, say, learned positions."""
    named = "expert" in f"{name.rpartition('.')[2]} {type(layer).__name__}".lower()
    return tuple(key for key, p in layer.named_parameters(recurse=False) if named and p.ndim == 3)


def matrix_names(name: str, layer: nn.Module) -> tuple[str, ...]:
    """The names of the layer's own matrices and stacks of experts."""
    return weight_names(layer) or _expert_names(name, layer)


def matrix_shape(name: str, layer: nn.Module, weight: Tensor) -> list[int]:
    """[rows, columns], or [experts, rows, columns]. A convolution has a row for each output channel."""
    packed = weight.ndim == 3 and not weight_names(layer) and _expert_names(name, layer)
    return list(weight.shape) if packed else [len(weight), weight.shape[1:].numel()]


def choose(
    model: nn.Module,
    include: Patterns,
    exclude: Patterns,
    *,
    unfit: Callable[[Tensor], str | None] | None = None,
) -> Selection:
    """Raises with every reason to refuse. Only the optimizer's form has ``unfit``: why it leaves a weight."""
    modules = dict(model.named_modules())
    wanted = set(select(modules, include, exclude))
    chosen, skipped = _sort(modules, wanted, unfit=unfit)
    if not chosen and not any(skipped.get(name, "").startswith("already") for name in wanted):
        raise ValueError(
            f"sigma_reparam found no layer to wrap in {type(model).__name__} with include={include!r} and "
            f"exclude={exclude!r}. It wraps nn.Linear, nn.MultiheadAttention, convolutions and Conv1D."
            + "".join(f"\n{line}" for line in _grouped(skipped.items()))
        )
    if problems := _grouped(_problems(modules, chosen, wraps=unfit is None)):
        raise ValueError("sigma_reparam changed nothing, because:\n" + "\n".join(problems))
    layers = {layer: [_with_shape(layer, modules[layer], name) for name in chosen[layer]] for layer in chosen}
    return Selection(layers, skipped, Scope(model, include, exclude))


def _with_shape(path: str, layer: nn.Module, name: str) -> tuple[Tensor, list[int]]:
    weight = getattr(layer, name)
    return weight, matrix_shape(path, layer, weight)


def _sort(
    modules: dict[str, nn.Module], wanted: set[str], *, unfit: Callable[[Tensor], str | None] | None
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """By layer: the names of the weights to take, and the reason for each layer that is left alone."""
    holders = Counter(_place(p) for module in modules.values() for p in module._parameters.values())
    chosen, skipped = {}, {}
    for name, module in modules.items():
        names = matrix_names(name, module) if unfit else weight_names(module)
        weights = [module._parameters.get(weight) for weight in names]
        if isinstance(module, Wrapped):
            skipped[name] = ALREADY
        elif not weights:
            skipped |= _other_matrices(name, module)
        elif name not in wanted:
            skipped[name] = "left out by include or exclude"
        elif any(weight is None for weight in weights) and not is_managed_by_fsdp(module):
            skipped[name] = "its weight is already computed (by weight_norm, pruning or the like) or a buffer"
        elif any(weight is not None and holders[_place(weight)] > 1 for weight in weights):
            skipped[name] = "its weight is tied to another layer's"
        elif any(type(w) is nn.Parameter and w.ndim > 1 and 0 in w.shape for w in weights):
            skipped[name] = "its weight is empty"
        elif unfit is None or is_flattened(module):
            chosen[name] = list(names)
        elif all(reasons := [unfit(getattr(module, n)) for n in names]):
            skipped[name] = str(reasons[0])
        else:
            chosen[name] = [n for n, reason in zip(names, reasons, strict=True) if not reason]
    return chosen, skipped


def _other_matrices(name: str, module: nn.Module) -> dict[str, str]:
    own = module.named_parameters(prefix=name, recurse=False)
    if matrices := [key for key, p in own if nn.parameter.is_lazy(p) or p.ndim >= 2]:
        if next(module.children(), None) is None:
            return {name: f"{type(module).__name__} is not a linear layer or a convolution"}
        return dict.fromkeys(
            matrices, "a bare parameter"
        )  # The module's name would stand for all its layers.
    quantised = type(module).__module__.startswith("torch.ao.nn.quantized") and hasattr(module, "weight")
    return {name: "quantised"} if quantised else {}


def _place(weight: Tensor | None) -> object:
    """Equal for tied weights, including two Parameters over the same memory."""
    if type(weight) is nn.Parameter and weight.layout == torch.strided and weight.data_ptr():
        return weight.device, weight.data_ptr()
    return id(weight)


def _problems(
    modules: dict[str, nn.Module], chosen: dict[str, list[str]], *, wraps: bool
) -> Iterator[tuple[str, str]]:
    for name, module in modules.items():
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        if wraps and is_ddp and any(not name or layer.startswith(f"{name}.") for layer in chosen):
            remedy = "wrap before DDP, or pass optimizer="
            yield name, f"DDP is already set up and would not synchronise γ; {remedy}"
    for name, weights in chosen.items():
        for weight in weights:
            if problem := _problem(modules[name], weight, wraps=wraps):
                yield name, problem
            elif not _is_finite(getattr(modules[name], weight)):
                yield name, "the weight holds NaN or infinity; load a checkpoint from before that, then wrap"


def _problem(layer: nn.Module, name: str, *, wraps: bool) -> str | None:
    weight = getattr(layer, name, None)
    if weight is not None and nn.parameter.is_lazy(weight):
        return "the weight is lazy; run one forward pass, then wrap"
    if weight is None or is_flattened(layer) or weight.ndim < 2:
        order = "load and initialise, then wrap, then shard, then build the optimizer"
        return f"the weight is sharded; {'use fully_shard, or leave optimizer= out, ' * (not wraps)}{order}"
    if wraps and is_dtensor(weight):
        return "the weight is sharded; build the optimizer and pass it as optimizer=, or wrap, then shard"
    if weight.is_meta:
        return (
            "the weight is on the meta device; materialise it, initialise or load it, then wrap. If it must "
            "be sharded before that, build the optimizer too, and pass it as optimizer="
        )
    plain = type(weight) is nn.Parameter or (
        is_dtensor(weight) and type(local_shard(weight)) in (Tensor, nn.Parameter)
    )
    if weight.dtype not in _DTYPES or not plain or weight.layout != torch.strided:
        return (
            f"the weight is quantised or packed ({type(weight).__name__} of {weight.dtype}); exclude it, or "
            "wrap and train in floating point, then merge_reparam, then quantise"
        )
    if wraps and (taken := [key for key in (*all_keys(name), "_trackers") if hasattr(layer, key)]):
        return f"the layer already has an attribute {taken[0]!r}; exclude it"
    return None


def _is_finite(weight: Tensor) -> bool:
    """The same on every rank."""
    part = MatrixShard.of(weight, [len(weight), weight.shape[1:].numel()])
    return not sum_over_shards(part.values.isfinite().all().logical_not().float()[None], [part])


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

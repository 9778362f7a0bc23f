"""Which weights σReparam takes, and why it leaves the others."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import is_first_rank, is_flattened, is_managed_by_fsdp, reshard
from ..patterns import Patterns, matches, select
from .layer import Wrapped
from .layer_matrices import matrix_names, matrix_shape, wrappable_names
from .refusals import find_refusals, refusal_reason

_LOG = logging.getLogger("stabilizer.reparam")
_ALREADY_WRAPPED = "already wrapped"
ALREADY_IN_OPTIMIZER = "already in the optimizer's σReparam"

Weights = list[tuple[Tensor, list[int]]]  # each with its `matrix_shape`
SkipReason = Callable[[Tensor], str | None]  # says why a weight is left alone, or gives None to take it


@dataclass(frozen=True)
class Scope:
    """The weights that a call of the optimizer's form is meant for, including those that do not train yet.

    Pickled optimizers name this class: it cannot move.
    """

    source: nn.Module | Weights
    include: Patterns = None
    exclude: Patterns = None
    left_out: Sequence[Tensor] = ()

    def without(self, weights: Sequence[Tensor]) -> "Scope":
        """Return a scope that never takes these weights."""
        return replace(self, left_out=weights)

    def weights(self) -> Weights:
        """List the weights as the model has them now, with layers added since, and without refused ones."""
        if not isinstance(self.source, nn.Module):
            return self.source
        reshard(self.source)
        modules, left_out = dict(self.source.named_modules()), set(map(id, self.left_out))
        wanted = {name for name in modules if self.include is None or _matches_any(self.include, name)}
        wanted -= {name for name in modules if _matches_any(self.exclude, name)}
        selected, _ = _partition(
            modules, wanted, lambda weight: "left out" if id(weight) in left_out else None
        )
        return [
            _with_shape(layer, modules[layer], name)
            for layer, names in selected.items()
            for name in names
            if not refusal_reason(modules[layer], name, wraps=False)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the weights and not the model, which may be unpicklable or hold the optimizer."""
        return Scope, (self.weights(),)


def _matches_any(patterns: Patterns, name: str) -> bool:
    return any(matches(one, name) for one in ([patterns] if isinstance(patterns, str) else patterns or ()))


@dataclass(frozen=True)
class Selection:
    """The weights that one call of σReparam takes, and the layers that it leaves."""

    layers: dict[str, Weights]  # by name
    skipped: dict[str, str]  # the reason for each layer with a matrix that is left alone
    scope: Scope

    def log(self, verb: str, start: str) -> None:
        """Log what was done, on the first rank. ``start`` is a sentence on where γ starts."""
        count = len(self.layers)
        lines = [f"σReparam {verb} {count} layer{'s' * (count != 1)}"]
        lines[0] += f": {_abbreviate(list(self.layers))}" if count else "."
        if count:
            lines.append(start)
        if self.skipped:
            lines += ["Skipped:", *_lines_by_reason(self.skipped.items())]
        if is_first_rank():
            _LOG.info("\n".join(lines))


def select_weights(
    model: nn.Module, include: Patterns, exclude: Patterns, *, optimizer_skip_reason: SkipReason | None = None
) -> Selection:
    """Select the weights for the wrapper, or with ``optimizer_skip_reason`` for the optimizer's form.

    It changes nothing, and raises one ValueError with every reason to refuse.
    """
    modules = dict(model.named_modules())
    wanted = set(select(modules, include, exclude))
    selected, skipped = _partition(modules, wanted, optimizer_skip_reason)
    is_repeated_call = any(skipped.get(name) in (_ALREADY_WRAPPED, ALREADY_IN_OPTIMIZER) for name in wanted)
    if not selected and not is_repeated_call:
        raise ValueError(
            f"sigma_reparam found no layer to wrap in {type(model).__name__} with include={include!r} and "
            f"exclude={exclude!r}. It wraps nn.Linear, nn.MultiheadAttention, convolutions and Conv1D."
            + "".join(f"\n{line}" for line in _lines_by_reason(skipped.items()))
        )
    if refusals := _lines_by_reason(find_refusals(modules, selected, wraps=optimizer_skip_reason is None)):
        raise ValueError("sigma_reparam changed nothing, because:\n" + "\n".join(refusals))
    layers = {
        path: [_with_shape(path, modules[path], name) for name in names] for path, names in selected.items()
    }
    return Selection(layers, skipped, Scope(model, include, exclude))


def _with_shape(path: str, layer: nn.Module, name: str) -> tuple[Tensor, list[int]]:
    weight = getattr(layer, name)
    return weight, matrix_shape(path, layer, weight)


def _partition(
    modules: dict[str, nn.Module], wanted: set[str], optimizer_skip_reason: SkipReason | None
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return by layer the names of the weights to take, and the reason for each layer that is left alone."""
    holders = Counter(_storage_key(p) for module in modules.values() for p in module._parameters.values())
    selected, skipped = {}, {}
    for name, module in modules.items():
        names = matrix_names(name, module) if optimizer_skip_reason else wrappable_names(module)
        weights = [module._parameters.get(weight) for weight in names]
        if isinstance(module, Wrapped):
            skipped[name] = _ALREADY_WRAPPED
        elif not weights:
            skipped |= _unsupported_matrices(name, module)
        elif name not in wanted:
            skipped[name] = "left out by include or exclude"
        elif any(weight is None for weight in weights) and not is_managed_by_fsdp(module):
            skipped[name] = "its weight is already computed (by weight_norm, pruning or the like) or a buffer"
        elif any(weight is not None and holders[_storage_key(weight)] > 1 for weight in weights):
            skipped[name] = "its weight is tied to another layer's"
        elif any(type(w) is nn.Parameter and w.ndim > 1 and 0 in w.shape for w in weights):
            skipped[name] = "its weight is empty"
        elif optimizer_skip_reason is None or is_flattened(module):
            selected[name] = list(names)
        elif all(reasons := [optimizer_skip_reason(getattr(module, n)) for n in names]):
            skipped[name] = str(reasons[0])
        else:
            selected[name] = [n for n, reason in zip(names, reasons, strict=True) if not reason]
    return selected, skipped


def _unsupported_matrices(name: str, module: nn.Module) -> dict[str, str]:
    """Return by name why each matrix of a layer of an unsupported kind is left alone."""
    own = module.named_parameters(prefix=name, recurse=False)
    if matrices := [key for key, p in own if nn.parameter.is_lazy(p) or p.ndim >= 2]:
        if next(module.children(), None) is None:
            return {name: f"{type(module).__name__} is not a linear layer or a convolution"}
        # The module's name would stand for all its layers.
        return dict.fromkeys(matrices, "a bare parameter")
    quantised = type(module).__module__.startswith("torch.ao.nn.quantized") and hasattr(module, "weight")
    return {name: "quantised"} if quantised else {}


def _storage_key(weight: Tensor | None) -> object:
    """Return a key that is equal for tied weights, including two Parameters over the same memory."""
    if type(weight) is nn.Parameter and weight.layout == torch.strided and weight.data_ptr():
        return weight.device, weight.data_ptr()
    return id(weight)


def _lines_by_reason(reasons: Iterable[tuple[str, str]]) -> list[str]:
    """Turn pairs of a layer's name and a reason into one line for each reason."""
    names = defaultdict(list)
    for name, reason in reasons:
        names[reason].append(name)
    return [f"  {_abbreviate(found)}: {reason}" for reason, found in names.items()]


def _abbreviate(names: list[str]) -> str:
    """Join layer names, with numbered siblings as one entry: 'blocks.*.fc (12)'."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name or "the model itself")
    return ", ".join(
        found[0] if len(found) < 2 else f"{pattern} ({len(found)})" for pattern, found in alike.items()
    )

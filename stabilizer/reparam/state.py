"""The tensors that stand for one reparametrised weight. Their names are the checkpoint format.

Beside W and γ, the singular vector u is stored with the σ that it gave, and with W's Frobenius norm at the
time. These show whether u still belongs to W, so even an averaged or edited checkpoint merges correctly, and
without its model.
"""

import re
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from .._torch import copy_format_versions
from ..distributed import is_dtensor
from .power_iteration import (
    Vectors,
    as_matrix,
    converge,
    enough_leaders,
    first_leaders,
    stretch,
    untracked,
)

LEAST_SIGMA = 1e-15  # Only so that a W which was zeroed by hand gives zeros, not NaN.
# The field that holds the Frobenius norm. A plain model that is given a wrapped checkpoint runs none of our
# code, but its error lists the unexpected keys, so this one's name says what to do.
FROBENIUS = "needs_stabilizer_merge_reparam"


class Parts(NamedTuple):
    """Ŵ = gamma · raw / max(|rawᵀu|, floor). Each is stored as `<weight's name>_<field>`."""

    raw: Tensor  # W, in the shape of the plain weight; a parameter
    gamma: Tensor  # [1], since FSDP refuses scalars; a parameter
    u: Tensor  # [rows], W's top left singular vector
    sigma: Tensor  # [1], |Wᵀu| when u was found; if that no longer holds, W was changed behind our back
    floor: Tensor  # [1], zero unless W began as zeros: such a layer trains as a plain one until σ gets here


class Followed(NamedTuple):
    """What an optimizer step moves on, in the layer's buffers."""

    u: Tensor
    sigma: Tensor
    frobenius: Tensor  # [1], |W| when u was found. It shows an edit of rows where u is zero, as σ cannot.
    leaders: Tensor | None  # [4, columns], for a large weight. Only training needs them.


_KEY = re.compile(rf"(.*weight)_(?:{'|'.join(Parts._fields)})")


def keys(name: str) -> list[str]:
    """The names under which the weight called `name` is stored."""
    return [f"{name}_{field}" for field in Parts._fields]


def all_keys(name: str) -> list[str]:
    """Every name that wrapping takes up, W's first."""
    return [*keys(name), f"{name}_{FROBENIUS}", f"{name}_leaders"]


def completed(
    raw: Tensor, u: Tensor, size: Tensor | None, leaders: Tensor | None
) -> dict[str, Tensor | None]:
    """The Frobenius norm and the leaders, by field, for a checkpoint with none or an earlier release's."""
    if is_whole(raw):
        size = frobenius(raw) if size is None else size
        leaders = first_leaders(raw.flatten(1), u.to(raw.device)) if leaders is None else leaders
    return {FROBENIUS: size, "leaders": None if leaders is None else enough_leaders(leaders)}


def frobenius(weight: Tensor) -> Tensor:
    """[1]. Row by row, since one long sum rounds too differently from one machine to the next."""
    with untracked(weight.device):
        return vector_norm(vector_norm(as_matrix(weight), dim=1), dim=0, keepdim=True)


def followed(layer: nn.Module, name: str) -> Followed:
    return Followed(*[getattr(layer, f"{name}_{field}") for field in ("u", "sigma", FROBENIUS, "leaders")])


def vectors_of(states: Sequence[Followed]) -> Vectors:
    """Of weights of one shape."""
    leaders = [state.leaders for state in states if state.leaders is not None]
    return Vectors(torch.stack([state.u for state in states]), torch.stack(leaders) if leaders else None)


def read(state: Mapping[str, Tensor], name: str) -> Parts:
    return Parts(*(state[key] for key in keys(name)))


def parts_of(layer: nn.Module, name: str) -> Parts:
    return Parts(*[getattr(layer, key) for key in keys(name)])


def is_whole(weight: Tensor) -> bool:
    """False for a DTensor, and for the flat pieces that FSDP1 and DeepSpeed leave between forwards."""
    return weight.ndim >= 2 and not is_dtensor(weight)


def split(weight: Tensor, *, gamma: float | None = None) -> Parts:
    """Parts with spectral norm `gamma`. By default they multiply out to `weight` itself."""
    with untracked(weight.device):
        matrix = as_matrix(weight)
        u = converge(matrix)
        sigma = stretch(matrix, u)[1]
        floor = (sigma == 0).to(sigma.dtype) * (gamma or 1.0)
        # γ is never below single precision: in bfloat16, 1 − 0.001 is 1, and it would not learn.
        start = torch.maximum(sigma, floor) if gamma is None else torch.full_like(sigma, gamma)
        return Parts(weight, start, u, sigma, floor)


def is_current(norm: Tensor, recorded: Tensor) -> bool:
    """Whether a norm of W is still what it was when u was found. Waits for the device.

    This also settles the case of averaged weights with averaged buffers: |Wᵀu| ≤ σ(W) ≤ the average σ by
    convexity, so if the outer two agree then u is right.
    """
    now, then = norm.item(), recorded.item()
    return abs(now - then) <= max(1e-5, torch.finfo(recorded.dtype).eps) * then


def divisor(sigma: Tensor, floor: Tensor) -> Tensor:
    return torch.maximum(sigma, floor).clamp_min(LEAST_SIGMA)


def multiply_out(parts: Parts, u: Tensor) -> Tensor:
    """Ŵ, in the shape and dtype of W. Differentiable to any order, with u held fixed."""
    with torch.autocast("cpu" if parts.raw.is_meta else parts.raw.device.type, enabled=False):
        # In half precision, a GPU would round the scale before it multiplies.
        wide = parts.raw if parts.raw.itemsize >= 4 else parts.raw.float()
        sigma = stretch(as_matrix(wide), u)[1]
        return (wide * (parts.gamma / divisor(sigma, parts.floor))[0]).to(parts.raw.dtype)


def merged(parts: Parts, recorded: Tensor | None) -> Tensor:
    """Ŵ as a plain tensor, whether or not u belongs to this W. ``recorded`` is its stored Frobenius norm."""
    with untracked(parts.raw.device):
        matrix = as_matrix(parts.raw)
        current = is_current(stretch(matrix, parts.u)[1], parts.sigma)
        current = current and (recorded is None or is_current(frobenius(matrix), recorded))
        return multiply_out(parts, parts.u if current else converge(matrix))


def merged_from(state: Mapping[str, Tensor], name: str) -> Tensor:
    return merged(read(state, name), state.get(f"{name}_{FROBENIUS}"))


def wrapped_names(state: Mapping[Any, Any]) -> list[str]:
    """The plain names of the wrapped weights in a state dict."""
    stems = Counter(match[1] for key in state if (match := _KEY.fullmatch(str(key))))
    # One key is not enough: torch's spectral_norm has a `weight_u` too.
    names = [name for name, count in stems.items() if count > 1]
    if missing := [key for name in names for key in keys(name) if key not in state]:
        raise ValueError(
            f"This state dict lacks {missing[0]!r}, so its σReparam weights cannot be merged. "
            "If the checkpoint is in several files, join them into one dict first."
        )
    if sharded := [name for name in names if not is_whole(state[f"{name}_raw"])]:
        raise ValueError(f"{sharded[0]!r} is sharded in this state dict. Gather a full state dict first.")
    return names


def merged_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy of a state dict, or of a checkpoint around one, with Ŵ in the place of its parts."""
    owner = {key: name for name in wrapped_names(state) for key in all_keys(name)}
    result: dict[Any, Any] = OrderedDict() if isinstance(state, OrderedDict) else {}
    copy_format_versions(state, result)
    for key, value in state.items():
        if key not in owner:
            result.setdefault(key, merged_state(value) if type(value) in (dict, OrderedDict) else value)
        elif key.endswith("_raw"):
            result[owner[key]] = merged_from(state, owner[key])
    return result

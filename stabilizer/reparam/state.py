"""The tensors that stand for one reparametrised weight. Their names are the checkpoint format.

Beside W and γ, the singular vector u is stored with the σ that it gave. Comparing the two shows whether u
still belongs to W, so even an averaged checkpoint merges correctly, and without its model.
"""

import re
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stabilizer._torch import copy_format_versions
from stabilizer.reparam.power_iteration import Followed, as_matrix, aside, converge, stretch

LEAST_SIGMA = 1e-15  # Only so that a W which was zeroed by hand gives zeros, not NaN.


class Parts(NamedTuple):
    """Ŵ = gamma · raw / max(|rawᵀu|, floor). Each is stored as `<weight's name>_<field>`."""

    raw: Tensor  # W, in the shape of the plain weight; a parameter
    gamma: Tensor  # [1], since FSDP refuses scalars; a parameter
    u: Tensor  # [rows], W's top left singular vector
    sigma: Tensor  # [1], |Wᵀu| when u was found; if that no longer holds, W was changed behind our back
    floor: Tensor  # [1], zero unless W began as zeros: such a layer trains as a plain one until σ gets here


_KEY = re.compile(rf"(.*weight)_(?:{'|'.join(Parts._fields)})")


def keys(name: str) -> list[str]:
    """The names under which the weight called `name` is stored."""
    return [f"{name}_{field}" for field in Parts._fields]


def leaders_key(name: str) -> str:
    """A large weight stores its leaders too. Only training needs them."""
    return f"{name}_leaders"


def all_keys(name: str) -> list[str]:
    """Every name that wrapping takes up, W's first."""
    return [*keys(name), leaders_key(name)]


def followed(layer: nn.Module, name: str) -> Followed:
    return Followed(*[getattr(layer, f"{name}_{field}") for field in Followed._fields])


def read(state: Mapping[str, Tensor], name: str) -> Parts:
    return Parts(*(state[key] for key in keys(name)))


def parts_of(layer: nn.Module, name: str) -> Parts:
    return Parts(*[getattr(layer, key) for key in keys(name)])


def is_whole(weight: Tensor) -> bool:
    """False for a DTensor, and for the flat pieces that FSDP1 and DeepSpeed leave between forwards."""
    return weight.ndim >= 2 and not hasattr(weight, "device_mesh")


def split(weight: Tensor, *, gamma: float | None = None) -> Parts:
    """Parts with spectral norm `gamma`. By default they multiply out to `weight` itself."""
    with aside(weight.device):
        matrix = as_matrix(weight)
        u = converge(matrix)
        sigma = stretch(matrix, u)[1]
        floor = (sigma == 0).to(sigma.dtype) * (gamma or 1.0)
        # γ is never below single precision: in bfloat16, 1 − 0.001 is 1, and it would not learn.
        start = torch.maximum(sigma, floor) if gamma is None else torch.full_like(sigma, gamma)
        return Parts(weight, start, u, sigma, floor)


def is_current(sigma: Tensor, recorded: Tensor) -> bool:
    """Whether |Wᵀu| is still what it was when u was found. Waits for the device.

    This also settles the case of averaged weights with averaged buffers: |Wᵀu| ≤ σ(W) ≤ the average σ by
    convexity, so if the outer two agree then u is right.
    """
    now, then = sigma.item(), recorded.item()
    return abs(now - then) <= max(1e-5, torch.finfo(recorded.dtype).eps) * then


def divisor(sigma: Tensor, floor: Tensor) -> Tensor:
    return torch.maximum(sigma, floor).clamp_min(LEAST_SIGMA)


def multiply_out(parts: Parts, u: Tensor) -> Tensor:
    """Ŵ, in the shape and dtype of W. Differentiable to any order, with u held fixed."""
    with torch.autocast("cpu" if parts.raw.is_meta else parts.raw.device.type, enabled=False):
        sigma = stretch(as_matrix(parts.raw), u)[1]
        return parts.raw * (parts.gamma / divisor(sigma, parts.floor))[0]


def merged(parts: Parts) -> Tensor:
    """Ŵ as a plain tensor, whether or not the stored u belongs to this W."""
    with aside(parts.raw.device):
        matrix = as_matrix(parts.raw)
        current = is_current(stretch(matrix, parts.u)[1], parts.sigma)
        return multiply_out(parts, parts.u if current else converge(matrix))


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
            result[owner[key]] = merged(read(state, owner[key]))
    return result

"""How the wrapper stores a weight: as tensors named ``<weight's name>_<suffix>``, the checkpoint format.

The singular vector u is stored with the σ that it gave, and with W's Frobenius norm at the time. These show
whether u still belongs to W, so even an averaged or edited checkpoint merges correctly, without its model.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from ..distributed import is_dtensor
from .devices import untracked
from .power_iteration import SUBSPACE_SIZE, SingularVectors, find_subspace, top_singular_vector
from .products import as_matrix, singular_value
from .spectral_state import SpectralState, floored

# A plain model that is given a wrapped checkpoint runs none of our code, but its error lists the unexpected
# keys. So the suffix of the Frobenius norm says what to do.
FROBENIUS_SUFFIX = "needs_stabilizer_merge_reparam"
SUBSPACE_SUFFIX = "leaders"
REQUIRED_SUFFIXES = ("raw", "gamma", "u", "sigma", "floor")  # W and γ are parameters, the rest buffers
_ALL_SUFFIXES = (*REQUIRED_SUFFIXES, FROBENIUS_SUFFIX, SUBSPACE_SUFFIX)
_NORM_TOLERANCE = 1e-5  # relative, for the rounding of another machine


class WeightNorms(NamedTuple):
    """Two norms of W [1], which no longer hold once someone else has changed it."""

    sigma: Tensor  # |Wᵀu|
    frobenius: Tensor  # It shows an edit of rows where u is zero, as σ cannot.

    @classmethod
    def measure(cls, matrix: Any, u: Tensor) -> Self:
        """Measure both norms of a matrix or a stack [..., rows, columns] in at least single precision."""
        return cls(singular_value(matrix, u), _norm_by_rows(matrix))


class WrappedWeight(NamedTuple):
    """All tensors that stand for one wrapped weight."""

    raw: Tensor  # W, in the shape of the plain weight
    state: SpectralState
    frobenius: Tensor | None  # [1], |W| when u was found. The earliest checkpoints lack it.

    @classmethod
    def start(cls, weight: Tensor, *, gamma: float | None = None) -> Self:
        """Take a plain weight for W, so that Ŵ has the spectral norm ``gamma``, or by default equals it."""
        with untracked(weight.device):
            matrix = as_matrix(weight)
            return cls(weight, SpectralState.start(matrix, gamma=gamma), frobenius_norm(matrix))

    def by_key(self, name: str) -> dict[str, Tensor | None]:
        """Return the tensors by the keys under which they are stored, W and γ first."""
        (u, subspace), sigma, gamma, floor = self.state
        tensors = self.raw, gamma, u, sigma, floor, self.frobenius, subspace
        return dict(zip(stored_keys(name), tensors, strict=True))

    def multiply_out(self, u: Tensor) -> Tensor:
        """Return Ŵ for this singular vector, differentiable in W and γ."""
        return reparametrize(self.raw, u, self.state.gamma, self.state.floor)

    def merged(self) -> Tensor:
        """Return Ŵ as a plain tensor, whether or not the stored u belongs to this W."""
        with untracked(self.raw.device):
            matrix, u = as_matrix(self.raw), self.state.vectors.u
            is_current = is_unchanged([singular_value(matrix, u)], [self.state.sigma])
            if is_current and self.frobenius is not None:
                is_current = is_unchanged([frobenius_norm(matrix)], [self.frobenius])
            return self.multiply_out(u if is_current else top_singular_vector(matrix))


def stored_keys(name: str) -> list[str]:
    """List every key that the wrapped weight called ``name`` takes up, W's and γ's first."""
    return [f"{name}_{suffix}" for suffix in _ALL_SUFFIXES]


def read_from_layer(layer: nn.Module, name: str) -> WrappedWeight:
    """Collect a wrapped layer's own tensors for one weight. They are not copied."""
    return _assemble([getattr(layer, key) for key in stored_keys(name)])


def read_from_state_dict(state_dict: Mapping[str, Tensor], name: str) -> WrappedWeight:
    """Collect a state dict's tensors for one weight. It must have all the required ones."""
    return _assemble([state_dict.get(key) for key in stored_keys(name)])


def _assemble(tensors: list[Any]) -> WrappedWeight:
    raw, gamma, u, sigma, floor, frobenius, subspace = tensors
    return WrappedWeight(raw, SpectralState(SingularVectors(u, subspace), sigma, gamma, floor), frobenius)


def iteration_buffers(layer: nn.Module, name: str) -> tuple[SingularVectors, WeightNorms]:
    """Return the buffers that power iteration updates. They are there even while FSDP holds W and γ."""
    _, _, u, sigma, _, frobenius, subspace = stored_keys(name)
    vectors = SingularVectors(getattr(layer, u), getattr(layer, subspace))
    return vectors, WeightNorms(getattr(layer, sigma), getattr(layer, frobenius))


def upgraded_buffers(get: Callable[[str], Tensor | None], name: str) -> dict[str, Tensor | None]:
    """Return the Frobenius norm and the subspace by key, for a checkpoint with none or an earlier release's.

    ``get`` looks a key up in a layer or a state dict, and gives None for one that is missing.
    """
    frobenius_key, subspace_key = f"{name}_{FROBENIUS_SUFFIX}", f"{name}_{SUBSPACE_SUFFIX}"
    raw, u, frobenius, subspace = map(get, (f"{name}_raw", f"{name}_u", frobenius_key, subspace_key))
    if raw is None or u is None:
        return {}
    if frobenius is None and is_whole(raw):
        frobenius = frobenius_norm(raw)
    if subspace is None and is_whole(raw):
        subspace = find_subspace(raw.flatten(1), u.to(raw.device))
    if subspace is not None and len(subspace) > SUBSPACE_SIZE:  # It had twelve vectors, the strongest first.
        subspace = subspace[:SUBSPACE_SIZE].clone()
    return {frobenius_key: frobenius, subspace_key: subspace}


def reparametrize(raw: Tensor, u: Tensor, gamma: Tensor, floor: Tensor) -> Tensor:
    """Return Ŵ, in the shape and dtype of W. It is differentiable to any order, with u held fixed."""
    with torch.autocast("cpu" if raw.is_meta else raw.device.type, enabled=False):
        # In half precision, a GPU would round the scale before it multiplies.
        wide = raw if raw.itemsize >= 4 else raw.float()
        sigma = singular_value(as_matrix(wide), u)
        return (wide * (gamma / floored(sigma, floor))[0]).to(raw.dtype)


def frobenius_norm(weight: Tensor) -> Tensor:
    """Return |W| [1]."""
    with untracked(weight.device):
        return _norm_by_rows(as_matrix(weight))


def _norm_by_rows(matrix: Tensor) -> Tensor:
    """One long sum would round too differently from one machine to the next."""
    norm: Tensor = vector_norm(vector_norm(matrix, dim=-1), dim=-1, keepdim=True)
    return norm


def is_unchanged(norms: Sequence[Tensor], recorded: Sequence[Tensor]) -> bool:
    """Return whether norms of W are still what they were when u was found. It waits for the device once.

    This also settles the case of averaged weights with averaged buffers: |Wᵀu| ≤ σ(W) ≤ the average σ by
    convexity, so if the outer two agree then u is right.
    """
    tolerance = max(_NORM_TOLERANCE, torch.finfo(recorded[0].dtype).eps)
    values = torch.cat([one.to(norms[0]) for one in (*norms, *recorded)]).tolist()
    pairs = zip(values[: len(norms)], values[len(norms) :], strict=True)
    return all(abs(now - then) <= tolerance * then for now, then in pairs)


def is_whole(weight: Tensor) -> bool:
    """Return False for a DTensor, and for the flat pieces that FSDP1 and DeepSpeed leave between forwards."""
    return weight.ndim >= 2 and not is_dtensor(weight)

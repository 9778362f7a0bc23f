"""Which singular vector a wrapped layer's forward pass uses.

The iteration is staged: a forward pass never changes u, so recomputation, accumulation and evaluation all
see the same weight. Only an optimizer step moves u on (see wrapper_hooks.py).
"""

import itertools
import weakref
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._torch import version
from .devices import reading_syncs, untracked
from .power_iteration import SingularVectors, advance_vectors, top_singular_vector
from .products import as_matrix, left_product
from .wrapped_weight import WeightNorms, frobenius_norm, is_unchanged

_TRACKERS: weakref.WeakValueDictionary[int, "Tracker"] = weakref.WeakValueDictionary()
_TRACKER_IDS = itertools.count()


class SingularPair(NamedTuple):
    """The top singular pair of W, as new tensors without gradients."""

    u: Tensor  # [rows]
    product: Tensor  # [columns], Wᵀu = σv
    sigma: Tensor  # [1]

    @classmethod
    def of(cls, matrix: Tensor, u: Tensor) -> Self:
        """Complete a copy of ``u`` to a pair."""
        u = u.to(matrix.dtype, copy=True)
        product = left_product(matrix, u)
        return cls(u, product, vector_norm(product, dim=-1, keepdim=True))


class ForeignWeight(NamedTuple):
    """The singular vector of a W that someone else set, and the norms by which that W is known again."""

    u: Tensor
    norms: WeightNorms


class Tracker:
    """What is remembered about one wrapped weight. None of it belongs in a checkpoint or a copy.

    Pickled models name this class: it cannot move.
    """

    def __init__(self) -> None:
        number = next(_TRACKER_IDS)
        _TRACKERS[number] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")  # How compiled code finds this object.
        self.staged: tuple[SingularVectors, WeightNorms] | None = (
            None  # For the next step to store, if sharded
        )
        self.foreign: ForeignWeight | None = None
        self.subspace_is_stale = False  # Whether training went on from the foreign W.
        self.version: int | None = None  # W's version when the stored u was last known to be right
        self.stepped = False  # Whether an optimizer has been seen to update W.

    def __reduce__(self) -> Any:
        return Tracker, ()

    def resolve(
        self, raw: Tensor, vectors: SingularVectors, norms: WeightNorms, *, training: bool, sharded: bool
    ) -> SingularPair:
        """Return W's top singular pair: from the stored ``vectors`` if its ``norms`` hold, or else afresh."""
        with untracked(raw.device):
            matrix = as_matrix(raw)
            pair = SingularPair.of(matrix, vectors.u)
            if training and sharded:  # W is whole only now, so the optimizer step cannot do this itself.
                return self._stage(matrix, vectors, unchanged=pair.sigma == norms.sigma)
            trusted = training and self._has_seen_every_write(raw)
            if trusted and (reading_syncs(raw) or is_unchanged([pair.sigma], [norms.sigma])):
                return pair
            frobenius = frobenius_norm(matrix)
            if is_unchanged([pair.sigma, frobenius], norms):
                self.version, self.subspace_is_stale = version(raw), False
                return pair
            # Weight averaging, or a hand-written update. Version counters miss these: they write to `.data`.
            self.version = None
            self.subspace_is_stale |= training
            return SingularPair.of(matrix, self._foreign_u(matrix, WeightNorms(pair.sigma, frobenius)))

    def _stage(self, matrix: Tensor, stored: SingularVectors, *, unchanged: Tensor) -> SingularPair:
        """Advance the vectors unless W is ``unchanged`` [1], and keep them for the next step to store."""
        [advanced] = advance_vectors([([matrix], SingularVectors.stack([stored]))])
        u, subspace = advanced.select(0)
        if subspace is not None and stored.subspace is not None:
            subspace = torch.where(unchanged, stored.subspace, subspace)
        pair = SingularPair.of(matrix, torch.where(unchanged, stored.u, u))
        self.staged = SingularVectors(pair.u, subspace), WeightNorms(pair.sigma, frobenius_norm(matrix))
        return pair

    def _foreign_u(self, matrix: Tensor, norms: WeightNorms) -> Tensor:
        """Find the singular vector of a W that the stored one does not fit, once for each such W."""
        known = self.foreign
        if known is None or known.u.device != matrix.device or known.norms != norms:
            known = self.foreign = ForeignWeight(top_singular_vector(matrix), norms)
        return known.u

    def _has_seen_every_write(self, raw: Tensor) -> bool:
        """Return whether W is as the last optimizer step left it, as far as its version counter tells."""
        is_followed = self.stepped or not raw.requires_grad
        return is_followed and self.version is not None and self.version == version(raw)


@torch.library.custom_op("stabilizer::singular_vector", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def resolve_in_graph(
    handle: Tensor,
    raw: Tensor,
    u: Tensor,
    sigma: Tensor,
    frobenius: Tensor,
    subspace: Tensor | None,
    training: bool,
    sharded: bool,
) -> Tensor:
    """Return the u of `Tracker.resolve` from one opaque operation, as a graph cannot branch on values."""
    tracker = _TRACKERS.get(int(handle)) or Tracker()
    vectors, norms = SingularVectors(u, subspace), WeightNorms(sigma, frobenius)
    return tracker.resolve(raw, vectors, norms, training=training, sharded=sharded).u


@resolve_in_graph.register_fake
def _(handle: Tensor, raw: Tensor, u: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(u, dtype=torch.promote_types(raw.dtype, torch.float32))

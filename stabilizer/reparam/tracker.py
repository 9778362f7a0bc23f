"""Which singular vector a forward pass uses.

The iteration is staged: a forward pass never changes u, so recomputation, accumulation and evaluation all
see the same weight. Only an optimizer step moves u on (see optimizer_hooks.py).
"""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import version
from .power_iteration import advance, as_matrix, converge, stretch, syncs, untracked
from .state import Followed, frobenius, is_current, vectors_of

_TRACKERS: weakref.WeakValueDictionary[int, "Tracker"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Singular(NamedTuple):
    """The top singular pair of W, as new tensors without gradients."""

    u: Tensor  # [rows]
    product: Tensor  # [columns], Wᵀu = σv
    sigma: Tensor  # [1]


class Tracker:
    """What is remembered about one wrapped weight. None of it belongs in a checkpoint or a copy."""

    def __init__(self) -> None:
        number = next(_NUMBERS)
        _TRACKERS[number] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")  # How compiled code finds this object.
        self.staged: Followed | None = None  # For the next step to commit, if sharded
        self.found: Followed | None = None  # u for a W that someone else set, and that W's two norms
        self.lost = False  # Whether training went on from such a W, of which the leaders know nothing.
        self.version: int | None = None  # W's version when the stored u was last known to be right
        self.stepped = False  # Whether an optimizer has been seen to update W.

    def __reduce__(self) -> Any:
        return Tracker, ()

    def resolve(self, raw: Tensor, stored: Followed, *, training: bool, sharded: bool) -> Singular:
        with untracked(raw.device):
            matrix = as_matrix(raw)
            u = stored.u.to(matrix.dtype, copy=True)
            product, sigma = stretch(matrix, u)
            if training and sharded:  # W is whole only now, so the optimizer step cannot do this itself.
                same, [(moved, leaders)] = sigma == stored.sigma, advance([([matrix], vectors_of([stored]))])
                if leaders is not None and stored.leaders is not None:
                    leaders = torch.where(same, stored.leaders, leaders[0])
                u = torch.where(same, u, moved[0])
                product, sigma = stretch(matrix, u)
                self.staged = Followed(u, sigma, frobenius(matrix), leaders)
                return Singular(u, product, sigma)
            vouched = training and self._vouches_for(raw)
            if vouched and (syncs(raw) or is_current(sigma, stored.sigma)):
                return Singular(u, product, sigma)
            size = frobenius(matrix)
            if is_current(sigma, stored.sigma) and is_current(size, stored.frobenius):
                self.version, self.lost = version(raw), False
                return Singular(u, product, sigma)
            # Weight averaging, or a hand-written update. Version counters miss these: they write to `.data`.
            self.version, self.lost = None, self.lost or training
            found = self.found
            if found is None or found.u.device != u.device or found.sigma != sigma or found.frobenius != size:
                found = self.found = Followed(converge(matrix), sigma, size, None)
            u = found.u.to(matrix.dtype, copy=True)
            return Singular(u, *stretch(matrix, u))

    def _vouches_for(self, raw: Tensor) -> bool:
        followed = self.stepped or not raw.requires_grad
        return followed and self.version is not None and self.version == version(raw)


@torch.library.custom_op("stabilizer::singular_vector", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def resolve_in_graph(
    handle: Tensor,
    raw: Tensor,
    u: Tensor,
    sigma: Tensor,
    size: Tensor,
    leaders: Tensor | None,
    training: bool,
    sharded: bool,
) -> Tensor:
    """`Tracker.resolve` as one opaque operation, since a compiled graph cannot branch on values."""
    tracker = _TRACKERS.get(int(handle)) or Tracker()
    return tracker.resolve(raw, Followed(u, sigma, size, leaders), training=training, sharded=sharded)[0]


@resolve_in_graph.register_fake
def _(handle: Tensor, raw: Tensor, u: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(u, dtype=torch.promote_types(raw.dtype, torch.float32))

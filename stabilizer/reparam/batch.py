"""How the optimizer's form stores its state: for a whole batch of weights in a few padded tensors.

Between steps a parameter holds Ŵ = cW, with c = γ/σ(W). Of a DTensor each rank holds its own shard, and the
stored tensors are the same on all.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..distributed import Matrix, MatrixShard, sum_over_shards
from .parts import Part, split_into_parts
from .power_iteration import SingularVectors, advance_vectors, start_subspace
from .products import left_product
from .spectral_state import SpectralState

StoredBatch = dict[str, Any]
"""A batch of weights, as the optimizer stores it. These names are the checkpoint format.

``params`` has each weight's place in its group, and ``shapes`` its shape as a matrix or a stack. The tensors
have a row for each matrix: ``u`` and ``v``, padded with zeros, and one column each for ``gamma``, ``sigma``,
``floor`` (see `SpectralState`), ``scale`` (c), and γ's ``step``, ``exp_avg`` and ``exp_avg_sq``.
``leaders`` has the subspaces of each run of weights of one shape.
"""

GAMMA_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
ROWS, COLUMNS = -2, -1  # the axes of a weight's shape
_SCALARS = ("gamma", "sigma", "floor", "scale", *GAMMA_MOMENTS)
_MAX_ROUNDING = 0.01  # the share by which |Ŵᵀu| may be off through rounding
_MAX_LAG = 0.2  # the share that one more step of power iteration may add to it


def split_into_batches(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Group the weights' indices, sorted by shape. A batch's longest sides are within 16×, to pad little."""

    def longest_side(index: int) -> int:
        return max(shapes[index][ROWS:])

    def power_of_16(index: int) -> int:
        return ((longest_side(index) - 1).bit_length() + 3) // 4

    order = sorted(range(len(shapes)), key=lambda index: (longest_side(index), shapes[index]))
    return [list(indices) for _, indices in groupby(order, power_of_16)]


def allocate_batch(places: Sequence[int], shapes: Sequence[Sequence[int]], like: Tensor) -> StoredBatch:
    """Allocate what is stored for the weights at these places of a group, for `Batch.start` to fill in."""
    runs = _run_shapes(shapes)
    count = sum(matrices for matrices, _, _ in runs)
    lengths = dict.fromkeys(_SCALARS, 1)
    lengths["u"] = max(shape[ROWS] for shape in shapes)
    lengths["v"] = max(shape[COLUMNS] for shape in shapes)
    dtype = torch.promote_types(like.dtype, torch.float32)
    tensors = {name: torch.zeros(count, n, dtype=dtype, device=like.device) for name, n in lengths.items()}
    return {
        "params": list(places),
        "shapes": [list(shape) for shape in shapes],
        "leaders": [start_subspace(shape, like=tensors["u"]) for shape in runs],
        **tensors,
    }


def lists_to_tensors(stored: StoredBatch) -> StoredBatch:
    """Return it with tensors in place of its lists of numbers and its Nones. `Batch` reads either."""
    device = stored["u"].device
    return stored | {
        "params": torch.as_tensor(stored["params"], device=device),
        "shapes": [torch.as_tensor(shape, device=device) for shape in stored["shapes"]],
        "leaders": [torch.zeros(1, device=device) if x is None else x for x in stored["leaders"]],
    }


def _restore_lists(stored: StoredBatch) -> None:
    """Undo `lists_to_tensors` in place."""
    if isinstance(stored["params"], Tensor):
        stored["params"] = stored["params"].tolist()
        stored["shapes"] = [shape.tolist() for shape in stored["shapes"]]
        stored["leaders"] = [x if x.ndim > 1 else None for x in stored["leaders"]]


def _run_shapes(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return [matrices, rows, columns] for each run of weights of one shape."""
    return [[math.prod(shape[:ROWS]) * len(list(run)), *shape[ROWS:]] for shape, run in groupby(shapes)]


class Batch:
    """Weights of one parameter group, and what is stored for them. Use it `untracked`, for one step only."""

    def __init__(self, group: dict[str, Any], stored: StoredBatch) -> None:
        _restore_lists(stored)
        held = group["params"]
        self.group, self.stored, self.shapes = group, stored, stored["shapes"]
        self.weights: list[Tensor] = [held[place] for place in stored["params"] if place < len(held)]
        if [len(weight) for weight in self.weights if weight.ndim > 1] != [shape[0] for shape in self.shapes]:
            raise RuntimeError(
                "This optimizer no longer holds the matrices that σReparam was switched on for. Keep the "
                "parameters in order. FSDP1 and DeepSpeed flatten the matrices, so use fully_shard instead."
            )
        self.device = self.weights[0].device
        for name in (*_SCALARS, "u", "v"):  # The model may have moved, or the state be just loaded.
            stored[name] = stored[name].to(self.device)
        stored["leaders"] = [x if x is None else x.to(self.device) for x in stored["leaders"]]

    @cached_property
    def shards(self) -> list[MatrixShard]:
        """What this rank holds of each weight."""
        return [MatrixShard.of(*pair) for pair in zip(self.weights, self.shapes, strict=True)]

    @cached_property
    def values(self) -> list[Tensor]:
        return [shard.values for shard in self.shards]

    @cached_property
    def parts(self) -> list[Part]:
        return split_into_parts(self.shards, [None] * len(self.shards))

    @property
    def state(self) -> SpectralState:
        """The state of all its matrices, with u padded, and without the subspaces, whose shapes differ."""
        stored = self.stored
        vectors = SingularVectors(stored["u"], None)
        return SpectralState(vectors, stored["sigma"], stored["gamma"], stored["floor"])

    def start(self, chosen: Sequence[bool], *, gamma: float | None = None) -> None:
        """Take the chosen weights for W as they are. With ``gamma``, the caller multiplies them by c."""
        stored = self.stored
        views = (
            self.per_weight(stored["v"], COLUMNS),
            *(self.per_weight(stored[name]) for name in ("scale", *GAMMA_MOMENTS)),
        )
        weights = zip(chosen, self._matrices(), self._weight_states(), *views, strict=True)
        for is_chosen, matrix, state, v, scale, *moments in weights:
            if is_chosen:
                state.copy_(SpectralState.start(matrix, gamma=gamma))
                v.copy_(left_product(matrix, state.vectors.u) / state.divisor())
                scale.copy_(state.scale())
                for moment in moments:
                    moment.zero_()

    def restart(self) -> None:
        """Start again after any edit. γ takes each weight's σ, and |c| stays, and so how far a step goes."""
        stored = self.stored
        scale = stored["scale"].abs()
        self.start([True] * len(self.weights))
        scale = torch.where(stored["floor"] > 0, 1, scale)
        self.state.copy_(self.state.divided_by(scale))
        stored["scale"].mul_(scale)

    def refit(self, edited: Sequence[bool]) -> None:
        """Follow a scaling of some rows. γ takes each edited weight's σ, while c and γ's moments stay."""
        stored = self.stored
        kept = {name: stored[name].clone() for name in ("scale", *GAMMA_MOMENTS)}
        self.start(edited)
        change = kept["scale"] / stored["scale"]  # 1 for the other weights
        self.state.copy_(self.state.divided_by(change))
        stored["v"].mul_(change.sign())
        for name, value in kept.items():
            stored[name].copy_(value)

    def find_mismatched(self) -> list[bool]:
        """Return which weights are no longer those that the state describes. It waits for the device."""
        expected = (self.stored["scale"] * self.stored["sigma"]).abs()
        next_u, _ = self.advanced_vectors()
        now, best = (vector_norm(self.products(u), dim=1, keepdim=True) for u in (self.stored["u"], next_u))
        fits = ((now - expected).abs() <= _MAX_ROUNDING * expected) & (best <= (1 + _MAX_LAG) * expected)
        return [not rows.all() for rows in self.per_weight(fits.cpu())]

    def advanced_vectors(self) -> tuple[Tensor, list[Tensor | None]]:
        """Return the next u [matrices, padded rows], and each run's next subspaces, without storing them."""
        u = torch.zeros_like(self.stored["u"])
        advanced = advance_vectors(self._runs())
        for rows, vectors in zip(self.per_run(u), advanced, strict=True):
            rows[:, : vectors.u.shape[1]] = vectors.u
        return u, [vectors.subspace for vectors in advanced]

    def products(self, u: Tensor) -> Tensor:
        """Multiply the weights by u [matrices, padded rows], which gives [matrices, padded columns]."""
        return sum_over_shards(self.local_products(u), self.shards)

    def local_products(self, u: Tensor) -> Tensor:
        """Return this rank's share of the `products`, in the dtype of u."""
        products = torch.zeros_like(self.stored["v"], dtype=u.dtype)
        views = per_part(self.parts, u, ROWS), per_part(self.parts, products, COLUMNS)
        for part, left, out in zip(self.parts, *views, strict=True):
            layout = part.layout
            matrix = layout.matrix(part.read(self.values)).to(u.dtype)
            if layout.groups:
                own = out[layout.experts] if out.ndim > 1 else out
                left = layout.local_entries(left, layout.rows)
                own[..., layout.columns] = (left.unsqueeze(-2) @ matrix).squeeze(-2)
            else:
                left_product(matrix, left, out=out)
        return products

    def local_factors(self, factors: Tensor) -> Iterator[Tensor]:
        """Yield each weight's rows of ``factors`` [matrices, 1], shaped to multiply this rank's shard."""
        for factor, shard in zip(self.per_weight(factors), self.shards, strict=True):
            yield along_first_axis(shard.local_entries(factor), shard.values)

    def per_weight(self, rows: Tensor, axis: int | None = None) -> Iterator[Tensor]:
        """Yield each weight's view of [matrices, padded length]: a row, or for a stack one for each matrix.

        With an ``axis`` of the weight, `ROWS` or `COLUMNS`, the padding beyond its length is left out.
        """
        return _views(self.shapes, rows, axis)

    def per_run(self, rows: Tensor) -> Sequence[Tensor]:
        """Split [matrices, ...] into a view for each run of weights of one shape."""
        return rows.split([matrices for matrices, _, _ in _run_shapes(self.shapes)])

    def _runs(self) -> list[tuple[list[Matrix], SingularVectors]]:
        """List each run's weights, with views of their stacked vectors."""
        runs = groupby(self.shards, lambda shard: shard.shape)
        found = zip(runs, self.per_run(self.stored["u"]), self.stored["leaders"], strict=True)
        return [
            ([shard.operand() for shard in shards], SingularVectors(u[:, : shape[ROWS]], subspace))
            for (shape, shards), u, subspace in found
        ]

    def _weight_states(self) -> Iterator[SpectralState]:
        """Yield each weight's state, as views of what is stored."""
        subspaces: list[Tensor | None] = []
        for run, (_, stacked) in self._runs():
            by_weight = (len(run), *run[0].shape[:ROWS])
            subspaces += [None] * len(run) if stacked is None else stacked.unflatten(0, by_weight).unbind()
        scalars = (self.per_weight(self.stored[name]) for name in ("sigma", "gamma", "floor"))
        views = zip(self.per_weight(self.stored["u"], ROWS), subspaces, *scalars, strict=True)
        for u, subspace, sigma, gamma, floor in views:
            yield SpectralState(SingularVectors(u, subspace), sigma, gamma, floor)

    def _matrices(self) -> Iterator[Matrix]:
        """Yield each weight as a matrix or a stack in the state's dtype, cast only when its turn comes."""
        dtype = self.stored["u"].dtype
        return (shard.operand() if shard.groups else shard.matrix().to(dtype) for shard in self.shards)


def per_part(parts: Sequence[Part], rows: Tensor, axis: int | None = None) -> Iterator[Tensor]:
    """Yield what `Batch.per_weight` does, for each part."""
    return _views([part.layout.shape for part in parts], rows, axis)


def _views(shapes: Sequence[Sequence[int]], rows: Tensor, axis: int | None) -> Iterator[Tensor]:
    first = 0
    for shape in shapes:
        end = first + math.prod(shape[:ROWS])
        length = None if axis is None else shape[axis]
        yield rows[first:end, :length] if len(shape) == 3 else rows[first, :length]
        first = end


def along_first_axis(values: Tensor, weight: Tensor) -> Tensor:
    """Shape ``values`` [n] to multiply a weight. Never 0-d, which a GPU would round to the weight's dtype."""
    return values.view(len(values), *[1] * (weight.ndim - 1))

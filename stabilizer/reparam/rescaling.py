"""σReparam on plain weights, by rescaling them around an optimizer's step.

Between steps a parameter holds Ŵ = cW, with c = γ/σ(W). With G the gradient of Ŵ:

1. Before the step, the parameter becomes W, and its gradient ∂L/∂W = cG − (⟨G,Ŵ⟩/σ)·uvᵀ.
2. The optimizer steps, and sees just what it would see of a wrapped layer.
3. γ takes its own step along ∂L/∂γ = ⟨G,W⟩/σ, power iteration gives u, v and σ, and the parameter is
   multiplied by the new c.

The weights and gradients are rescaled in place, one by one. Everything else is done for a whole batch of
weights at once, and stays on the device. Of a DTensor each rank rescales its own shard, and the state is the
same on all.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..distributed import Matrix, MatrixShard, ShardedMatrix, is_dtensor, local_shard, sum_over_shards
from .power_iteration import Vectors, advance, blank_leaders, converge, first_leaders, left_product
from .state import divisor

State = dict[str, Any]
"""A batch of weights, as the optimizer stores it. These names are the checkpoint format.

``params`` has each weight's place in its group, and ``shapes`` its shape as a matrix or a stack. The tensors
have a row for each matrix: ``u`` and ``v``, padded with zeros, and one column each for ``gamma``, ``sigma``,
``floor`` (see ``state.Parts``), ``scale`` (c), and γ's ``step``, ``exp_avg`` and ``exp_avg_sq``.
``leaders`` has an entry for each run of weights of one shape.
"""

_COLUMNS = ("gamma", "sigma", "floor", "scale", "step", "exp_avg", "exp_avg_sq")
_SAME, _LAG = 0.01, 0.2  # how far |Ŵᵀu| is off through rounding, and how much power iteration may add to it


def batches_of(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Which weights share a state, sorted by shape. Their longest sides are within 16×, to pad little."""
    order = sorted(range(len(shapes)), key=lambda i: (max(shapes[i][-2:]), shapes[i]))
    return [
        list(found)
        for _, found in groupby(order, lambda i: ((max(shapes[i][-2:]) - 1).bit_length() + 3) // 4)
    ]


def blank_state(places: Sequence[int], shapes: Sequence[Sequence[int]], like: Tensor) -> State:
    """For ``Batch.start`` to fill in."""
    count = sum(math.prod(shape[:-2]) for shape in shapes)
    lengths = dict.fromkeys(_COLUMNS, 1) | {"u": max(s[-2] for s in shapes), "v": max(s[-1] for s in shapes)}
    dtype = torch.promote_types(like.dtype, torch.float32)
    tensors = {name: torch.zeros(count, n, dtype=dtype, device=like.device) for name, n in lengths.items()}
    runs = [[math.prod(shape[:-2]) * len(list(run)), *shape[-2:]] for shape, run in groupby(shapes)]
    leaders = [blank_leaders(shape, like=tensors["u"]) for shape in runs]
    return {
        "params": list(places),
        "shapes": [list(shape) for shape in shapes],
        "leaders": leaders,
        **tensors,
    }


def as_tensors(state: State) -> State:
    """The state with tensors in place of its lists of numbers and its Nones. `Batch` reads either."""
    device = state["u"].device
    return state | {
        "params": torch.as_tensor(state["params"], device=device),
        "shapes": [torch.as_tensor(shape, device=device) for shape in state["shapes"]],
        "leaders": [torch.zeros(1, device=device) if x is None else x for x in state["leaders"]],
    }


def _restore_lists(state: State) -> None:
    if isinstance(state["params"], Tensor):
        state["params"] = state["params"].tolist()
        state["shapes"] = [shape.tolist() for shape in state["shapes"]]
        state["leaders"] = [x if x.ndim > 1 else None for x in state["leaders"]]


class Batch:
    """Weights of one parameter group, and their state. Use it `untracked`, and for one step only."""

    def __init__(self, group: dict[str, Any], state: State) -> None:
        _restore_lists(state)
        held = group["params"]
        self.weights: list[Tensor] = [held[place] for place in state["params"] if place < len(held)]
        self.group, self.state, self.shapes = group, state, state["shapes"]
        if [len(weight) for weight in self.weights if weight.ndim > 1] != [shape[0] for shape in self.shapes]:
            raise RuntimeError(
                "This optimizer no longer holds the matrices that σReparam was switched on for. Keep the "
                "parameters in order. FSDP1 and DeepSpeed flatten the matrices, so use fully_shard instead."
            )
        for name in (*_COLUMNS, "u", "v"):  # The model may have moved, or the state be just loaded.
            state[name] = state[name].to(self.weights[0].device)
        state["leaders"] = [x if x is None else x.to(self.weights[0].device) for x in state["leaders"]]
        self._divided: list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]] = []

    @cached_property
    def parts(self) -> list[MatrixShard]:
        return [
            MatrixShard.of(weight, shape) for weight, shape in zip(self.weights, self.shapes, strict=True)
        ]

    def start(self, chosen: Sequence[bool], *, gamma: float | None = None) -> None:
        """Take the chosen weights for W as they are. With ``gamma``, the caller multiplies by ``scales``."""
        views = (self._rows(name) for name in ("u", "v", *_COLUMNS))
        leading = [
            None if before.leaders is None else before.leaders.unflatten(0, (len(run), -1))[i]
            for run, before in self._runs()
            for i in range(len(run))
        ]
        for wanted, matrix, leaders, u, v, *columns in zip(
            chosen, self._matrices(), leading, *views, strict=True
        ):
            if wanted:
                product = left_product(matrix, u.copy_(converge(matrix)))
                if leaders is not None:
                    leaders[...] = first_leaders(matrix, u)
                sigma = vector_norm(product, dim=-1, keepdim=True)
                floor = (sigma == 0).to(sigma.dtype) * (gamma or 1.0)
                below = divisor(sigma, floor)
                begins = below if gamma is None else torch.full_like(sigma, gamma)
                v.copy_(product / below)
                for column, value in zip(
                    columns, (begins, sigma, floor, begins / below, 0, 0, 0), strict=True
                ):
                    column[...] = value

    def restart(self) -> None:
        """After an edit, γ starts again from each weight's σ. c stays, and with it how far a step goes."""
        state, scale = self.state, self.state["scale"].abs()
        self.start([True] * len(self.weights))
        scale = torch.where(state["floor"] > 0, 1, scale)
        state["sigma"].div_(scale)
        state["scale"].mul_(scale)

    def follow(self, edited: Sequence[bool]) -> None:
        """After some rows were scaled, γ takes each such weight's σ. c stays, and so do γ's moments."""
        state = self.state
        kept = {name: state[name].clone() for name in ("scale", "step", "exp_avg", "exp_avg_sq")}
        self.start(edited)
        change = kept["scale"] / state["scale"]  # 1 for the other weights
        state["sigma"].div_(change.abs())
        for name in ("gamma", "v"):
            state[name].mul_(change.sign())
        for name, value in kept.items():
            state[name].copy_(value)

    def scales(self) -> Iterator[Tensor]:
        """Each weight's c, in a shape that multiplies this rank's part of it."""
        return self._factors(self.state["scale"])

    def misfits(self) -> list[bool]:
        """Which weights are no longer those that the state describes. Waits for the device."""
        state = self.state
        expected = (state["scale"] * state["sigma"]).abs()
        now, best = (
            vector_norm(self._products(u), dim=1, keepdim=True) for u in (state["u"], self._advanced()[0])
        )
        fits = ((now - expected).abs() <= _SAME * expected) & (best <= (1 + _LAG) * expected)
        return [not rows.all() for rows in per_weight(fits.cpu(), self.shapes)]

    def divide(self, skipped: Tensor | None, plain: Tensor) -> None:
        """Ŵ and G become W and ∂L/∂W, unless the weight has no gradient or the step is ``skipped``.

        A matrix that is ``plain`` [matrices, 1] keeps its c in this step, and its γ follows its σ.
        """
        state, self._plain = self.state, plain
        inner, self.live = (
            torch.zeros_like(state["scale"]),
            torch.ones_like(state["scale"], dtype=torch.bool),
        )
        views = per_weight(inner, self.shapes), per_weight(self.live, self.shapes)
        gradients = list(map(_local_gradient, self.weights))
        for part, gradient, own, live in zip(self.parts, gradients, *views, strict=True):
            if gradient is None:
                live.fill_(False)
            else:
                _inner(part.matrix(gradient), part.matrix(), out=part.local_entries(own))
        sum_over_shards(inner, self.parts)
        if skipped is not None:
            self.live &= skipped.to(inner.device) == 0
        below = divisor(state["sigma"], state["floor"])
        pull = torch.where(self.live & ~plain, inner / below, 0)
        self._slope, scale = pull / state["scale"], torch.where(self.live, state["scale"], 1)
        left = state["u"] * (pull * (state["sigma"] >= below))  # Under the floor, σ plays no part.
        state["v"].masked_fill_(plain & self.live, 0)  # It may be NaN, from weights that are now replaced.
        rows = self._factors(scale), per_weight(left, self.shapes, -2), self._rows("v")
        for part, gradient, c, u, v in zip(self.parts, gradients, *rows, strict=True):
            if gradient is not None:
                weight, u, v = (
                    part.values,
                    part.local_entries(u, part.rows),
                    part.local_entries(v, part.columns),
                )
                if u.ndim == 2:
                    u, v = u[..., None], v[:, None]
                else:
                    u, v = _along_first(u, weight), v.view(weight.shape[1:])
                gradient.mul_(c).addcmul_(u, v, value=-1)
                self._divided.append((weight.div_(c), gradient, c, u, v))

    def undo(self) -> None:
        """Back to Ŵ and G, after a step that failed."""
        while self._divided:
            weight, gradient, c, u, v = self._divided.pop()
            weight.mul_(c)
            gradient.addcmul_(u, v).div_(c)

    def multiply(self, *, grad_scale: Tensor | None, sgd: bool) -> None:
        """γ and σ move on, and W becomes Ŵ."""
        state = self.state
        slope = self._slope if grad_scale is None else self._slope / grad_scale.to(self._slope.device)
        new = (_sgd if sgd else _adam)(state, -slope if self.group.get("maximize") else slope, self.group)
        new["u"], moved = self._advanced()
        product = self._products(new["u"])
        new["sigma"] = vector_norm(product, dim=1, keepdim=True)
        below = divisor(new["sigma"], state["floor"])
        new["gamma"] = torch.where(self._plain, state["scale"] * below, new["gamma"])
        new["v"], scale = product / below, new["gamma"] / below
        # γ may pass through zero, where Ŵ would forget W.
        least = max(torch.finfo(weight.dtype).tiny for weight in self.weights) ** 0.5
        new["scale"] = scale.abs().clamp_min(least).copysign(scale)
        new = {name: torch.where(self.live, value, state[name]) for name, value in new.items()}
        leaders = [
            (old, torch.where(live[..., None], value, old))
            for old, value, live in zip(state["leaders"], moved, self._by_run(self.live), strict=True)
            if value is not None
        ]
        factors = self._factors(torch.where(self.live, new["scale"], 1))
        # From here on nothing is allocated, and so nothing fails.
        for part, c in zip(self.parts, factors, strict=True):
            part.values.mul_(c)
        self._divided.clear()
        for old, value in [*((state[name], value) for name, value in new.items()), *leaders]:
            old.copy_(value)

    def _factors(self, column: Tensor) -> Iterator[Tensor]:
        pairs = zip(per_weight(column, self.shapes), self.parts, strict=True)
        return (_along_first(part.local_entries(c), part.values) for c, part in pairs)

    def _by_run(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split([math.prod(shape[:-2]) * len(list(run)) for shape, run in groupby(self.shapes)])

    def _runs(self) -> list[tuple[list[Matrix], Vectors]]:
        runs = groupby(self.parts, lambda part: part.shape)
        found = zip(runs, self._by_run(self.state["u"]), self.state["leaders"], strict=True)
        return [
            (list(map(MatrixShard.operand, run)), Vectors(u[:, : shape[-2]], leaders))
            for (shape, run), u, leaders in found
        ]

    def _advanced(self) -> tuple[Tensor, list[Tensor | None]]:
        """The next ``u`` and ``leaders``."""
        u, after = torch.zeros_like(self.state["u"]), advance(self._runs())
        for rows, vectors in zip(self._by_run(u), after, strict=True):
            rows[:, : vectors.u.shape[1]] = vectors.u
        return u, [vectors.leaders for vectors in after]

    def _rows(self, name: str) -> Iterator[Tensor]:
        return per_weight(self.state[name], self.shapes, {"u": -2, "v": -1}.get(name))

    def _matrices(self) -> Iterator[Matrix]:
        dtype = self.state["u"].dtype
        return (part.operand() if part.groups else part.matrix().to(dtype) for part in self.parts)

    def _products(self, u: Tensor) -> Tensor:
        """Wᵀu [matrices, padded columns]."""
        products = torch.zeros_like(self.state["v"])
        if any(part.groups for part in self.parts):  # one collective for each shape
            for (run, _), left, right in zip(self._runs(), *map(self._by_run, (u, products)), strict=True):
                stack = ShardedMatrix.stack(run)
                left_product(stack, left[:, : stack.shape[1]], out=right[:, : stack.shape[2]])
            return products
        views = per_weight(u, self.shapes, -2), per_weight(products, self.shapes, -1)
        for matrix, left, right in zip(self._matrices(), *views, strict=True):
            left_product(matrix, left, out=right)
        return products


def per_weight(rows: Tensor, shapes: Sequence[Sequence[int]], axis: int | None = None) -> Iterator[Tensor]:
    """Each weight's view of [matrices, padded length]: one row, or for a stack one row for each matrix.

    With an ``axis`` of the weight, the padding beyond that axis's length is left out.
    """
    first = 0
    for shape in shapes:
        end, length = first + math.prod(shape[:-2]), None if axis is None else shape[axis]
        yield rows[first:end, :length] if len(shape) == 3 else rows[first, :length]
        first = end


def _local_gradient(weight: Any) -> Tensor | None:
    if is_dtensor(weight.grad) and weight.grad.placements != weight.placements:  # a sum that is still to come
        weight.grad = weight.grad.redistribute(placements=weight.placements)
    return None if weight.grad is None else local_shard(weight.grad)


def _along_first(values: Tensor, weight: Tensor) -> Tensor:
    """Never 0-d, which a GPU would round to the weight's dtype before it multiplies."""
    return values.view(len(values), *[1] * (weight.ndim - 1))


def _inner(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """⟨a,b⟩ of each matrix, summed in the precision of ``out``."""
    a, b = a.to(out.dtype).flatten(-2), b.to(out.dtype).flatten(-2)
    if a.ndim == 1:
        torch.dot(a, b, out=out[0])
    else:
        out.copy_(torch.linalg.vecdot(a, b)[:, None])


def _adam(state: State, slope: Tensor, group: Mapping[str, Any]) -> State:
    """Under Muon too, which takes only matrices. Its ``eps`` is not Adam's."""
    (first, second), eps = (
        group.get("betas", (0.9, 0.95)),
        group.get("eps", 1e-8) if "betas" in group else 1e-8,
    )
    step = state["step"] + 1
    mean, square = state["exp_avg"].lerp(slope, 1 - first), state["exp_avg_sq"].lerp(slope**2, 1 - second)
    direction = mean / (1 - first**step) / ((square / (1 - second**step)).sqrt() + eps)
    return {
        "gamma": state["gamma"] - group["lr"] * direction,
        "step": step,
        "exp_avg": mean,
        "exp_avg_sq": square,
    }


def _sgd(state: State, slope: Tensor, group: Mapping[str, Any]) -> State:
    momentum = group["momentum"]
    kept = momentum * state["exp_avg"] + (1 - group["dampening"]) * slope if momentum else slope
    kept = torch.where(state["step"] == 0, slope, kept)
    direction = slope + momentum * kept if group["nesterov"] else kept
    return {"gamma": state["gamma"] - group["lr"] * direction, "step": state["step"] + 1, "exp_avg": kept}

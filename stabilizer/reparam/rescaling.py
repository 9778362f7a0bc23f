"""One step of σReparam on plain weights, by rescaling them around the optimizer's own step.

Between steps a parameter holds Ŵ = cW, with c = γ/σ(W). With G the gradient of Ŵ:

1. Before the step, the parameter becomes W, and its gradient ∂L/∂W = cG − (⟨G,Ŵ⟩/σ)·uvᵀ.
2. The optimizer steps, and sees just what it would see of a wrapped layer.
3. γ takes its own step along ∂L/∂γ = ⟨G,W⟩/σ, power iteration gives u, v and σ, and the parameter is
   multiplied by the new c.

The weights and gradients are rescaled a `Part` at a time. Of a DTensor each rank rescales its own shard.
Everything else is done for a whole batch of weights at once, and stays on the device.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..distributed import local_gradient, sum_over_shards
from .batch import COLUMNS, ROWS, Batch, StoredBatch, along_first_axis, per_part
from .parts import Part, scratch_for, split_into_parts
from .spectral_state import floored

GammaRule = Callable[[StoredBatch, Tensor, Mapping[str, Any]], dict[str, Tensor]]
"""Gives the next γ and its moments from those stored, γ's gradient [matrices, 1] and the parameter group."""

# γ's under Muon, which takes only matrices, and whose ``eps`` is not Adam's.
_DEFAULT_BETAS = (0.9, 0.95)
_DEFAULT_EPS = 1e-8


class _DividedPart(NamedTuple):
    """A part that holds W and ∂L/∂W = cG − left·right, with factors that broadcast to this rank's shards."""

    part: Part
    scale: Tensor
    left: Tensor
    right: Tensor


class RescaledStep:
    """One optimizer step of one batch: `divide`, and then `multiply` or `undo`. Use it `untracked`.

    A matrix that is ``plain`` [matrices, 1] keeps its c in this step, and its γ follows its σ.
    """

    def __init__(self, batch: Batch, plain: Tensor) -> None:
        self.batch, self._plain = batch, plain
        self.is_updated = torch.ones_like(plain, dtype=torch.bool)  # [matrices, 1]
        self._divided: list[_DividedPart] = []
        self._gradients: list[Any] = []
        self._scratch: Tensor | None = None  # for the parts' stacks

    def divide(self, skipped: Tensor | None) -> None:
        """Turn Ŵ and G into W and ∂L/∂W, unless a weight has no gradient or the step is ``skipped``."""
        batch, stored, state = self.batch, self.batch.stored, self.batch.state
        self._gradients = gradients = list(map(local_gradient, batch.weights))
        parts = split_into_parts(batch.shards, [None if one is None else one.dtype for one in gradients])
        inner = self._inner_products(parts)
        if skipped is not None:
            self.is_updated &= skipped.to(inner.device) == 0
        divisor = state.divisor()
        along_sigma = torch.where(self.is_updated & ~self._plain, inner / divisor, 0)  # ⟨G,Ŵ⟩/σ
        self._gamma_gradient = along_sigma / stored["scale"]
        # Under the floor, σ plays no part.
        lefts = state.vectors.u * (along_sigma * (state.sigma >= divisor))
        # It may be NaN, from weights that are now replaced.
        stored["v"].masked_fill_(self._plain & self.is_updated, 0)
        scales = per_part(parts, torch.where(self.is_updated, stored["scale"], 1))
        views = scales, per_part(parts, lefts, ROWS), per_part(parts, stored["v"], COLUMNS)
        self._scratch = scratch_for(batch.parts)
        for part, scale, left, right in zip(parts, *views, strict=True):
            if gradients[part.places.start] is None:
                continue
            layout = part.layout
            left, right = layout.local_entries(left, layout.rows), layout.local_entries(right, layout.columns)
            with part.editing(cast(list[Tensor], gradients), self._scratch) as gradient:
                stacked = left.ndim - 1  # 1 for experts and other stacks
                left = left.view(*left.shape, *[1] * (gradient.ndim - left.ndim))
                right = right.view(*right.shape[:stacked], 1, *gradient.shape[stacked + 1 :])
                scale = along_first_axis(layout.local_entries(scale), gradient)
                gradient.mul_(scale).addcmul_(left, right, value=-1)
            with part.editing(batch.values, self._scratch) as weight:
                weight.div_(scale)
            self._divided.append(_DividedPart(part, scale, left, right))

    def undo(self) -> None:
        """Turn W and ∂L/∂W back into Ŵ and G, after a step that failed."""
        while self._divided:
            part, scale, left, right = self._divided.pop()
            with part.editing(self.batch.values, self._scratch) as weight:
                weight.mul_(scale)
            with part.editing(self._gradients, self._scratch) as gradient:
                gradient.addcmul_(left, right).div_(scale)

    def multiply(self, rule: GammaRule, *, grad_scale: Tensor | None, gamma_factor: Tensor | None) -> None:
        """Update γ by ``rule`` times any factor, advance the singular vectors, and turn W into Ŵ."""
        batch, stored = self.batch, self.batch.stored
        values, subspaces = self._next_state(rule, grad_scale, gamma_factor)
        values = {name: torch.where(self.is_updated, value, stored[name]) for name, value in values.items()}
        updates = [(stored[name], value) for name, value in values.items()]
        for old, new, updated in zip(
            stored["leaders"], subspaces, batch.per_run(self.is_updated), strict=True
        ):
            if new is not None:
                updates.append((old, torch.where(updated[..., None], new, old)))
        scales = per_part(batch.parts, torch.where(self.is_updated, values["scale"], 1))
        # From here on nothing is allocated, and so nothing fails.
        for part, scale in zip(batch.parts, scales, strict=True):
            with part.editing(batch.values, self._scratch) as weight:
                weight.mul_(along_first_axis(part.layout.local_entries(scale), weight))
        self._divided.clear()
        for old, new in updates:
            old.copy_(new)

    def _inner_products(self, parts: list[Part]) -> Tensor:
        """Return ⟨G,Ŵ⟩ [matrices, 1], and mark the weights without a gradient as not updated."""
        batch = self.batch
        inner = torch.zeros_like(batch.stored["scale"])
        views = per_part(parts, inner), per_part(parts, self.is_updated)
        for part, out, is_updated in zip(parts, *views, strict=True):
            if self._gradients[part.places.start] is None:
                is_updated.fill_(False)
            else:
                pair = (part.layout.matrix(part.read(one)) for one in (self._gradients, batch.values))
                _inner_product(*pair, out=part.layout.local_entries(out))
        return sum_over_shards(inner, batch.shards)

    def _next_state(
        self, rule: GammaRule, grad_scale: Tensor | None, gamma_factor: Tensor | None
    ) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        """Return the stored tensors' next values by name, and each run's next subspaces."""
        batch, stored, gradient = self.batch, self.batch.stored, self._gamma_gradient
        if grad_scale is not None:
            gradient = gradient / grad_scale.to(gradient.device)
        values = rule(stored, -gradient if batch.group.get("maximize") else gradient, batch.group)
        if gamma_factor is not None:
            values["gamma"] = stored["gamma"].lerp(values["gamma"], gamma_factor.to(stored["gamma"]))
        u, subspaces = batch.advanced_vectors()
        products = batch.products(u)
        sigma = vector_norm(products, dim=1, keepdim=True)
        divisor = floored(sigma, stored["floor"])
        gamma = torch.where(self._plain, stored["scale"] * divisor, values["gamma"])
        # γ may pass through zero, where Ŵ would forget W.
        least = max(torch.finfo(weight.dtype).tiny for weight in batch.weights) ** 0.5
        scale = gamma / divisor
        scale = scale.abs().clamp_min(least).copysign(scale)
        values.update(gamma=gamma, u=u, v=products / divisor, sigma=sigma, scale=scale)
        return values, subspaces


def adam_rule(stored: StoredBatch, gradient: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return γ and its moments after a step of Adam, with the group's settings if it has Adam's."""
    beta1, beta2 = group.get("betas", _DEFAULT_BETAS)
    eps = group.get("eps", _DEFAULT_EPS) if "betas" in group else _DEFAULT_EPS
    step = stored["step"] + 1
    mean = stored["exp_avg"].lerp(gradient, 1 - beta1)
    square = stored["exp_avg_sq"].lerp(gradient**2, 1 - beta2)
    direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
    gamma = stored["gamma"] - group["lr"] * direction
    return {"gamma": gamma, "step": step, "exp_avg": mean, "exp_avg_sq": square}


def sgd_rule(stored: StoredBatch, gradient: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return γ and its momentum after a step of SGD with the group's settings."""
    momentum = group["momentum"]
    velocity = momentum * stored["exp_avg"] + (1 - group["dampening"]) * gradient if momentum else gradient
    velocity = torch.where(stored["step"] == 0, gradient, velocity)
    direction = gradient + momentum * velocity if group["nesterov"] else velocity
    gamma = stored["gamma"] - group["lr"] * direction
    return {"gamma": gamma, "step": stored["step"] + 1, "exp_avg": velocity}


def _inner_product(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """Write ⟨a,b⟩ of each matrix to ``out`` [1] or [matrices, 1], summed in the precision of that."""
    a, b = a.to(out.dtype).flatten(-2), b.to(out.dtype).flatten(-2)
    if a.ndim == 1:
        torch.dot(a, b, out=out[0])
    else:
        out.copy_(torch.linalg.vecdot(a, b)[:, None])

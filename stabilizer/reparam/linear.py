"""x·Ŵᵀ + b without keeping Ŵ.

Plain autograd would keep a second copy of every weight for backward. Here backward keeps only x and W, and
σ's part of the gradient is a rank-one update. On a CPU in full precision, BLAS applies the scale γ/σ inside
the product. Elsewhere Ŵ is built for each product and dropped: the scale then stays on the device and in
single precision, and a product in float16 overflows only where a plain layer's would.
"""

from typing import Any

import torch
from torch import Tensor

from .devices import reading_syncs
from .products import as_matrix
from .spectral_state import MIN_SIGMA, floored
from .tracker import SingularPair
from .wrapped_weight import WrappedWeight, reparametrize

_MIN_SCALE_TO_DIVIDE = 1e-3  # Below it, ⟨G,W⟩ cannot be recovered precisely from the input's gradient.


def scaled_linear(
    x: Tensor, bias: Tensor | None, weight: WrappedWeight, pair: SingularPair, *, transposed: bool
) -> Tensor:
    """Apply a wrapped linear layer to x [..., in]. With ``transposed``, W is [in, out], as in Conv1D."""
    raw, state = weight.raw, weight.state
    dtype, device = raw.dtype, x.device.type
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    y = _ScaledLinear.apply(rows, raw, state.gamma, bias, (state.floor, pair, transposed, dtype))
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _scaled_matmul(
    x: Tensor, raw: Tensor, scale: Tensor | float, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """Return x·(scale·W) + bias, with the product in ``dtype``. A scale that is a tensor has shape [1]."""
    if isinstance(scale, Tensor):
        weight = torch.mul(raw, scale, out=torch.empty_like(raw, dtype=dtype))
        return x @ weight if bias is None else torch.addmm(bias, x, weight)
    if bias is None:
        return torch.addmm(x.new_zeros(()), x, raw, beta=0, alpha=scale)
    return torch.addmm(bias, x, raw, alpha=scale)


def _inner_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.flatten(), b.flatten())


class _ScaledLinear(torch.autograd.Function):
    """With G = ∂L/∂Ŵ: ∂L/∂γ = ⟨G,W⟩/σ and ∂L/∂W = (γ/σ)·(G − (⟨G,W⟩/σ)·uvᵀ)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, raw: Tensor, gamma: Any, bias: Tensor | None, constants: Any) -> Tensor:
        ctx.floor, ctx.pair, ctx.transposed, ctx.dtype = constants
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, raw, gamma)
        sigma = ctx.pair.sigma
        if reading_syncs(raw) or ctx.dtype.itemsize < 4:
            ctx.divisor = floored(sigma, ctx.floor)
        else:  # BLAS scales for nothing, but it takes a number.
            sigma, gamma = sigma.item(), gamma.item()
            ctx.divisor = max(sigma, ctx.floor.item(), MIN_SIGMA)
        ctx.scale = gamma / ctx.divisor
        ctx.rank_one_factor = -ctx.scale * (sigma >= ctx.divisor)  # Under the floor, σ plays no part.
        return _scaled_matmul(x, raw if ctx.transposed else raw.T, ctx.scale, ctx.dtype, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, raw, gamma = ctx.saved_tensors
        needs_x, needs_raw, needs_gamma, needs_bias, _ = ctx.needs_input_grad
        grad_bias = grad.sum(0) if needs_bias else None
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, grad, x, raw, gamma), grad_bias, None
        scale, divisor, (u, product, _) = ctx.scale, ctx.divisor, ctx.pair
        grad_x = _scaled_matmul(grad, raw.T if ctx.transposed else raw, scale, ctx.dtype) if needs_x else None
        if not (needs_raw or needs_gamma):
            return grad_x, None, None, grad_bias, None
        grad_raw = x.T @ grad if ctx.transposed else grad.T @ x
        if isinstance(scale, Tensor):
            grad_raw = as_matrix(grad_raw)  # Autograd rounds it to W's dtype, once.
            grad_gamma = _inner_product(grad_raw, as_matrix(raw)) / divisor
            left = u * (grad_gamma * ctx.rank_one_factor)
            grad_raw.mul_(scale).addcmul_(left[:, None], product / divisor)
            return grad_x, grad_raw, grad_gamma, grad_bias, None
        if grad_x is not None and abs(scale) > _MIN_SCALE_TO_DIVIDE and x.numel() < raw.numel():
            # The same ⟨G,W⟩ from fewer numbers.
            gamma_slope = _inner_product(grad_x, x).item() / scale / divisor
        else:
            gamma_slope = _inner_product(grad_raw, raw).item() / divisor
        left = u * (gamma_slope * ctx.rank_one_factor / divisor)
        grad_raw.addr_(left, product, beta=scale)
        return grad_x, grad_raw, gamma.new_tensor([gamma_slope]), grad_bias, None


def _differentiable_gradients(
    ctx: Any, grad: Tensor, x: Tensor | None, raw: Tensor, gamma: Tensor
) -> list[Tensor | None]:
    """Let autograd differentiate the definition, for ``create_graph=True`` as in a gradient penalty."""
    # Fresh views, or a layer that is used twice would be differentiated through x as well.
    raw, gamma = raw.view_as(raw), gamma.view_as(gamma)
    weight = reparametrize(raw, ctx.pair.u, gamma, ctx.floor).to(ctx.dtype)
    grad_x = grad @ (weight.T if ctx.transposed else weight) if ctx.needs_input_grad[0] else None
    if x is None:
        return [grad_x, None, None]
    needs = ctx.needs_input_grad[1:3]
    wanted = [tensor for tensor, needed in zip((raw, gamma), needs, strict=True) if needed]
    outer = x.T @ grad if ctx.transposed else grad.T @ x
    found = iter(torch.autograd.grad(weight, wanted, outer, create_graph=True))
    return [grad_x, *(next(found) if needed else None for needed in needs)]

"""x·Ŵᵀ + b without building Ŵ.

Plain autograd would keep a second copy of every weight for backward. Here the matrix products carry the scale
γ/σ, backward keeps only x and W, and σ's part of the gradient is a rank-one update.
"""

from typing import Any

import torch
from torch import Tensor

from stabilizer.reparam.power_iteration import syncs
from stabilizer.reparam.state import LEAST_SIGMA, Parts, divisor, multiply_out
from stabilizer.reparam.tracker import Singular


def scaled_linear(x: Tensor, bias: Tensor | None, parts: Parts, top: Singular, *, transposed: bool) -> Tensor:
    """`transposed` says that W is [in, out], as in Hugging Face's Conv1D."""
    raw, device = parts.raw, x.device.type
    if torch.is_autocast_enabled(device) and raw.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        x, raw, bias = x.to(dtype), raw.to(dtype), None if bias is None else bias.to(dtype)
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    y = _ScaledLinear.apply(rows, raw, parts.gamma, bias, (parts.floor, top, transposed))
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _matmul(a: Tensor, b: Tensor, scale: Tensor | float, bias: Tensor | None = None) -> Tensor:
    """scale·a·b + bias."""
    if isinstance(scale, Tensor):
        return (a @ b) * scale if bias is None else torch.addcmul(bias, a @ b, scale)
    if bias is None:
        return torch.addmm(a.new_zeros(()), a, b, beta=0, alpha=scale)
    return torch.addmm(bias, a, b, alpha=scale)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float16:  # The sum would overflow.
        a, b = a.float(), b.float()
    return torch.dot(a.flatten(), b.flatten())


class _ScaledLinear(torch.autograd.Function):
    """With G = ∂L/∂Ŵ: ∂L/∂γ = ⟨G,W⟩/σ and ∂L/∂W = (γ/σ)·(G − (⟨G,W⟩/σ)·uvᵀ)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, raw: Tensor, gamma: Any, bias: Tensor | None, fixed: Any) -> Tensor:
        floor, ctx.top, ctx.transposed = fixed
        ctx.floor = floor
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, raw, gamma)
        sigma = ctx.top.sigma
        if syncs(raw):
            sigma, gamma, ctx.below = sigma[0], gamma[0], divisor(sigma, floor)[0]
        else:  # BLAS scales for nothing, but it takes a number.
            sigma, gamma = sigma.item(), gamma.item()
            ctx.below = max(sigma, floor.item(), LEAST_SIGMA)
        ctx.scale = gamma / ctx.below
        ctx.pull = -ctx.scale * (sigma >= ctx.below)  # Under the floor, σ plays no part.
        return _matmul(x, raw if ctx.transposed else raw.T, ctx.scale, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, raw, gamma = ctx.saved_tensors
        needs_x, needs_raw, needs_gamma, needs_bias, _ = ctx.needs_input_grad
        grad_bias = grad.sum(0) if needs_bias else None
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, grad, x, raw, gamma), grad_bias, None
        scale, below, (u, product, sigma) = ctx.scale, ctx.below, ctx.top
        grad_x = _matmul(grad, raw.T if ctx.transposed else raw, scale) if needs_x else None
        if not (needs_raw or needs_gamma):
            return grad_x, None, None, grad_bias, None
        grad_raw = x.T @ grad if ctx.transposed else grad.T @ x
        if isinstance(scale, Tensor):
            grad_gamma = _inner(grad_raw, raw).to(sigma.dtype)[None] / below
            left = u * (grad_gamma * ctx.pull)
            grad_raw.mul_(scale).addcmul_(left.to(raw.dtype)[:, None], (product / below).to(raw.dtype))
            return grad_x, grad_raw, grad_gamma, grad_bias, None
        if grad_x is not None and abs(scale) > 1e-3 and x.numel() < raw.numel():
            slope = _inner(grad_x, x).item() / scale / below  # The same ⟨G,W⟩ from fewer numbers.
        else:
            slope = _inner(grad_raw, raw).item() / below
        left = u * (slope * ctx.pull / below)
        grad_raw.addr_(left.to(raw.dtype), product.to(raw.dtype), beta=scale)
        return grad_x, grad_raw, gamma.new_tensor([slope]), grad_bias, None


def _differentiable_gradients(
    ctx: Any, grad: Tensor, x: Tensor | None, raw: Tensor, gamma: Tensor
) -> list[Tensor | None]:
    """For `create_graph=True`, as in a gradient penalty: let autograd differentiate the definition."""
    # Fresh views, or a layer that is used twice would be differentiated through x as well.
    raw, gamma = raw.view_as(raw), gamma.view_as(gamma)
    weight = multiply_out(Parts(raw, gamma, ctx.top.u, ctx.top.sigma, ctx.floor), ctx.top.u)
    grad_x = grad @ (weight.T if ctx.transposed else weight) if ctx.needs_input_grad[0] else None
    if x is None:
        return [grad_x, None, None]
    needs = ctx.needs_input_grad[1:3]
    wanted = [tensor for tensor, needed in zip((raw, gamma), needs, strict=True) if needed]
    outer = x.T @ grad if ctx.transposed else grad.T @ x
    found = iter(torch.autograd.grad(weight, wanted, outer, create_graph=True))
    return [grad_x, *(next(found) if needed else None for needed in needs)]

"""x·Ŵᵀ + b without building Ŵ: the matrix products carry the scale, and backward keeps only x and W."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stabilizer.reparam.state import Parts, divisor, multiply_out


def scaled_linear(
    x: Tensor,
    bias: Tensor | None,
    parts: Parts,
    u: Tensor,
    product: Tensor,
    sigma: Tensor,
    *,
    transposed: bool,
) -> Tensor:
    """`product` and `sigma` are Wᵀu and its length. `transposed` says that W is [in, out], as in Conv1D."""
    raw, device = parts.raw, x.device.type
    if torch.is_autocast_enabled(device) and raw.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        x, raw, bias = x.to(dtype), raw.to(dtype), None if bias is None else bias.to(dtype)
    rows = x.reshape(-1, x.shape[-1])
    y = _ScaledLinear.apply(rows, raw, parts.gamma, bias, parts.floor, u, product, sigma, transposed)
    return y.view(*x.shape[:-1], y.shape[-1])


def _matmul(a: Tensor, b: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """scale·a·b + bias."""
    if scale.is_cpu:  # BLAS scales for nothing, but takes a number, which other devices would wait for.
        if bias is None:
            return torch.addmm(a.new_empty(()), a, b, beta=0, alpha=scale.item())
        return torch.addmm(bias, a, b, alpha=scale.item())
    product = a @ b
    return product * scale[0] if bias is None else torch.addcmul(bias, product, scale[0])


class _ScaledLinear(torch.autograd.Function):
    """With G = ∂L/∂Ŵ: ∂L/∂γ = ⟨G,W⟩/σ and ∂L/∂W = (γ/σ)·(G − (⟨G,W⟩/σ)·uvᵀ)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        raw: Tensor,
        gamma: Tensor,
        bias: Tensor | None,
        floor: Tensor,
        u: Tensor,
        product: Tensor,
        sigma: Tensor,
        transposed: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, raw, gamma, floor.clone(), u, product, sigma)
        ctx.transposed = transposed
        return _matmul(x, raw if transposed else raw.T, gamma / divisor(sigma, floor), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, raw, gamma, floor, u, product, sigma = ctx.saved_tensors
        needs = ctx.needs_input_grad
        grad_bias = grad.sum(0) if needs[3] else None
        grad_x = grad_raw = grad_gamma = None
        if torch.is_grad_enabled():  # create_graph=True: the gradients must be differentiable too.
            weight = multiply_out(Parts(raw, gamma, u, sigma, floor), u)
            y = F.linear(x, weight.T if ctx.transposed else weight)
            wanted = [tensor for tensor, need in zip((x, raw, gamma), needs, strict=False) if need]
            found = iter(torch.autograd.grad(y, wanted, grad, create_graph=True) if wanted else ())
            return *(next(found) if need else None for need in needs[:3]), grad_bias, *[None] * 5
        below = divisor(sigma, floor)
        scale = gamma / below
        if needs[0]:
            grad_x = _matmul(grad, raw.T if ctx.transposed else raw, scale)
        if needs[1] or needs[2]:
            grad_raw = x.T @ grad if ctx.transposed else grad.T @ x
            grad_gamma = (grad_raw.flatten().to(sigma.dtype) @ raw.flatten().to(sigma.dtype)) / below
            pull = -scale * grad_gamma * (sigma >= below)
            left, right = (u * pull).to(raw.dtype), (product / below).to(raw.dtype)
            grad_raw.mul_(scale[0]).addmm_(left[:, None], right[None])
        return grad_x, grad_raw, grad_gamma, grad_bias, *[None] * 5

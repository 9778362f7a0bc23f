"""The optimal temperature of one attention layer that does linear regression in context (arXiv 2511.01292).

A prompt has ``length`` tokens: pairs (x, y) with y = wᵀx + noise, then a query x whose label is 0.
The model, the form of the error and τ = P/Q are the paper's. The approximate softmax as written here,
the ridge parameters, the matrices F1 and F2, the isotropic form and the Bayes error are our derivation.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = [
    "Layer",
    "Regression",
    "approximate_softmax",
    "bayes_error",
    "error",
    "isotropic_optimum",
    "optimal_temperature",
    "ridge_layer",
    "simulated_error",
]

_BLOCK = 2**21  # random numbers drawn at once


class Regression:
    """Gaussian inputs x and weights w in ``dim`` dimensions, and label noise of standard deviation ``noise``.

    A mean is a number or [dim]. A covariance is a number (times the identity), a diagonal, or [dim, dim].
    """

    def __init__(
        self,
        dim: int,
        *,
        x_mean: float | Tensor = 0.0,
        x_cov: float | Tensor = 1.0,
        w_mean: float | Tensor = 0.0,
        w_cov: float | Tensor = 1.0,
        noise: float = 0.1,
    ) -> None:
        if dim < 1 or not 0 <= noise < math.inf:
            raise ValueError(f"dim must be at least 1, and noise finite and ≥ 0; got {dim} and {noise}.")
        self.dim, self.noise = dim, noise
        self.x_mean, self.x_cov = _vector("x_mean", x_mean, dim), _covariance("x_cov", x_cov, dim)
        self.w_mean, self.w_cov = _vector("w_mean", w_mean, dim), _covariance("w_cov", w_cov, dim)


@dataclass(frozen=True)
class Layer:
    """Token i scores xᵢᵀ m11 x against the query x, and has the value v21ᵀxᵢ + v22 yᵢ."""

    m11: Tensor  # [dim, dim]
    v21: Tensor  # [dim]
    v22: float


def approximate_softmax(scores: Tensor, tau: float = 1.0) -> Tensor:
    """Take softmax over the last axis to first order. The weights sum to 1 but may be negative.

    >>> approximate_softmax(torch.tensor([0.0, 4.0]))
    tensor([-0.5000,  1.5000])
    """
    _temperatures(tau)
    return (1 + (scores - scores.mean(-1, keepdim=True)) / tau) / scores.shape[-1]


def ridge_layer(train: Regression, length: int) -> Layer:
    """Return the layer that imitates ridge regression on the training distribution."""
    _check_length(length)
    ridge = train.noise**2 / length * train.w_cov.inverse()
    v21 = torch.linalg.solve(train.x_cov, ridge @ train.w_mean) / train.dim
    return Layer(train.dim * (train.x_cov + ridge).inverse(), v21, 1 / train.dim)


def error(layer: Layer, test: Regression, length: int, tau: float | Tensor = 1.0) -> Tensor:
    """Return the expected squared error on the query's label, shaped as ``tau``: P/τ² − 2Q/τ + Tr(AB) + σ².

    It holds for large ``length`` and ``dim`` and a small input mean.
    """
    tau = _temperatures(tau)
    p, q, rest = _terms(layer, test, length)
    return p / tau**2 - 2 * q / tau + rest


def optimal_temperature(layer: Layer, test: Regression, length: int) -> float:
    """Return P/Q, the temperature that minimises `error`."""
    p, q, _ = _terms(layer, test, length)
    if q <= 0:
        raise ValueError(
            f"No finite positive temperature is optimal, as Q = {q:.3g}: this layer's attention does not "
            "correlate positively with the label, so the error keeps falling as the temperature grows."
        )
    return p / q


def isotropic_optimum(
    dim: int,
    length: int,
    *,
    x_var: float = 1.0,
    w_var: float = 1.0,
    noise: float = 0.1,
    train_noise: float = 0.1,
) -> tuple[float, float]:
    """Return the optimal temperature and its error, with zero means, identity covariances in training, and
    multiples of the identity at test time.

    >>> isotropic_optimum(50, 100, noise=0, train_noise=0)[0]
    1.5
    """
    _check_length(length)
    if not all(0 < x < math.inf for x in (dim, x_var, w_var)) or not min(noise, train_noise) >= 0:
        raise ValueError("dim, x_var and w_var must be positive and finite, and the noises at least 0.")
    shrinkage = 1 / (1 + train_noise**2 / length)
    tau = shrinkage * (x_var * (1 + dim / length) + noise**2 / (w_var * length))
    return tau, noise**2 + x_var * w_var * dim * (1 - x_var * shrinkage / tau)


def simulated_error(
    layer: Layer,
    test: Regression,
    length: int,
    tau: float | Tensor = 1.0,
    *,
    linear: bool = False,
    prompts: int = 4000,
    queries: int = 64,
    seed: int = 0,
) -> Tensor:
    """Estimate `error` by running the layer on random prompts, each with several queries.

    ``linear=True`` runs linear attention instead, with weights s / (τ · length) that are not centred.
    """
    tau = _temperatures(tau)
    _check_pair(layer, test, length)
    m11, v21 = layer.m11.float(), layer.v21.float()
    # The prediction is flat + sloped / τ, so the second moments of two terms give the error at every τ.
    moments = torch.zeros(2, 2, dtype=torch.float64)
    for x, y in _draw(test, prompts, length - 1 + queries, seed):
        x, query, y, label = x[:, :-queries], x[:, -queries:], y[:, :-queries], y[:, -queries:]
        values, own_value, keyed = x @ v21 + layer.v22 * y, query @ v21, query @ m11.T
        own_score = (keyed * query).sum(-1)  # [prompts, queries], like all below
        sloped = ((keyed @ (x.mT @ values[..., None]))[..., 0] + own_score * own_value) / length
        flat = torch.zeros_like(sloped)
        if not linear:
            flat = (values.sum(1, keepdim=True) + own_value) / length
            sloped = sloped - flat * ((keyed @ x.sum(1)[..., None])[..., 0] + own_score) / length
        terms = torch.stack([flat - label, sloped]).flatten(1).double()
        moments += terms @ terms.T / (prompts * queries)
    return moments[0, 0] + 2 * moments[0, 1] / tau + moments[1, 1] / tau**2


def bayes_error(test: Regression, length: int, *, prompts: int = 500, seed: int = 0) -> float:
    """Return the least error of any predictor: σ² + E Tr(A (XᵀX/σ² + Σw⁻¹)⁻¹), over random inputs X."""
    _check_length(length)
    if test.noise == 0:
        raise ValueError("bayes_error divides by the noise. Pass a Regression with noise above 0.")
    second, total = _second_moment(test.x_mean, test.x_cov), 0.0
    for x, _ in _draw(test, prompts, length - 1, seed):
        precision = x.double().mT @ x.double() / test.noise**2 + test.w_cov.inverse()
        total += float((precision.inverse() * second).sum())
    return test.noise**2 + total / prompts


def _terms(layer: Layer, test: Regression, length: int) -> tuple[float, float, float]:
    """Return P, Q and the error of predicting zero."""
    _check_pair(layer, test, length)
    m11, v21, v22, cov = layer.m11.double(), layer.v21.double(), layer.v22, test.x_cov
    a, b = _second_moment(test.x_mean, cov), _second_moment(test.w_mean, test.w_cov)
    cross = torch.outer(test.w_mean, v21)
    u = torch.outer(v21, v21) + v22 * (cross + cross.T) + v22**2 * b
    f1 = cov @ u @ cov + ((u @ cov).trace() + (v22 * test.noise) ** 2) * cov / length
    f2 = (cross + v22 * b) @ cov
    p, q = (a @ m11.T @ f1 @ m11).trace(), (a @ f2 @ m11).trace()
    return float(p), float(q), float((a @ b).trace()) + test.noise**2


def _draw(task: Regression, prompts: int, tokens: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield blocks of inputs [prompts, tokens, dim] and their labels, with one w for each prompt."""
    if prompts < 1:
        raise ValueError(f"prompts must be at least 1, got {prompts}.")
    generator = torch.Generator().manual_seed(seed)

    def normal(mean: Tensor, cov: Tensor, *shape: int) -> Tensor:
        unit = torch.randn(*shape, task.dim, generator=generator, dtype=torch.float32)
        return (unit @ torch.linalg.cholesky(cov).T.float()).add_(mean.float())

    for block in torch.arange(prompts).split(max(1, _BLOCK // (tokens * task.dim))):
        x, w = (
            normal(task.x_mean, task.x_cov, len(block), tokens),
            normal(task.w_mean, task.w_cov, len(block)),
        )
        noise = torch.randn(len(block), tokens, generator=generator, dtype=torch.float32)
        yield x, (x @ w[..., None])[..., 0] + task.noise * noise


def _second_moment(mean: Tensor, cov: Tensor) -> Tensor:
    return cov + torch.outer(mean, mean)


def _vector(name: str, value: float | Tensor, dim: int) -> Tensor:
    vector = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    if vector.shape not in ((), (dim,)) or not vector.isfinite().all():
        raise ValueError(f"{name} must be finite, and one number or {dim}; got shape {tuple(vector.shape)}.")
    return vector.expand(dim).clone()


def _covariance(name: str, value: float | Tensor, dim: int) -> Tensor:
    cov = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    cov = _vector(name, cov, dim).diag() if cov.ndim < 2 else cov
    if cov.shape != (dim, dim) or not cov.allclose(cov.T, atol=1e-6) or torch.linalg.cholesky_ex(cov).info:
        raise ValueError(f"{name} must be positive, or a symmetric positive definite {dim} × {dim} matrix.")
    return (cov + cov.T) / 2


def _temperatures(tau: float | Tensor) -> Tensor:
    values = torch.as_tensor(tau, dtype=torch.float64)
    if not (values.isfinite() & (values > 0)).all():
        raise ValueError(f"tau must be positive and finite, got {tau}.")
    return values


def _check_length(length: int) -> None:
    if length < 2:
        raise ValueError(
            f"length counts the labelled pairs and the query, so it is at least 2; got {length}."
        )


def _check_pair(layer: Layer, test: Regression, length: int) -> None:
    _check_length(length)
    if layer.m11.shape != (test.dim, test.dim) or layer.v21.shape != (test.dim,):
        raise ValueError(f"The layer is for {len(layer.m11)} dimensions and the test data has {test.dim}.")

"""Replay a layer on random stand-ins for its weights, and take gradients of its logits.

With stand-ins the answer does not depend on the weights' values, which may be zero. Every query and key of
the batch takes part, since some may be padding, and some may have projections of their own.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..capture import Unmeasurable
from ..distributed import is_dtensor, local_shard
from ..records import AttentionCall
from ..reparam import as_plain_layer, plain_parameters
from ..stats.logits import no_autocast, tile_logits
from ..stats.masks import Tile, scores_or_queries, visible
from ..stats.packing import padded_batches

WeightKey = tuple[nn.Module, str]  # a module, and the name of one of its parameters
Plan = Mapping[WeightKey, tuple[Tensor, Tensor]]  # each row's head, and the power of its factor that it takes
LogitViews = Sequence[Tensor]  # each [H, values], and linear in the logits

_SAMPLED_SEQUENCES = 4  # whose logits are looked at one by one; the others count only in sums
_SAMPLED_QUERIES = 16  # likewise, in each of those sequences
_MAX_ROW_FILL = 1.2  # an axis runs along the rows if filling it in adds few entries to those with a gradient
NOT_PROPORTIONAL = "its logits do not change in proportion to its weights, as under a soft cap or a clamp"
HAS_BIAS = "part of its logits does not follow its weights, as with a position bias or a sink"


class Inconclusive(Unmeasurable):
    """This batch does not show the heads' rows, but another may."""


@dataclass
class ProbeRun:
    """One replay: the stand-ins, and the queries and logits whose graph leads back to them."""

    weights: dict[WeightKey, nn.Parameter]
    query: Tensor | None
    logits: LogitViews

    def gradients(self, outputs: Sequence[Tensor], heads: Tensor | None = None) -> dict[WeightKey, Tensor]:
        """Return |gradient| of a random sum of ``outputs``, in each weight that has one.

        ``heads`` [H] is True for those that the sum takes in.
        """
        generator = torch.Generator(outputs[0].device).manual_seed(1)
        mixes = [
            _random_like(output, generator) * (1 if heads is None else heads[:, None]) for output in outputs
        ]
        with no_autocast(outputs[0].device):
            found = torch.autograd.grad(
                outputs, list(self.weights.values()), mixes, retain_graph=True, allow_unused=True
            )
        pairs = zip(self.weights, found, strict=True)
        return {
            weight_key: local_shard(gradient).abs() for weight_key, gradient in pairs if gradient is not None
        }


class Probe:
    """Runs a layer on stand-ins, as far as its attention."""

    def __init__(self, weights: dict[WeightKey, Tensor], attend: Callable[[], AttentionCall]) -> None:
        self._weights, self._attend = weights, attend
        self.heads = 0
        self.axes: dict[WeightKey, list[int]] = {}  # those that run along each weight's rows

    def scaled(self, plan: Plan | None, factors: Tensor | None) -> dict[WeightKey, nn.Parameter]:
        """Return copies of the stand-ins, scaled by the plan for these factors [H] on the logits."""
        weights = {weight_key: nn.Parameter(weight.clone()) for weight_key, weight in self._weights.items()}
        for weight_key, (heads, powers) in (plan or {}).items():
            assert factors is not None
            with torch.no_grad():
                local_shard(weights[weight_key]).mul_(factors.to(heads.device)[heads] ** powers)
        return weights

    def run(self, plan: Plan | None = None, factors: Tensor | None = None) -> ProbeRun:
        """Replay the layer with gradients, on stand-ins that are scaled by the plan if there is one."""
        weights = self.scaled(plan, factors)
        with standing_in(weights):
            call = self._attend()
        if call.cap is not None or call.slopes is not None or call.sinks is not None:
            raise Unmeasurable(HAS_BIAS if call.cap is None else NOT_PROPORTIONAL)
        with no_autocast(scores_or_queries(call).device):
            self.heads, logits = (
                call.shape[1],
                [_by_head(_sampled_logits(call)), _by_head(*_marginal_sums(call))],
            )
        if not all(view.isfinite().all() for view in logits):
            raise Inconclusive("its logits were not finite when it was probed")
        if not all(view.requires_grad for view in logits):
            raise Unmeasurable("no gradient leads from its logits to a weight of its own module")
        return ProbeRun(weights, call.query, logits)

    def logits(self, plan: Plan, factors: Tensor) -> LogitViews:
        """Return the logits of a replay under the plan, without their graph."""
        return [view.detach() for view in self.run(plan, factors).logits]

    def by_row(self, gradients: dict[WeightKey, Tensor]) -> dict[WeightKey, Tensor]:
        """Sum each gradient along its rows, whose axes keep a size of 1. Leave out those that are zero."""
        sums = {}
        for weight_key, gradient in gradients.items():
            if gradient.any():
                axes = self.axes[weight_key] = (
                    self.axes[weight_key] if weight_key in self.axes else _row_axes(gradient != 0)
                )
                sums[weight_key] = (
                    gradient.sum(axes, keepdim=True, dtype=torch.float32) if axes else gradient.float()
                )
        return sums


def _sampled_logits(call: AttentionCall) -> Tensor:
    """Return the logits [b, H, t, S] of a few queries, with any bias, and 0 where hidden."""
    call = call if call.packing is None else next(padded_batches(call))
    sequences, _, queries, _ = call.shape
    rows = torch.linspace(
        0, queries - 1, min(queries, _SAMPLED_QUERIES), device=scores_or_queries(call).device
    ).long()
    tile = Tile.whole(call)._replace(batch=range(sequences)[:_SAMPLED_SEQUENCES], rows=rows[None])
    logits, seen = tile_logits(call, tile), visible(call, tile)
    return logits if seen is None else logits.where(seen, 0)


def _marginal_sums(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Return the logits summed over the keys, and over the queries: both [B, H, ...]."""
    size = math.sqrt(max(call.shape[2:]))
    if call.scores is not None:
        seen = visible(call, Tile.whole(call))
        scores = call.scores if seen is None else call.scores.where(seen, 0)
        return scores.sum(3, dtype=torch.float32) / size, scores.sum(2, dtype=torch.float32) / size
    assert call.query is not None and call.key is not None
    query = call.query.float().unflatten(1, (call.key.shape[1], -1)) * (call.scale / size)
    key = call.key.float().unsqueeze(2)
    by_query, by_key = query @ key.sum(3).unsqueeze(4), key @ query.sum(3).unsqueeze(4)
    return by_query.flatten(1, 2), by_key.flatten(1, 2)


def _by_head(*parts: Tensor) -> Tensor:
    """Join tensors [B, H, ...] into one [H, values]."""
    return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], 1)


def _row_axes(touched: Tensor) -> list[int]:
    """Return the axes that run along a weight's rows, given which entries have a gradient.

    A matrix has at least one, since an input that is zero in this batch leaves gaps in every row.
    """
    axes: list[int] = []
    while rest := [axis for axis in reversed(range(touched.ndim)) if axis not in axes]:
        growth = {axis: touched.any(axis).sum() * touched.shape[axis] / touched.sum() for axis in rest}
        best = min(rest, key=lambda axis: float(growth[axis]))
        if growth[best] > _MAX_ROW_FILL and (axes or touched.ndim == 1):
            break
        axes.append(best)
        touched = touched.any(best, keepdim=True)
    return axes


def random_stand_ins(host: nn.Module) -> dict[WeightKey, Tensor]:
    """Return random tensors like the host's matrices and biases.

    Under tensor parallelism only the split ones count: what every rank has whole is shared by heads.
    """
    found: dict[WeightKey, Tensor] = {}
    for module in host.modules():
        own = {name: weight for name, weight in plain_parameters(module).items() if not is_quantised(weight)}
        is_norm = "weight" in own and own["weight"].ndim == 1
        found |= {(module, n): w for n, w in own.items() if w.ndim > 1 or ("bias" in n and not is_norm)}
    found = {weight_key: weight for weight_key, weight in found.items() if _is_split(weight)} or found
    stand_ins = {}
    for number, (weight_key, weight) in enumerate(found.items()):
        size = weight.numel() ** -0.25 if weight.ndim > 1 else 0.5
        stand_ins[weight_key] = _random_like(
            weight.detach(), torch.Generator(local_shard(weight).device).manual_seed(number), size
        )
    return stand_ins


def _random_like(like: Tensor, generator: torch.Generator, size: float = 1.0) -> Tensor:
    values = torch.empty_like(like)
    local_shard(values).normal_(std=size, generator=generator)
    return values


@contextmanager
def standing_in(weights: Mapping[WeightKey, nn.Parameter]) -> Iterator[None]:
    """Put these parameters in the place of the modules' own inside the block."""
    with ExitStack() as undo:
        for module in dict.fromkeys(module for module, _ in weights):
            undo.enter_context(as_plain_layer(module))
        for (module, name), weight in weights.items():
            undo.callback(module._parameters.__setitem__, name, module._parameters[name])
            module._parameters[name] = weight
        yield


def _is_split(weight: object) -> bool:
    return is_dtensor(weight) and not all(one.is_replicate() for one in getattr(weight, "placements", ()))


def is_quantised(weight: Tensor) -> bool:
    plain = type(local_shard(weight)) in (Tensor, nn.Parameter) and not hasattr(weight, "quant_state")
    return not (plain and weight.is_floating_point() and weight.itemsize > 1)

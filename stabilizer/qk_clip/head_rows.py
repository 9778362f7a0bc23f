"""Which rows of which weights make each head's queries and keys, found from the autograd graph.

The layer is run on the side with random stand-ins for its weights, so that the answer does not depend on
their values, which may be zero. A row belongs to a head if that head's logits have a gradient in it, and no
other head's do. Two backward passes for each bit of the heads' numbers tell all heads apart. Every query and
key of the batch takes part, since some may be padding, and some may have projections of their own.

To scale a head's logits by γ, its queries' and its keys' rows each take √γ. Where the keys are shared, as
under grouped queries and in the rotary part of latent attention, the queries' rows take all of γ. The answer
is then checked: each head is scaled by another power of four, which is exact in any precision, and its logits
must follow. Last, those rows must feed nothing else. If the keys do, as when they are also the values or
serve a later layer, the queries' rows take all of γ. If the queries do, the layer cannot be clipped.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..capture import LayerReplay, Unmeasurable
from ..distributed import is_dtensor, local_shard, shard_numbers
from ..records import AttentionCall
from ..reparam import as_plain_layer, plain_parameters
from ..stats.logits import no_autocast, tile_logits
from ..stats.masks import Tile, source_of, visible
from ..stats.packing import padded_batches
from .leaks import nans_leak
from .scaling import Rows

Place = tuple[nn.Module, str]
Plan = Mapping[Place, tuple[Tensor, Tensor]]  # each row's head, and the power of γ that it takes

Views = Sequence[Tensor]  # of the logits, each [H, values] and linear in them

_SEQUENCES, _QUERIES = 4, 16  # whose logits are looked at one by one
_DENSE = 1.2  # an axis runs along the rows if filling it in adds few entries to those with a gradient
_LARGE = 256  # the check takes logits to about this: beyond any soft cap, and within fp16
_NORM = "a normalisation, such as QK-norm, undoes any scaling of its weights"
_CAP = "its logits do not change in proportion to its weights, as under a soft cap or a clamp"
_BIAS = "part of its logits does not follow its weights, as with a position bias or a sink"
_SHARED = "the weights of its queries also serve another layer or its values, which a clip would change too"


class SharedQueries(Unmeasurable):
    """No rows may be scaled, whatever another batch has shown."""


class Inconclusive(Unmeasurable):
    """Another batch may tell."""


@dataclass(frozen=True)
class Found:
    """How a layer's heads are clipped."""

    heads: int
    rows: list[Rows]
    spares_keys: bool  # they are each head's own, but serve more than its logits


def find_rows(
    layer: LayerReplay,
    *,
    split: bool,
    shared: Collection[int],
    spare_keys: bool,
) -> Found:
    """Raises ``Unmeasurable`` with the reason if the heads cannot be clipped.

    Args:
        layer: The call to run again.
        split: Whether other ranks hold other heads.
        shared: The ids of the weights that the model also has outside the layer's host.
        spare_keys: Whether an earlier batch has shown that the keys must stay as they are.
    """
    host = layer.host
    weights = _stand_ins(host)
    probe = _Probe(weights, layer.run_to_attention)
    elsewhere = [(module, name) for module, name in weights if id(plain_parameters(module)[name]) in shared]
    try:
        for plan, has_keys in _checked_plans(probe, split=split):
            if has_keys and spare_keys:
                continue
            if not any(plan[place][1].any() for place in elsewhere if place in plan):
                with _standing_in(probe.scaled(plan, torch.full((probe.heads,), math.nan))):
                    if not nans_leak(layer, strict=has_keys):
                        break
            if not has_keys:
                raise SharedQueries(_SHARED)
            spare_keys = True
    except Unmeasurable:
        if any(map(_is_quantised, host.parameters())):
            raise Unmeasurable("its weights are quantised") from None
        raise
    rows = [
        Rows(*place, heads.cpu(), powers.cpu(), shard_numbers(weights[place]))
        for place, (heads, powers) in plan.items()
        if powers.any()
    ]
    return Found(probe.heads, rows, spare_keys)


@dataclass
class _Pass:
    weights: dict[Place, nn.Parameter]
    query: Tensor | None
    logits: Views

    def gradients(self, outputs: Sequence[Tensor], heads: Tensor | None = None) -> dict[Place, Tensor]:
        """The size of a random sum's gradient, in each weight that has one. ``heads`` [H] is a mask."""
        generator = torch.Generator(outputs[0].device).manual_seed(1)
        mixes = [_random(output, generator) * (1 if heads is None else heads[:, None]) for output in outputs]
        with no_autocast(outputs[0].device):
            found = torch.autograd.grad(
                outputs, list(self.weights.values()), mixes, retain_graph=True, allow_unused=True
            )
        pairs = zip(self.weights, found, strict=True)
        return {place: local_shard(gradient).abs() for place, gradient in pairs if gradient is not None}


class _Probe:
    """Runs the layer on stand-ins."""

    def __init__(self, weights: dict[Place, Tensor], attend: Callable[[], AttentionCall]) -> None:
        self._weights, self._attend = weights, attend
        self.heads = 0
        self.axes: dict[Place, list[int]] = {}  # those that run along each weight's rows

    def scaled(self, plan: Plan | None, factors: Tensor | None) -> dict[Place, nn.Parameter]:
        """The stand-ins, with each head's rows scaled by the plan, for these factors [H] on the logits."""
        weights = {place: nn.Parameter(weight.clone()) for place, weight in self._weights.items()}
        for place, (heads, powers) in (plan or {}).items():
            assert factors is not None
            with torch.no_grad():
                local_shard(weights[place]).mul_(factors.to(heads.device)[heads] ** powers)
        return weights

    def run(self, plan: Plan | None = None, factors: Tensor | None = None) -> _Pass:
        weights = self.scaled(plan, factors)
        with _standing_in(weights):
            call = self._attend()
        if call.cap is not None or call.slopes is not None or call.sinks is not None:
            raise Unmeasurable(_BIAS if call.cap is None else _CAP)
        with no_autocast(source_of(call).device):
            self.heads, logits = call.shape[1], [_by_head(_some_logits(call)), _by_head(*_margins(call))]
        if not all(view.isfinite().all() for view in logits):
            raise Inconclusive("its logits were not finite when it was probed")
        if not all(view.requires_grad for view in logits):
            raise Unmeasurable("no gradient leads from its logits to a weight of its own module")
        return _Pass(weights, call.query, logits)

    def logits(self, plan: Plan, factors: Tensor) -> Views:
        return [view.detach() for view in self.run(plan, factors).logits]

    def by_row(self, gradients: dict[Place, Tensor]) -> dict[Place, Tensor]:
        """Summed along the rows, whose axes stay with a size of 1. Weights with only zeros are left out."""
        sums = {}
        for place, gradient in gradients.items():
            if gradient.any():
                axes = self.axes[place] = self.axes[place] if place in self.axes else _row_axes(gradient != 0)
                sums[place] = (
                    gradient.sum(axes, keepdim=True, dtype=torch.float32) if axes else gradient.float()
                )
        return sums


def _some_logits(call: AttentionCall) -> Tensor:
    """[b, H, t, S], with any bias, and 0 where hidden."""
    call = call if call.packing is None else next(padded_batches(call))
    sequences, _, queries, _ = call.shape
    rows = torch.linspace(0, queries - 1, min(queries, _QUERIES), device=source_of(call).device).long()
    tile = Tile.whole(call)._replace(batch=range(sequences)[:_SEQUENCES], rows=rows[None])
    logits, seen = tile_logits(call, tile), visible(call, tile)
    return logits if seen is None else logits.where(seen, 0)


def _margins(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The logits summed over the keys, and over the queries: both [B, H, ...]."""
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
    return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], 1)


def _checked_plans(probe: _Probe, *, split: bool) -> Iterator[tuple[Plan, bool]]:
    """The plans that the logits follow, best first, and whether each scales keys that it could leave alone.

    After the last it raises ``Unmeasurable`` with the reason why no other works.
    """
    base = probe.run()
    owners, sizes = _owners(probe, base)
    asked = sizes if base.query is None else probe.by_row(base.gradients([base.query]))
    queries = {place: (head >= 0) & (asked.get(place, head * 0) != 0) for place, head in owners.items()}
    if not any(base.weights[place].ndim > 1 for place in asked) or not base.logits[1].any():
        raise Inconclusive(
            "its queries or keys were zero when it was probed, or come from outside its module"
        )
    if not any(rows.any() for rows in queries.values()):
        raise Unmeasurable(_NORM)
    keys = {place: (head >= 0) & ~queries[place] for place, head in owners.items()}

    def plan(power: Callable[[Place], Tensor]) -> Plan:
        return {place: (head.clamp(min=0), power(place).float()) for place, head in owners.items()}

    # The last is for queries that are their own keys.
    plans = [plan(queries.__getitem__), plan(lambda place: queries[place] / 2)]
    may_be_shared = split and probe.heads == 1  # its key head may serve other ranks' queries too
    if any(rows.any() for rows in keys.values()) and not may_be_shared:
        doubled = probe.run(plan(keys.__getitem__), torch.full((probe.heads,), 2.0))
        after = probe.by_row(doubled.gradients(doubled.logits))
        # A query row's gradient has doubled if it meets keys that are the head's own.
        paired = {place: after.get(place, size) > 1.5 * size for place, size in sizes.items()}
        plans.insert(0, plan(lambda place: keys[place] / 2 + queries[place] / (1 + paired[place])))
    before = [view.detach() for view in base.logits]
    top = min(max(math.ceil(math.log(_LARGE / float(before[0].abs().max().clamp(min=0.1)), 4)), 2), 6)
    factors = 4.0 ** (top - torch.arange(probe.heads, device=before[0].device) % 5)
    for candidate in plans:
        if _follows([view / factors[:, None] for view in probe.logits(candidate, factors)], before):
            yield candidate, len(plans) == 3 and candidate is plans[0]
    low, high = 4.0 ** (top - 1), 4.0**top
    (some, _), (more, _) = (probe.logits(plans[-2], torch.full_like(factors, x)) for x in (low, high))
    if _follows([some, more], [before[0]] * 2, 0.05):
        raise Unmeasurable(_NORM)
    is_linear = _follows([(more - before[0]) / (high - 1)], [(some - before[0]) / (low - 1)], 0.05)
    raise Unmeasurable(_BIAS if is_linear else _CAP)


def _owners(probe: _Probe, base: _Pass) -> tuple[dict[Place, Tensor], dict[Place, Tensor]]:
    """Each row's head, or -1 if it has none or several; and the size of its gradient."""
    numbers = torch.arange(probe.heads, device=base.logits[0].device)
    bits = range(max((probe.heads - 1).bit_length(), 1))
    halves = [
        [probe.by_row(base.gradients(base.logits, (numbers >> bit) % 2 == side)) for side in (1, 0)]
        for bit in bits
    ]
    owners, sizes = {}, {}
    for place, some in (halves[0][0] | halves[0][1]).items():
        ones, zeros = (torch.stack([half[side].get(place, some * 0) for half in halves]) for side in (0, 1))
        head = sum((ones[bit] != 0).long() << bit for bit in bits)
        owners[place] = torch.where(((ones != 0) ^ (zeros != 0)).all(0), head, -1)
        sizes[place] = ones[0] + zeros[0]
    return owners, sizes


def _row_axes(touched: Tensor) -> list[int]:
    """A matrix has at least one, since an input that is zero in this batch leaves gaps in every row."""
    axes: list[int] = []
    while rest := [axis for axis in reversed(range(touched.ndim)) if axis not in axes]:
        growth = {axis: touched.any(axis).sum() * touched.shape[axis] / touched.sum() for axis in rest}
        best = min(rest, key=lambda axis: float(growth[axis]))
        if growth[best] > _DENSE and (axes or touched.ndim == 1):
            break
        axes.append(best)
        touched = touched.any(best, keepdim=True)
    return axes


def _follows(found: Views, expected: Views, tolerance: float = 1e-3) -> bool:
    pairs = zip(found, expected, strict=True)
    return all(((a - b).abs().amax(1) <= tolerance * b.abs().amax(1)).all() for a, b in pairs)


def _stand_ins(host: nn.Module) -> dict[Place, Tensor]:
    """For the matrices and biases. Under tensor parallelism, what every rank has whole is shared by heads."""
    found: dict[Place, Tensor] = {}
    for module in host.modules():
        own = {name: weight for name, weight in plain_parameters(module).items() if not _is_quantised(weight)}
        is_norm = "weight" in own and own["weight"].ndim == 1
        found |= {(module, n): w for n, w in own.items() if w.ndim > 1 or ("bias" in n and not is_norm)}
    found = {place: weight for place, weight in found.items() if _is_split(weight)} or found
    stand_ins = {}
    for number, (place, weight) in enumerate(found.items()):
        size = weight.numel() ** -0.25 if weight.ndim > 1 else 0.5
        stand_ins[place] = _random(
            weight.detach(), torch.Generator(local_shard(weight).device).manual_seed(number), size
        )
    return stand_ins


def _random(like: Tensor, generator: torch.Generator, size: float = 1.0) -> Tensor:
    values = torch.empty_like(like)
    local_shard(values).normal_(std=size, generator=generator)
    return values


@contextmanager
def _standing_in(weights: Mapping[Place, nn.Parameter]) -> Iterator[None]:
    with ExitStack() as undo:
        for module in dict.fromkeys(module for module, _ in weights):
            undo.enter_context(as_plain_layer(module))
        for (module, name), weight in weights.items():
            undo.callback(module._parameters.__setitem__, name, module._parameters[name])
            module._parameters[name] = weight
        yield


def _is_split(weight: object) -> bool:
    return is_dtensor(weight) and not all(place.is_replicate() for place in getattr(weight, "placements", ()))


def _is_quantised(weight: Tensor) -> bool:
    plain = type(local_shard(weight)) in (Tensor, nn.Parameter) and not hasattr(weight, "quant_state")
    return not (plain and weight.is_floating_point() and weight.itemsize > 1)

"""Which rows of which weights make each head's queries and keys, found from the autograd graph.

A row belongs to a head if that head's logits have a gradient in it, and no other head's do. Two backward
passes for each bit of the heads' numbers tell all heads apart.

To scale a head's logits by γ, its queries' and its keys' rows each take √γ. Where the keys are shared, as
under grouped queries and in the rotary part of latent attention, the queries' rows take all of γ. The answer
is then checked: each head is scaled by another power of four, which is exact in any precision, and its logits
must follow. Last, those rows must feed nothing else. If the keys do, as when they are also the values or
serve a later layer, the queries' rows take all of γ. If the queries do, the layer cannot be clipped.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..capture import LayerReplay, Unmeasurable
from ..distributed import shard_numbers
from ..reparam import plain_parameters
from .leaks import nans_leak
from .probe import (
    HAS_BIAS,
    NOT_PROPORTIONAL,
    Inconclusive,
    LogitViews,
    Plan,
    Probe,
    ProbeRun,
    WeightKey,
    is_quantised,
    random_stand_ins,
    standing_in,
)
from .scaling import HeadRows

_CHECK_LOGIT = 256  # the check takes logits to about this: beyond any soft cap, and within fp16
_UNDONE_BY_NORM = "a normalisation, such as QK-norm, undoes any scaling of its weights"
_SHARED_QUERIES = (
    "the weights of its queries also serve another layer or its values, which a clip would change too"
)


class SharedQueries(Unmeasurable):
    """The queries' weights serve more than the logits, so not even rows found earlier may be scaled."""


@dataclass(frozen=True)
class FoundRows:
    """How a layer's heads are clipped."""

    heads: int
    rows: list[HeadRows]
    spares_keys: bool  # they are each head's own, but serve more than its logits


def find_rows(
    layer: LayerReplay,
    *,
    split: bool,
    shared: Collection[int],
    spare_keys: bool,
) -> FoundRows:
    """Find the rows that scale each head's logits, or raise `Unmeasurable` with the reason.

    Args:
        layer: The call to run again.
        split: Whether other ranks hold other heads.
        shared: The ids of the weights that the model also has outside the layer's host.
        spare_keys: Whether an earlier batch has shown that the keys must stay as they are.
    """
    host = layer.host
    weights = random_stand_ins(host)
    probe = Probe(weights, layer.run_to_attention)
    elsewhere = [(module, name) for module, name in weights if id(plain_parameters(module)[name]) in shared]
    try:
        for plan, scales_keys in _checked_plans(probe, split=split):
            if scales_keys and spare_keys:
                continue
            if not any(plan[weight][1].any() for weight in elsewhere if weight in plan):
                with standing_in(probe.scaled(plan, torch.full((probe.heads,), math.nan))):
                    if not nans_leak(layer, strict=scales_keys):
                        break
            if not scales_keys:
                raise SharedQueries(_SHARED_QUERIES)
            spare_keys = True
    except Unmeasurable:
        if any(map(is_quantised, host.parameters())):
            raise Unmeasurable("its weights are quantised") from None
        raise
    rows = [
        HeadRows(*weight, heads.cpu(), powers.cpu(), shard_numbers(weights[weight]))
        for weight, (heads, powers) in plan.items()
        if powers.any()
    ]
    return FoundRows(probe.heads, rows, spare_keys)


def _checked_plans(probe: Probe, *, split: bool) -> Iterator[tuple[Plan, bool]]:
    """Yield the plans that the logits follow, best first, and whether each scales keys as well.

    After the last it raises ``Unmeasurable`` with the reason why no other works.
    """
    base = probe.run()
    owners, sizes = _head_of_each_row(probe, base)
    query_gradients = sizes if base.query is None else probe.by_row(base.gradients([base.query]))
    query_rows = {
        weight: (head >= 0) & (query_gradients.get(weight, head * 0) != 0) for weight, head in owners.items()
    }
    if not any(base.weights[weight].ndim > 1 for weight in query_gradients) or not base.logits[1].any():
        raise Inconclusive(
            "its queries or keys were zero when it was probed, or come from outside its module"
        )
    if not any(rows.any() for rows in query_rows.values()):
        raise Unmeasurable(_UNDONE_BY_NORM)
    key_rows = {weight: (head >= 0) & ~query_rows[weight] for weight, head in owners.items()}

    def plan(power: Callable[[WeightKey], Tensor]) -> Plan:
        return {weight: (head.clamp(min=0), power(weight).float()) for weight, head in owners.items()}

    queries_only = plan(query_rows.__getitem__)
    queries_are_keys = plan(lambda weight: query_rows[weight] / 2)
    plans = [queries_only, queries_are_keys]
    may_be_shared = split and probe.heads == 1  # its key head may serve other ranks' queries too
    if any(rows.any() for rows in key_rows.values()) and not may_be_shared:
        doubled = probe.run(plan(key_rows.__getitem__), torch.full((probe.heads,), 2.0))
        after = probe.by_row(doubled.gradients(doubled.logits))
        # A query row's gradient has doubled if it meets keys that are the head's own.
        paired = {weight: after.get(weight, size) > 1.5 * size for weight, size in sizes.items()}
        plans.insert(0, plan(lambda weight: key_rows[weight] / 2 + query_rows[weight] / (1 + paired[weight])))
    before = [view.detach() for view in base.logits]
    # Neighbouring heads get different powers of four, the largest of which is 4 ** exponent.
    largest = float(before[0].abs().max().clamp(min=0.1))
    exponent = min(max(math.ceil(math.log(_CHECK_LOGIT / largest, 4)), 2), 6)
    factors = 4.0 ** (exponent - torch.arange(probe.heads, device=before[0].device) % 5)
    for candidate in plans:
        if _agree([view / factors[:, None] for view in probe.logits(candidate, factors)], before):
            yield candidate, candidate is not queries_only and candidate is not queries_are_keys
    raise Unmeasurable(_why_not_proportional(probe, queries_only, before[0], exponent))


def _why_not_proportional(probe: Probe, plan: Plan, before: Tensor, exponent: int) -> str:
    """Tell a norm, a bias and a cap apart, by how the sampled logits [H, values] follow two large factors."""
    low, high = 4.0 ** (exponent - 1), 4.0**exponent
    ones = torch.ones(probe.heads, device=before.device)
    at_low, at_high = (probe.logits(plan, ones * factor)[0] for factor in (low, high))
    if _agree([at_low, at_high], [before, before], 0.05):
        return _UNDONE_BY_NORM
    is_linear = _agree([(at_high - before) / (high - 1)], [(at_low - before) / (low - 1)], 0.05)
    return HAS_BIAS if is_linear else NOT_PROPORTIONAL


def _head_of_each_row(
    probe: Probe, base: ProbeRun
) -> tuple[dict[WeightKey, Tensor], dict[WeightKey, Tensor]]:
    """Return each row's head, or -1 if it has none or several; and the size of its gradient."""
    numbers = torch.arange(probe.heads, device=base.logits[0].device)
    bits = range(max((probe.heads - 1).bit_length(), 1))
    halves = [
        [probe.by_row(base.gradients(base.logits, (numbers >> bit) % 2 == side)) for side in (1, 0)]
        for bit in bits
    ]
    owners, sizes = {}, {}
    for weight, some in (halves[0][0] | halves[0][1]).items():
        ones, zeros = (torch.stack([half[side].get(weight, some * 0) for half in halves]) for side in (0, 1))
        head = sum((ones[bit] != 0).long() << bit for bit in bits)
        owners[weight] = torch.where(((ones != 0) ^ (zeros != 0)).all(0), head, -1)
        sizes[weight] = ones[0] + zeros[0]
    return owners, sizes


def _agree(found: LogitViews, expected: LogitViews, tolerance: float = 1e-3) -> bool:
    """Return whether each head's values match, within a share of its largest."""
    pairs = zip(found, expected, strict=True)
    return all(((a - b).abs().amax(1) <= tolerance * b.abs().amax(1)).all() for a, b in pairs)

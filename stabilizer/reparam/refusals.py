"""Why σReparam cannot take a weight, in words that say what to do instead."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..distributed import MatrixShard, is_dtensor, is_flattened, local_shard, sum_over_shards
from .wrapped_weight import stored_keys

_SUPPORTED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def find_refusals(
    modules: dict[str, nn.Module], selected: dict[str, list[str]], *, wraps: bool
) -> Iterator[tuple[str, str]]:
    """Yield each layer's name with a reason to refuse it. ``selected`` has the weights' names by layer."""
    for name, module in modules.items():
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        if wraps and is_ddp and any(not name or layer.startswith(f"{name}.") for layer in selected):
            remedy = "wrap before DDP, or pass optimizer="
            yield name, f"DDP is already set up and would not synchronise γ; {remedy}"
    for name, weights in selected.items():
        for weight in weights:
            if reason := refusal_reason(modules[name], weight, wraps=wraps):
                yield name, reason
            elif not _is_finite(getattr(modules[name], weight)):
                yield name, "the weight holds NaN or infinity; load a checkpoint from before that, then wrap"


def refusal_reason(layer: nn.Module, name: str, *, wraps: bool) -> str | None:
    """Return why the layer's weight ``name`` cannot be taken, by the wrapper if ``wraps``, or None."""
    weight = getattr(layer, name, None)
    if weight is not None and nn.parameter.is_lazy(weight):
        return "the weight is lazy; run one forward pass, then wrap"
    if weight is None or is_flattened(layer) or weight.ndim < 2:
        order = "load and initialise, then wrap, then shard, then build the optimizer"
        advice = order if wraps else f"use fully_shard, or leave optimizer= out, {order}"
        return f"the weight is sharded; {advice}"
    if wraps and is_dtensor(weight):
        return "the weight is sharded; build the optimizer and pass it as optimizer=, or wrap, then shard"
    if weight.is_meta:
        return (
            "the weight is on the meta device; materialise it, initialise or load it, then wrap. If it must "
            "be sharded before that, build the optimizer too, and pass it as optimizer="
        )
    plain = type(weight) is nn.Parameter or (
        is_dtensor(weight) and type(local_shard(weight)) in (Tensor, nn.Parameter)
    )
    if weight.dtype not in _SUPPORTED_DTYPES or not plain or weight.layout != torch.strided:
        return (
            f"the weight is quantised or packed ({type(weight).__name__} of {weight.dtype}); exclude it, or "
            "wrap and train in floating point, then merge_reparam, then quantise"
        )
    if wraps and (taken := [key for key in (*stored_keys(name), "_trackers") if hasattr(layer, key)]):
        return f"the layer already has an attribute {taken[0]!r}; exclude it"
    return None


def _is_finite(weight: Tensor) -> bool:
    """Return whether the whole weight is free of NaN and infinity. Every rank gets the same answer."""
    shard = MatrixShard.of(weight)
    is_broken = shard.values.isfinite().all().logical_not().float()
    return not sum_over_shards(is_broken[None], [shard])

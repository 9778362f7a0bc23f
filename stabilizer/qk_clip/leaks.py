"""Whether some weights of a layer reach anything but the logits of one attention.

Those weights are set to NaN, which spreads to all that is computed from them. That attention alone is given
zeros for its queries and keys. So a NaN that is left when the layer has run has come another way: through the
values, another attention, or a tensor that the layer returns or stores.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import COLLECTIVE_WAITS, DispatchMode, operator_schema, tree_leaves, tree_map_only
from ..capture import LayerReplay
from ..distributed import local_shard
from ..records import AttentionCall


def nans_leak(layer: LayerReplay, *, strict: bool) -> bool:
    """Return whether the NaNs that the caller has put in the layer's weights get past its attention.

    With ``strict`` a doubt counts too: a stored tensor that is detached, and may be only for the log, and a
    layer that cannot be run to its end.
    """
    if strict and any(not type(cache).__module__.startswith("transformers.") for cache in layer.kv_caches):
        return True  # a later layer may read these keys there
    weight_shapes = {weight.shape for weight in layer.host.parameters()}  # pruning's hook stores a weight
    collectives = _LocalCollectives()
    in_other_attention = False

    def check_other(call: AttentionCall) -> None:
        # Its output may not show them: some kernels take a row of NaNs for a masked one, and return zeros.
        nonlocal in_other_attention
        in_other_attention |= _has_nan(x for x in (call.query, call.key, call.scores) if x is not None)

    try:
        result = layer.run_with_zero_logits(check_other, DispatchMode(collectives))
        if result is None:
            return strict or in_other_attention or collectives.sent_nan
        stored = [one for one in result.stored if one.shape not in weight_shapes]
        kept = [one for one in stored if strict or one.requires_grad]
        return in_other_attention or _has_nan([*_tensors_in(result.output), *kept])
    except Exception:
        return strict or in_other_attention


class _LocalCollectives:
    """Stands in for the collectives, since the other ranks may not run the layer as far as this one does."""

    def __init__(self) -> None:
        self.sent_nan = False

    def __call__(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = operator_schema(func)
        if schema is None or "c10d" not in schema.name:
            return func(*args, **kwargs)
        if schema.name.endswith(COLLECTIVE_WAITS):
            return args[0]
        self.sent_nan = _has_nan(_tensors_in(args))
        if "functional" not in schema.name or not isinstance(args[0], Tensor):
            LayerReplay.stop()  # it returns a handle or a list
        sent = args[0]
        shape = func(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs).shape
        if shape.numel() % sent.numel():
            return sent.new_full(shape, torch.nan if self.sent_nan else 1.0)
        return sent.flatten().repeat(shape.numel() // sent.numel()).view(shape)  # as if every rank sent this


def _tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in a nested value, and in the attributes of its objects, such as a dataclass."""
    leaves = tree_leaves(value)
    fields = [getattr(leaf, "__dict__", {}) for leaf in leaves if not isinstance(leaf, Tensor | nn.Module)]
    return [leaf for leaf in (*leaves, *tree_leaves(fields)) if isinstance(leaf, Tensor)]


def _has_nan(tensors: Iterable[Tensor]) -> bool:
    return any(bool(local_shard(tensor).isnan().any()) for tensor in tensors)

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
from ..distributed import local_shard
from ..records import AttentionCall
from .listeners import Listener
from .names import holders
from .reach import Reach
from .rerun import own_arguments, running_again
from .session import mode_off
from .side_run import Enough, is_cache


def leaks(
    host: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    attention: nn.Module,
    suffix: str,
    *,
    strict: bool,
) -> bool:
    """Whether the NaNs in the host's weights get past the attention. The arguments are as for `rerun`.

    With ``strict`` a doubt counts too: a stored tensor that is detached, and may be only for the log, and a
    layer that cannot be run to its end.
    """
    caches = filter(is_cache, tree_leaves((args, kwargs)))  # which this run goes without
    if strict and any(not type(cache).__module__.startswith("transformers.") for cache in caches):
        return True  # a later layer may read these keys there
    args, kwargs = own_arguments(args, kwargs)
    known = Reach(*host.modules(), args, kwargs).values
    weight_shapes = {weight.shape for weight in host.parameters()}  # pruning's hook stores a weight
    collectives = _LocalCollectives()
    others: list[bool] = []  # some kernels take a row of NaNs for one that is masked, and return zeros

    def observe(layer: str, call: AttentionCall) -> None:
        if layer != listener.blanked:
            others.append(_has_nan(x for x in (call.query, call.key, call.scores) if x is not None))

    names = {id(module): str(id(module)) for module in host.modules()} | {id(attention): "wanted"}
    listener = Listener(holders(host), names, observe, blanked=f"wanted{suffix}")
    try:
        with running_again(host, args, kwargs, listener):
            with DispatchMode(collectives):
                output = host.forward(*args, **kwargs)
            with mode_off():
                tensors = Reach(*host.modules(), args, kwargs).instances(Tensor)
                stored = [one for one in tensors if id(one) not in known and one.shape not in weight_shapes]
                kept = [one for one in stored if strict or one.requires_grad]
                return any(others) or _has_nan([*_tensors_in(output), *kept])
    except Exception:
        return strict or any(others)
    return strict or any(others) or collectives.sent_nan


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
            raise Enough  # it returns a handle or a list
        sent = args[0]
        shape = func(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs).shape
        if shape.numel() % sent.numel():
            return sent.new_full(shape, torch.nan if self.sent_nan else 1.0)
        return sent.flatten().repeat(shape.numel() // sent.numel()).view(shape)  # as if every rank sent this


def _tensors_in(value: Any) -> list[Tensor]:
    """Also the attributes of an object that holds them, such as a dataclass."""
    leaves = tree_leaves(value)
    fields = [getattr(leaf, "__dict__", {}) for leaf in leaves if not isinstance(leaf, Tensor | nn.Module)]
    return [leaf for leaf in (*leaves, *tree_leaves(fields)) if isinstance(leaf, Tensor)]


def _has_nan(tensors: Iterable[Tensor]) -> bool:
    return any(bool(local_shard(tensor).isnan().any()) for tensor in tensors)

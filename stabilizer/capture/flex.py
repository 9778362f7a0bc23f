"""``flex_attention``, met as the higher-order operator that it calls.

By then its defaults are filled in, and its block mask is a tuple that ends with the ``mask_mod``. The mods
are written for scalars, so they are vmapped to run on whole tiles.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch import flex_operator, indexing_under_vmap
from ..records import HIDDEN, AttentionCall
from .fused import Arguments, require_dense, temper
from .origins import Origins

__all__ = ["PARAMETERS", "read", "run", "temper"]  # temper is the fused kernel's

PARAMETERS = ("query", "key", "value", "score_mod", "block_mask", "scale", "kernel_options")


def run(*args: Any) -> Any:
    """Call the operator while compilation is turned off.

    Even uncompiled, ``flex_attention`` relies on Dynamo to find the tensors that a ``score_mod`` captures.
    Without it they silently get no gradient, so it is turned on again for the operator alone.
    """
    if not torch.is_grad_enabled():
        return flex_operator(*args)
    with torch.compiler.set_stance("default"):
        return torch.compile(flex_operator, backend="eager", fullgraph=True)(*args)


def read(arguments: Arguments, origins: Origins) -> AttentionCall:
    query, key = arguments["query"], arguments["key"]
    require_dense(query, key)
    score_mod, mask_mod = _elementwise(arguments["score_mod"]), _elementwise(arguments["block_mask"][-1])

    def visible(*index: Tensor) -> Tensor:
        # A score_mod can hide keys too; what it makes of a zero score shows which.
        bias = score_mod(torch.zeros(1, 1, 1, 1, device=query.device), *index)
        return mask_mod(*index) & ~(bias <= HIDDEN)

    return AttentionCall(
        query=query,
        key=key.expand(len(query), -1, -1, -1),
        scale=arguments["scale"],
        score_mod=score_mod,
        mask_mod=visible,
        self_attention=query.shape[2] == key.shape[2] and origins.same_tokens(query, key),
    )


def _elementwise(mod: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A mod is written for scalars. Run it on four-axis tensors that broadcast against each other."""

    def over(axes: int, *tensors: Tensor) -> Tensor:
        if axes == 0:
            with indexing_under_vmap():
                return mod(*tensors)
        varies = tuple(0 if len(tensor) > 1 else None for tensor in tensors)
        inner = [tensor if len(tensor) > 1 else tensor[0] for tensor in tensors]
        if not any(axis == 0 for axis in varies):
            return over(axes - 1, *inner).unsqueeze(0)
        return torch.vmap(lambda *rest: over(axes - 1, *rest), varies)(*inner)

    return lambda *tensors: over(4, *(tensor[(None,) * (4 - tensor.ndim)] for tensor in tensors))

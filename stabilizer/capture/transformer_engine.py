"""TransformerEngine's ``DotProductAttention``."""

from typing import Any

from torch import nn

from ..records import AttentionCall
from .fused import Unmeasurable
from .kernels import REMEDY


def is_attention(module: nn.Module) -> bool:
    return any(
        cls.__name__ == "DotProductAttention" and cls.__module__.startswith("transformer_engine.")
        for cls in type(module).__mro__
    )


def read(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AttentionCall:
    raise Unmeasurable(f"it is TransformerEngine's. {REMEDY}")

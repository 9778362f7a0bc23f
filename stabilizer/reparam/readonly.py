"""The tensor that a wrapped layer's `.weight` gives.

It is computed, so a write to it (an initialiser, a LoRA merge) would be lost without a word. A tensor
subclass raises instead, and passes itself on only to results that share its memory.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._torch import called_by_torch_forward, tree_leaves, tree_map_only, without_subclass_overrides

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _ARITHMETIC}


def refuse_write() -> NoReturn:
    """Raise for a write to a computed weight, and say what to do instead."""
    raise RuntimeError(
        "This weight is computed by σReparam as γ·W/σ(W), so a change to it would be lost. Initialise, tie "
        "and resize weights before sigma_reparam(model). Call merge_reparam(model) before merging a LoRA "
        "adapter, pruning or quantising. To freeze the layer, call layer.requires_grad_(False); "
        "for a weight of your own, take weight.detach().clone()."
    )


def read_only(weight: Tensor) -> Tensor:
    """Guard the weight, unless it is for the forward of one of torch's own layers.

    Those never write to it, and nn.Transformer would answer a tensor subclass by leaving its fused inference
    path, which changes the outputs at padded positions.
    """
    if called_by_torch_forward(3):  # Past Wrapped._computed_weight and the property.
        return weight
    return weight.as_subclass(ReadOnlyWeight)


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class ReadOnlyWeight(Tensor):
    """Refuses in-place changes, also through `.data` and other views. All other results are plain tensors."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place or name in _IN_PLACE_OPERATORS or name in ("__setitem__", "__set__"):
            written = args[0] if args else kwargs.get("tensor")  # nn.init passes it by keyword.
        else:
            written = kwargs.get("out")
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            refuse_write()
        with without_subclass_overrides():
            result = func(*args, **kwargs)
            if not args or not isinstance(args[0], cls):
                return result

            def guard(tensor: Tensor) -> Tensor:
                shared = tensor.layout == torch.strided and _storage_address(tensor) == _storage_address(
                    args[0]
                )
                return tensor.as_subclass(cls) if shared and not isinstance(tensor, cls) else tensor

            return tree_map_only(Tensor, guard, result) if isinstance(result, Tensor | tuple) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A saved or copied weight is the user's own, and must load where this library is not installed.
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().clone()

    def _plain(self) -> Tensor:
        with without_subclass_overrides():
            return self.detach()

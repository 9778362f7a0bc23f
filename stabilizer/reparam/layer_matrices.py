"""Which of a layer's parameters are weight matrices, and what their rows and columns are."""

from torch import Tensor, nn

from .._torch import has_packed_projection
from .layer import Wrapped, is_conv1d

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PACKED_PROJECTION = ("in_proj_weight",)
_SEPARATE_PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def wrappable_names(layer: nn.Module) -> tuple[str, ...]:
    """Return the names of the layer's own weight matrices, or none if its kind cannot be wrapped."""
    if isinstance(layer, Wrapped):
        return layer._wrapped_names
    if isinstance(layer, nn.MultiheadAttention):
        return _PACKED_PROJECTION if has_packed_projection(layer) else _SEPARATE_PROJECTIONS
    if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or any(map(is_conv1d, type(layer).__mro__)):
        return ("weight",)
    return ()


def matrix_names(path: str, layer: nn.Module) -> tuple[str, ...]:
    """Return the names of the layer's own matrices and stacks of experts. ``path`` is its full name."""
    return wrappable_names(layer) or _expert_names(path, layer)


def matrix_shape(path: str, layer: nn.Module, weight: Tensor) -> list[int]:
    """Return [rows, columns], or [experts, rows, columns]. A convolution's rows are its output channels."""
    is_stack = weight.ndim == 3 and not wrappable_names(layer) and _expert_names(path, layer)
    return list(weight.shape) if is_stack else [len(weight), weight.shape[1:].numel()]


def _expert_names(path: str, layer: nn.Module) -> tuple[str, ...]:
    """Return the names of packed experts. Only the layer's name tells them from, say, learned positions."""
    has_experts = "expert" in f"{path.rpartition('.')[2]} {type(layer).__name__}".lower()
    return tuple(name for name, p in layer.named_parameters(recurse=False) if has_experts and p.ndim == 3)

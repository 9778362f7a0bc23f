"""What the backends share to apply a temperature, or to refuse one."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..errors import Unmeasurable
from ..listeners import Frame, listeners, temperature_factors

T = TypeVar("T")
# Given a number of heads, returns what to multiply each head's logits by [heads], or None for no change.
Factors = Callable[[int], Tensor | None]


def try_temperature(frame: Frame, attention: T, apply: Callable[[T, Factors], T]) -> T:
    """Return ``apply(attention, factors)``. If that cannot be done, tell those who set a temperature."""
    try:
        return apply(attention, partial(temperature_factors, frame))
    except Unmeasurable as error:
        reason = str(error)
    for listener in listeners:
        if listener.temperature and listener.miss and (layer := frame.layer(listener)) is not None:
            listener.miss(layer, reason)  # raises, unless the layer is left out
    return attention


def refuse_temperature(frame: Frame, heads: int) -> None:
    """Raise if a temperature applies to an opaque kernel.

    It runs inside an autograd Function, whose backward would not know of a change to q or the scale.
    """
    if temperature_factors(frame, heads) is not None:
        raise ValueError(
            f"No temperature can be set on {type(frame.module).__name__}, whose kernel is opaque. "
            "Divide the kernel's softmax scale by the temperature instead, or run the model with "
            "PyTorch's own attention."
        )


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """Return the product, rounded once to the tensor's dtype."""
    precise = torch.promote_types(tensor.dtype, torch.float32)
    return (tensor * factor.to(tensor.device, precise)).to(tensor.dtype)

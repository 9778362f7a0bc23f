"""The kinds of attention that can be read. To add one, subclass `Backend` in a new file and list it here."""

from typing import Any

from torch import nn

from .base import Backend, Invocation
from .flex import FlexAttention
from .fused_kernels import FusedKernels
from .handover import HandOver
from .handwritten import HandWritten
from .multihead import MultiheadAttention
from .sdpa import ScaledDotProductAttention
from .transformer_engine import TransformerEngine

__all__ = ["BACKENDS", "Backend", "Invocation", "backend_of_compiled_operator", "backend_of_module"]

# The first that matches a call takes it.
BACKENDS: list[Backend] = [
    ScaledDotProductAttention(),
    MultiheadAttention(),
    FlexAttention(),
    FusedKernels(),
    TransformerEngine(),
    HandWritten(),
    HandOver(),
]


def backend_of_module(module: nn.Module) -> Backend | None:
    """Return the backend that reads this module's whole forward as one attention call, if any does."""
    return next((backend for backend in BACKENDS if backend.matches_module(module)), None)


def backend_of_compiled_operator(operator: Any) -> Backend | None:
    """Return the backend that can read this operator when compiled code calls it, if any can."""
    return next((one for one in BACKENDS if not one.needs_tracing and one.matches(operator)), None)

"""What the monitor measures besides attention."""

from .grad_norm import GradNorm
from .log_z import OutputLogZ
from .routers import RouterLoad
from .signal import Key, Signal
from .weights import WeightSignals

SIGNALS: list[type[Signal]] = [WeightSignals, GradNorm, RouterLoad, OutputLogZ]
"""Each is measured, pooled over the ranks and logged. docs/extending.md shows how to add one."""


def signal_names() -> list[str]:
    return [name for signal in SIGNALS for name in signal.names]


__all__ = ["SIGNALS", "Key", "Signal", "signal_names"]

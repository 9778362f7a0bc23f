"""Find our function mode on torch's stack of modes, and turn it off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from .._torch import function_modes
from .listeners import thread
from .tracing.origins import Origins


class TracingMode(TorchFunctionMode):
    """A function mode that knows where the tensors of one forward pass came from."""

    def __init__(self) -> None:
        super().__init__()
        self.origins = Origins()


def current_mode() -> TracingMode | None:
    """Return this thread's mode, if it is on."""
    return next((mode for mode in function_modes() if isinstance(mode, TracingMode)), None)


def current_origins() -> Origins:
    """Return what the mode has traced so far, which is nothing if it is off."""
    mode = current_mode()
    return Origins() if mode is None else mode.origins


@contextmanager
def mode_off() -> Iterator[None]:
    """Let operations and module calls inside the block run unobserved."""
    mode: Any = next(reversed(function_modes()), None)
    is_ours = isinstance(mode, TracingMode)
    before, thread.suspended = thread.suspended, True
    if is_ours:
        mode.__exit__(None, None, None)
    try:
        yield
    finally:
        thread.suspended = before
        if is_ours:
            mode.__enter__()

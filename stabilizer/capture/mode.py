"""The function mode that gives each of a model's torch calls to the backend that recognises it.

A `TorchFunctionMode` sees every torch call with its arguments, so no model needs changing. A call that no
backend recognises runs as it is, and is traced.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from .backends import BACKENDS
from .errors import SPLIT_SEQUENCES
from .listeners import Frame, decline, is_point_to_point, thread
from .mode_stack import TracingMode
from .tracing.scores import PRODUCTS


class AttentionMode(TracingMode):
    """Runs every operation as it is, unless a temperature is in force, and reports the attention."""

    def __init__(self) -> None:
        super().__init__()
        self._backends = [backend.for_forward_pass() for backend in BACKENDS]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not thread.frames:
            return func(*args, **kwargs)
        frame = thread.frames[-1]
        for backend in self._backends:
            if backend.matches(func):
                return backend.run(backend.bind(func, args, kwargs, self.origins), frame)

        name = getattr(func, "__name__", "").strip("_")
        if is_point_to_point(name):
            frame.exchanged = True
            for earlier in range(frame.calls):
                decline(Frame(frame.module, calls=earlier), SPLIT_SEQUENCES)
        result = func(*args, **kwargs)
        if name == "get" and not isinstance(result, Tensor):  # .shape and .dtype, but not .mT
            return result
        for backend in self._backends:
            if backend.follow(name, args, result, self.origins):
                return result
        # Nested and sparse tensors have no ordinary shape. Untraced scores are still measured.
        with suppress(Exception):
            origins = self.origins
            origins.record(name, args, kwargs, result, frame)
            origins.chosen_masks.record(name, args, result, origins, origins.scores)
            origins.scores.record(name, func, args, kwargs, result)
            frame.multiplied |= name in PRODUCTS and result in origins.scores
        return result

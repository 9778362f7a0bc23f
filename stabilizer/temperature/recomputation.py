"""Refusing a backward pass that would recompute attention at another temperature than its forward.

Activation checkpointing runs part of the forward again during backward. If the temperature differs by then,
PyTorch may return the gradient of a different function without a word. So each checkpoint that holds
attention under a temperature gets a check, which runs just before it recomputes and goes with its graph.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.autograd.function import BackwardCFunction

from .. import _torch
from ..capture.listeners import thread

_SAME_BLOCK = "Put the forward pass and backward() in the same block (with a trainer, all of fit or train)."


class RecomputeGuard:
    """Checks each recomputation. It is open for as long as one temperature is in force."""

    def __init__(self) -> None:
        self._open = False
        # Each checkpoint's layers whose module call began outside it, and so will not happen again.
        self._checkpoints: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()
        self._local = threading.local()

    def __enter__(self) -> None:
        self._open = True

    def __exit__(self, *_: Any) -> None:
        self._open = False

    def note_attention(self, layer: str) -> None:
        """Guard the checkpoints around an attention call that is getting the temperature now."""
        if _torch.in_backward() and not self._recomputing():
            raise RuntimeError(
                f"Activation checkpointing is recomputing {layer} at a temperature that its forward pass "
                f"did not have, which would give wrong gradients. {_SAME_BLOCK}"
            )
        functions, inside_module = _torch.running_functions(thread.frames[-1].module)
        for checkpoint in (*functions, *_torch.running_checkpoints()):
            if checkpoint not in self._checkpoints:
                self._watch(checkpoint, layer)
            if inside_module:
                self._checkpoints[checkpoint].append(layer)

    def _recomputing(self) -> bool:
        """Return whether backward is repeating a checkpoint whose forward had this temperature."""
        node = _torch.running_backward_node()
        reentrant = isinstance(node, BackwardCFunction) and node in self._checkpoints
        return reentrant or getattr(self._local, "recomputing", False)

    def _watch(self, checkpoint: Any, layer: str) -> None:
        lost: list[str] = []
        self._checkpoints[checkpoint] = lost

        def check(*_: Any) -> None:
            if lost:
                raise RuntimeError(
                    f"The attention of {lost[0]} runs in a checkpointed method or a custom autograd "
                    "Function, whose backward would miss the temperature and give wrong gradients. "
                    "Checkpoint a module call instead, as in checkpoint(block, x)."
                )
            if not self._open:
                raise RuntimeError(
                    f"Activation checkpointing would recompute {layer} after its attention_temperature "
                    f"block has ended, which would give wrong gradients. {_SAME_BLOCK}"
                )

        if isinstance(checkpoint, BackwardCFunction):
            checkpoint.register_prehook(check)
        else:
            _torch.divert_recomputation(checkpoint, partial(self._recompute, check))

    def _recompute(self, check: Callable[[], None], recompute: Callable[..., Any], *args: Any) -> Any:
        check()
        before, self._local.recomputing = getattr(self._local, "recomputing", False), True
        try:
            return recompute(*args)
        finally:
            self._local.recomputing = before

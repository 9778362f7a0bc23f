"""Refusing a backward pass that would recompute attention at another temperature than its forward.

Activation checkpointing runs part of the forward again during backward. If the temperature differs by then,
PyTorch may return the gradient of a different function without a word. So each checkpoint that holds
tempered attention gets a check, which runs just before it recomputes and goes away with its graph.
"""

import inspect
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction

from ..capture.taps import thread

_SAME_BLOCK = "Put the forward pass and backward() in the same block (with a trainer, all of fit or train)."


class RecomputeGuard:
    """Open for as long as one temperature is in force."""

    def __init__(self) -> None:
        self._open = False
        # Each checkpoint's layers whose module call began outside it, and so will not happen again.
        self._checkpoints: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()
        self._local = threading.local()

    def __enter__(self) -> None:
        self._open = True

    def __exit__(self, *_: Any) -> None:
        self._open = False

    def tempered(self, layer: str) -> None:
        """Call from inside each attention that gets the temperature."""
        if torch._C._current_graph_task_id() != -1 and not self._recomputing():
            raise RuntimeError(
                f"Activation checkpointing is recomputing {layer} at a temperature that its forward pass "
                f"did not have, which would give wrong gradients. {_SAME_BLOCK}"
            )
        functions, inside_module = _call_stack()
        for checkpoint in (*functions, *_non_reentrant()):
            if checkpoint not in self._checkpoints:
                self._watch(checkpoint, layer)
            if inside_module:
                self._checkpoints[checkpoint].append(layer)

    def _recomputing(self) -> bool:
        """Whether backward is repeating a checkpoint whose forward had this temperature."""
        node = torch._C._current_autograd_node()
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
            checkpoint.recompute_fn = self._checked(checkpoint.recompute_fn, check)

    def _checked(self, recompute: Callable[..., Any], check: Callable[[], None]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            check()
            before, self._local.recomputing = getattr(self._local, "recomputing", False), True
            try:
                return recompute(*args)
            finally:
                self._local.recomputing = before

        return run


def _call_stack() -> tuple[list[Any], bool]:
    """The nodes of the autograd Functions now in their forward, which is how reentrant checkpointing works
    in any library, and whether a checkpoint of either kind began inside the module that is attending."""
    nodes, inside_module, module_reached = [], False, False
    frame = inspect.currentframe()
    while frame is not None:
        code, began = frame.f_code, False
        if code.co_name == "_call_impl" and not module_reached:
            module_reached = _first_argument(frame) is thread.frames[-1].module
        elif code.co_name == "forward" and code.co_varnames[:1] != ("self",):
            began = isinstance(context := _first_argument(frame), BackwardCFunction)
            nodes += [context] if began else []
        else:
            began = frame.f_globals is vars(torch.utils.checkpoint)
        inside_module |= began and not module_reached
        frame = frame.f_back
    return nodes, inside_module


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _non_reentrant() -> list[Any]:
    """The records of the non-reentrant checkpoints now in their forward, held by their saved-tensor hooks."""
    autograd: Any = torch._C._autograd
    stack = []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:  # only the top is visible
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    ours = [pack for pack, _ in stack if getattr(pack, "__module__", "") == "torch.utils.checkpoint"]
    held = [cell.cell_contents for pack in ours for cell in pack.__closure__ or ()]
    return [value for value in held if isinstance(value, torch.utils.checkpoint._CheckpointFrame)]

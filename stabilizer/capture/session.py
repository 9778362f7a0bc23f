"""Attaching to a model and leaving it again.

The hooks are PyTorch's process-wide ones, so nothing is put on the user's modules: a copy or a checkpoint
taken meanwhile is clean. They name the running module, and keep the function mode on only inside the model.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._torch import (
    divert_flex_operator,
    function_modes,
    global_forward_hook,
)
from ..patterns import Patterns
from ..records import AttentionCall
from . import flex
from .listeners import Frame, Listener, aside, explain, listeners, observers, tempering, thread
from .mode import AttentionMode
from .names import holders, looks_like_attention, module_names, unseen

_HOOK_NOTICE = r"Using `torch.compile\(module\)` when there are global hooks"
_FAST_FORWARDS = [
    cls.forward for cls in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
]
_attached = ExitStack()


@contextmanager
def intercept(
    model: nn.Module,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    observe: Callable[[str, AttentionCall], None] | None = None,
    miss: Callable[[str, str], None] | None = None,
    temperature: Callable[[str, int], Tensor | None] | None = None,
) -> Iterator[None]:
    """Watch or temper the attention that ``model`` runs inside the block.

    ``observe(layer, call)`` gets each call, without gradients and after any temperature, and
    ``miss(layer, reason)`` each that cannot be read. ``temperature(layer, heads)`` returns positive
    values [heads], or None to leave the layer alone; it is asked again when checkpointing recomputes.
    """
    names = module_names(model, include, exclude)
    modules = holders(model)
    listener, depth = Listener(modules, names, observe, miss, temperature), len(thread.frames)
    if not listeners:
        _attach()
    listeners.append(listener)
    try:
        yield
    finally:
        while len(thread.frames) > depth:  # KeyboardInterrupt skips the hooks that would close them
            thread.frames.pop().exits.close()
        listeners.remove(listener)
        if not listeners:
            _attached.close()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, for a probe. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False  # not .eval(), which some adapters override to merge their weights
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _attach() -> None:
    # Compiled code would trace the hooks and the mode into its graphs, and compile again for each.
    _attached.enter_context(torch.compiler.set_stance("force_eager"))
    _attached.enter_context(divert_flex_operator(_flex))
    # Only once: each change of the filters makes Python repeat every warning that it has already shown.
    if not any(entry[1] is not None and entry[1].pattern == _HOOK_NOTICE for entry in warnings.filters):
        warnings.filterwarnings("ignore", _HOOK_NOTICE)
    _attached.enter_context(register_module_forward_pre_hook(_enter))
    _attached.enter_context(global_forward_hook(_exit))


@contextmanager
def detached() -> Iterator[None]:
    """Let compiled code run as if nobody were watching."""
    _attached.close()
    try:
        with mode_off():
            yield
    finally:
        _attach()


@contextmanager
def mode_off() -> Iterator[None]:
    mode: Any = next(reversed(function_modes()), None)
    ours = isinstance(mode, AttentionMode)
    before, thread.hands_off = thread.hands_off, True
    if ours:
        mode.__exit__(None, None, None)
    try:
        yield
    finally:
        thread.hands_off = before
        if ours:
            mode.__enter__()


def current_mode() -> AttentionMode | None:
    return next((mode for mode in function_modes() if isinstance(mode, AttentionMode)), None)


def _flex(*args: Any) -> Any:
    mode = current_mode()
    with mode_off():
        return flex.run(*args) if mode is None else mode.attend(flex, thread.frames[-1], flex.run, args, {})


def _enter(module: nn.Module, args: tuple[Any, ...]) -> None:
    if thread.hands_off or not any(id(module) in listener.modules for listener in listeners):
        return
    if not tempering() and not observers():
        return
    frame = Frame(module)
    thread.frames.append(frame)
    if isinstance(module, torch.jit.ScriptModule):
        frame.exits.enter_context(mode_off())
    elif not tempering() and not thread.replaying and _has_fast_path(module):
        frame.replay = True
        frame.exits.enter_context(mode_off())
    elif current_mode() is None:
        frame.exits.enter_context(AttentionMode())


def _exit(module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
    if not thread.frames or thread.frames[-1].module is not module:
        return
    frame = thread.frames.pop()
    frame.exits.close()
    if len(rest) == 2:  # (kwargs, result); a forward that raised passes no kwargs
        if frame.replay:
            frame.attended = True
            replay(module, args, rest[0])
        elif not frame.attended and looks_like_attention(frame):
            frame.attended = True
            _miss(module, unseen(module))
    if thread.frames:
        thread.frames[-1].attended |= frame.attended


def replay(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Measure a module by running it once more, on the side."""
    thread.replaying = True
    try:
        with aside():
            module(*args, **kwargs)
    except Exception as error:
        _miss(module, explain(error))
    finally:
        thread.replaying = False


def _has_fast_path(module: nn.Module) -> bool:
    """Whether this call could take a fused inference path, which a function mode would turn off."""
    if module.training or type(module).forward not in _FAST_FORWARDS:
        return False
    return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))


def _miss(module: nn.Module, reason: str) -> None:
    for listener in listeners:
        if listener.miss is not None and id(module) in listener.names:
            listener.miss(listener.names[id(module)], reason)

"""Attaching to a model and leaving it again.

The hooks are PyTorch's process-wide ones, so nothing is put on the user's modules: a copy or a checkpoint
taken meanwhile is clean. They name the running module, and keep the function mode on only inside the model.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._torch import (
    divert_flex_operator,
    function_modes,
    global_forward_hook,
    is_replica,
    replica_key,
)
from ..distributed import call_needs_other_ranks
from ..module_names import module_names
from ..patterns import Patterns
from ..records import AttentionCall
from . import flex, transformer_engine
from .handover import refuse_temperature, report_kernel
from .listeners import (
    Frame,
    Leave,
    Listener,
    aside,
    explain,
    is_blanked,
    listeners,
    observers,
    tempering,
    thread,
)
from .mode import AttentionMode
from .names import holders, looks_like_attention, unseen
from .protection import protected

_HOOK_NOTICE = r"Using `torch.compile\(module\)` when there are global hooks"
_replaying = threading.RLock()  # the replicas of nn.DataParallel run in threads, and share their hooks
_FAST_FORWARDS = [
    cls.forward for cls in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
]


class Shared:
    """A process-wide setting that overlapping blocks share. They may end in any order."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self.users = 0
        self._setting, self._undo = setting, ExitStack()

    def __enter__(self) -> None:
        if not self.users:
            self._undo.enter_context(self._setting())
        self.users += 1

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        if not self.users:
            self._undo.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._undo.close()
        try:
            yield
        finally:
            self._undo.close()  # another thread may have been here meanwhile
            if self.users:
                self._undo.enter_context(self._setting())


@contextmanager
def intercept(
    model: nn.Module,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    observe: Callable[[str, AttentionCall], None] | None = None,
    miss: Callable[[str, str], None] | None = None,
    temperature: Callable[[str, int], Tensor | None] | None = None,
    learned: dict[Any, Any] | None = None,
    leave: Leave | None = None,
) -> Iterator[None]:
    """Watch or temper the attention that ``model`` runs inside the block.

    ``observe(layer, call)`` gets each call, without gradients and after any temperature, and
    ``miss(layer, reason)`` each that cannot be read. ``temperature(layer, heads)`` returns positive
    values [heads], or None to leave the layer alone; it is asked again when checkpointing recomputes.
    ``leave(module, args, kwargs)`` follows each forward of a module that can hold attention.

    Compiled code runs uncompiled, unless this is inside ``compiled.keep_compiled`` and is given ``learned``,
    a dict to keep from one block to the next.
    """
    names = module_names(model, include, exclude)
    originals = {replica_key(module): module for module in model.modules()}
    remembered = {} if learned is None else learned
    listener = Listener(holders(model), names, observe, miss, temperature, originals, remembered, leave)
    depth = len(thread.frames)
    with hooks, uncompiled if learned is None else nullcontext():
        listeners.append(listener)
        try:
            yield
        finally:
            unwind(depth)
            listeners.remove(listener)


def unwind(depth: int) -> None:
    """End the module calls that a ``BaseException`` has left open: it skips the hooks that would."""
    while len(thread.frames) > depth:
        thread.frames.pop().exits.close()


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


@contextmanager
def _hooks() -> Iterator[None]:
    # Only once: each change of the filters makes Python repeat every warning that it has already shown.
    if not any(entry[1] is not None and entry[1].pattern == _HOOK_NOTICE for entry in warnings.filters):
        warnings.filterwarnings("ignore", _HOOK_NOTICE)
    with register_module_forward_pre_hook(enter), global_forward_hook(_exit):
        yield


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code would trace the hooks and the mode into its graphs, and compile again for each."""
    with torch.compiler.set_stance("force_eager"), divert_flex_operator(_flex):
        yield


hooks, uncompiled = Shared(_hooks), Shared(_uncompiled)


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
    mode, args = current_mode(), flex.as_compiled(args)
    with mode_off():
        return flex.run(*args) if mode is None else mode.attend(flex, thread.frames[-1], flex.run, args, {})


def enter(running: nn.Module, args: tuple[Any, ...]) -> Any:
    """The pre-hook of every module call. Only in a run on the side does it return other arguments."""
    if thread.hands_off:
        if thread.frames and thread.frames[-1].replay:
            thread.frames[-1].called.add(id(running))
        return None
    module = running
    if is_replica(running):
        key = replica_key(running)
        module = next((each.originals[key] for each in listeners if key in each.originals), running)
    if not any(id(module) in listener.modules for listener in listeners) or not (tempering() or observers()):
        return None
    frame = Frame(module, None if module is running else running)
    thread.frames.append(frame)
    if transformer_engine.is_attention(module):
        frame.exits.enter_context(mode_off())
        if tempering():
            refuse_temperature(frame, transformer_engine.heads(module))
        if is_blanked(frame):
            return *map(torch.zeros_like, args[:2]), *args[2:]
    elif isinstance(module, torch.jit.ScriptModule):
        frame.exits.enter_context(mode_off())
    elif not tempering() and not thread.replaying and _has_fast_path(running):
        frame.replay = True
        frame.exits.enter_context(mode_off())
    elif current_mode() is None:
        frame.exits.enter_context(AttentionMode())
    return None


def _exit(running: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
    if not thread.frames or not (thread.frames[-1].module is running or thread.frames[-1].replica is running):
        return
    frame = thread.frames.pop()
    frame.exits.close()
    if len(rest) == 2:  # (kwargs, result); a forward that raised passes no kwargs
        if frame.replay:
            frame.attended = True
            _replay(frame, running, args, rest[0])
        elif transformer_engine.is_attention(running):
            with mode_off():
                report_kernel(frame, lambda: transformer_engine.read(running, args, rest[0]))
        elif not frame.attended and looks_like_attention(frame):
            frame.attended = True
            tell_missed(frame.module, unseen(frame.module))
        for listener in observers() if frame.replica is None else ():
            if listener.leave is not None:
                listener.leave(running, args, rest[0])
    if thread.frames:
        thread.frames[-1].attended |= frame.attended


def _replay(frame: Frame, running: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Measure a module by running its forward once more, on the side. Its pre-hooks have made ``args``."""
    depth, devices = len(thread.frames), {weight.device for weight in running.parameters()}
    try:
        protection = protected(
            [running], devices, sharded=call_needs_other_ranks(running), called=frame.called
        )
        with _replaying, aside(), protection:
            try:
                enter(running, args)
                running.forward(*args, **kwargs)
            finally:
                unwind(depth)
    except Exception as error:
        tell_missed(frame.module, explain(error))


def _has_fast_path(module: nn.Module) -> bool:
    """Whether this call could take a fused inference path, which a function mode would turn off."""
    if module.training or type(module).forward not in _FAST_FORWARDS:
        return False
    return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))


def tell_missed(module: nn.Module, reason: str) -> None:
    for listener in listeners:
        if listener.miss is not None and id(module) in listener.names:
            listener.miss(listener.names[id(module)], reason)

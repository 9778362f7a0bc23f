"""Attaching to a model and leaving it again.

The hooks are PyTorch's process-wide ones, so nothing is put on the user's modules: a copy or a checkpoint
taken meanwhile is clean. They name the running module, and keep the function mode on only inside the model.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._torch import global_forward_hook, is_replica, replica_key
from ..distributed import call_needs_other_ranks
from ..module_names import module_names
from ..patterns import Patterns
from ..records import AttentionCall
from .backends import BACKENDS, backend_of_module
from .errors import failure_reason
from .listeners import (
    AfterForward,
    Frame,
    Listener,
    ReadOutput,
    has_temperature,
    is_watched,
    listeners,
    observers,
    report_missed,
    thread,
    untracked,
    unwind,
)
from .mode import AttentionMode
from .mode_stack import current_mode, mode_off
from .names import attention_holders, looks_like_attention, unseen_reason
from .replay import replay
from .shared_setting import SharedSetting
from .tracing.origins import Origins

_HOOK_NOTICE = r"Using `torch.compile\(module\)` when there are global hooks"
_replay_lock = threading.RLock()  # the replicas of nn.DataParallel run in threads, and share their hooks


@contextmanager
def intercept(
    model: nn.Module,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    observe: Callable[[str, AttentionCall], None] | None = None,
    miss: Callable[[str, str], None] | None = None,
    temperature: Callable[[str, int], Tensor | None] | None = None,
    compiled_sites: dict[Any, Any] | None = None,
    after_forward: AfterForward | None = None,
    outputs: Mapping[int, ReadOutput] | None = None,
) -> Iterator[None]:
    """Watch the attention that ``model`` runs inside the block, or set its temperature.

    ``observe(layer, call)`` gets each call, without gradients and after any temperature, and
    ``miss(layer, reason)`` each that cannot be read. ``temperature(layer, heads)`` returns positive
    values [heads], or None to leave the layer alone; it is asked again when checkpointing recomputes.
    ``after_forward(module, args, kwargs)`` follows each forward of a module that can hold attention.
    ``outputs`` has, by a module's id, a function of the same and its output, outside compiled code only.

    Compiled code runs uncompiled, unless this is inside ``keep_compiled`` and is given ``compiled_sites``:
    a dict to keep from one block to the next, in which it notes each kernel's layer.
    """
    names = module_names(model, include, exclude)
    originals = {replica_key(module): module for module in model.modules()}
    remembered = {} if compiled_sites is None else compiled_sites
    listener = Listener(
        attention_holders(model), names, observe, miss, temperature, originals, remembered, after_forward,
        outputs or {},
    )  # fmt: skip
    depth = len(thread.frames)
    with hooks, uncompiled if compiled_sites is None else nullcontext():
        listeners.append(listener)
        try:
            yield
        finally:
            unwind(depth)
            listeners.remove(listener)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the block in evaluation mode without gradients, and give each module its own mode back."""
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
    """Hold the process-wide hooks that open and close a frame for each module call."""
    # Only once: each change of the filters makes Python repeat every warning that it has already shown.
    if not any(entry[1] is not None and entry[1].pattern == _HOOK_NOTICE for entry in warnings.filters):
        warnings.filterwarnings("ignore", _HOOK_NOTICE)
    with register_module_forward_pre_hook(enter_module), global_forward_hook(_leave_module):
        yield


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Turn compilation off. It would trace the hooks and the mode into its graphs, and recompile for each."""
    with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        for backend in BACKENDS:
            stack.enter_context(backend.while_uncompiled())
        yield


hooks = SharedSetting(_hooks)
uncompiled = SharedSetting(_uncompiled)


def enter_module(running: nn.Module, args: tuple[Any, ...]) -> Any:
    """Open a frame for a module call, as its pre-hook. Only in a replay does it return other arguments."""
    if thread.suspended:
        if thread.frames and thread.frames[-1].on_fast_path:
            thread.frames[-1].called.add(id(running))
        return None
    module = running
    if is_replica(running):
        key = replica_key(running)
        module = next((each.originals[key] for each in listeners if key in each.originals), running)
    if not is_watched(module) or not (has_temperature() or observers()):
        return None
    frame = Frame(module, None if module is running else running)
    thread.frames.append(frame)
    if (backend := backend_of_module(module)) is not None:
        frame.exits.enter_context(mode_off())
        return backend.before_forward(backend.bind(module, args, {}, Origins()), frame)
    if isinstance(module, torch.jit.ScriptModule):
        frame.exits.enter_context(mode_off())
    elif not has_temperature() and not thread.replaying and any(b.has_fast_path(running) for b in BACKENDS):
        frame.on_fast_path = True
        frame.exits.enter_context(mode_off())
    elif current_mode() is None:
        frame.exits.enter_context(AttentionMode())
    return None


def _leave_module(running: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
    """Close the frame of a module call, as its hook, and report what could only be read at its end."""
    for listener in listeners:
        if id(running) in listener.outputs and len(rest) == 2 and not thread.replaying and observers():
            with mode_off(), untracked():
                listener.outputs[id(running)](running, args, *rest)
    if not thread.frames or not (thread.frames[-1].module is running or thread.frames[-1].replica is running):
        return
    frame = thread.frames.pop()
    frame.exits.close()
    if len(rest) == 2:  # (kwargs, result); a forward that raised passes no kwargs
        kwargs = rest[0]
        if frame.on_fast_path:
            frame.attended = True
            _replay_without_fast_path(frame, running, args, kwargs)
        elif (backend := backend_of_module(running)) is not None:
            with mode_off():
                backend.after_forward(backend.bind(running, args, kwargs, Origins()), frame)
        elif not frame.attended and looks_like_attention(frame):
            frame.attended = True
            report_missed(frame.module, unseen_reason(frame.module))
        for listener in observers() if frame.replica is None else ():
            if listener.after_forward is not None:
                listener.after_forward(running, args, kwargs)
    if thread.frames:
        thread.frames[-1].attended |= frame.attended


def _replay_without_fast_path(
    frame: Frame, running: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Measure a module by replaying its forward under the mode. Its pre-hooks have made ``args``."""
    devices = {weight.device for weight in running.parameters()}
    try:
        sharded = call_needs_other_ranks(running)
        # It is PyTorch's own forward, which writes to no tensor from before.
        with (
            _replay_lock,
            replay([running], devices, sharded=sharded, hooked_modules=frame.called, read_only=False),
        ):
            enter_module(running, args)
            running.forward(*args, **kwargs)
    except Exception as error:
        report_missed(frame.module, failure_reason(error))

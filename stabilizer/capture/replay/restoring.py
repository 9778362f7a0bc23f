"""Putting back what a second run of some modules changes, and keeping the user's hooks out of it."""

import random
import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import before_module_calls
from ..errors import Unmeasurable
from ..listeners import thread
from .reachable import ReachableState
from .user_hooks import HookFilter

_CONTAINERS = (list, dict, set, deque, defaultdict, Counter)
_DEPTH, _LONG = 3, 1000


def save_random_state() -> Callable[[], None]:
    """Returns what puts the host's generators back to where they are now."""
    numpy: Any = sys.modules.get("numpy")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()

    def restore() -> None:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])

    return restore


@contextmanager
def restoring_state(
    modules: Iterable[nn.Module],
    devices: Iterable[torch.device],
    *,
    sharded: bool,
    given: Sequence[Any] = (),
    hooked_modules: Collection[int] | None = None,
) -> Iterator[None]:
    """``modules`` are protected from the start, and any other as it is called.

    ``given`` are their arguments, and any function that calls them.
    ``hooked_modules`` is as for `HookFilter`.
    """
    done, own_thread = set[int](), threading.get_ident()
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def protect(outer: nn.Module) -> None:
        if id(outer) in done or threading.get_ident() != own_thread:
            return
        new = [module for module in outer.modules() if id(module) not in done]
        done.update(map(id, new))
        reach.add(*new, *given)
        undo.callback(reach.save())
        for variable in reach.iterator_variables():
            undo.callback(variable.set, variable.get())
            variable.set(_no_items())
        for module in new:
            _protect(module, undo, attributes=not sharded)
        hooks.add(new)
        if thread.differentiating:
            hooks.drop_backward_hooks(new)

    with ExitStack() as undo:
        reach = ReachableState()
        hooks = HookFilter(undo, reach, hooked_modules=hooked_modules)
        undo.callback(save_random_state())
        if accelerators:
            undo.enter_context(torch.random.fork_rng(accelerators, device_type=accelerators[0].type))
        undo.callback(setattr, thread, "replaying", thread.replaying)
        thread.replaying = True
        undo.enter_context(before_module_calls(protect))
        for module in modules:
            protect(module)
        yield


def _no_items() -> Iterator[Any]:
    """Stands in for an iterator, whose items the real run would lose."""
    yield from ()
    raise Unmeasurable("it takes items from an iterator")


def _protect(module: nn.Module, undo: ExitStack, *, attributes: bool) -> None:
    """Give the module copies of its buffers to work on, and have ``undo`` put back its containers."""
    state = vars(module)
    for holder in _containers(state, _DEPTH) if attributes else [module._buffers]:
        undo.callback(holder.extend if isinstance(holder, list | deque) else holder.update, holder.copy())
        undo.callback(holder.clear)
    module._buffers.update({name: b.clone() for name, b in module._buffers.items() if b is not None})
    if attributes:
        state.update({name: value.clone() for name, value in state.items() if type(value) is Tensor})
        for parameter in module.parameters(recurse=False):  # a compiled step may begin with zero_grad()
            if parameter.is_leaf:
                undo.callback(setattr, parameter, "grad", parameter.grad)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module.require_forward_param_sync = False  # or it would broadcast the buffers


def _containers(holder: Any, depth: int) -> Iterator[Any]:
    """It and those inside it. A long one is taken for data, and is not searched."""
    yield holder
    if depth and len(holder) <= _LONG:
        for value in holder.values() if isinstance(holder, dict) else holder:
            if type(value) in _CONTAINERS:
                yield from _containers(value, depth - 1)

"""Put back what a second run of some modules changes, and keep the user's hooks out of it."""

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
_MAX_DEPTH = 3  # of containers within a module's attributes
_MAX_ITEMS = 1000  # a longer container is taken for data, and is not searched


def save_random_state() -> Callable[[], None]:
    """Return a function that puts the host's random number generators back to where they are now."""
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
    """Put back the Python state, the buffers and the random state when the block ends.

    ``modules`` are saved at the start, and any other as it is called. The arguments are as for `replay`.
    """
    done, own_thread = set[int](), threading.get_ident()
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def save(outer: nn.Module) -> None:
        if id(outer) in done or threading.get_ident() != own_thread:
            return
        new = [module for module in outer.modules() if id(module) not in done]
        done.update(map(id, new))
        reach.add(*new, *given)
        undo.callback(reach.save())
        for variable in reach.iterator_variables():
            undo.callback(variable.set, variable.get())
            variable.set(_refusing_iterator())
        for module in new:
            _save_module(module, undo, attributes=not sharded)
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
        undo.enter_context(before_module_calls(save))
        for module in modules:
            save(module)
        yield


def _refusing_iterator() -> Iterator[Any]:
    """Stand in for an iterator, whose items the real run would lose."""
    yield from ()
    raise Unmeasurable("it takes items from an iterator")


def _save_module(module: nn.Module, undo: ExitStack, *, attributes: bool) -> None:
    """Give the module copies of its buffers to work on, and have ``undo`` put back its containers."""
    state = vars(module)
    for holder in _containers(state, _MAX_DEPTH) if attributes else [module._buffers]:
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
    """Yield a container and those inside it, down to ``depth``."""
    yield holder
    if depth and len(holder) <= _MAX_ITEMS:
        for value in holder.values() if isinstance(holder, dict) else holder:
            if type(value) in _CONTAINERS:
                yield from _containers(value, depth - 1)
